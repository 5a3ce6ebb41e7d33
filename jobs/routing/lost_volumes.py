"""Brings a lost volume back when its machine joins again with the files.

A removed agent is told which volumes it held, and keeps a note of each. In each Hello it reports those whose files it
has, which sets `Volume.found_on`. The scheduler moves the volume there once its own worker or pool is gone.
Its unfinished jobs follow in batches, one in each pass, because a pass holds the write lock.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from jobs.models import Job, Shape, Task, Use
from jobs.planner.request import Part
from jobs.routing.shapes import shape_of
from jobs.states import UNFINISHED, TaskState
from pools.models import Volume
from pools.removal import found_volumes
from pools.workers.abilities import holder_of, volume_ability

BATCH_SIZE = 1000


def bring_back(volume_id: int) -> None:
    volume = Volume.objects.select_related("found_on__pool", "workspace").get(id=volume_id)
    assert volume.found_on
    found_volumes.move(volume, volume.found_on.pool, volume.found_on if volume.worker_id else None)


def redirect_jobs(volume_id: int) -> None:
    """Gives the next batch of unfinished jobs that mount the volume shapes that require its new worker."""
    volume = Volume.objects.get(id=volume_id)
    jobs = Job.objects.filter(submission__in=volume.uses.values("submission"), status__in=UNFINISHED)
    later = jobs.filter(id__gt=volume.redirected_up_to or 0).order_by("id")
    submission_of = dict(later.values_list("id", "submission")[:BATCH_SIZE])
    volume.redirected_up_to = max(submission_of) if len(submission_of) == BATCH_SIZE else None
    volume.save(update_fields=["redirected_up_to"])

    uses = Use.objects.filter(submission__in=set(submission_of.values()), volume__type=Volume.Type.FOLDER)
    holders = defaultdict[tuple[int, int], set[int]](set)  # By submission id and stage.
    for submission_id, stage, worker_id in uses.values_list("submission", "stage", "volume__worker"):
        holders[submission_id, stage].add(worker_id)
    tasks = Task.objects.filter(job__in=submission_of).values_list("id", "job", "stage", "shape", "state", named=True)
    alike = defaultdict(list)
    for task in tasks:
        if task.state != TaskState.ENDED:
            alike[task.shape, submission_of[task.job], task.stage].append(task)
    shapes = Shape.objects.in_bulk({shape_id for shape_id, _, _ in alike})
    moves = defaultdict[tuple[Shape, tuple[Part, ...]], list[Any]](list)
    for (shape_id, submission_id, stage), rows in alike.items():
        parts = shapes[shape_id].request.parts  # A group's first task has a part for each member.
        moved = tuple(_pinned(part, holders[submission_id, stage + index]) for index, part in enumerate(parts))
        if moved != parts and shapes[shape_id].pool_id == volume.pool_id:
            moves[shapes[shape_id], moved] += rows
    for (shape, parts), rows in moves.items():
        new = shape_of(shape.pool_id, replace(shape.request, parts=parts))
        queued = [task.job for task in rows if task.state == TaskState.QUEUED]
        Job.objects.filter(id__in=queued, queued_as=shape).update(queued_as=new)
        for start in range(0, len(rows), BATCH_SIZE):  # Jobs may have many tasks each.
            Task.objects.filter(id__in=[task.id for task in rows[start : start + BATCH_SIZE]]).update(shape=new)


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
