"""Feeds planning from the database, and carries out its plan."""

import math
from functools import cache, cached_property, partial

from jobs.models import Job, Shape
from jobs.planner.fairness import ShapeQueue
from jobs.planner.growth import Growth
from jobs.planner.packing import RoomIndex
from jobs.planner.placement import would_take
from jobs.planner.planning import Plan, make_plan
from jobs.planner.request import Request
from jobs.planner.snapshot import PoolSnapshot
from jobs.scheduler import lifecycle, owners, prefetch, queries
from jobs.scheduler.running import RunningTasks, charge_ended, history_of, mix_of
from jobs.scheduler.state import BATCH_SIZE, PassState
from jobs.states import EndReason
from pools.capacity import describe_rooms
from pools.models import DEFAULT_POOL, Pool, Worker
from pools.workers.rooms import worker_sizes
from skyweb.base.wording import listed
from skyweb.protocol import Want


def start_what_fits(running_tasks: RunningTasks, pass_state: PassState) -> None:
    charge_ended(pass_state)
    shapes = pass_state.waiting_shapes
    for shape in queries.waiting_shapes():
        shapes[shape.pool_id].append(pass_state.changes.track(shape))
    for shape, reason in take_out_barred(running_tasks, pass_state):
        shape.wait_reason = reason if next(queries.queued_tasks(shape.id), None) else ""
        if shape.wait_reason == owners.DELETED:
            owners.cancel_queued(shape, pass_state)
    pools = list(pass_state.pools.values())
    if (
        len(shapes) > 1 and running_tasks.limits.has_caps
    ):  # Caps span pools, and the first to be planned has first pick.
        growing = {worker.pool_id for worker in pass_state.starting_workers if _grows(pass_state.pools[worker.pool_id])}
        pools.sort(key=lambda pool: _first_of(shapes[pool.id], pool.id in growing))
    for pool in pools:
        plan = _plan(pool, shapes[pool.id], running_tasks, pass_state) if shapes[pool.id] else Plan()
        pool.turns = {str(job_id): at for job_id, at in plan.promotions.items()}
        for worker in pass_state.workers_of(pool.id):
            worker.held_for = plan.reserved.get(worker.id)
        _evict(plan, pool, pass_state)
        _carry_out(plan, pass_state)
        if (
            len(shapes[pool.id]) == 1
            and shapes[pool.id][0].id in plan.wait_reasons
            and not running_tasks.limits.has_caps
        ):
            prefetch.prefetch_jobs(pool, queries.queued_tasks(shapes[pool.id][0].id), pass_state)


def take_out_barred(running_tasks: RunningTasks, pass_state: PassState) -> list[tuple[Shape, str]]:
    """Those whose owner may not start them leave the waiting shapes, so that nothing is kept or rented for them."""
    barred = []
    for pool_id in pass_state.waiting_shapes.keys() & pass_state.pools.keys():
        for shape in list(pass_state.waiting_shapes[pool_id]):
            status = running_tasks.limits.statuses[shape.request.payer]
            if reason := owners.obstacle(shape, status, pass_state.pools[pool_id]):
                pass_state.waiting_shapes[pool_id].remove(shape)
                barred.append((shape, reason))
    return barred


def may_start(shape: Shape, pass_state: PassState, most: int) -> int:
    """How many of its tasks wait only for workers. Ask after `start_what_fits`."""
    most = min(most, pass_state.allowances.get(shape.id, most))
    return queries.count_queued(shape.id, most)


def autoscales(pool: Pool) -> bool:
    return bool(pool.version_id and pool.infra and pool.min_workers < pool.max_workers and not pool.down_requested_at)


def busy_workers(pool: Pool, pass_state: PassState) -> int:
    made = [worker for worker in pass_state.workers_of(pool.id) if worker.infra and not worker.lost_at]
    return sum(bool(pass_state.rooms[worker.id].occupants) for worker in made if worker.state == Worker.State.READY)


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
        mix=partial(mix_of, pool),
        growth=partial(_growth_of, pool, running_tasks, pass_state),
        accounts=running_tasks.limits.accounts,
        job_label=cache(partial(_name_in, pool)),
    )


def queues_of(shapes: list[Shape]) -> list[ShapeQueue]:
    return [ShapeQueue(shape.id, shape.request, queries.queued_tasks(shape.id)) for shape in shapes]


def _plan(pool: Pool, shapes: list[Shape], running_tasks: RunningTasks, pass_state: PassState) -> Plan:
    plan = make_plan(snapshot_of(pool, running_tasks, pass_state), queues_of(shapes), BATCH_SIZE)
    no_worker = NoWorkerReason(pool, pass_state)
    for shape in shapes:
        reason = plan.wait_reasons.get(shape.id)
        shape.wait_reason = "" if reason is None else reason or no_worker.explain(shape.request)
    pass_state.allowances |= plan.allowances
    pass_state.run_again |= len(plan.starts) == BATCH_SIZE or bool(plan.evictions)
    return plan


def _first_of(shapes: list[Shape], is_growing: bool) -> tuple[float, ...]:
    """A pool whose new workers are on their way goes before its equals, or they could be paid for in vain."""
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


def _name_in(pool: Pool, job_id: int) -> str:
    """All who wait in a pool read the same reasons, and the pool `default` serves every workspace."""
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
        rival = _name_in(pool, for_job)
        pass_state.add_event(job, task, f"Preempted for {rival}, which has a higher priority; stopping the attempt.")


def _carry_out(plan: Plan, pass_state: PassState) -> None:
    pass_state.load({waiting.job_id for waiting, _ in plan.starts})
    starts = []
    for waiting, parts in plan.starts:
        job = pass_state.jobs[waiting.job_id]
        starts += [(job, job.tasks[waiting.stage + index], placements) for index, placements in enumerate(parts)]
    lifecycle.start(starts, pass_state)


class NoWorkerReason:
    """Why a request would not fit even if the pool's usable workers were all idle. It reads them once for all."""

    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state
        self._offers = cache(self._describe)

    def explain(self, request: Request) -> str:
        pool = self.pool
        if not self._empty.rooms:
            how = "it has none yet" if pool.infra else f"it has none; `skyweb pool token {pool}` lets a machine join"
            return f"Waiting for a worker in pool {pool}: {how}."
        causes, is_size_unknown = self._unusable
        if is_size_unknown or would_take(request, self._empty):
            return f"Waiting for a worker in pool {pool} to be ready: {causes}."
        offers = self._offers(request.by_admin, tuple(request.requires))
        return f"Waiting for more or larger workers: it needs {request}, and pool {pool} offers {offers}."

    def _describe(self, by_admin: bool, requires: tuple[str, ...]) -> str:
        return describe_rooms([one for one in self._empty.rooms.values() if by_admin or not one.admins_only], requires)

    @cached_property
    def _empty(self) -> RoomIndex:
        return RoomIndex(
            self.pass_state.rooms[worker.id].emptied() for worker in self.pass_state.workers_of(self.pool.id)
        )

    @cached_property
    def _unusable(self) -> tuple[str, bool]:
        workers = [
            worker for worker in self.pass_state.workers_of(self.pool.id) if not self.pass_state.takes_jobs(worker)
        ]
        causes = (f"{worker} ({worker.condition[1].rstrip('.') or 'not answering'})" for worker in workers)
        return listed(causes, 3), any(not worker.token_digest for worker in workers)  # Joining shows a worker's size.
