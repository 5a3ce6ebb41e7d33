from django.db.models import Q, QuerySet
from django.http import HttpRequest

from skyweb.base.database import writing
from skyweb.base.db import bulk
from users.access import Caller
from users.models import AuditEntry, User
from users.web.client_address import origin_of


def record(caller: Caller, action: str, detail: str = "") -> None:
    """Call it in the change's own transaction. `action` is like `job.cancel`."""
    bulk.insert([AuditEntry(actor=caller.user.username, action=action, detail=detail)])


def entries(caller: Caller, actor: str | None = None, action: str | None = None) -> QuerySet[AuditEntry]:
    """Newest first. The action `job` stands for `job.cancel` and all its like."""
    caller.require_admin("read the audit log")
    found = AuditEntry.objects.order_by("-id")
    if actor:
        found = found.filter(actor__iexact=actor)
    if action:
        found = found.filter(Q(action=action) | Q(action__startswith=f"{action}."))
    return found


def note_failure(request: HttpRequest, user: User | None, why: str) -> None:
    with writing(wake=None):
        record(Caller(user or User(username="")), "user.sign-in-failed", f"{why}, {origin_of(request)}")
