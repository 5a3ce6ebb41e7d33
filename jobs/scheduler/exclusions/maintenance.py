"""Keeps a job off the workers that are drained, or will be before its time limit."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from django.conf import settings

from jobs.models import Shape, Task
from jobs.planner.request import Request
from jobs.routing.shapes import shape_of
from jobs.scheduler import queries
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.state import PassState
from jobs.states import Status, TaskState
from pools.models import Drain, Pool, Worker
from skyweb.base.wording import listed
from skyweb.durations import format_duration

# Seconds allowed for what a time limit does not count: reaching the worker, and waiting in a lane until the agent hands
# the job back.
START_ALLOWANCE = 5
MAX_WORKERS_NAMED = 3
TIME_STEPS = 50  # Used time is rounded down to this fraction of the limit, so that requeued tasks share a few shapes.


def credit_time_used(pass_state: PassState) -> None:
    """Moves each requeued task that a scheduled drain holds back to a shape that says how much time it has used."""
    if not (scheduled := [drain for drain in pass_state.drains.rows if not drain.in_force]):
        return
    first = min(scheduled, key=lambda drain: drain.starts_at)
    crossing = (shape for shape in queries.waiting_shapes() if _would_cross(shape.request, first, pass_state))
    shapes = {shape.id: shape for shape in crossing if len(shape.request.parts) == 1}
    requeued = Task.objects.filter(job__status=Status.RECOVERING, job__queued_as__in=shapes, state=TaskState.QUEUED)
    moves = {}
    for job_id, stage, shape_id, ran_for in requeued.values_list("job", "stage", "shape", "ran_for"):
        if shape := shapes.get(shape_id):
            limit = shape.request.time_limit
            used = int(min(ran_for * TIME_STEPS // limit, TIME_STEPS - 1) * limit / TIME_STEPS)
            if used > shape.request.time_used:
                moves[job_id, stage] = shape_of(shape.pool_id, replace(shape.request, time_used=used))
    pass_state.load([job_id for job_id, _ in moves])
    for (job_id, stage), shape in moves.items():
        job = pass_state.jobs[job_id]
        if job.row.queued_as_id == job.tasks[stage].row.shape_id:
            job.row.queued_as_id = shape.id
        job.tasks[stage].row.shape_id = shape.id
    pass_state.save()


def remove_blocked_shapes(pass_state: PassState) -> list[tuple[Shape, str]]:
    """Removes from `waiting_shapes` those that a drain keeps out of their whole pool, and returns each with the reason.

    No worker is then reserved or rented for those shapes.
    """
    removed = []
    for pool_id in pass_state.waiting_shapes.keys() & pass_state.pools.keys() if pass_state.drains.rows else ():
        pool, shapes = pass_state.pools[pool_id], pass_state.waiting_shapes[pool_id]
        reasons = [(shape, _pool_wait_reason(shape.request, pool, pass_state)) for shape in shapes]
        shapes[:] = [shape for shape, reason in reasons if not reason]
        removed += [(shape, reason) for shape, reason in reasons if reason]
    return removed


def _pool_wait_reason(request: Request, pool: Pool, pass_state: PassState) -> str:
    for drain in sorted(pass_state.drains.of_pool(pool.id), key=lambda one: (not one.in_force, not one.reason)):
        subject = f"pool {pool}" if drain.pool_id else "every pool"
        if drain.in_force:
            return f"Waiting while {subject} is drained{drain.ending}"
        if _would_cross(request, drain, pass_state):
            left = format_duration(_time_left(request))
            return (
                f"Waiting because {subject} will be drained at {drain.time_text}{drain.ending} With {left} of"
                " its time limit left, the job might not have stopped by then."
            )
    return ""


class MaintenanceExclusions:
    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state

    def of(self, request: Request) -> list[Exclusion]:
        if not self.pass_state.drains.rows:
            return []
        return [
            exclusion
            for drain, exclusion in self._exclusions
            if drain.in_force or _would_cross(request, drain, self.pass_state)
        ]

    @cached_property
    def _exclusions(self) -> list[tuple[Drain, Exclusion]]:
        """One exclusion for each set of drains with the same time and reason. Those that are scheduled come first."""
        workers = self.pass_state.workers_of(self.pool.id)
        # With no worker in service, the wait reason names the drained ones already, so a note could add only a reason.
        is_serving = any(map(self.pass_state.takes_jobs, workers))
        alike = defaultdict[tuple[bool, datetime, str], list[tuple[Drain, Worker]]](list)
        for worker in workers:
            for drain in self.pass_state.drains.covering(worker):
                if not drain.in_force:
                    alike[False, drain.starts_at, drain.reason].append((drain, worker))
                elif is_serving or drain.reason:
                    alike[True, self.pass_state.now, drain.reason].append((drain, worker))
        groups = (alike[key] for key in sorted(alike))
        return [(group[0][0], _exclusion(group[0][0], [worker for _, worker in group])) for group in groups]


def _exclusion(drain: Drain, workers: list[Worker]) -> Exclusion:
    several = len(workers) > 1
    subject = f"Worker{'s' * several} {listed(workers, MAX_WORKERS_NAMED)}"
    if drain.in_force:  # Their status keeps jobs off these workers.
        return Exclusion(frozenset(), f"{subject} {'are' if several else 'is'} drained{drain.ending}", "")
    when = f"will be drained at {drain.time_text}, which the job's time limit would cross"
    return Exclusion(frozenset(worker.id for worker in workers), f"{subject} {when}{drain.ending}", f"it {when}")


def _would_cross(request: Request, drain: Drain, pass_state: PassState) -> bool:
    """Whether a task that starts now could be running, or stopping at its time limit, when the drain starts."""
    limit = _time_left(request)
    seconds_left = (drain.starts_at - pass_state.now).total_seconds()
    return bool(limit) and START_ALLOWANCE + limit + settings.STOP_GRACE > seconds_left


def _time_left(request: Request) -> float:
    """What is left of the longest limit, or 0 if none. A group's member without a limit does not excuse the others."""
    return max(part.time_limit or 0 for part in request.parts) - request.time_used
