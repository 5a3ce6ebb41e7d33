"""Creates and removes the workers of job pools, so that each has exactly as many as its tasks need now.

A job pool has a version for each task that runs in it, numbered stage + 1. The pool is brought down when its jobs end.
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
# A job fails once its workers have failed this many times in a row for each node, if the last failure was a machine
# that was created but whose agent never joined, or lacked an ability that the job needs.
MAX_JOIN_FAILURES = 5
DEADLOCK_TIMEOUT = timedelta(minutes=2)
# A rented machine is released after IDLE_MINUTES without work, and is requested again RENT_AGAIN_AFTER later.
IDLE_MINUTES, RENT_AGAIN_AFTER = 10, timedelta(minutes=30)


def resize_job_pools(pass_state: PassState) -> None:
    pools = [pool for pool in pass_state.pools.values() if pool.job_id and not pool.down_requested_at]
    if not pools:
        return
    tasks: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for pool_id, stage, started in queries.started_task_counts([pool.id for pool in pools]):
        tasks[pool_id][stage] += started
    live = defaultdict(list)
    for worker in pass_state.workers.values():
        is_drained_alone = worker.drained_at and not pass_state.drains.closes(worker.pool_id)
        unusable = worker.set_aside_until or worker.broken or is_drained_alone
        # No other job can use a job pool's worker, so replace one that is unusable instead of waiting.
        if pass_state.pools[worker.pool_id].job_id and (
            unusable or (workers.is_stranded(worker, pass_state) and not workers.is_awaited(worker))
        ):
            worker.removal_requested_at = worker.removal_requested_at or pass_state.now
        if worker.state not in (State.STOPPING, State.GONE) and not worker.removal_requested_at:
            live[worker.pool_id].append(worker)
    with_callbacks = queries.pools_with_pending_callbacks()
    stuck = [worker for pool in pools for worker in live[pool.id] if _is_stuck(worker, live[pool.id], pass_state)]
    for pool in pools:
        for shape in pass_state.waiting_shapes[pool.id]:
            queued = queue.count_awaiting_workers(shape, pass_state, pool.max_workers)
            tasks[pool.id].update({stage_of(part.alternatives[0].requires): queued for part in shape.request.parts})
        _release_idle_rented(live[pool.id], pass_state)
        _resize(pool, +tasks[pool.id], live[pool.id], pool.id in with_callbacks, pass_state)
    unused = [pool.id for pool in pools if not +tasks[pool.id] and not live[pool.id]]
    for pool_id in queries.finished_job_pools(unused):
        pass_state.pools[pool_id].down_requested_at, pass_state.run_again = pass_state.now, True
    _break_deadlock(stuck, live, pass_state)


def _resize(
    pool: Pool, tasks: Counter[int], live: list[Worker], has_pending_callback: bool, pass_state: PassState
) -> None:
    """Creates and removes one job pool's workers, so that each stage has as many as its tasks need.

    `tasks` counts, by stage, the tasks that need workers. `live` has the workers that are not being removed.
    """
    stages = defaultdict(list)
    for worker in live:
        stages[pass_state.version(worker.version_id or 0).number - 1].append(worker)
    for stage in sorted(stages.keys() | tasks.keys()):
        stage_workers = stages[stage]
        version = pass_state.version(
            stage_workers[0].version_id or 0 if stage_workers else pool.versions.get(number=stage + 1).id
        )
        nodes = version.spec.tasks[0].num_nodes
        wanted = nodes * min(tasks[stage], max(1, pool.max_workers // nodes))
        members = [worker for worker in stage_workers if worker.state != State.FAILED]
        failed = [worker for worker in stage_workers if worker.state == State.FAILED]
        backing_off = sizing.still_backing_off(failed, pass_state.now)
        is_short = sum(worker.state == State.READY for worker in members) < wanted
        surplus = sizing.failed_to_remove(failed, backing_off, is_short, keep_latest=1)
        # Keep the ready workers while a callback still needs one to run on.
        idle = [worker for worker in members if not (has_pending_callback and worker.state == State.READY)]
        if len(members) > wanted:
            idle = [worker for worker in idle if workers.is_idle(worker, pass_state)]
            idle.sort(key=lambda worker: (pass_state.is_kept(worker), bool(worker.token_digest), -worker.id))
            surplus += idle[: len(members) - wanted]
        if is_short and failed and _should_give_up(failed[-1], version, pass_state):
            _fail_queued_jobs(pool, stage, failed[-1].failure, pass_state)
        elif not pass_state.drains.closes(pool.id):
            for _ in range(wanted - len(members) - len(backing_off)):
                workers.create(pool, version, pass_state)
                pass_state.run_again = True
        for worker in surplus:
            workers.remove(worker, pass_state)


def _should_give_up(failed: Worker, version: PoolVersion, pass_state: PassState) -> bool:
    """Whether to stop requesting machines for a task, now that the worker `failed` has failed.

    True if its error is fatal and there is nowhere else to rent from, or if too many machines in a row were useless.
    """
    if failed.effective_fault == Worker.Fault.FATAL:
        return not usable_sources(failed)
    never_joined = failed.made_at and not (failed.joined_at or failed.queued or failed.effective_fault)
    is_useless = never_joined or workers.missing_abilities(failed, pass_state)
    return bool(is_useless) and version.failures >= MAX_JOIN_FAILURES * version.spec.tasks[0].num_nodes


def _fail_queued_jobs(pool: Pool, stage: int, why: str, pass_state: PassState) -> None:
    is_group = pool.versions.get(number=stage + 1).spec.kind == "group"
    # A group's first task is queued on behalf of all its members.
    queued = pool.tasks.filter(state=TaskState.QUEUED, stage__in=[stage, 0] if is_group else [stage])
    jobs = Job.objects.filter(id__in=queued.values("job_id"))
    if request_cancel(jobs, EndReason.NO_MACHINE, f"No machine could be created for the job: {why}", pass_state.now):
        pass_state.run_again = True


def _release_idle_rented(live: list[Worker], pass_state: PassState) -> None:
    """Releases a job pool's idle rented machines once any of them has been idle for IDLE_MINUTES.

    This happens when a multi-node task cannot get its other nodes. The idle workers and those that still lack a machine
    are marked as failed with the same retry time, so that all are requested again together.
    """
    since = pass_state.now - timedelta(minutes=IDLE_MINUTES)
    rented = [worker for worker in live if worker.hourly_cost]
    if any(
        worker.state == State.STARTING or (worker.state == State.PROVISIONING and worker.made_at) for worker in rented
    ):
        return
    idle = [worker for worker in rented if worker.state == State.READY and workers.is_idle(worker, pass_state)]
    idle = [worker for worker in idle if not pass_state.is_kept(worker)]
    old = (worker for worker in idle if worker.joined_at and worker.joined_at < since)
    if all(worker.allocations.filter(ended_at__gt=since).exists() for worker in old):
        return
    missing = [worker for worker in live if worker.state == State.FAILED or worker.waits_for_place]
    for worker in (*idle, *missing):
        worker.failure = worker.failure or worker.machine_error
        worker.state, worker.retry_at, pass_state.run_again = State.FAILED, pass_state.now + RENT_AGAIN_AFTER, True
    for worker in idle:
        until = f"{worker.retry_at:%Y-%m-%d %H:%M} UTC"
        worker.failure = f"It stood idle for {IDLE_MINUTES} min, so it is released until {until}."
        pass_state.add_worker_event(worker, f"Worker {worker}: {worker.failure}")


def _is_stuck(worker: Worker, pool_workers: list[Worker], pass_state: PassState) -> bool:
    """Whether the worker joined at least DEADLOCK_TIMEOUT ago, and its idle job pool still waits for a machine."""
    if worker.state != State.READY or not worker.joined_at or pass_state.now < worker.joined_at + DEADLOCK_TIMEOUT:
        return False
    if any(pass_state.rooms[other.id].occupants for other in pool_workers):
        return False
    return any(other.state == State.PROVISIONING and (other.queued or other.waits_for_place) for other in pool_workers)


def _break_deadlock(stuck: list[Worker], live: dict[int, list[Worker]], pass_state: PassState) -> None:
    """When two jobs each hold some of an infra's machines and wait for the rest, releases the later job's machines."""
    first_pool_on: dict[str, int] = {}
    for worker in sorted(stuck, key=lambda worker: worker.pool_id):
        if first_pool_on.setdefault(worker.infra, worker.pool_id) != worker.pool_id:
            for other in live.pop(worker.pool_id, []):
                other.removal_requested_at = pass_state.now
                pass_state.add_worker_event(
                    other, f"Worker {other} is released, so that an earlier job can get all its nodes."
                )
