"""Creates tokens: their secrets, their rows and their expiry."""

import hashlib
import re
import secrets
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone
from django.utils.crypto import salted_hmac

from skyweb.base.errors import Forbidden
from users.access import Caller
from users.models import Token, User
from users.tokens.queries import live_token

PREFIX = "sky_"  # Starts every token. SkyPilot's `sky` client rejects a token without it.
JOB_TOKEN = re.compile(rf"{PREFIX}job_([0-9]{{1,18}})_[0-9a-f]{{64}}")
# The names of the tokens that a command-line login creates. A password change finds and revokes them by these names.
SKYWEB_LOGIN_NAME, SKY_LOGIN_NAME = "skyweb login", "sky api login"


def new_secret() -> str:
    return PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue_token(user: User, name: str) -> str:
    """Creates a token that counts as a personal sign-in, and returns its secret. It checks no permission.

    Only for code that runs on the server's machine, such as `skyweb up`.
    """
    secret = new_secret()
    store_token(Caller(user), user, name, digest_of(secret), is_sign_in=True)
    return secret


def store_token(
    creator: Caller, user: User, name: str, digest: str, lifetime: timedelta | None = None, **fields: Any
) -> Token:
    """Stores a token for `user`. Its parent is `creator.parent_token_id`, if that is set.

    Call this inside a `writing()` transaction. Otherwise a concurrent revocation of the parent could miss the new
    token.
    """
    expires_at = expiry_for(creator, lifetime)
    return Token.objects.create(
        user=user, name=name, digest=digest, expires_at=expires_at, parent_id=creator.parent_token_id, **fields
    )


def expiry_for(creator: Caller, lifetime: timedelta | None) -> datetime | None:
    """Returns when a new credential expires: after `lifetime`, but no later than its parent token. None means never."""
    requested = timezone.now() + lifetime if lifetime else None
    if creator.parent_token_id is None:
        return requested
    if not (parent := live_token(creator.parent_token_id)):
        raise Forbidden("Your token has just expired or been revoked. Sign in again.")
    return min(filter(None, (requested, parent.expires_at)), default=None)


def job_token(job_id: int, submitted_at: datetime) -> str:
    """Returns a job's token, which works until the job ends. It is signed, not stored, so starting a job adds no row.

    The signature covers `submitted_at`, so that an old token does not work for a new job that gets the same id after a
    restore from backup.
    """
    signature = salted_hmac("job token", f"{job_id} {submitted_at.timestamp()}", algorithm="sha256")
    return f"{PREFIX}job_{job_id}_{signature.hexdigest()}"
