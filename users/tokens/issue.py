"""Making and checking tokens. Only their hashes are stored."""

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

PREFIX = "sky_"  # The stock `sky` client rejects a token without this prefix.
JOB_TOKEN = re.compile(rf"{PREFIX}job_([0-9]{{1,18}})_[0-9a-f]{{64}}")
# The names of the tokens that a command-line login creates. A password change finds and revokes them by these names.
SKYWEB_LOGIN_NAME, SKY_LOGIN_NAME = "skyweb login", "sky api login"


def new_secret() -> str:
    return PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue_token(user: User, name: str) -> str:
    """For whoever runs the server, so it counts as their own sign-in."""
    secret = new_secret()
    store_token(Caller(user), user, name, digest_of(secret), is_sign_in=True)
    return secret


def store_token(
    maker: Caller, user: User, name: str, digest: str, lifetime: timedelta | None = None, **fields: Any
) -> Token:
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
    if not (parent := live_token(maker.parent_token_id)):
        raise Forbidden("Your token has just expired or been revoked. Sign in again.")
    return min(filter(None, (wanted, parent.expires_at)), default=None)


def job_token(job_id: int, submitted_at: datetime) -> str:
    """Signed and not stored, so that starting a job writes no row for it. It works until the job ends.

    The time is signed too, because a restored server gives ids again.
    """
    signature = salted_hmac("job token", f"{job_id} {submitted_at.timestamp()}", algorithm="sha256")
    return f"{PREFIX}job_{job_id}_{signature.hexdigest()}"
