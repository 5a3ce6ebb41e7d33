"""Finds and lifts the lock-outs of accounts, which `check_password` causes."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from axes.models import AccessAttempt
from django.conf import settings
from django.utils import timezone
from typing_extensions import TypedDict

from skyweb.base.database import writing
from users import audit
from users.access import Caller, get_user
from users.models import User
from users.passwords.check import FAILURES_PER_ACCOUNT, attempt_key


class Lockout(TypedDict):
    address: str
    until: datetime


def lockouts_of(users: Sequence[User]) -> dict[int, list[Lockout]]:
    """Returns, by user id, the addresses from which the user's password is refused. It takes one query."""
    cool_off = settings.AXES_COOLOFF_TIME
    locked = AccessAttempt.objects.filter(
        failures_since_start__gte=FAILURES_PER_ACCOUNT, attempt_time__gt=timezone.now() - cool_off
    )
    by_key = defaultdict(list)
    for key, address, at in locked.order_by("attempt_time").values_list("username", "ip_address", "attempt_time"):
        by_key[key].append(Lockout(address=address or "an unknown address", until=at + cool_off))
    return {user.id: by_key[attempt_key(user.username)] if by_key else [] for user in users}


def unlock_user(caller: Caller, username: str) -> User:
    caller.require_admin("lift lock-outs")
    with writing(wake=None):
        if forget_failures(user := get_user(caller, username)):
            audit.record(caller, "user.unlock", user.username)
    return user


def forget_failures(user: User) -> bool:
    """Deletes the user's failed sign-ins from every address, and returns whether there were any."""
    return bool(AccessAttempt.objects.filter(username=attempt_key(user.username)).delete()[0])
