"""Explains why a job waits: its place in the queue, and what each worker lacks. It runs on demand and saves nothing."""

from dataclasses import replace
from itertools import islice

from django.db.models import Exists, OuterRef
from django.utils import timezone
from typing_extensions import TypedDict

from jobs.access import visible_jobs
from jobs.models import Job, Shape, Task
from jobs.planner.planning import Planner
from jobs.planner.request import Request
from jobs.scheduler import queue
from jobs.scheduler.exclusions.pool import PoolExclusions
from jobs.scheduler.running import RunningTasks
from jobs.scheduler.state import PassState
from jobs.states import TaskState
from pools.models import Pool, Worker
from users.access import Caller, visible_workspaces

MAX_PLACE = 1000
MAX_WORKERS = 200


class Obstacles(TypedDict):
    name: str
    missing: list[str]
    held_for: int | None


class Why(TypedDict):
    job_id: int
    status: str
    reason: str | None
    queued: bool
    # The job's place in the queue, from 1, among the jobs that the caller may see. None if the job is not queued, or is
    # further back than MAX_PLACE.
    place: int | None
    workers: list[Obstacles]
    worker_count: int


def why(caller: Caller, job: Job) -> Why:
    reply: Why = {
        "job_id": job.id,
        "status": job.status,
        "reason": job.pending_reason or None,
        "queued": False,
        "place": None,
        "workers": [],
        "worker_count": 0,
    }
    if not job.queued_as or job.held or not job.pending_reason:
        return reply
    pass_state = PassState(timezone.now())
    if not (pool := pass_state.pools.get(job.queued_as.pool_id)):
        return reply
    queued = Task.objects.filter(state=TaskState.QUEUED, held=False, shape=OuterRef("id"))
    pass_state.waiting_shapes[pool.id] = list(Shape.objects.filter(Exists(queued), pool=pool))
    running_tasks = RunningTasks(pass_state)
    if any(shape == job.queued_as for shape, _ in queue.remove_forbidden_shapes(running_tasks, pass_state)):
        return reply
    workers = pass_state.workers_of(pool.id)
    holders = {worker.held_for for worker in workers if worker.held_for}
    visible = set(visible_jobs(caller).filter(id__in=holders).values_list("id", flat=True))
    reply["queued"], reply["worker_count"] = True, len(workers)
    reply["place"] = _place_in_queue(caller, job, pool, running_tasks, pass_state)
    request = job.queued_as.request
    request = replace(request, by_admin=request.by_admin and Caller(job.owner).is_admin)
    exclusions = PoolExclusions(pool, pass_state).apply(job.queued_as)
    for worker in workers[:MAX_WORKERS]:
        holder = worker.held_for if worker.held_for in visible else None
        missing = _missing(request, worker, pass_state)
        if pass_state.takes_jobs(worker):
            missing = [exclusion.obstacle for exclusion in exclusions if worker.id in exclusion.worker_ids] or missing
        if worker.held_for and worker.held_for != job.id and not missing:
            missing = [f"its free capacity is reserved for {f'job {holder}' if holder else 'another job'}"]
        reply["workers"].append({"name": worker.name, "missing": missing, "held_for": holder})
    return reply


def _place_in_queue(
    caller: Caller, job: Job, pool: Pool, running_tasks: RunningTasks, pass_state: PassState
) -> int | None:
    workspaces = set(visible_workspaces(caller).values_list("id", flat=True))
    queues = queue.queues_of(
        [shape for shape in pass_state.waiting_shapes[pool.id] if shape.request.workspace in workspaces]
    )
    order = Planner(queue.snapshot_of(pool, running_tasks, pass_state), queues).queue_order()
    return next((place for place, task in enumerate(islice(order, MAX_PLACE), 1) if task.job_id == job.id), None)


def _missing(request: Request, worker: Worker, pass_state: PassState) -> list[str]:
    """Returns what the worker lacks for whichever alternative, or member of the group, comes nearest to fitting."""
    room = pass_state.rooms[worker.id]
    if not pass_state.takes_jobs(worker):
        return [worker.condition[1].rstrip(".") or worker.status.lower()]
    if room.admins_only and not request.by_admin:
        return ["it is for admins only"]
    missing = min((room.missing(need) for part in request.parts for need in part.alternatives), key=len)
    if room.others(request.owner):
        advice = f". {worker.sandbox_advice}" if worker.sandbox_advice else ""
        missing.append(f"it takes one user at a time, and its machine runs another user's jobs{advice}".rstrip("."))
    return missing
