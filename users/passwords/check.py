"""Checks passwords with throttling. django-axes counts the failures for each pair of username and address."""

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
# Limits concurrent password checks. Each takes 100 MiB and anyone can trigger one, so more could exhaust memory.
_hashing = threading.BoundedSemaphore(2)


class WrongPassword(Refused):
    status = 401


class Throttled(Refused):
    status = 429


def check_password(request: HttpRequest, username: str, password: str) -> User:
    """Returns the user, or raises WrongPassword or Throttled. Every sign-in by password must go through this."""
    # django-axes stores a request's query and form data, which may hold secrets, so give it one with only the address.
    attempt = HttpRequest()
    attempt.META["REMOTE_ADDR"] = address = throttled_address(request)
    username = username.strip()
    with _hashing:
        user = authenticate(attempt, username=username, password=password)
    if isinstance(user, User) and not user.is_service:
        AccessAttempt.objects.filter(username=attempt_key(username), ip_address=address).delete()
        return user
    locked = getattr(attempt, "axes_locked_out", False)
    # Audit only the failures that django-axes counted. It skips those during a lockout, which could flood the log.
    if getattr(attempt, "axes_failures_since_start", None):
        known_user = User.objects.filter(folded_name=fold(username)).first()
        audit.record_failed_sign_in(request, known_user, "password, now locked out" if locked else "password")
    if locked:
        minutes = settings.AXES_COOLOFF_TIME.seconds // 60
        raise Throttled(f"Too many failed sign-ins from this address. Try again in {minutes} minutes, or ask an admin.")
    raise WrongPassword("Wrong username or password.")


def throttle_key(request: HttpRequest, credentials: dict[str, str] | None) -> str:
    return attempt_key((credentials or {}).get("username") or "")


def attempt_key(username: str) -> str:
    """Returns the username under which django-axes counts a failed sign-in.

    The name is case-folded, so that changing its case gives no extra attempts. It is hashed, because people type
    passwords into the username field by mistake.
    """
    return salted_hmac("sign-in attempt", fold(username), algorithm="sha256").hexdigest()


def failure_limit(request: HttpRequest, credentials: dict[str, str] | None) -> int:
    """Returns how many failed sign-ins django-axes allows for this username and IP address before a lockout.

    It is 0 once the address has FAILURES_PER_ADDRESS recent failures across all accounts. This stops an attacker from
    trying one password against many accounts.
    """
    recent = AccessAttempt.objects.filter(attempt_time__gt=timezone.now() - settings.AXES_COOLOFF_TIME)
    failures = recent.filter(ip_address=request.META.get("REMOTE_ADDR")).aggregate(total=Sum("failures_since_start"))
    return 0 if (failures["total"] or 0) >= FAILURES_PER_ADDRESS else FAILURES_PER_ACCOUNT
