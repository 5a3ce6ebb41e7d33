"""Each worker's own life: joining, setup, silence, trouble and removal."""

from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet

from jobs.models import Allocation, Attempt
from jobs.models.queries import mark_due
from jobs.planner import recovery
from jobs.scheduler import queries
from jobs.scheduler.state import PassState
from jobs.states import EndReason
from pools import secrets
from pools.models import LOCAL, Listening, Pool, PoolVersion, Worker
from pools.workers.join import add_worker
from skyweb.base import backoff
from skyweb.protocol import LIVE, MAX_MISSED_HEARTBEATS, Cause, Phase, Want
from users.access import Caller

State = Worker.State
SET_ASIDE_AFTER = 3
SET_ASIDE_FOR = timedelta(minutes=10)
JOIN_WITHIN = timedelta(minutes=10)
FIRST_RETRY, LONGEST_RETRY = 10, 900
CROWD, CROWD_PATIENCE = 3, 5
WITHDRAWN = (
    "The pool's file has secrets of a user who has been deleted, so no new worker is set up with it."
    " Apply it again with secrets of your own: `skyweb pool apply -p {} FILE`."
)
DEMOTED = (
    "{}, who applied the pool's file, is no longer an admin, and its setup would run as the server's user."
    " An admin can apply it again: `skyweb pool apply -p {} FILE`."
)


def watch(pass_state: PassState) -> None:
    listening = _load_listening(pass_state)
    _count_silence(listening, pass_state)
    versioned = [worker.id for worker in pass_state.workers.values() if worker.version_id]
    latest_setup = queries.latest_setups(versioned)
    for worker in pass_state.workers.values():
        if worker.set_aside_until and worker.set_aside_until <= pass_state.now:
            worker.set_aside_until = None
        setup = latest_setup.get(worker.id)
        if worker.state == State.STARTING:
            _watch_setup(worker, setup, pass_state)
        elif worker.state == State.READY and setup and setup.ended and setup.desired != Want.STOP:
            pass_state.add_worker_event(
                worker, f"What setup left running on worker {worker} is gone, so it runs again."
            )
            prepare(worker, worker.version_id, pass_state)
        if worker.infra:
            _watch_machine(worker, listening, pass_state)
        if worker.drain_at or worker.effective_evict_at:
            _apply_drain_or_evict(worker, pass_state)
        evicting = worker.must_evict(pass_state.now)
        if evicting and _live_on(worker).exclude(attempt=None).exclude(desired=Want.STOP).exists():
            _wake_jobs(worker, pass_state)


def release_idle(pass_state: PassState) -> None:
    """Removes the workers that were asked to go, once their jobs have left."""
    for worker in pass_state.workers.values():
        asked = worker.removal_requested_at or pass_state.pools[worker.pool_id].down_requested_at
        if (
            asked
            and worker.state not in (State.STOPPING, State.GONE)
            and (worker.lost_at or is_idle(worker, pass_state))
        ):
            remove(worker, pass_state)


def is_idle(worker: Worker, pass_state: PassState) -> bool:
    if pass_state.rooms[worker.id].occupants:
        return False
    if worker.unreported and not (worker.lost_at or worker.removal_requested_at):
        return False  # It may be running what the restored backup lacks.
    return not _live_on(worker).filter(purpose=Allocation.Purpose.CALLBACK).exists()


def make(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    """The provisioner sees the new row, and gets it a machine."""
    place = {"version_id": version.id, "infra": version.infra, "on_server": version.infra == LOCAL}
    worker = add_worker(pool, None, pass_state.now, state=State.PROVISIONING, **place)
    if version.prepares_home and secrets.are_withdrawn(version):  # It fails before it costs anything, and shows why.
        _fail(pass_state.changes.track(worker), pass_state, WITHDRAWN.format(pool))
    else:
        pass_state.add_worker_event(worker, f"Making worker {worker}.")


def remove(worker: Worker, pass_state: PassState) -> None:
    if worker.infra and worker.machine_state != Worker.MachineState.GONE:
        worker.state = State.STOPPING
    else:
        _forget(worker, pass_state, f"Worker {worker} was removed.")


def prepare(worker: Worker, version_id: int | None, pass_state: PassState) -> None:
    """Has a joined worker run a version's setup, in place of any that it ran before."""
    worker.state, worker.version_id, worker.failure, worker.retry_at = State.STARTING, version_id, "", None
    # This also marks a setup that has ended by itself as dealt with.
    Allocation.objects.filter(worker=worker, purpose=Allocation.Purpose.POOL_SETUP).update(desired=Want.STOP.value)
    worker.revision, pass_state.run_again = worker.revision + 1, True


def is_closed_to(worker: Worker, version: PoolVersion) -> bool:
    """Whether it would run the version's setup as the server's user, for an author who is no longer an admin."""
    return bool(worker.token_digest) and worker.admins_only and not Caller(version.author).is_admin


def record_launch(worker: Worker, pass_state: PassState, failure: str = "") -> None:
    """A broken worker is always free, so it would draw every job. Only its own faults count, never a script's."""
    worker.launch_failures = worker.launch_failures + 1 if failure else 0
    if worker.launch_failures >= SET_ASIDE_AFTER and not worker.set_aside_until:
        worker.set_aside_until, worker.failure = pass_state.now + SET_ASIDE_FOR, failure
        pass_state.add_worker_event(
            worker, f"Worker {worker} was set aside: it keeps failing to launch jobs: {failure}"
        )


def _load_listening(pass_state: PassState) -> Listening:
    listening = queries.listening() or Listening(since=pass_state.now, until=pass_state.now)
    listening.until = min(listening.until, pass_state.now)  # A clock that has just been set back must not add silence.
    return listening


def _count_silence(listening: Listening, pass_state: PassState) -> None:
    limit = settings.WORKER_LOST_AFTER
    watched = [worker for worker in pass_state.workers.values() if worker.token_digest]
    silence = {worker.id: listening.silence_after(worker.last_seen) for worker in watched}
    present = [silence[worker.id] for worker in watched if not worker.lost_at and worker.state != State.STOPPING]
    # When a crowd falls silent together, the fault is more likely our own network's.
    if len(present) >= CROWD and min(present) > limit / 2:
        limit *= CROWD_PATIENCE
    for worker in watched:
        if silence[worker.id] > MAX_MISSED_HEARTBEATS * settings.HEARTBEAT:
            pass_state.silent_workers.add(worker.id)
        if worker.lost_at and worker.last_seen > worker.lost_at and worker.state != State.STOPPING:
            worker.lost_at = None
            pass_state.add_worker_event(worker, f"Worker {worker} is back.")
            _wake_jobs(worker, pass_state)
        elif not worker.lost_at and silence[worker.id] > limit and _is_missed(worker):
            worker.lost_at = pass_state.now
            pass_state.add_worker_event(worker, f"Worker {worker} was lost: silent for {silence[worker.id]:.0f} s.")
            _wake_jobs(worker, pass_state)


def _is_missed(worker: Worker) -> bool:
    """One that has failed or is being removed should fall silent, but a rerun of its setup can fail beside jobs."""
    return worker.state not in (State.FAILED, State.STOPPING) or _live_on(worker).exclude(job=None).exists()


def _watch_setup(worker: Worker, setup: Allocation | None, pass_state: PassState) -> None:
    pool = pass_state.pools[worker.pool_id]
    worker.version_id = worker.version_id or pool.serving_version_id or pool.version_id
    version = pass_state.version(worker.version_id) if worker.version_id else None
    if setup and setup.desired == Want.STOP:
        if not setup.ended:
            return
        setup = None
    if version and version.prepares_home and setup is None:
        if secrets.are_withdrawn(version):
            _fail(worker, pass_state, WITHDRAWN.format(pool))
            return
        if is_closed_to(worker, version):
            _fail(worker, pass_state, DEMOTED.format(version.author, pool))
            return
        gpus = [gpu["index"] for gpu in worker.gpus]
        purpose = Allocation.Purpose.POOL_SETUP
        pass_state.add(Allocation(purpose=purpose, worker=worker, pool_version=version, gpus=gpus, desired=Want.SETUP))
        worker.revision += 1
    elif setup and setup.ended:
        _fail(worker, pass_state, recovery.describe_failure(setup.end(worker.name))[1])
    elif setup is None or setup.observed == Phase.READY:
        worker.state = State.READY
        if version:
            version.failures = 0
            pass_state.add_worker_event(worker, f"Worker {worker} is ready, on {version}.")


def _watch_machine(worker: Worker, listening: Listening, pass_state: PassState) -> None:
    """Acts on what the provisioner has found. Its word that a machine is gone needs no waiting."""
    gone = worker.machine_state == Worker.MachineState.GONE
    if worker.state == State.PROVISIONING:
        late = listening.silence_after(worker.last_active_at) > JOIN_WITHIN.total_seconds()
        if worker.token_digest:
            worker.state, pass_state.run_again = State.STARTING, True
        elif (worker.machine_error or gone or late) and not worker.waits_for_place:
            _fail(worker, pass_state, worker.machine_error or "Its agent never joined. Its log may say why.")
    elif worker.state == State.STOPPING:
        if gone or pass_state.pools[worker.pool_id].purge:
            _forget(worker, pass_state, f"Worker {worker} was removed." if gone else f"Worker {worker} was purged.")
    elif worker.state != State.FAILED and gone:
        _forget(worker, pass_state, f"The machine of worker {worker} is gone.", worker.machine_error)
    elif worker.state != State.FAILED and worker.lost_at:
        remove(worker, pass_state)


def _apply_drain_or_evict(worker: Worker, pass_state: PassState) -> None:
    """A worker that is asked to go is replaced at once. A job's own machine first runs the job that it was made for."""
    evicted = bool(worker.effective_evict_at and worker.effective_evict_at <= pass_state.now)
    drained = bool(worker.drain_at and worker.drain_at <= pass_state.now)
    if drained and pass_state.pools[worker.pool_id].job_id:
        drained = is_idle(worker, pass_state) and worker.allocations.exists()
    if not worker.removal_requested_at and (evicted or drained):
        worker.removal_requested_at = pass_state.now
        pass_state.add_worker_event(worker, f"Worker {worker} takes no new job. {worker.effective_notice}".strip())


def _fail(worker: Worker, pass_state: PassState, failure: str) -> None:
    assert worker.version_id
    version = pass_state.version(worker.version_id)
    version.failures += 1
    delay = backoff.delay(version.failures - 1, first=FIRST_RETRY, limit=LONGEST_RETRY)
    worker.state, worker.failure, worker.retry_at = State.FAILED, failure, pass_state.now + timedelta(seconds=delay)
    pass_state.add_worker_event(worker, f"Worker {worker} failed on {version}: {failure}")


def _forget(worker: Worker, pass_state: PassState, message: str, why: str = "") -> None:
    _wake_jobs(worker, pass_state)
    cause, nodes = Cause.VANISHED, _live_on(worker).exclude(attempt=None)
    if worker.effective_fault == Worker.Fault.PREEMPTED:
        cause = Cause.STOPPED
        attempts = Attempt.objects.filter(id__in=nodes.values("attempt_id"), interruption="")
        attempts.update(interruption=EndReason.EVICTED, interrupted_on=worker.name)
    elif worker.effective_fault == Worker.Fault.OUT_OF_MEMORY and nodes.count() == 1:
        cause = Cause.OUT_OF_MEMORY  # With several nodes, it is unknown which of them used the memory.
    detail = why or worker.effective_notice or "it is gone"
    ending = {"cause": cause.value, "detail": detail, "ended_at": worker.last_seen}
    _live_on(worker).update(observed=Phase.ENDED, **ending)
    worker.state, worker.revision, pass_state.run_again = State.GONE, worker.revision + 1, True
    pass_state.add_worker_event(worker, message)


def _wake_jobs(worker: Worker, pass_state: PassState) -> None:
    mark_due(_live_on(worker).values_list("job_id", flat=True), pass_state.now)


def _live_on(worker: Worker) -> QuerySet[Allocation]:
    return Allocation.objects.filter(observed__in=LIVE, worker_id=worker.id)
