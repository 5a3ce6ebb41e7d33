"""Reads the outputs of many members of an array at once, so that small ones do not cost several requests each."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import QuerySet

from jobs.models import Job, Snapshot, Submission
from jobs.outputs import selection
from jobs.outputs.selection import Shown
from jobs.states import Status
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from skyweb.protocol import SnapshotKind
from skyweb.snapshots.chunks import SnapshotError

PAGE_MEMBERS, PAGE_BYTES = 500, 8 << 20
MAX_SMALL_BYTES, MAX_SMALL_FILES = 1 << 20, 1000


class Member(NamedTuple):
    job: Job
    shown: list[Shown]
    chunks: dict[str, bytes]  # All that `shown` needs, encoded. If it is empty, download the job like any other.


def page(jobs: QuerySet[Job], first_rank: int, task: str | None) -> tuple[list[Member], int | None]:
    """Returns the members from `first_rank` on that fit in one reply, and the rank of the next one."""
    found = list(jobs.filter(rank__gte=first_rank).order_by("rank")[: PAGE_MEMBERS + 1])
    submissions = Submission.objects.in_bulk({job.submission_id for job in found})
    rows = Snapshot.objects.filter(task__job__in=found).select_related("task").order_by("task__stage", "id")
    snapshots = defaultdict(list)
    for snapshot in rows:
        snapshots[snapshot.task.job_id].append(snapshot)
    members: list[Member] = []
    size = 0
    for job in found:
        if len(members) == PAGE_MEMBERS or size >= PAGE_BYTES:
            return members, job.rank
        job.submission = submissions[job.submission_id]
        saved = snapshots[job.id]
        shown = selection.shown(job, task) if saved and task is not None else selection.shown_among(job, saved)
        members.append(member := Member(job, shown, _chunks_if_small(job, shown)))
        size += sum(map(len, member.chunks.values()))
    return members, None


def _chunks_if_small(job: Job, shown: list[Shown]) -> dict[str, bytes]:
    """Leaves every output that may need a warning or an error to the routes for one job, which give those."""
    snapshots = [one.snapshot for one in shown]
    if job.status != Status.SUCCEEDED or any(one.kind == SnapshotKind.UNFINISHED for one in snapshots):
        return {}
    if sum(one.size for one in snapshots) > MAX_SMALL_BYTES or sum(one.files for one in snapshots) > MAX_SMALL_FILES:
        return {}
    scope = Scope.of_outputs(job.lineage)
    store, found, size = scope.store, {}, 0
    try:
        for digest in {digest for one in snapshots for digest in chunks.summary(scope, one.digest).chunks}:
            found[digest] = store.get(digest)
            if (size := size + len(found[digest])) > PAGE_BYTES:  # A small file may be in a large pack.
                return {}
    except SnapshotError:
        return {}
    return found
