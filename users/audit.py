"""Writes and reads the audit log."""

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from skyweb.base.database import writing
from skyweb.base.db import bulk
from users.access import Caller
from users.models import AuditEntry, User
from users.web.client_address import describe_origin


def record(caller: Caller, action: str, detail: str = "") -> None:
    """Logs an action such as `job.cancel`. Call it in the change's transaction, so no change commits unlogged."""
    bulk.insert([AuditEntry(actor=caller.user.username, action=action, detail=detail)])


def entries(caller: Caller, actor: str | None = None, action: str | None = None) -> QuerySet[AuditEntry]:
    """Returns matching entries, newest first. The action `job` matches `job.cancel` and every other `job.*`."""
    caller.require_admin("read the audit log")
    found = AuditEntry.objects.order_by("-id")
    if actor:
        found = found.filter(actor__iexact=actor)
    if action:
        found = found.filter(Q(action=action) | Q(action__startswith=f"{action}."))
    return found


def record_failed_sign_in(request: HttpRequest, user: User | None, method: str) -> None:
    """`user` is None for an unknown name. The typed name is not logged, since it may be a mistyped password."""
    with writing(wake=None):
        record(Caller(user or User(username="")), "user.sign-in-failed", f"{method}, {describe_origin(request)}")
