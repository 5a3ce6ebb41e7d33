"""Turns the token that a request carries into a Caller."""

from contextlib import suppress
from datetime import timedelta

from django.db import DatabaseError
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from users import hookspecs
from users.access import Caller
from users.models import Token, User
from users.tokens.issue import JOB_TOKEN, PREFIX, digest_of, job_token
from users.tokens.queries import short_lock_timeout, usable_token

LAST_USE_PRECISION = timedelta(minutes=1)


def bearer_token(request: HttpRequest) -> str:
    """Returns the request's skyweb token, or "". Other bearer tokens are ignored, since a proxy may send its own."""
    scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" and token.strip().startswith(PREFIX) else ""


def caller_for_token(secret: str) -> Caller | None:
    """Returns the caller for an API token or a job's token, or None if the token is not valid."""
    if match := JOB_TOKEN.fullmatch(secret):
        return _job_caller(int(match[1]), secret)
    token = usable_token(digest_of(secret), Token.Purpose.API)
    if token is None:
        return None
    _record_use(token)
    return Caller(token.user, parent_token_id=None if token.is_sign_in else token.id)


def _record_use(token: Token) -> None:
    """Updates `last_used_at`, at most once a minute. If the database is locked, leaves that to a later request."""
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at >= LAST_USE_PRECISION:
        with suppress(DatabaseError), short_lock_timeout():
            Token.objects.filter(id=token.id, last_used_at=token.last_used_at).update(last_used_at=now)


def _job_caller(job_id: int, secret: str) -> Caller | None:
    job = hookspecs.job_identity(job_id)
    if not (job and constant_time_compare(secret, job_token(job_id, job.submitted_at))):
        return None
    return Caller(User.objects.get(id=job.owner_id), job_workspace_id=job.workspace_id, job_id=job_id)
