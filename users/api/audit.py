from datetime import datetime

from django.http import HttpRequest
from ninja import Field, Query, Router, Schema

from skyweb.base.web.fields import Text
from skyweb.base.web.paging import Paging, list_of
from users import audit
from users.access import caller_of

router = Router(tags=["audit"])


class AuditFilters(Paging):
    actor: Text | None = None
    action: Text | None = Field(None, description="`token.revoke`, or `token` for all of that kind.")


class AuditEntryOut(Schema):
    id: int
    at: datetime
    actor: str
    action: str
    detail: str


@router.get("/audit", response=list_of("entries", AuditEntryOut))
def list_audit_entries(request: HttpRequest, filters: Query[AuditFilters]) -> dict[str, object]:
    """Newest first."""
    return filters.page("entries", audit.entries(caller_of(request), filters.actor, filters.action))
