"""The limits on outputs: the size of one task's folder, and the quotas of users and workspaces."""

from typing import NamedTuple

from django.conf import settings
from django.db.models import Q, Sum

from jobs.models import Job, Limit, Output
from skyweb.sizes import size_text
from users.models import User


class Room(NamedTuple):
    size: int  # Bytes.
    too_large: str  # What to tell the owner of an output that needs more.


def used(limit: Limit, viewer: User) -> int | None:
    """Returns the bytes that count against a limit's quota, if it has one. For the default, those are `viewer`'s."""
    if limit.max_output_gib is None:
        return None
    owner = limit.user_id or viewer.id
    whose = Q(task__job__workspace=limit.workspace_id) if limit.workspace_id else Q(task__job__owner=owner)
    return Output.objects.filter(whose).aggregate(all=Sum("size", default=0))["all"]


def of_task() -> Room | None:
    if not (size := settings.MAX_OUTPUT_BYTES):
        return None
    return Room(size, f"it is over the limit of {size / settings.GIB:.5g} GiB; keep less in it, or use a bucket")


def of_lineage(job: Job) -> Room | None:
    """Returns what the quotas of its owner and its workspace leave for a job and its other tries, if there are any."""
    rows = Limit.objects.filter(Q(user=job.owner_id) | Q(workspace=job.workspace_id) | Q(user=None, workspace=None))
    found = rows.exclude(max_output_gib=None).values_list("user", "workspace", "max_output_gib")
    quotas: dict[tuple[int | None, int | None], float | None] = {
        (user, workspace): quota for user, workspace, quota in found
    }
    own = Q(task__job=job.lineage) | Q(task__job__in=Job.objects.filter(origin=job.lineage))
    rooms = []
    for whose, quota, outputs in (
        ("owner", quotas.get((job.owner_id, None), quotas.get((None, None))), Q(task__job__owner=job.owner_id)),
        ("workspace", quotas.get((None, job.workspace_id)), Q(task__job__workspace=job.workspace_id)),
    ):
        if quota is not None:
            others = Output.objects.filter(outputs).exclude(own).aggregate(all=Sum("size", default=0))["all"]
            too_large = (
                f"it is over its {whose}'s limit of {quota:g} GiB for all outputs, of which other jobs take"
                f" {size_text(others)}; delete some with `skyweb jobs outputs ID --delete`, or ask an admin"
            )
            rooms.append(Room(max(0, int(quota * settings.GIB) - others), too_large))
    return min(rooms, default=None)
