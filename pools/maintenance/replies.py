"""Drains as the API returns them, and whether a drain has made its machines safe to reboot."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from typing_extensions import TypedDict

from pools import hookspecs
from pools.hookspecs import Work
from pools.maintenance.actions import workers_in
from pools.maintenance.coverage import Drains, Scope
from pools.models import Drain, Pool, Worker
from skyweb.base.wording import count, listed
from users.access import Caller

MAX_WORKERS_NAMED = 10
MAX_JOBS_NAMED = 5


class DrainOut(TypedDict):
    pool: str | None  # None if it covers every pool.
    worker: str | None  # None if it covers whole pools.
    starts_at: datetime
    in_force: bool
    evict: bool
    reason: str
    actor: str


class DrainStatus(TypedDict):
    drain: DrainOut | None  # The narrowest drain that covers what was asked about.
    safe: bool  # Whether its machines can be rebooted now, without harm to a job or an output.
    waiting_for: list[str]


def load_drains() -> Drains:
    return Drains(Drain.objects.select_related("pool", "worker").order_by("starts_at", "id"))


def drains_out(drains: Iterable[Drain]) -> list[DrainOut]:
    return [
        {
            "pool": drain.pool.name if drain.pool else None,
            "worker": drain.worker.name if drain.worker else None,
            "starts_at": drain.starts_at,
            "in_force": drain.in_force,
            "evict": drain.evict,
            "reason": drain.reason,
            "actor": drain.actor,
        }
        for drain in drains
    ]


def drain_status(caller: Caller, scope: Scope) -> DrainStatus:
    if not (covering := load_drains().covering(scope)):
        # A local or SSH worker's machine is not gone with it: the pool puts another worker there.
        is_gone = (
            isinstance(scope, Worker) and scope.state == Worker.State.GONE and bool(scope.offer or not scope.infra)
        )
        return {"drain": None, "safe": is_gone, "waiting_for": []}
    drain = covering[0]
    if not drain.in_force:
        waiting_for = [f"The drain starts at {drain.time_text}."]
    else:
        workers = workers_in(drain).filter(emptied=False).select_related("pool")
        if scope and not isinstance(scope, Worker):
            workers = workers.filter(pool=scope)
        elif scope and not drain.worker_id:
            workers = workers.filter(id=scope.id)
        waiting_for = _describe_work(caller, list(workers[:MAX_WORKERS_NAMED]))
        if len(waiting_for) == MAX_WORKERS_NAMED and (more := workers.count() - MAX_WORKERS_NAMED) > 0:
            waiting_for.append(f"{count(more, 'more worker')} to empty.")
    return {"drain": drains_out([drain])[0], "safe": not waiting_for, "waiting_for": waiting_for}


def why_rollout_waits(pool: Pool, workers: list[Worker], drains: Drains) -> str:
    """Names the drain that holds up the pool's unfinished rollout. Empty if there is none, or a `setup` is running."""
    if any(worker.state == Worker.State.STARTING and not worker.drained_at for worker in workers):
        return ""
    unready = [one for one in workers if one.lost_at or (one.version_id, one.state) != (pool.version_id, "ready")]
    # A rented machine is replaced though it is drained.
    own = [drains.own(worker) for worker in unready if not worker.offer]
    if not (drain := next((one for one in (*drains.of_pool(pool.id), *own) if one and one.in_force), None)):
        return ""
    return f"Waiting for {drain.undo_command}: {drain.subject} is drained{drain.ending}"


def _describe_work(caller: Caller, workers: list[Worker]) -> list[str]:
    """Returns a line for each of the workers, which the scheduler has not found empty."""
    rows = hookspecs.work_on([worker.id for worker in workers])
    # The pool `default` also runs the jobs of private workspaces, so hide their ids.
    visible = hookspecs.visible_job_ids(caller, {job_id for _, _, job_id in rows if job_id})
    jobs = defaultdict[tuple[int, Work], set[int | None]](set)
    for worker_id, work, job_id in rows:
        jobs[worker_id, work].add(job_id if job_id in visible else None)
    return [_describe_worker(worker, {work: jobs[worker.id, work] for work in Work}) for worker in workers]


def _describe_worker(worker: Worker, jobs: dict[Work, set[int | None]]) -> str:
    clauses = {
        Work.JOB: "{} to end",
        Work.CALLBACK: "a callback of {} to end",
        Work.SETUP: "the pool's setup to end",
        Work.UNSAVED: "the output of {} to be saved",
    }
    awaited = [clause.format(_job_list(jobs[work])) for work, clause in clauses.items() if jobs[work]]
    if worker.unreported:
        awaited.append("its report of what it ran after the backup")
    line = f"Worker {worker} of pool {worker.pool}: waiting for {listed(awaited) or 'the scheduler'}."
    if worker.lost_at and awaited:
        remove = f"skyweb pool remove {worker.pool} {worker}" + " --discard-unsaved" * bool(jobs[Work.UNSAVED])
        line += f" It is lost, and may still be working. Bring it back, or give up on it with `{remove}`."
    return line


def _job_list(job_ids: set[int | None]) -> str:
    named = sorted(filter(None, job_ids))
    parts = [f"job{'s' * (len(named) > 1)} {listed(named, MAX_JOBS_NAMED)}"] if named else []
    return " and ".join(parts + ["another workspace's job"] * (None in job_ids))
