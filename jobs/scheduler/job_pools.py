"""Gives the jobs that have machines of their own exactly as many as their tasks need now.

Such a pool has one version for each task of the file, numbered from 1, and ends with its jobs.
"""

from collections import Counter, defaultdict
from datetime import timedelta

from jobs.actions.cancel import request_cancel
from jobs.models import Job
from jobs.scheduler import queries, queue, workers
from jobs.scheduler.state import PassState
from jobs.states import EndReason, TaskState
from pools.models import Pool, PoolVersion, Worker
from pools.provisioning import sizing
from pools.provisioning.failover import usable_sources
from pools.workers.abilities import stage_of

State = Worker.State
MOST_WASTED = 5  # Failures in a row, after which a machine that was paid for and never joined ends the job.
HOLD_FOR = timedelta(minutes=2)
IDLE_MINUTES, REST_FOR = 10, timedelta(minutes=30)  # For a rented machine whose job cannot start.


def resize_job_pools(pass_state: PassState) -> None:
    pools = [pool for pool in pass_state.pools.values() if pool.job_id and not pool.down_requested_at]
    if not pools:
        return
    tasks: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for pool_id, stage, started in queries.started_task_counts([pool.id for pool in pools]):
        tasks[pool_id][stage] += started
    live = defaultdict(list)
    for worker in pass_state.workers.values():
        unusable = worker.set_aside_until or worker.drained_at
        if unusable and pass_state.pools[worker.pool_id].job_id:  # No other job will have a use for it.
            worker.removal_requested_at = worker.removal_requested_at or pass_state.now
        if worker.state not in (State.STOPPING, State.GONE) and not worker.removal_requested_at:
            live[worker.pool_id].append(worker)
    owed = queries.pools_with_pending_callbacks()
    stuck = [worker for pool in pools for worker in live[pool.id] if _is_stuck(worker, live[pool.id], pass_state)]
    for pool in pools:
        for shape in pass_state.waiting_shapes[pool.id]:
            queued = queue.may_start(shape, pass_state, pool.max_workers)
            tasks[pool.id].update({stage_of(part.alternatives[0].requires): queued for part in shape.request.parts})
        _release_idle_rented(live[pool.id], pass_state)
        _resize(pool, +tasks[pool.id], live[pool.id], pool.id in owed, pass_state)
    resting = [pool.id for pool in pools if not +tasks[pool.id] and not live[pool.id]]
    for pool_id in queries.finished_job_pools(resting):
        pass_state.pools[pool_id].down_requested_at, pass_state.run_again = pass_state.now, True
    _break_deadlock(stuck, live, pass_state)


def _resize(pool: Pool, tasks: Counter[int], live: list[Worker], owes_callback: bool, pass_state: PassState) -> None:
    stages = defaultdict(list)
    for worker in live:
        stages[pass_state.version(worker.version_id or 0).number - 1].append(worker)
    for stage in sorted(stages.keys() | tasks.keys()):
        made = stages[stage]
        version = pass_state.version(made[0].version_id or 0 if made else pool.versions.get(number=stage + 1).id)
        nodes = version.spec.tasks[0].num_nodes
        wanted = nodes * min(tasks[stage], max(1, pool.max_workers // nodes))
        members = [worker for worker in made if worker.state != State.FAILED]
        failed = [worker for worker in made if worker.state == State.FAILED]
        backing_off = sizing.still_backing_off(failed, pass_state.now)
        short = sum(worker.state == State.READY for worker in members) < wanted
        spare = sizing.failed_to_remove(failed, backing_off, short, keep_latest=1)
        idle = [worker for worker in members if not (owes_callback and worker.state == State.READY)]
        if len(members) > wanted:
            idle = [one for one in idle if workers.is_idle(one, pass_state)]
            spare += sorted(idle, key=lambda one: (bool(one.token_digest), -one.id))[: len(members) - wanted]
        if short and failed and _is_hopeless(failed[-1], version):
            _give_up(pool, stage, failed[-1].failure, pass_state)
        else:
            for _ in range(wanted - len(members) - len(backing_off)):
                workers.make(pool, version, pass_state)
                pass_state.run_again = True
        for worker in spare:
            workers.remove(worker, pass_state)


def _is_hopeless(failed: Worker, version: PoolVersion) -> bool:
    if failed.effective_fault == Worker.Fault.FATAL:
        return not usable_sources(failed)
    wasted = failed.made_at and not (failed.joined_at or failed.queued or failed.effective_fault)
    return bool(wasted) and version.failures >= MOST_WASTED * version.spec.tasks[0].num_nodes


def _give_up(pool: Pool, stage: int, why: str, pass_state: PassState) -> None:
    """A group's first task is queued for all its members."""
    is_group = pool.versions.get(number=stage + 1).spec.kind == "group"
    queued = pool.tasks.filter(state=TaskState.QUEUED, stage__in=[stage, 0] if is_group else [stage])
    jobs = Job.objects.filter(id__in=queued.values("job_id"))
    if request_cancel(jobs, EndReason.NO_MACHINE, f"No machine could be made for it: {why}", pass_state.now):
        pass_state.run_again = True


def _release_idle_rented(live: list[Worker], pass_state: PassState) -> None:
    """Gives up rented machines that wait in vain, as for the rest of a gang. They are asked for again together."""
    since = pass_state.now - timedelta(minutes=IDLE_MINUTES)
    rented = [worker for worker in live if worker.hourly_cost]
    if any(one.state == State.STARTING or (one.state == State.PROVISIONING and one.made_at) for one in rented):
        return
    idle = [worker for worker in rented if worker.state == State.READY and workers.is_idle(worker, pass_state)]
    old = (worker for worker in idle if worker.joined_at and worker.joined_at < since)
    if all(worker.allocations.filter(ended_at__gt=since).exists() for worker in old):
        return
    missing = [one for one in live if one.state == State.FAILED or one.waits_for_place]
    for worker in (*idle, *missing):
        worker.failure = worker.failure or worker.machine_error
        worker.state, worker.retry_at, pass_state.run_again = State.FAILED, pass_state.now + REST_FOR, True
    for worker in idle:
        worker.failure = f"It stood idle for {IDLE_MINUTES} min, so it is given up until {worker.retry_at:%H:%M} UTC."
        pass_state.add_worker_event(worker, f"Worker {worker}: {worker.failure}")


def _is_stuck(worker: Worker, mates: list[Worker], pass_state: PassState) -> bool:
    """Whether it has long been idle for want of the rest of its gang or group."""
    if worker.state != State.READY or not worker.joined_at or pass_state.now < worker.joined_at + HOLD_FOR:
        return False
    if any(pass_state.rooms[mate.id].occupants for mate in mates):
        return False
    return any(mate.state == State.PROVISIONING and (mate.queued or mate.waits_for_place) for mate in mates)


def _break_deadlock(stuck: list[Worker], live: dict[int, list[Worker]], pass_state: PassState) -> None:
    """Two gangs may each hold part of what either needs. The later one gives up its part."""
    first: dict[str, int] = {}
    for worker in sorted(stuck, key=lambda worker: worker.pool_id):
        if first.setdefault(worker.infra, worker.pool_id) != worker.pool_id:
            for mate in live.pop(worker.pool_id, []):
                mate.removal_requested_at = pass_state.now
                pass_state.add_worker_event(
                    mate, f"Worker {mate} is given up, so that an earlier job can have all its nodes."
                )
