"""Chooses among a task's snapshots: the one that an attempt starts from, the one that users get, and those to keep.

Lists of snapshots are oldest first.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.db.models import QuerySet

from jobs.models import Job, Snapshot, Task
from jobs.models.retention import require_not_removed
from jobs.states import Status, TaskState
from skyweb.base.errors import NotFound, Refused
from skyweb.protocol import SnapshotKind


class Shown(NamedTuple):
    """A snapshot that users list or download."""

    snapshot: Snapshot
    prefix: str = ""  # Comes before its files' names. A group has a folder for each member.
    last_whole: Snapshot | None = None  # Of the same task.


def inherits(task: Task) -> bool:
    """Returns whether the task's attempt follows any snapshot. A job's very first attempt needs no query.

    An UNFINISHED one counts too. The attempt then saves even an empty folder, so that it does not stay the newest.
    """
    return bool(task.stage or task.attempt_count > 1 or task.job.origin_id) and _up_to(task).exists()


def start_of(task: Task) -> Snapshot | None:
    """Returns the snapshot that an attempt of the task would start from now."""
    found = by_task(_up_to(task).order_by("task__stage", "id"))
    return own_start(found.pop(task.id, [])) or next((each[-1] for each in reversed(found.values())), None)


def own_start(snapshots: Sequence[Snapshot]) -> Snapshot | None:
    """Returns the one of a task's own snapshots that an attempt starts from."""
    requested = _newest(snapshots, SnapshotKind.REQUESTED)
    # A retry starts from the snapshot that its owner chose, even if that is unfinished.
    return requested or next((one for one in reversed(snapshots) if _is_whole(one) or one.carried_from), None)


def kept(snapshots: Sequence[Snapshot], count: int) -> list[Snapshot]:
    """Returns a task's last `count` snapshots, and those that it always keeps."""
    unfinished = _newest(snapshots, SnapshotKind.UNFINISHED)
    last = [one for one in snapshots if _is_whole(one) or one is unfinished][-count:]
    keep = [*last, own_start(snapshots), _newest(snapshots, SnapshotKind.SETTLED, SnapshotKind.REQUESTED)]
    return [one for one in snapshots if one in keep]


def shown(job: Job, task: str | None = None, snapshot_id: int | None = None) -> list[Shown]:
    """Returns the snapshots that make up a listing or a download.

    A group has one for each task. A pipeline has only its latest stage's, which began as a copy of the stage before.
    """
    if snapshot_id is not None:
        if task is not None:
            raise Refused("Give a task or a snapshot, not both. A snapshot is of one task.")
        chosen = snapshot_of(job, snapshot_id)
        return [Shown(chosen, last_whole=_last_whole(list(chosen.task.snapshots.order_by("id"))))]
    return shown_among(job, listed(job, task), is_one_task=task is not None)


def shown_among(job: Job, snapshots: Iterable[Snapshot], is_one_task: bool = False) -> list[Shown]:
    """Like `shown`, for snapshots that are loaded already, in the order of `listed`."""
    found = [_default(each) for each in by_task(snapshots).values()]
    if not is_one_task and _is_group(job):
        return [one._replace(prefix=f"{one.snapshot.task.name}/") for one in found]
    return found[-1:]


def listed(job: Job, task: str | None = None) -> list[Snapshot]:
    """Returns a job's snapshots in the order of its tasks. With `task`, only the output that this task has."""
    found = list(Snapshot.objects.filter(task__job=job).select_related("task").order_by("task__stage", "id"))
    if job.ended_at and not found:
        require_not_removed(job.id, "outputs")
    if task is None:
        return found
    stages = list(job.tasks.order_by("stage"))
    named = [one for one in stages if one.name == task] or [one for one in stages if str(one.stage) == task]
    if not named:
        raise NotFound(f"Job {job.id} has no task {task!r}. `skyweb jobs show {job.id}` lists its tasks.")
    # A stage that has saved nothing has the output of the stage before it.
    stage = named[0].stage
    if not _is_group(job):
        stage = max((one.task.stage for one in found if one.task.stage <= stage), default=stage)
    return [one for one in found if one.task.stage == stage]


def retry_starts(job: Job, snapshots: Sequence[Snapshot]) -> set[int]:
    """Returns the ids of the snapshots, of all that the job has, from which a retry would start."""
    found, starts, before = by_task(snapshots), set(), None
    for task in job.tasks.order_by("stage") if found else ():
        if task.status == Status.SUCCEEDED:
            before = found[task.id][-1] if task.id in found and not _is_group(job) else before
            continue
        if start := own_start(found.get(task.id, [])) or before:
            starts.add(start.id)
        if not _is_group(job):
            break
    return starts


def snapshot_of(job: Job, snapshot_id: int) -> Snapshot:
    """Returns a snapshot of the job, or of another try that shares its output and its workspace."""
    tries = Snapshot.objects.filter(lineage=job.lineage, task__job__workspace=job.workspace_id)
    if snapshot := tries.filter(id=snapshot_id).select_related("task").first():
        return snapshot
    if job.ended_at:
        require_not_removed(job.id, "outputs")
    raise NotFound(
        f"Job {job.id} has no snapshot {snapshot_id}. `skyweb jobs snapshots {job.id}` lists those that are kept."
    )


def by_task(snapshots: Iterable[Snapshot]) -> dict[int, list[Snapshot]]:
    found = defaultdict(list)
    for snapshot in snapshots:
        found[snapshot.task_id].append(snapshot)
    return dict(found)


def _up_to(task: Task) -> QuerySet[Snapshot]:
    """Returns the task's snapshots, and in a pipeline those of the stages before it."""
    stages = {"task__stage" if _is_group(task.job) else "task__stage__lte": task.stage}
    return Snapshot.objects.filter(task__job=task.job_id, **stages)


def _default(snapshots: list[Snapshot]) -> Shown:
    newest, whole = snapshots[-1], _last_whole(snapshots)
    return Shown(newest if newest.task.state == TaskState.ENDED else whole or newest, last_whole=whole)


def _last_whole(snapshots: Sequence[Snapshot]) -> Snapshot | None:
    return next(filter(_is_whole, reversed(snapshots)), None)


def _newest(snapshots: Sequence[Snapshot], *kinds: SnapshotKind) -> Snapshot | None:
    return next((one for one in reversed(snapshots) if one.kind in kinds), None)


def _is_whole(snapshot: Snapshot) -> bool:
    return snapshot.kind != SnapshotKind.UNFINISHED


def _is_group(job: Job) -> bool:
    return job.submission.spec.kind == "group"
