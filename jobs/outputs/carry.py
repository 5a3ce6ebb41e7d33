"""Gives retries the snapshots that they start from. They get rows of their own, and no file is copied."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import copy

from jobs.models import Job, Leftover, Output, Snapshot, Task
from jobs.outputs import selection
from jobs.states import EndReason
from skyweb.base.db import bulk
from skyweb.base.errors import Conflict


def carry_over(pairs: Mapping[int, int], snapshot: Snapshot | None = None) -> dict[int, Snapshot]:
    """Carries outputs from jobs to their retries. Returns, by a retry's id, the snapshot that it resumes from.

    `pairs` maps each original's id to its retry's. With `snapshot` there is one pair, and the task of that snapshot's
    stage starts from exactly it. Call it in the transaction that creates the retries' tasks. A second call,
    before a retry has started, replaces what the first one carried.
    """
    if snapshot:
        pairs, snapshot = _with_chosen(pairs, snapshot)
    _require_present(pairs)
    saved: dict[int, dict[int, list[Snapshot]]] = defaultdict(lambda: defaultdict(list))
    for row in Snapshot.objects.filter(task__job__in=pairs).select_related("task").order_by("id"):
        saved[pairs[row.task.job_id]][row.task.stage].append(row)
    retries = list(pairs.values()) if snapshot else list(saved)
    tasks = defaultdict(list)
    for task in Task.objects.filter(job__in=retries).only("job", "stage", "ran_in").order_by("stage"):
        tasks[task.job_id].append(task)
    groups = _groups([job_id for job_id, own in tasks.items() if len(own) > 1])
    copies, resumed = [], {}
    for job_id, own in tasks.items():
        for task, source in _sources(own, saved[job_id], job_id in groups, snapshot):
            copies.append(new := copy(source))
            new.pk, new.task_id, new.carried_from = None, task.id, source.carried_from or source.task.job_id
            if source is snapshot:
                new.with_newer_logs = ""
            if not (task.ran_in_id and job_id in groups):
                resumed[job_id] = snapshot or source
    Snapshot.objects.filter(task__in=[new.task_id for new in copies]).delete()
    bulk.insert(copies)
    return resumed


def _with_chosen(pairs: Mapping[int, int], snapshot: Snapshot) -> tuple[Mapping[int, int], Snapshot]:
    """Reads the snapshot again under the write lock. A pipeline takes its earlier stages from the snapshot's job."""
    [(original, retry)] = pairs.items()
    if not (current := Snapshot.objects.filter(id=snapshot.id).select_related("task").first()):
        raise Conflict(f"Snapshot {snapshot.id} has just been deleted. Choose another, or retry with --fresh.")
    return {original if _groups([retry]) else current.task.job_id: retry}, current


def _sources(
    tasks: list[Task], saved: Mapping[int, list[Snapshot]], is_group: bool, chosen: Snapshot | None
) -> Iterator[tuple[Task, Snapshot]]:
    """Yields each of a retry's tasks that gets a snapshot, with that snapshot."""
    for task in tasks:
        own = saved.get(task.stage, [])
        if chosen and chosen.task.stage == task.stage:
            yield task, chosen
        elif source := (own[-1] if own and task.ran_in_id else selection.own_start(own)):
            yield task, source
        if not (is_group or task.ran_in_id):
            return


def _groups(job_ids: list[int]) -> set[int]:
    jobs = list(Job.objects.filter(id__in=job_ids).only("submission").prefetch_related("submission"))
    return {job.id for job in jobs if job.submission.spec.kind == "group"}


def _require_present(job_ids: Collection[int]) -> None:
    deleted = Output.objects.filter(task__job__in=job_ids).exclude(deleted_at=None).values_list("task__job", flat=True)
    # A restore from a backup leaves such a task with an earlier save, from which its next stage must not start.
    lost = Output.objects.filter(task__job__in=job_ids, task__end_reason=EndReason.SUCCEEDED).exclude(error="")
    removed = Leftover.objects.filter(inventory="outputs", key__in=job_ids, size__gt=0).exclude(removed_at=None)
    if job_id := removed.values_list("key", flat=True).first():
        problem = "has been removed by this server's retention limits"
    elif job_id := deleted.first():
        problem = "has been deleted"
    elif job_id := lost.values_list("task__job", flat=True).first():
        problem = "lacks the last save of a task that succeeded"
    else:
        return
    raise Conflict(f"The output of job {job_id} {problem}, so a retry cannot go on from it. Retry with --fresh.")
