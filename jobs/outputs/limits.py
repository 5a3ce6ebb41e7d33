"""The limits on outputs: the size of one task's folder, and the space that all of a user's outputs take."""

from typing import NamedTuple

from django.conf import settings
from django.db.models import F, Q, Sum

from jobs.models import Job, Limit, Output
from skyweb.sizes import size_text


class Room(NamedTuple):
    size: int  # Bytes.
    too_large: str  # What to tell the owner of an output that needs more.


def of_task() -> Room | None:
    if not (size := settings.MAX_OUTPUT_BYTES):
        return None
    return Room(size, f"it is over the limit of {size / settings.GIB:g} GiB; keep less in it, or use a bucket")


def of_lineage(job: Job) -> Room | None:
    """Returns what the owner's quota leaves for the job and its other tries, or None if there is no quota."""
    rows = Limit.objects.filter(Q(user=job.owner_id) | Q(user=None, workspace=None)).exclude(max_output_gib=None)
    quota = rows.order_by(F("user").asc(nulls_last=True)).values_list("max_output_gib", flat=True).first()
    if quota is None:
        return None
    own = Q(task__job=job.lineage) | Q(task__job__in=Job.objects.filter(origin=job.lineage))
    others = Output.objects.filter(task__job__owner=job.owner_id).exclude(own).aggregate(all=Sum("size", default=0))
    return Room(
        max(0, int(quota * settings.GIB) - others["all"]),
        f"it is over its owner's limit of {quota:g} GiB for all outputs, of which other jobs take"
        f" {size_text(others['all'])}; delete some with `skyweb jobs outputs ID --delete`, or ask an admin",
    )
