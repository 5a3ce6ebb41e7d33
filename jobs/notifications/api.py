"""The REST routes for destinations."""

from datetime import datetime

from django.db.models import Count, Max
from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from typing_extensions import TypedDict

from jobs.models import Destination
from jobs.notifications import actions
from skyweb.base.web.fields import Body, LongText, Name, Text
from skyweb.base.web.paging import ShortPaging, list_of
from users.access import Caller, caller_of
from users.hookspecs import schedules_using

router = Router(tags=["notifications"])


class DestinationIn(Body):
    """An existing destination keeps what is left out, empty or null."""

    url: LongText = Field("", description="A new destination needs one.")
    secret: Text = Field("", description="Signs a webhook. An Apprise URL has none.")
    workspace: Name | None = Field(None, description="Limits the destination to this workspace.")
    all_workspaces: bool = Field(False, description="Opens the destination to every workspace.")


class DestinationLosses(TypedDict):
    warnings: list[str]


class DestinationOut(TypedDict, total=False):
    name: str
    kind: str
    workspace: str | None
    # Only admins get the fields below, because they cover the jobs of every workspace.
    waiting: int
    delivered_at: datetime | None
    error: str | None
    warnings: list[str]  # After a change: the schedules of other workspaces that name it.


@router.get("/destinations", response=list_of("destinations", DestinationOut))
def list_destinations(request: HttpRequest, paging: Query[ShortPaging]) -> object:
    """Lists the destinations that your jobs may notify. No route returns a destination's URL or secret."""
    caller = caller_of(request)
    found = actions.visible_destinations(caller)
    return paging.page("destinations", [destination_out(caller, one) for one in found])


@router.put("/destinations/{name}", response=DestinationOut)
def set_destination(request: HttpRequest, name: Text, body: DestinationIn) -> DestinationOut:
    """Creates a destination, or changes what is given of one."""
    caller = caller_of(request)
    destination = actions.set_destination(caller, name, body.url, body.secret, body.workspace, body.all_workspaces)
    reply = destination_out(caller, destination)
    if body.workspace and (
        warnings := schedules_using(caller, "destination", destination.name, destination.workspace, outside=True)
    ):
        reply["warnings"] = warnings
    return reply


@router.get("/destinations/{name}/losses", response=DestinationLosses)
def show_destination_losses(request: HttpRequest, name: Text) -> DestinationLosses:
    """Says what deleting the destination would lose, and which schedules it would stop."""
    caller = caller_of(request)
    return {"warnings": actions.deletion_losses(caller, actions.get_destination(caller, name))}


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
