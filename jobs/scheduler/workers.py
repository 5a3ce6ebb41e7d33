"""Each worker's own life: joining, setup, silence, trouble and removal."""

from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet

from jobs.models import Allocation, Attempt, Job
from jobs.planner import recovery
from jobs.scheduler.state import Batch
from jobs.states import EndReason
from pools import secrets
from pools.models import LOCAL, Listening, Pool, PoolVersion, Worker
from pools.workers.join import add_worker
from skyweb.base.db import sql
from skyweb.protocol import LIVE, Cause, Phase, Want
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
SETUPS = "worker_id IN %s AND purpose = 'pool_setup' ORDER BY id"


def watch(batch: Batch) -> None:
    listening = _listening(batch)
    _count_silence(listening, batch)
    versioned = [worker.id for worker in batch.workers.values() if worker.version_id]
    setups = sql.select(Allocation, SETUPS, versioned) if versioned else []
    latest_setup = {setup.worker_id: setup for setup in setups}
    for worker in batch.workers.values():
        if worker.set_aside_until and worker.set_aside_until <= batch.now:
            worker.set_aside_until = None
        setup = latest_setup.get(worker.id)
        if worker.state == State.STARTING:
            _watch_setup(worker, setup, batch)
        elif worker.state == State.READY and setup and setup.ended and setup.desired != Want.STOP:
            batch.worker_event(worker, f"What setup left running on worker {worker} is gone, so it runs again.")
            prepare(worker, worker.version_id, batch)
        if worker.infra:
            _watch_machine(worker, listening, batch)
        if worker.drain_at or worker.evict_at:
            _heed_notice(worker, batch)
        if worker.evict and _live_on(worker).exclude(attempt=None).exclude(desired=Want.STOP).exists():
            _wake_jobs(worker, batch)


def release_idle(batch: Batch) -> None:
    """Removes the workers that were asked to go, once their jobs have left."""
    for worker in batch.workers.values():
        asked = worker.removal_requested_at or batch.pools[worker.pool_id].down_requested_at
        if asked and worker.state not in (State.STOPPING, State.GONE) and (worker.lost_at or is_idle(worker, batch)):
            remove(worker, batch)


def is_idle(worker: Worker, batch: Batch) -> bool:
    if batch.rooms[worker.id].occupants:
        return False
    if worker.unreported and not (worker.lost_at or worker.removal_requested_at):
        return False  # It may be running what the restored backup lacks.
    return not _live_on(worker).filter(purpose=Allocation.Purpose.CALLBACK).exists()


def make(pool: Pool, version: PoolVersion, batch: Batch) -> None:
    """The provisioner sees the new row, and gets it a machine."""
    place = {"version_id": version.id, "infra": version.infra, "on_server": version.infra == LOCAL}
    worker = add_worker(pool, None, batch.now, state=State.PROVISIONING, **place)
    if version.prepares_home and secrets.are_withdrawn(version):  # It fails before it costs anything, and shows why.
        _fail(batch.changes.track(worker), batch, WITHDRAWN.format(pool))
    else:
        batch.worker_event(worker, f"Making worker {worker}.")


def remove(worker: Worker, batch: Batch) -> None:
    if worker.infra and worker.machine_state != Worker.MachineState.GONE:
        worker.machine_error = worker.machine_error if worker.state == State.FAILED else ""
        worker.state = State.STOPPING
    else:
        _forget(worker, batch, f"Worker {worker} was removed.")


def prepare(worker: Worker, version_id: int | None, batch: Batch) -> None:
    """Has a joined worker run a version's setup, in place of any that it ran before."""
    worker.state, worker.version_id, worker.failure, worker.retry_at = State.STARTING, version_id, "", None
    # This also marks a setup that has ended by itself as dealt with.
    Allocation.objects.filter(worker=worker, purpose=Allocation.Purpose.POOL_SETUP).update(desired=Want.STOP.value)
    worker.revision, batch.again = worker.revision + 1, True


def is_closed_to(worker: Worker, version: PoolVersion) -> bool:
    """Whether it would run the version's setup as the server's user, for an author who is no longer an admin."""
    return bool(worker.token_digest) and worker.admins_only and not Caller(version.author).is_admin


def note_launch(worker: Worker, batch: Batch, failure: str = "") -> None:
    """A broken worker is always free, so it would draw every job. Only its own faults count, never a script's."""
    worker.launch_failures = worker.launch_failures + 1 if failure else 0
    if worker.launch_failures >= SET_ASIDE_AFTER and not worker.set_aside_until:
        worker.set_aside_until, worker.failure = batch.now + SET_ASIDE_FOR, failure
        batch.worker_event(worker, f"Worker {worker} was set aside: it keeps failing to launch jobs: {failure}")


def _listening(batch: Batch) -> Listening:
    listening = sql.by_id(Listening, [1]).get(1) or Listening(since=batch.now, until=batch.now)
    listening.until = min(listening.until, batch.now)  # A clock that has just been set back must not add silence.
    return listening


def _count_silence(listening: Listening, batch: Batch) -> None:
    limit = settings.WORKER_LOST_AFTER
    watched = [worker for worker in batch.workers.values() if worker.token_digest]
    silence = {worker.id: listening.silence_after(worker.last_seen) for worker in watched}
    present = [silence[worker.id] for worker in watched if not worker.lost_at and worker.state != State.STOPPING]
    # When a crowd falls silent together, the fault is more likely our own network's.
    if len(present) >= CROWD and min(present) > limit / 2:
        limit *= CROWD_PATIENCE
    for worker in watched:
        if silence[worker.id] > 3 * settings.HEARTBEAT:
            batch.unheard.add(worker.id)
        if worker.lost_at and worker.last_seen > worker.lost_at and worker.state != State.STOPPING:
            worker.lost_at = None
            batch.worker_event(worker, f"Worker {worker} is back.")
            _wake_jobs(worker, batch)
        elif not worker.lost_at and silence[worker.id] > limit and _is_missed(worker):
            worker.lost_at = batch.now
            batch.worker_event(worker, f"Worker {worker} was lost: silent for {silence[worker.id]:.0f} s.")
            _wake_jobs(worker, batch)


def _is_missed(worker: Worker) -> bool:
    """One that has failed or is being removed should fall silent, but a rerun of its setup can fail beside jobs."""
    return worker.state not in (State.FAILED, State.STOPPING) or _live_on(worker).exclude(job=None).exists()


def _watch_setup(worker: Worker, setup: Allocation | None, batch: Batch) -> None:
    pool = batch.pools[worker.pool_id]
    worker.version_id = worker.version_id or pool.serving_version_id or pool.version_id
    version = batch.version(worker.version_id) if worker.version_id else None
    if setup and setup.desired == Want.STOP:
        if not setup.ended:
            return
        setup = None
    if version and version.prepares_home and setup is None:
        if secrets.are_withdrawn(version):
            _fail(worker, batch, WITHDRAWN.format(pool))
            return
        if is_closed_to(worker, version):
            _fail(worker, batch, DEMOTED.format(version.author, pool))
            return
        gpus = [gpu["index"] for gpu in worker.gpus]
        purpose = Allocation.Purpose.POOL_SETUP
        batch.add(Allocation(purpose=purpose, worker=worker, pool_version=version, gpus=gpus, desired=Want.SETUP))
        worker.revision += 1
    elif setup and setup.ended:
        _fail(worker, batch, recovery.explain(setup.end(worker.name))[1])
    elif setup is None or setup.observed == Phase.READY:
        worker.state = State.READY
        if version:
            version.failures = 0
            batch.worker_event(worker, f"Worker {worker} is ready, on {version}.")


def _watch_machine(worker: Worker, listening: Listening, batch: Batch) -> None:
    """Acts on what the provisioner has found. Its word that a machine is gone needs no waiting."""
    gone = worker.machine_state == Worker.MachineState.GONE
    if worker.state == State.PROVISIONING:
        late = listening.silence_after(worker.last_seen) > JOIN_WITHIN.total_seconds()
        if worker.token_digest:
            worker.state, batch.again = State.STARTING, True
        elif (worker.machine_error or gone or late) and not worker.waits_for_place:
            _fail(worker, batch, worker.machine_error or "Its agent never joined. Its log may say why.")
    elif worker.state == State.STOPPING:
        if gone or batch.pools[worker.pool_id].purge:
            _forget(worker, batch, f"Worker {worker} was removed." if gone else f"Worker {worker} was purged.")
    elif worker.state != State.FAILED and gone:
        _forget(worker, batch, f"The machine of worker {worker} is gone.", worker.machine_error)
    elif worker.state != State.FAILED and worker.lost_at:
        remove(worker, batch)


def _heed_notice(worker: Worker, batch: Batch) -> None:
    """A worker that is asked to go is replaced at once. A job's own machine first runs the job that it was made for."""
    evicted = bool(worker.evict_at and worker.evict_at <= batch.now)
    drained = bool(worker.drain_at and worker.drain_at <= batch.now)
    if drained and batch.pools[worker.pool_id].job_id:
        drained = is_idle(worker, batch) and worker.allocations.exists()
    worker.evict |= evicted
    if not worker.removal_requested_at and (evicted or drained):
        worker.removal_requested_at = batch.now
        batch.worker_event(worker, f"Worker {worker} takes no new job. {worker.notice}".strip())


def _fail(worker: Worker, batch: Batch, failure: str) -> None:
    assert worker.version_id
    version = batch.version(worker.version_id)
    version.failures += 1
    delay = min(FIRST_RETRY * 2 ** min(version.failures - 1, 10), LONGEST_RETRY)
    worker.state, worker.failure, worker.retry_at = State.FAILED, failure, batch.now + timedelta(seconds=delay)
    batch.worker_event(worker, f"Worker {worker} failed on {version}: {failure}")


def _forget(worker: Worker, batch: Batch, message: str, why: str = "") -> None:
    _wake_jobs(worker, batch)
    cause, nodes = Cause.VANISHED, _live_on(worker).exclude(attempt=None)
    if worker.fault == Worker.Fault.PREEMPTED:
        cause = Cause.STOPPED
        attempts = Attempt.objects.filter(id__in=nodes.values("attempt_id"), interruption="")
        attempts.update(interruption=EndReason.EVICTED, interrupted_on=worker.name)
    elif worker.fault == Worker.Fault.OUT_OF_MEMORY and nodes.count() == 1:  # Of several, nobody knows whose it was.
        cause = Cause.OUT_OF_MEMORY
    ending = {"cause": cause.value, "detail": why or worker.notice or "it is gone", "ended_at": worker.last_seen}
    _live_on(worker).update(observed=Phase.ENDED, **ending)
    worker.state, worker.revision, batch.again = State.GONE, worker.revision + 1, True
    batch.worker_event(worker, message)


def _wake_jobs(worker: Worker, batch: Batch) -> None:
    Job.objects.filter(id__in=_live_on(worker).values("job_id")).update(due_at=batch.now)


def _live_on(worker: Worker) -> QuerySet[Allocation]:
    return Allocation.objects.filter(observed__in=LIVE, worker_id=worker.id)
