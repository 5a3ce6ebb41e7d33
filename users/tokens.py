"""Making and checking tokens. Only their hashes are stored."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

from django.db import DatabaseError, connection
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.crypto import constant_time_compare, salted_hmac

from skyweb.base.db import sql
from skyweb.base.errors import Forbidden
from users import usage
from users.access import Caller
from users.models import Token, User

LINK_LIFETIME = timedelta(hours=24)
LAST_USE_PRECISION = timedelta(minutes=1)
LIVE = "revoked_at IS NULL AND (expires_at IS NULL OR expires_at > %s)"
JOB_TOKEN = re.compile(r"sky_job_([0-9]{1,18})_[0-9a-f]{64}")


def new_secret() -> str:
    return f"sky_{secrets.token_hex(24)}"  # The stock `sky` client insists on this prefix.


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def bearer_token(request: HttpRequest) -> str:
    """Empty unless it is one of ours: a proxy may pass on an Authorization header of its own."""
    scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" and token.strip().startswith("sky_") else ""


def issue(user: User, name: str) -> str:
    """For whoever runs the server, so it counts as their own sign-in."""
    secret = new_secret()
    store(Caller(user), user, name, digest_of(secret), is_sign_in=True)
    return secret


def store(maker: Caller, user: User, name: str, digest: str, lifetime: timedelta | None = None, **fields: Any) -> Token:
    """Call it inside `writing`, or a revocation of the maker's token could miss the new one."""
    expires_at = expiry_for(maker, lifetime)
    return Token.objects.create(
        user=user, name=name, digest=digest, expires_at=expires_at, parent_id=maker.parent_token_id, **fields
    )


def expiry_for(maker: Caller, lifetime: timedelta | None) -> datetime | None:
    """When something that is made now expires: no later than the token that it is made with."""
    wanted = timezone.now() + lifetime if lifetime else None
    if maker.parent_token_id is None:
        return wanted
    if not (parent := live(maker.parent_token_id)):
        raise Forbidden("Your token has just expired or been revoked. Sign in again.")
    return min(filter(None, (wanted, parent.expires_at)), default=None)


def live(token_id: int) -> Token | None:
    return next(iter(sql.select(Token, f"id = %s AND {LIVE}", token_id, timezone.now())), None)


def with_descendants(ids: Iterable[int]) -> set[int]:
    """Those ids, and the ids of all that was made with them, at any depth."""
    family = """WITH RECURSIVE family (id) AS (
        SELECT id FROM users_token WHERE id IN %s
        UNION SELECT made.id FROM users_token made JOIN family ON made.parent_id = family.id
    ) SELECT id FROM family"""
    return {token_id for (token_id,) in sql.values(family, list(ids))}


def revoke(ids: Iterable[int], keep: int | None = None) -> int:
    """With the tokens and join tokens made with them, but for `keep`. Call it inside `writing`. Gives a count."""
    ended = {token_id for token_id in with_descendants(ids) if token_id != keep}
    now = timezone.now()
    usage.revoke_join_tokens(ended)
    statement = "UPDATE users_token SET revoked_at = %s WHERE id IN %s AND revoked_at IS NULL RETURNING id"
    return len(sql.values(statement, now, ended))


def sign_in_path(user: User, parent_token_id: int | None = None) -> str:
    secret, maker = new_secret(), Caller(user, parent_token_id=parent_token_id)
    store(maker, user, "sign-in link", digest_of(secret), LINK_LIFETIME, purpose=Token.Purpose.SIGN_IN_LINK)
    # `skyweb up` calls this too, and naming the URLconf saves it from importing every view.
    return reverse("login-link", urlconf="users.signin.urls", args=[secret])


def spend_link(secret: str) -> Caller | None:
    link = _valid(secret, Token.Purpose.SIGN_IN_LINK)
    if link and Token.objects.filter(id=link.id).delete()[0]:
        return Caller(link.user, parent_token_id=link.parent_id)
    return None


def job_token(job_id: int, submitted_at: datetime) -> str:
    """Signed and not stored, so that starting a job writes no row for it. It works until the job ends.

    The time is signed too, because a restored server gives ids again.
    """
    signature = salted_hmac("job token", f"{job_id} {submitted_at.timestamp()}", algorithm="sha256")
    return f"sky_job_{job_id}_{signature.hexdigest()}"


def caller_with(secret: str) -> Caller | None:
    if match := JOB_TOKEN.fullmatch(secret):
        return _job_caller(int(match[1]), secret)
    token = _valid(secret, Token.Purpose.API)
    if token is None:
        return None
    _note_use(token)
    return Caller(token.user, parent_token_id=None if token.is_sign_in else token.id)


def _note_use(token: Token) -> None:
    """Not worth a failed or a slow request: what cannot be written now is written by a later one."""
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at >= LAST_USE_PRECISION:
        with suppress(DatabaseError), _without_waiting():
            Token.objects.filter(id=token.id, last_used_at=token.last_used_at).update(last_used_at=now)


@contextmanager
def _without_waiting() -> Iterator[None]:
    """On SQLite any write waits for every other."""
    if connection.vendor != "sqlite":
        yield
        return
    (patience,) = connection.connection.execute("PRAGMA busy_timeout").fetchone()
    connection.connection.execute("PRAGMA busy_timeout = 50")
    try:
        yield
    finally:
        connection.connection.execute(f"PRAGMA busy_timeout = {patience}")


def _job_caller(job_id: int, secret: str) -> Caller | None:
    job = usage.job_identity(job_id)
    if not (job and constant_time_compare(secret, job_token(job_id, job.submitted_at))):
        return None
    return Caller(User.objects.get(id=job.owner_id), job_workspace_id=job.workspace_id, job_id=job_id)


def _valid(secret: str, purpose: str) -> Token | None:
    usable = f"digest = %s AND purpose = %s AND {LIVE}"
    for token in sql.select(Token, usable, digest_of(secret), str(purpose), timezone.now()):
        token.user = sql.by_id(User, [token.user_id])[token.user_id]
        return token if token.user.is_active else None
    return None
