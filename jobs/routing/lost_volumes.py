"""Brings a lost volume back when its machine joins again with the files.

A removed agent is told which volumes it held, and keeps a note of each. In each Hello it reports those whose files it
has, which sets `Volume.found_on`. The scheduler moves the volume there once its own worker or pool is gone.
"""

from collections import defaultdict
from dataclasses import replace

from jobs.models import Job, Shape, Task, Use
from jobs.planner.request import Part
from jobs.routing.shapes import shape_of
from jobs.states import UNFINISHED, TaskState
from pools.models import Volume
from pools.removal import found_volumes
from pools.workers.abilities import holder_of, volume_ability

BATCH_SIZE = 500


def bring_back(volume_id: int) -> None:
    volume = Volume.objects.select_related("found_on__pool", "workspace").get(id=volume_id)
    assert volume.found_on
    found_volumes.move(volume, volume.found_on.pool, volume.found_on if volume.worker_id else None)
    if volume.worker_id:
        _redirect_tasks(volume)


def _redirect_tasks(volume: Volume) -> None:
    """Gives the unfinished tasks that mount the volume shapes that require its new worker."""
    jobs = Job.objects.filter(submission__in=volume.uses.values("submission"), status__in=UNFINISHED)
    uses = Use.objects.filter(submission__in=jobs.values("submission"), volume__type=Volume.Type.FOLDER)
    holders = defaultdict[tuple[int, int], set[int]](set)  # By submission id and stage.
    for submission_id, stage, worker_id in uses.values_list("submission", "stage", "volume__worker"):
        holders[submission_id, stage].add(worker_id)
    tasks = Task.objects.filter(job__in=jobs, pool=volume.pool_id).exclude(state=TaskState.ENDED)
    rows = list(tasks.values_list("shape", "stage", "job__submission").distinct())
    shapes = Shape.objects.in_bulk({shape_id for shape_id, _, _ in rows})
    moves = defaultdict(list)
    for shape_id, stage, submission_id in rows:
        parts = shapes[shape_id].request.parts  # A group's first task has a part for each member.
        moved = tuple(_pinned(part, holders[submission_id, stage + index]) for index, part in enumerate(parts))
        if moved != parts:
            moves[shapes[shape_id], stage, moved].append(submission_id)
    for (shape, stage, parts), submission_ids in moves.items():
        new = shape_of(shape.pool_id, replace(shape.request, parts=parts))
        for start in range(0, len(submission_ids), BATCH_SIZE):
            batch = Job.objects.filter(submission__in=submission_ids[start : start + BATCH_SIZE])
            waiting = Task.objects.filter(job__in=batch, stage=stage, shape=shape).exclude(state=TaskState.ENDED)
            queued = waiting.filter(state=TaskState.QUEUED).values("job")
            Job.objects.filter(id__in=queued, queued_as=shape).update(queued_as=new)
            waiting.update(shape=new)


def _pinned(part: Part, worker_ids: set[int]) -> Part:
    """Returns the part, changed to require the worker that has its volumes. It stays as it is unless one has all."""
    if len(worker_ids) != 1:
        return part
    ability = volume_ability(min(worker_ids))
    needs = (
        replace(need, requires=tuple(ability if holder_of(word) else word for word in need.requires))
        for need in part.alternatives
    )
    return replace(part, alternatives=tuple(needs))
