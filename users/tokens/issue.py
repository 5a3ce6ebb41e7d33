"""Making and checking tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone
from django.utils.crypto import salted_hmac

from skyweb.base.errors import Forbidden
from users.access import Caller
from users.models import Token, User
from users.tokens.queries import live_token


def new_secret() -> str:
    return f"sky_{secrets.token_hex(24)}"  # The stock `sky` client insists on this prefix.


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
    return f"sky_job_{job_id}_{signature.hexdigest()}"
