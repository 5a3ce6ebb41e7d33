"""The audit log's API route, and the router that combines it with the routes of this app's subpackages."""

from datetime import datetime

from django.http import HttpRequest
from ninja import Field, Query, Router, Schema

from skyweb.base.web.fields import Text
from skyweb.base.web.paging import Paging, list_of
from users import audit
from users.access import caller_of
from users.accounts.api import router as accounts_router
from users.passwords.api import router as passwords_router
from users.secrets.api import router as secrets_router
from users.tokens.api import router as tokens_router
from users.workspaces.api import router as workspaces_router

router = Router()
audit_router = Router(tags=["audit"])


class AuditFilters(Paging):
    actor: Text | None = None
    action: Text | None = Field(None, description="An action such as `token.revoke`, or a prefix such as `token`.")


class AuditEntryOut(Schema):
    id: int
    at: datetime
    actor: str
    action: str
    detail: str


@audit_router.get("/audit", response=list_of("entries", AuditEntryOut))
def list_audit_entries(request: HttpRequest, filters: Query[AuditFilters]) -> dict[str, object]:
    """Lists the audit log, newest first. For admins."""
    return filters.page("entries", audit.entries(caller_of(request), filters.actor, filters.action))


for feature in (accounts_router, passwords_router, workspaces_router, tokens_router, secrets_router, audit_router):
    router.add_router("", feature)
