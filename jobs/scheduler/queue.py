"""Runs the planner for each pool that has queued tasks, and carries out each plan's starts and evictions."""

import math
from functools import cache, partial

from jobs.models import Job, Shape
from jobs.planner.fairness import ShapeQueue
from jobs.planner.growth import Growth
from jobs.planner.placement import shares_of
from jobs.planner.planning import Plan, make_plan
from jobs.planner.snapshot import PoolSnapshot
from jobs.scheduler import lifecycle, owners, prefetch, queries, turns, warmth
from jobs.scheduler.exclusions.maintenance import credit_time_used, remove_blocked_shapes
from jobs.scheduler.exclusions.pool import PoolExclusions
from jobs.scheduler.exclusions.suspects import SuspectExclusions
from jobs.scheduler.no_worker import NoWorkerReason
from jobs.scheduler.running import RunningTasks, history_of, mix_of, record_usage
from jobs.scheduler.state import BATCH_SIZE, PassState
from jobs.states import EndReason
from pools.models import DEFAULT_POOL, Pool, Worker
from pools.workers.rooms import worker_sizes
from skyweb.protocol import Want

MAX_NOTES = 3  # A wait reason names at most this many causes for which workers are excluded.


def start_what_fits(running_tasks: RunningTasks, pass_state: PassState) -> None:
    record_usage(pass_state)
    credit_time_used(pass_state)
    shapes = pass_state.waiting_shapes
    for shape in queries.waiting_shapes():
        shapes[shape.pool_id].append(pass_state.changes.track(shape))
    for shape, reason in remove_forbidden_shapes(running_tasks, pass_state) + remove_blocked_shapes(pass_state):
        shape.wait_reason = reason if next(queries.queued_tasks(shape.id), None) else ""
        if shape.wait_reason == owners.DELETED:
            owners.cancel_queued(shape, pass_state)
    pools = list(pass_state.pools.values())
    # Caps apply across pools, so the pool that is planned first gets what is left of a cap. Plan the pools in the order
    # of their first queued tasks.
    if len(shapes) > 1 and running_tasks.limits.has_caps:
        growing = {worker.pool_id for worker in pass_state.starting_workers if _grows(pass_state.pools[worker.pool_id])}
        pools.sort(key=lambda pool: _planning_order(shapes[pool.id], pool.id in growing))
    for pool in pools:
        holds = turns.hold_for_other_pools(pool, pass_state) if shapes[pool.id] else []
        _run_plan(pool, shapes[pool.id], running_tasks, pass_state)
        if holds:
            turns.release(holds, pool, pass_state)


def _run_plan(pool: Pool, shapes: list[Shape], running_tasks: RunningTasks, pass_state: PassState) -> None:
    exclusions = PoolExclusions(pool, pass_state)
    plan = _plan(exclusions, shapes, running_tasks, pass_state) if shapes else Plan()
    pool.turns = {str(job_id): at for job_id, at in plan.promotions.items()}
    for worker in pass_state.workers_of(pool.id):
        worker.held_for = plan.reserved.get(worker.id)
    _evict(plan, pool, pass_state)
    _start(plan, shapes, exclusions.suspects, pass_state)
    one_shape_waits = len(shapes) == 1 and shapes[0].id in plan.wait_reasons
    if one_shape_waits and not running_tasks.limits.has_caps:
        prefetch.prefetch_jobs(pool, shapes[0], pass_state)
    exclusions.suspects.separate_arrays()


def remove_forbidden_shapes(running_tasks: RunningTasks, pass_state: PassState) -> list[tuple[Shape, str]]:
    """Removes from `waiting_shapes` the shapes whose owner may not start them, and returns each with the reason.

    No capacity is then reserved or rented for those shapes.
    """
    removed = []
    for pool_id in pass_state.waiting_shapes.keys() & pass_state.pools.keys():
        for shape in list(pass_state.waiting_shapes[pool_id]):
            status = running_tasks.limits.statuses[shape.request.payer]
            if reason := owners.check_owner(shape, status, pass_state.pools[pool_id]):
                pass_state.waiting_shapes[pool_id].remove(shape)
                removed.append((shape, reason))
    return removed


def count_awaiting_workers(shape: Shape, pass_state: PassState, limit: int) -> int:
    """Counts the shape's queued tasks that the pool may add workers for.

    Call it after `start_what_fits`, which sets the allowances that limit the count.
    """
    limit = min(limit, pass_state.allowances.get(shape.id, limit))
    return queries.count_queued(shape.id, limit)


def autoscales(pool: Pool) -> bool:
    return bool(pool.version_id and pool.infra and pool.min_workers < pool.max_workers and not pool.down_requested_at)


def busy_workers(pool: Pool, pass_state: PassState) -> int:
    """Counts the pool's provisioned workers that are running a job."""
    provisioned = [worker for worker in pass_state.workers_of(pool.id) if worker.infra and not worker.lost_at]
    return sum(
        bool(pass_state.rooms[worker.id].occupants) for worker in provisioned if worker.state == Worker.State.READY
    )


def snapshot_of(pool: Pool, running_tasks: RunningTasks, pass_state: PassState) -> PoolSnapshot:
    workers = pass_state.workers_of(pool.id)
    return PoolSnapshot(
        pool.name,
        [pass_state.rooms[worker.id] for worker in workers if pass_state.takes_jobs(worker)],
        pass_state.now.timestamp(),
        preempts=pool.preemption,
        history=history_of(pool, pass_state),
        promotions={int(job_id): at for job_id, at in pool.turns.items()},
        reserved={worker.id: worker.held_for for worker in workers if worker.held_for},
        running=lambda: running_tasks.by_pool[pool.id],
        running_grouped=lambda: running_tasks.grouped[pool.id],
        callbacks=lambda: pass_state.callback_holds,
        mix=partial(mix_of, pool),
        warm_workers=cache(partial(warmth.warm_workers, pass_state.now)),
        growth=partial(_growth_of, pool, running_tasks, pass_state),
        accounts=running_tasks.limits.accounts,
        job_label=cache(partial(_job_label, pool)),
    )


def queues_of(shapes: list[Shape]) -> list[ShapeQueue]:
    return [ShapeQueue(shape.id, shape.request, queries.queued_tasks(shape.id)) for shape in shapes]


def _plan(exclusions: PoolExclusions, shapes: list[Shape], running_tasks: RunningTasks, pass_state: PassState) -> Plan:
    pool = exclusions.pool
    excluded = {shape.id: exclusions.apply(shape) for shape in shapes}
    plan = make_plan(snapshot_of(pool, running_tasks, pass_state), queues_of(shapes), BATCH_SIZE)
    no_worker = NoWorkerReason(pool, pass_state)
    for shape in shapes:
        if (reason := plan.wait_reasons.get(shape.id)) is None:
            shape.wait_reason = ""
        else:
            notes = (exclusion.note for exclusion in excluded[shape.id][:MAX_NOTES])
            shape.wait_reason = " ".join([reason or no_worker.explain(shape.request), *notes])
    pass_state.allowances |= plan.allowances
    pass_state.run_again |= len(plan.starts) == BATCH_SIZE or bool(plan.evictions)
    return plan


def _planning_order(shapes: list[Shape], is_growing: bool) -> tuple[float, ...]:
    """Returns a pool's sort key, from the priority and age of its first queued task.

    Within a priority, a pool whose new workers are starting goes first. Otherwise another pool could use up a cap that
    the two share, and the new workers would be paid for and not used.
    """
    heads = filter(None, (next(queries.queued_tasks(shape.id), None) for shape in shapes))
    return min(((-head.priority, not is_growing, head.job_id) for head in heads), default=(math.inf,))


def _grows(pool: Pool) -> bool:
    return bool(pool.job_id) or autoscales(pool)


def _growth_of(pool: Pool, running_tasks: RunningTasks, pass_state: PassState) -> Growth | None:
    if not _grows(pool):
        return None
    if pool.job_id:
        busy = sum({task.job_id: len(task.shares) for task in running_tasks.by_pool[pool.id]}.values())
        return Growth(pool.max_workers, pool.max_workers - busy, is_job_pool=True)
    return Growth(pool.max_workers, pool.max_workers - busy_workers(pool, pass_state), worker_sizes(pool))


def _job_label(pool: Pool, job_id: int) -> str:
    """Returns "job ID" for a wait reason or an event.

    A private workspace's job in the pool `default` is "another job", because every workspace sees that pool's reasons.
    """
    is_hidden = pool.name == DEFAULT_POOL and Job.objects.filter(id=job_id, workspace__private=True).exists()
    return "another job" if is_hidden else f"job {job_id}"


def _evict(plan: Plan, pool: Pool, pass_state: PassState) -> None:
    pass_state.load({victim.job_id for victim, _ in plan.evictions})
    for victim, for_job in plan.evictions:
        job = pass_state.jobs[victim.job_id]
        task = job.tasks[victim.stage]
        assert task.attempt
        task.attempt.interruption = EndReason.EVICTED
        for node in task.nodes:
            pass_state.set_desired(node, Want.STOP)
        label = _job_label(pool, for_job)
        pass_state.add_event(job, task, f"Preempted for {label}, which has a higher priority; stopping the attempt.")


def _start(plan: Plan, shapes: list[Shape], suspects: SuspectExclusions, pass_state: PassState) -> None:
    pass_state.load({queued.job_id for queued, _ in plan.starts})
    jobs = [pass_state.jobs[queued.job_id] for queued, _ in plan.starts]
    pass_state.suspicions.load({job.row.array_number for job in jobs if job.is_member})
    suspects.planned_workers = {worker_id for _, parts in plan.starts for worker_id, _ in shares_of(parts)}
    shapes_by_id, starts = {shape.id: shape for shape in shapes}, []
    for job, (queued, parts) in zip(jobs, plan.starts, strict=True):
        shape, worker_id = shapes_by_id[job.tasks[queued.stage].row.shape_id], parts[0][0].room.worker_id
        if not job.is_member or suspects.admits(job, queued.stage, shape, worker_id):
            starts += [(job, job.tasks[queued.stage + index], placements) for index, placements in enumerate(parts)]
    lifecycle.start(starts, pass_state)
