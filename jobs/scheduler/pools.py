"""Decides each pool's size, and finishes removing the pools that were brought down."""

from dataclasses import replace

from jobs.actions.cancel import request_cancel
from jobs.models import Job
from jobs.models.queries import unfinished_tasks
from jobs.scheduler import callbacks, drains, job_pools, queries, queue, rollout
from jobs.scheduler.running import RunningTasks
from jobs.scheduler.state import PassState
from jobs.states import EndReason
from pools.capacity import SLACK
from pools.models import Pool, PoolEvent, PoolVersion
from pools.provisioning import sizing
from pools.workers.rooms import worker_sizes
from skyweb.base.wording import count

MAX_BACKLOG = 10_000  # Autoscaling counts at most this many queued tasks of each shape.


def cancel_jobs_in_removed_pools(pass_state: PassState) -> None:
    for pool in pass_state.pools.values():
        if pool.down_requested_at:
            jobs = Job.objects.filter(id__in=unfinished_tasks(pool.id).values("job_id"))
            request_cancel(jobs, EndReason.POOL_REMOVED, f"Pool {pool} was brought down.", pass_state.now)


def update(pass_state: PassState) -> None:
    """Creates, replaces and removes workers to match each pool's size and version."""
    for pool in pass_state.pools.values():
        if pool.down_requested_at:
            _finish_removal(pool, pass_state)
        elif pool.version_id:
            rollout.update(pool, pass_state)


def autoscale(running_tasks: RunningTasks, pass_state: PassState) -> None:
    """Sets each autoscaling pool's size from its queue, for the next pass to act on, and resizes the job pools."""
    for pool in pass_state.pools.values():
        if pool.version_id and queue.autoscales(pool) and not drains.keeps_size(pool, pass_state):
            _scale(pool, pass_state.version(pool.version_id), running_tasks, pass_state)
    job_pools.resize_job_pools(pass_state)


def _finish_removal(pool: Pool, pass_state: PassState) -> None:
    if not pass_state.workers_of(pool.id) and not unfinished_tasks(pool.id).exists():
        pool.removed_at = pass_state.now
        callbacks.drop_pending(pool.id)
        pass_state.add(PoolEvent(pool=pool, at=pass_state.now, message="The pool is down."))


def _scale(pool: Pool, version: PoolVersion, running_tasks: RunningTasks, pass_state: PassState) -> None:
    assert version.spec.pool
    limits = replace(version.spec.pool, min_workers=pool.min_workers, max_workers=pool.max_workers)
    by_user = pass_state.has_one_user_workers and any(one.one_user_at_a_time for one in pass_state.workers_of(pool.id))
    backlog = [
        sizing.Backlog(
            part.alternatives,
            part.nodes,
            queue.count_awaiting_workers(shape, pass_state, MAX_BACKLOG),
            shape.request.owner if by_user else 0,
        )
        for shape in pass_state.waiting_shapes[pool.id]
        for part in shape.request.parts
    ]
    backlog = [tasks for tasks in backlog if tasks.tasks]
    busy = queue.busy_workers(pool, pass_state) + (_count_unusable(pool, pass_state) if backlog else 0)
    wanted = sizing.wanted_size(limits, pool.size, busy, backlog, worker_sizes(pool) if backlog else [])
    # `wanted_since` is when the pool became too small or too large, and the scaling delay counts from it. It is cleared
    # when the size is right, and restarts when the pool goes from too small to too large, or the reverse.
    if wanted == pool.size or (wanted > pool.size) != (pool.wanted_size > pool.size) or not pool.wanted_since:
        pool.wanted_since = None if wanted == pool.size else pass_state.now
    pool.wanted_size = wanted
    wanted_for = (pass_state.now - (pool.wanted_since or pass_state.now)).total_seconds()
    size = sizing.size_after_delay(limits, pool.size, wanted, wanted_for)
    if wanted < size and any(pass_state.allowances.values()):
        size = max(wanted, size - _count_over_caps(pool, running_tasks, pass_state))
    if size != pool.size:
        pass_state.add(
            PoolEvent(pool=pool, at=pass_state.now, message=f"Scaling from {pool.size} to {count(size, 'worker')}.")
        )
        pool.size, pool.wanted_since, pass_state.run_again = size, None, True


def _count_unusable(pool: Pool, pass_state: PassState) -> int:
    """Counts the idle workers that the waiting tasks may not use. The pool needs as many more."""
    return sum(
        worker.broken or worker.id in pass_state.suspected_workers or drains.is_closing(worker, pass_state)
        for worker in pass_state.workers_of(pool.id)
        # A drained worker is left out of the pool's size already.
        if worker.infra and not worker.drained_at and not pass_state.rooms[worker.id].occupants
    )


def _count_over_caps(pool: Pool, running_tasks: RunningTasks, pass_state: PassState) -> int:
    """Counts the idle workers that should be removed without waiting for the downscale delay.

    An idle worker counts against the caps of the payer whose job last ran on it. If that payer is getting new workers,
    keeping the idle worker too could exceed a cap.
    """
    idle = [
        worker.id
        for worker in pass_state.workers_of(pool.id)
        if worker.infra and not pass_state.rooms[worker.id].occupants
    ]
    over = 0
    for worker_id, payer in queries.last_payers(idle).items():
        accounts = [account for account in running_tasks.limits.accounts(payer) if account.awaits_workers]
        gpus = len(pass_state.rooms[worker_id].gpus)
        if any(gpus > account.gpus_left + SLACK or len(account.jobs) >= account.max_jobs for account in accounts):
            over += 1
            continue
        for account in accounts:
            account.gpus += gpus
            account.jobs.add(-worker_id)  # Count the worker against `max_jobs`. No real job has a negative id.
    return over
