"""Creates, replaces and removes a pool's workers, to match its size and version."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from jobs.scheduler import queries, workers
from jobs.scheduler.state import PassState
from pools.access import is_real_home_forbidden
from pools.models import LOCAL, Pool, PoolEvent, PoolVersion, Worker
from pools.provisioning import sizing
from pools.secrets import are_withdrawn

State = Worker.State
# While a new version's first worker takes longer than this, missing old workers are made again for the jobs that may
# use them.
SLOW_START = timedelta(minutes=10)
FAILED_WORKERS_KEPT = 3


def update(pool: Pool, pass_state: PassState) -> None:
    assert pool.version_id
    version, members = pass_state.version(pool.version_id), pass_state.workers_of(pool.id)
    pool.size = max(pool.min_workers, min(pool.size, pool.max_workers))
    _update_hand_joined(pool, version, pass_state)
    if pool.infra:
        _update_provisioned(pool, version, pass_state)
    for worker in members:
        workers.withdraw_real_home(worker, pass_state)


def serves(version_id: int | None, min_version: int, pass_state: PassState) -> bool:
    """Whether an old version's workers may take a request. None stands for the time before the pool's first file."""
    up_to = pass_state.version(version_id).serves_up_to if version_id else 0
    return up_to is not None and min_version <= up_to


def _update_provisioned(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    """Creates, retires and removes the pool's provisioned workers, as `sizing.plan_moves` decides."""
    provisioned = [
        worker for worker in pass_state.workers_of(pool.id) if worker.infra and not worker.removal_requested_at
    ]
    failed = [worker for worker in provisioned if worker.state == State.FAILED]
    members = [worker for worker in provisioned if worker.state not in (State.FAILED, State.STOPPING)]
    members = [worker for worker in members if not workers.is_stranded(worker, pass_state)]
    backing_off = sizing.still_backing_off(failed, pass_state.now)
    serving_id = pool.serving_version_id
    if serving_id and serving_id != version.id:
        serving = pass_state.version(serving_id)
        if are_withdrawn(serving) or any(
            workers.is_setup_forbidden(worker, serving) or is_real_home_forbidden(worker, serving) for worker in failed
        ):
            serving_id = None  # The old version cannot be set up any more, so there is no fallback.
    # Ignore the retry delays of workers that failed on other versions than the newest or the serving one, so that they
    # do not delay the update.
    backing_off = [worker for worker in backing_off if worker.version_id in (version.id, serving_id)]
    blue_green = version.mode == PoolVersion.Mode.BLUE_GREEN
    old = [worker for worker in members if worker.version_id != version.id]
    new = [worker for worker in members if worker.version_id == version.id]
    ready = [worker for worker in new if worker.state == State.READY]
    # No working worker is given up for a version that fails.
    blocked = 0 if version.failures else _count_blocked(new, old)
    is_slow = not ready and any(pass_state.now > worker.created_at + SLOW_START for worker in new)
    failing = version.failures > 0 or (is_slow and (blue_green or _wanted_versions(pool, pass_state)(serving_id)))
    change = sizing.Update(version.id, serving_id, blue_green, failing, len(backing_off), blocked)
    taken = {place for worker in ready for place in _places_of(worker)} if old else set()
    may_shrink = len(members) > pool.size
    described = [_member(worker, may_shrink, pass_state) for worker in new]
    described += [_old_member(worker, may_shrink, taken, pass_state) for worker in old]
    moves = sizing.plan_moves(described, pool.size, change)
    if moves.proven:
        _promote(pool, version, pass_state)
    for worker in members:
        worker.retiring = worker.id in moves.retire
        # A worker that is kept for an output stays a member if it is up to date, because the pool may grow again.
        stays = worker.retiring and worker.version_id == version.id and pass_state.is_kept(worker)
        if worker.id in moves.remove and not stays and workers.is_idle(worker, pass_state):
            workers.remove(worker, pass_state)
    for version_id in moves.create:
        workers.create(pool, pass_state.version(version_id), pass_state)
    for worker in sizing.failed_to_remove(failed, backing_off, len(ready) < pool.size, FAILED_WORKERS_KEPT):
        workers.remove(worker, pass_state)


def _member(worker: Worker, may_shrink: bool, pass_state: PassState) -> sizing.Member:
    is_idle = not pass_state.rooms[worker.id].occupants
    is_kept = may_shrink and pass_state.is_kept(worker)
    return sizing.Member(worker.id, worker.version_id or 0, worker.state == State.READY, is_idle, is_kept)


def _old_member(worker: Worker, may_shrink: bool, taken: set[object], pass_state: PassState) -> sizing.Member:
    return replace(
        _member(worker, may_shrink, pass_state),
        retiring=worker.retiring,
        usable=pass_state.takes_jobs(worker),
        displaced=not taken.isdisjoint(_places_of(worker)),
        abandoned=_is_abandoned(worker, pass_state),
    )


def _places_of(worker: Worker) -> list[object]:
    """What the worker can share with a worker of another version: its SSH host, or its GPUs on the server's machine."""
    if worker.offer:
        return []
    return [gpu["index"] for gpu in worker.gpus] if worker.infra == LOCAL else [(worker.infra, worker.host)]


def _count_blocked(new: list[Worker], old: list[Worker]) -> int:
    """Counts the new workers that wait for an infra's limit, on which old workers hold places."""
    held = {worker.infra for worker in old if worker.machine_state}
    # A pass does not load `full_infra`, so reading it costs a query.
    waiting = (worker for worker in new if held and worker.waiting_for == Worker.WaitingFor.LIMIT)
    return sum(not held.isdisjoint(worker.full_infra) for worker in waiting)


def _is_abandoned(worker: Worker, pass_state: PassState) -> bool:
    return worker.version_id is not None and pass_state.version(worker.version_id).is_abandoned


def _update_hand_joined(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    """Moves the workers that joined by hand to `version`. They cannot be replaced, so each reruns setup when idle.

    One worker tries a new version first. If that fails, the workers go back to the pool's `serving_version`, the latest
    that is known to work.
    """
    joined = [worker for worker in pass_state.workers_of(pool.id) if not worker.infra and not worker.lost_at]
    joined = [worker for worker in joined if not worker.drained_at]  # No setup starts on a drained worker.
    if not pool.infra and any(worker.state == State.READY and worker.version_id == version.id for worker in joined):
        _promote(pool, version, pass_state)
    target_id = (version.failures and pool.serving_version_id) or version.id
    outdated = []
    for worker in joined:
        if worker.version_id != target_id:
            outdated.append(worker)
            continue
        worker.retiring = False
        if worker.connected and worker.state == State.FAILED and worker.retry_at and worker.retry_at <= pass_state.now:
            workers.start_setup(worker, target_id, pass_state)
    if outdated:
        states = [worker.state for worker in joined if worker.version_id == target_id]
        _update_in_place(pool, outdated, target_id, states, pass_state)


def _update_in_place(
    pool: Pool, outdated: list[Worker], target_id: int, states: list[str], pass_state: PassState
) -> None:
    """Retires a few of the outdated workers, and starts their setups once they are idle.

    `states` are those of the workers that have the target version already.
    """
    is_proven = pool.serving_version_id == target_id
    at_once = sizing.in_place_at_once(len(outdated) + len(states)) if is_proven else 1
    free_turns = at_once - states.count(State.STARTING)
    # One failure may be the machine's own, and must not stop the update. More of them slow it, and then stop it.
    failed = max(0, states.count(State.FAILED) - 1)
    is_wanted = _wanted_versions(pool, pass_state)

    def has_work(worker: Worker) -> bool:
        return worker.state == State.READY and not _is_abandoned(worker, pass_state) and is_wanted(worker.version_id)

    def order(worker: Worker) -> tuple[bool, bool, bool, int]:
        occupants = pass_state.rooms[worker.id].occupants
        return occupants > 0, has_work(worker), not worker.retiring, occupants

    for worker in sorted(outdated, key=order):
        # Updating a worker that has nothing to run costs no throughput, so only an untested version limits that.
        is_spare = not has_work(worker) and not pass_state.rooms[worker.id].occupants
        is_due = (is_proven or free_turns > 0) if is_spare else free_turns > failed
        is_abandoned = _is_abandoned(worker, pass_state)
        worker.retiring = is_abandoned or (is_due and worker.connected)
        if worker.retiring and worker.connected:
            free_turns -= 1
            if workers.is_idle(worker, pass_state):
                worker.retiring = False
                workers.start_setup(worker, target_id, pass_state)


def _wanted_versions(pool: Pool, pass_state: PassState) -> Callable[[int | None], bool]:
    """Returns a function that tells whether any queued task may use the workers of an old version."""
    launched_at = [shape.request.min_version for shape in queries.waiting_shapes() if shape.pool_id == pool.id]
    if not launched_at or pass_state.version(pool.version_id or 0).failures:
        return lambda _: bool(launched_at)
    return partial(serves, min_version=min(launched_at), pass_state=pass_state)


def _promote(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    if pool.serving_version_id != version.id:
        pool.serving_version_id = version.id
        pass_state.add(PoolEvent(pool=pool, at=pass_state.now, message=f"Version {version.number} is serving."))
