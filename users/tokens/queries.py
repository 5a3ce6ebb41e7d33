"""Plain SQL for authenticating a request, which every API call does."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection
from django.utils import timezone

from skyweb.base.db import sql
from users.models import Token, User

LIVE = "revoked_at IS NULL AND (expires_at IS NULL OR expires_at > %s)"


def live_token(token_id: int) -> Token | None:
    """Returns the token unless it has expired or been revoked."""
    return next(iter(sql.select(Token, f"id = %s AND {LIVE}", token_id, timezone.now())), None)


@contextmanager
def short_lock_timeout() -> Iterator[None]:
    """Makes SQLite give up after 50 ms if another connection holds its single write lock."""
    if connection.vendor != "sqlite":
        yield
        return
    (previous_ms,) = connection.connection.execute("PRAGMA busy_timeout").fetchone()
    connection.connection.execute("PRAGMA busy_timeout = 50")
    try:
        yield
    finally:
        connection.connection.execute(f"PRAGMA busy_timeout = {previous_ms}")


def usable_token(digest: str, purpose: str) -> Token | None:
    """Returns the unexpired, unrevoked token with this digest and purpose, if its user is active. Loads `user` too."""
    usable = f"digest = %s AND purpose = %s AND {LIVE}"
    for token in sql.select(Token, usable, digest, str(purpose), timezone.now()):
        token.user = sql.by_id(User, [token.user_id])[token.user_id]
        return token if token.user.is_active else None
    return None
