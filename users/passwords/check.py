"""Checking a password. django-axes counts the failures, for each pair of account and address."""

import threading

from axes.models import AccessAttempt
from django.conf import settings
from django.contrib.auth import authenticate
from django.db.models import Sum
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import salted_hmac

from skyweb.base.errors import Refused
from users import audit
from users.models import User, fold
from users.web.client_address import throttled_address

MAX_TYPED_PASSWORD = 4096  # The longest password that a sign-in accepts as input.
FAILURES_PER_ACCOUNT = 5
FAILURES_PER_ADDRESS = 100
_hashing = threading.BoundedSemaphore(2)  # Each hash takes 100 MiB, and any stranger can ask for one.


class WrongPassword(Refused):
    status = 401


class Throttled(Refused):
    status = 429


def check_password(request: HttpRequest, username: str, password: str) -> User:
    # Axes stores the query and the form of the request that it is given, so it gets the address alone.
    attempt = HttpRequest()
    attempt.META["REMOTE_ADDR"] = address = throttled_address(request)
    username = username.strip()
    with _hashing:
        user = authenticate(attempt, username=username, password=password)
    if isinstance(user, User) and not user.is_service:
        AccessAttempt.objects.filter(
            username=throttle_key(attempt, {"username": username}), ip_address=address
        ).delete()
        return user
    locked = getattr(attempt, "axes_locked_out", False)
    # Tries during a lock-out are not counted, and must not fill the audit log either.
    if getattr(attempt, "axes_failures_since_start", None):
        named = User.objects.filter(folded_name=fold(username)).first()
        audit.note_failure(request, named, "password, now locked out" if locked else "password")
    if locked:
        minutes = settings.AXES_COOLOFF_TIME.seconds // 60
        raise Throttled(f"Too many failed sign-ins from this address. Try again in {minutes} minutes.")
    raise WrongPassword("Wrong username or password.")


def throttle_key(request: HttpRequest, credentials: dict[str, str] | None) -> str:
    """For axes. Every spelling of a name shares one count. It is hashed, since people type passwords there."""
    name = fold((credentials or {}).get("username") or "")
    return salted_hmac("sign-in attempt", name, algorithm="sha256").hexdigest()


def failure_limit(request: HttpRequest, credentials: dict[str, str] | None) -> int:
    """For axes. An address that has tried account after account gets no more tries at any."""
    recent = AccessAttempt.objects.filter(attempt_time__gt=timezone.now() - settings.AXES_COOLOFF_TIME)
    failures = recent.filter(ip_address=request.META.get("REMOTE_ADDR")).aggregate(total=Sum("failures_since_start"))
    return 0 if (failures["total"] or 0) >= FAILURES_PER_ADDRESS else FAILURES_PER_ACCOUNT
