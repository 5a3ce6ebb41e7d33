"""Creates, replaces and removes a pool's workers, to match its size and version."""

from datetime import timedelta

from jobs.scheduler import workers
from jobs.scheduler.state import PassState
from pools.access import is_real_home_forbidden
from pools.models import Pool, PoolEvent, PoolVersion, Worker
from pools.provisioning import sizing
from pools.secrets import are_withdrawn

State = Worker.State
# If a pool's new version has no ready worker after this long, it counts as failing, and the workers of the old version
# take jobs again.
ROLLOUT_TIMEOUT = timedelta(minutes=10)
FAILED_WORKERS_KEPT = 3


def update(pool: Pool, pass_state: PassState) -> None:
    assert pool.version_id
    version = pass_state.version(pool.version_id)
    slow = pool.serving_version_id != version.id and pass_state.now > version.created_at + ROLLOUT_TIMEOUT
    is_failing = version.failures > 0 or slow
    _update_hand_joined(pool, version, is_failing, pass_state)
    pool.size = max(pool.min_workers, min(pool.size, pool.max_workers))
    if pool.infra:
        _update_provisioned(pool, version, is_failing, pass_state)
    for worker in pass_state.workers_of(pool.id):
        workers.withdraw_real_home(worker, pass_state)


def _update_provisioned(pool: Pool, version: PoolVersion, is_failing: bool, pass_state: PassState) -> None:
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
    change = sizing.Update(version.id, serving_id, blue_green, is_failing, len(backing_off))
    may_shrink = len(members) > pool.size
    moves = sizing.plan_moves([_member(worker, may_shrink, pass_state) for worker in members], pool.size, change)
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
    ready = [worker for worker in members if worker.state == State.READY and worker.version_id == version.id]
    for worker in sizing.failed_to_remove(failed, backing_off, len(ready) < pool.size, FAILED_WORKERS_KEPT):
        workers.remove(worker, pass_state)


def _member(worker: Worker, may_shrink: bool, pass_state: PassState) -> sizing.Member:
    is_idle = not pass_state.rooms[worker.id].occupants
    is_kept = may_shrink and pass_state.is_kept(worker)
    return sizing.Member(worker.id, worker.version_id or 0, worker.state == State.READY, is_idle, is_kept)


def _update_hand_joined(pool: Pool, version: PoolVersion, is_failing: bool, pass_state: PassState) -> None:
    """Moves the workers that joined by hand to `version`. They cannot be replaced, so each reruns setup when idle.

    One worker tries a new version first. If that fails, the workers go back to the pool's `serving_version`, the latest
    that is known to work.
    """
    joined = [worker for worker in pass_state.workers_of(pool.id) if not worker.infra and not worker.lost_at]
    joined = [worker for worker in joined if not worker.drained_at]  # No setup starts on a drained worker.
    current = [worker for worker in joined if worker.version_id == version.id]
    if not pool.infra and any(worker.state == State.READY for worker in current):
        _promote(pool, version, pass_state)
    proven = pool.serving_version_id == version.id
    fall_back = version.failures > 0 and not proven and pool.serving_version_id is not None
    target_id = pool.serving_version_id if fall_back else version.id
    has_canary = not proven and any(worker.state == State.STARTING for worker in current)
    for worker in joined:
        outdated = worker.version_id != target_id
        worker.retiring = outdated and (proven or not is_failing)
        retry = worker.state == State.FAILED and worker.retry_at and worker.retry_at <= pass_state.now
        if worker.connected and (retry or (outdated and not has_canary and workers.is_idle(worker, pass_state))):
            workers.start_setup(worker, target_id, pass_state)
            has_canary = not proven and not fall_back


def _promote(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    if pool.serving_version_id != version.id:
        pool.serving_version_id = version.id
        pass_state.add(PoolEvent(pool=pool, at=pass_state.now, message=f"Version {version.number} is serving."))
