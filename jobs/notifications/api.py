"""The REST routes for destinations."""

from datetime import datetime

from django.db.models import Count, Max
from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from typing_extensions import TypedDict

from jobs.models import Destination
from jobs.notifications import actions
from skyweb.base.web.fields import Body, LongText, Text
from skyweb.base.web.paging import ShortPaging, list_of
from users.access import Caller, caller_of

router = Router(tags=["notifications"])


class DestinationIn(Body):
    url: LongText
    secret: Text = Field("", description="Signs a webhook. Without one, `url` is an Apprise URL.")
    workspace: Text | None = Field(None, description="Limits the destination to this workspace.")


class DestinationOut(TypedDict, total=False):
    name: str
    kind: str
    workspace: str | None
    # Only admins get the fields below, because they cover the jobs of every workspace.
    waiting: int
    delivered_at: datetime | None
    error: str | None


@router.get("/destinations", response=list_of("destinations", DestinationOut))
def list_destinations(request: HttpRequest, paging: Query[ShortPaging]) -> object:
    """Lists the destinations that your jobs may notify. No route returns a destination's URL or secret."""
    caller = caller_of(request)
    found = actions.visible_destinations(caller)
    return paging.page("destinations", [destination_out(caller, one) for one in found])


@router.put("/destinations/{name}", response=DestinationOut)
def set_destination(request: HttpRequest, name: Text, body: DestinationIn) -> DestinationOut:
    caller = caller_of(request)
    return destination_out(caller, actions.set_destination(caller, name, body.url, body.secret, body.workspace))


@router.post("/destinations/{name}/test", response={204: None})
def test_destination(request: HttpRequest, name: Text) -> Status[None]:
    """Queues a test notification. Its result appears in the list of destinations."""
    actions.send_test(caller_of(request), name)
    return Status(204, None)


@router.delete("/destinations/{name}", response={204: None})
def delete_destination(request: HttpRequest, name: Text) -> Status[None]:
    actions.delete_destination(caller_of(request), name)
    return Status(204, None)


def destination_out(caller: Caller, destination: Destination) -> DestinationOut:
    workspace, sent = destination.workspace.name if destination.workspace else None, destination.notifications
    reply: DestinationOut = {"name": destination.name, "kind": destination.kind, "workspace": workspace}
    if caller.is_admin:
        totals = sent.aggregate(waiting=Count("due_at"), latest=Max("delivered_at"))
        error = sent.filter(tries__gt=0).order_by("id").values_list("error", flat=True).last()
        reply |= {"waiting": totals["waiting"], "delivered_at": totals["latest"], "error": error or None}
    return reply
