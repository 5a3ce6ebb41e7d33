"""Takes each worker through its states: provisioning, setup, missed heartbeats, failure and removal."""

from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet

from jobs.models import Allocation, Attempt
from jobs.models.queries import mark_due
from jobs.outputs import unsaved
from jobs.planner import recovery
from jobs.routing.requirements import abilities_for
from jobs.scheduler import drains, queries, setup_limit
from jobs.scheduler.state import PassState
from jobs.scheduler.suspects import blame
from jobs.states import EndReason
from pools import secrets
from pools.access import is_real_home_forbidden
from pools.capacity import describe_abilities
from pools.models import LOCAL, Listening, Pool, PoolVersion, Worker
from pools.workers import server_machine
from pools.workers.join import add_worker
from skyweb import backoff
from skyweb.protocol import LIVE, MAX_MISSED_HEARTBEATS, Cause, Phase, Want
from users.access import Caller

State, Outcome = Worker.State, unsaved.Outcome
SET_ASIDE_AFTER = 3
SET_ASIDE_FOR = timedelta(minutes=10)
JOIN_TIMEOUT = timedelta(minutes=10)
FIRST_RETRY_DELAY, MAX_RETRY_DELAY = 10, 900
OUTAGE_MIN_WORKERS, OUTAGE_TIMEOUT_FACTOR = 3, 5
SECRETS_WITHDRAWN = (
    "The pool's file has secrets of a user who has been deleted, so no new worker is set up with it."
    " Apply it again with secrets of your own: `skyweb pool apply -p {} FILE`."
)
AUTHOR_NOT_ADMIN = (
    "{}, who applied the pool's file, is not an admin, and its setup could read the server's files here."
    " An admin can apply it again: `skyweb pool apply -p {} FILE`."
)
AWAITS_JOBS = "the pool's setup runs again once the worker's jobs have ended"
REAL_HOME_FORBIDDEN = (
    "The pool's file has real_home, which opens the keys of the workers' account, and {} is not an admin."
    " Remove it, or have an admin apply the file: `skyweb pool apply -p {} FILE`."
)


def watch(pass_state: PassState) -> None:
    """Updates every worker from its heartbeats, its setup, its machine's state and any order to drain."""
    listening = _load_listening(pass_state)
    _check_heartbeats(listening, pass_state)
    versioned = [worker.id for worker in pass_state.workers.values() if worker.version_id]
    latest_setup = queries.latest_setups(versioned)
    for worker in pass_state.workers.values():
        if worker.set_aside_until and worker.set_aside_until <= pass_state.now:
            worker.set_aside_until = None
        if worker.blame:
            blame.watch(worker, pass_state)
        setup = latest_setup.get(worker.id)
        if worker.state == State.STARTING:
            _watch_setup(worker, setup, listening, pass_state)
        elif worker.state == State.READY and setup and setup.ended and setup.desired != Want.STOP:
            pass_state.add_worker_event(
                worker, f"The processes that setup started on worker {worker} are gone, so setup runs again."
            )
            start_setup(worker, worker.version_id, pass_state)
        elif worker.state == State.READY and setup and worker.infra == LOCAL:
            _remove_if_closed(worker, pass_state)
        if worker.infra:
            _watch_machine(worker, listening, pass_state)
        if worker.drain_at or worker.effective_evict_at:
            _apply_drain_or_evict(worker, pass_state)
        evicting = worker.must_evict(pass_state.now)
        if evicting and _live_allocations(worker).exclude(attempt=None).exclude(desired=Want.STOP).exists():
            _mark_jobs_due(worker, pass_state)


def release_idle(pass_state: PassState) -> None:
    """Removes each idle or lost worker whose removal was requested, or whose pool is being brought down."""
    for worker in pass_state.workers.values():
        should_go = worker.removal_requested_at or pass_state.pools[worker.pool_id].down_requested_at
        if (
            should_go
            and worker.state not in (State.STOPPING, State.GONE)
            and (worker.lost_at or is_idle(worker, pass_state))
        ):
            remove(worker, pass_state)


def is_idle(worker: Worker, pass_state: PassState) -> bool:
    if pass_state.rooms[worker.id].occupants:
        return False
    if worker.unreported and not (worker.lost_at or worker.removal_requested_at):
        # The server was restored from a backup, and the worker may be running jobs that the backup does not contain.
        return False
    return not _live_allocations(worker).filter(purpose=Allocation.Purpose.CALLBACK).exists()


def is_stranded(worker: Worker, pass_state: PassState) -> bool:
    """Whether the worker is kept for an unsaved output or a drain but cannot run jobs, so its pool needs another."""
    if drains.needs_stand_in(worker, pass_state):
        return True
    return bool(worker.lost_at or worker.unhealthy) and pass_state.is_kept(worker)


def is_awaited(worker: Worker) -> bool:
    """Whether a task waits for this kept worker to come back with its output, and so needs no other."""
    return unsaved.kept(worker=worker, allocation__task__ended_at=None).in_place().exists()


def missing_abilities(worker: Worker, pass_state: PassState) -> list[str]:
    """The abilities that a job pool's joined worker was offered with and its task needs, but that its agent lacks.

    A provider can only guess them. A Slurm node, for example, may deny namespaces to ordinary users.
    """
    missing = set(worker.offered_abilities) - set(worker.abilities)
    if not (missing and worker.joined_at and worker.version_id and pass_state.pools[worker.pool_id].job_id):
        return []
    task = pass_state.version(worker.version_id).spec.tasks[0]
    return sorted(missing.intersection(abilities_for(task, task.resources[worker.alternative])))


def create(pool: Pool, version: PoolVersion, pass_state: PassState) -> None:
    """Adds a worker's row. The provisioner will find the row and create a machine for it."""
    if pass_state.drains.closes(pool.id):
        return
    fields = {"version_id": version.id, "infra": version.infra, "on_server": version.infra == LOCAL}
    worker = add_worker(pool, None, pass_state.now, state=State.PROVISIONING, **fields)
    # Fail the worker now, with a visible reason, before its machine costs anything.
    if version.prepares_home and secrets.are_withdrawn(version):
        _fail(pass_state.changes.track(worker), pass_state, SECRETS_WITHDRAWN.format(pool))
    elif is_real_home_forbidden(worker, version):
        _fail(pass_state.changes.track(worker), pass_state, REAL_HOME_FORBIDDEN.format(version.author, pool))
    else:
        pass_state.add_worker_event(worker, f"Making worker {worker}.")


def remove(worker: Worker, pass_state: PassState) -> None:
    """Removes the worker. If it holds an unsaved output, this only requests that, and `release_idle` tries again."""
    if drains.is_spared(worker, pass_state):
        return
    has_machine = worker.machine_state != Worker.MachineState.GONE
    if has_machine and pass_state.is_kept(worker):
        if not worker.removal_requested_at:
            worker.removal_requested_at, pass_state.run_again = pass_state.now, True
            pass_state.add_worker_event(worker, f"Worker {worker} is to be removed, but holds an unsaved output.")
    elif worker.infra and has_machine:
        worker.state = State.STOPPING
    else:
        _mark_gone(worker, pass_state, f"Worker {worker} was removed.")


def start_setup(worker: Worker, version_id: int | None, pass_state: PassState) -> None:
    """Makes a joined worker run a version's setup. Any earlier setup is stopped first."""
    worker.state, worker.version_id, worker.failure, worker.retry_at = State.STARTING, version_id, "", None
    _stop_setup(worker, pass_state)
    if worker.blame:  # The setup may mend it.
        worker.blame, worker.blamed_at, worker.broken = "", None, False
        blame.forget_suspicions(worker)


def withdraw_real_home(worker: Worker, pass_state: PassState) -> None:
    """Gives no more jobs to a ready worker whose version may not use the real home, and fails it once it is idle."""
    version = pass_state.version(worker.version_id) if worker.version_id and worker.state == State.READY else None
    if version and is_real_home_forbidden(worker, version):
        worker.retiring = True
        if is_idle(worker, pass_state):
            _fail(worker, pass_state, REAL_HOME_FORBIDDEN.format(version.author, pass_state.pools[worker.pool_id]))
            _stop_setup(worker, pass_state)


def _stop_setup(worker: Worker, pass_state: PassState) -> None:
    # Set STOP even on a setup that has ended. Otherwise `watch` would take its end for a failure of the new setup.
    Allocation.objects.filter(worker=worker, purpose=Allocation.Purpose.POOL_SETUP).update(desired=Want.STOP.value)
    worker.revision, pass_state.run_again = worker.revision + 1, True


def is_setup_forbidden(worker: Worker, version: PoolVersion) -> bool:
    """Whether the version's setup could read the server's files on this worker, though its author is no admin."""
    return bool(worker.token_digest) and worker.admins_only and not Caller(version.author).is_admin


def record_launch(worker: Worker, pass_state: PassState, failure: str = "") -> None:
    """Counts a worker's consecutive launch failures, and sets the worker aside after SET_ASIDE_AFTER of them.

    A broken worker always has free capacity, so it would otherwise attract every job. `failure` is the error, or "" for
    a launch that worked. A job whose own script fails has still launched.
    """
    worker.launch_failures = worker.launch_failures + 1 if failure else 0
    if worker.launch_failures >= SET_ASIDE_AFTER and not worker.set_aside_until:
        worker.set_aside_until, worker.failure = pass_state.now + SET_ASIDE_FOR, failure
        pass_state.add_worker_event(
            worker, f"Worker {worker} was set aside: it keeps failing to launch jobs: {failure}"
        )


def _load_listening(pass_state: PassState) -> Listening:
    listening = queries.listening() or Listening(since=pass_state.now, until=pass_state.now)
    # If the clock was just set back, `until` is in the future. Limit it, or workers would seem to have been silent for
    # longer than they have.
    listening.until = min(listening.until, pass_state.now)
    return listening


def _check_heartbeats(listening: Listening, pass_state: PassState) -> None:
    """Marks workers as silent, lost or back, by the time since their last heartbeat while the server was listening."""
    limit = settings.WORKER_LOST_AFTER
    joined = [worker for worker in pass_state.workers.values() if worker.token_digest]
    silence = {worker.id: listening.silence_after(worker.last_seen) for worker in joined}
    present = [silence[worker.id] for worker in joined if not worker.lost_at and worker.state != State.STOPPING]
    # When all workers go silent together, the server's own network is the likelier cause, so wait longer before marking
    # them as lost.
    if len(present) >= OUTAGE_MIN_WORKERS and min(present) > limit / 2:
        limit *= OUTAGE_TIMEOUT_FACTOR
    for worker in joined:
        if silence[worker.id] > MAX_MISSED_HEARTBEATS * settings.HEARTBEAT:
            pass_state.silent_workers.add(worker.id)
        if worker.lost_at and worker.last_seen > worker.lost_at and worker.state != State.STOPPING:
            worker.lost_at = None
            pass_state.add_worker_event(worker, f"Worker {worker} is back.")
            _mark_jobs_due(worker, pass_state)
            if worker.infra:
                unsaved.on_worker_back(worker)
                pass_state.forget_kept()
        elif not worker.lost_at and silence[worker.id] > limit and _should_be_connected(worker):
            worker.lost_at = pass_state.now
            pass_state.add_worker_event(worker, f"Worker {worker} was lost: silent for {silence[worker.id]:.0f} s.")
            _mark_jobs_due(worker, pass_state)
            if worker.infra:
                unsaved.on_worker_lost(worker, pass_state.now)
                pass_state.forget_kept()


def _should_be_connected(worker: Worker) -> bool:
    """Whether silence from this worker means that it is lost.

    A failed or stopping worker may go silent, unless it still has jobs, as when its machine is going away.
    """
    return worker.state not in (State.FAILED, State.STOPPING) or _live_allocations(worker).exclude(job=None).exists()


def _watch_setup(worker: Worker, setup: Allocation | None, listening: Listening, pass_state: PassState) -> None:
    pool = pass_state.pools[worker.pool_id]
    worker.version_id = worker.version_id or pool.serving_version_id or pool.version_id
    version = pass_state.version(worker.version_id) if worker.version_id else None
    if setup and setup.desired == Want.STOP:
        if not setup.ended:
            return
        setup = None
    if version and is_real_home_forbidden(worker, version):
        _fail(worker, pass_state, REAL_HOME_FORBIDDEN.format(version.author, pool))
        _stop_setup(worker, pass_state)
    elif version and version.prepares_home and setup is None:
        if secrets.are_withdrawn(version):
            _fail(worker, pass_state, SECRETS_WITHDRAWN.format(pool))
            return
        if is_setup_forbidden(worker, version):
            _fail(worker, pass_state, _why_forbidden(worker, version))
            return
        # A setup changes the files that lie beneath each job's own, so it must not run beside jobs.
        worker.failure = AWAITS_JOBS if _live_allocations(worker).exclude(attempt=None).exists() else ""
        if worker.failure or worker.drained_at:
            return
        gpus = [gpu["index"] for gpu in worker.gpus]
        purpose = Allocation.Purpose.POOL_SETUP
        pass_state.add(Allocation(purpose=purpose, worker=worker, pool_version=version, gpus=gpus, desired=Want.SETUP))
        worker.revision += 1
    elif setup and setup.ended and not worker.infra and _is_first_interruption(setup):
        # A failure would end the update of a pool that is joined by hand, though the version is not at fault.
        pass_state.add_worker_event(worker, f"The setup on worker {worker} was interrupted, so it runs again.")
        start_setup(worker, worker.version_id, pass_state)
    elif setup and setup.ended:
        _fail(worker, pass_state, recovery.describe_failure(setup.end(worker.name))[1])
    elif setup is None or setup.observed == Phase.READY:
        worker.state = State.READY
        if version:
            version.failures = 0
            pass_state.add_worker_event(worker, f"Worker {worker} is ready, on {version}.")
    elif version and (overdue := setup_limit.why_overdue(worker, setup, version, listening)):
        _fail(worker, pass_state, overdue)
        _stop_setup(worker, pass_state)


def _is_first_interruption(setup: Allocation) -> bool:
    """Whether a reboot or the like ended the setup, and not the one before it too: the setup may cause the reboots."""
    if setup.cause not in (Cause.VANISHED, Cause.STOPPED):
        return False
    earlier = Allocation.objects.filter(worker=setup.worker_id, purpose=setup.purpose, id__lt=setup.id)
    previous = earlier.order_by("id").last()
    return not (previous and (previous.pool_version_id, previous.cause) == (setup.pool_version_id, setup.cause))


def _remove_if_closed(worker: Worker, pass_state: PassState) -> None:
    """Removes a worker that is now for admins only, if a member's script could write the programs that its jobs run."""
    worker.pool = pass_state.pools[worker.pool_id]
    worker.version = version = pass_state.version(worker.version_id or 0)
    if worker.removal_requested_at:
        return
    if is_setup_forbidden(worker, version):
        why = _why_forbidden(worker, version)
    elif worker.pool.health_check and not server_machine.may_check_health(worker):
        why = f"The pool's owner is not an admin, and it has a health check. {server_machine.refusal()}"
    else:
        return
    worker.removal_requested_at = pass_state.now
    pass_state.add_worker_event(worker, f"Worker {worker} takes no new jobs. {why}")


def _why_forbidden(worker: Worker, version: PoolVersion) -> str:
    reason = AUTHOR_NOT_ADMIN.format(version.author, version.pool)
    return f"{reason} {worker.sandbox_advice}".strip() if worker.infra in ("", LOCAL) else reason


def _watch_machine(worker: Worker, listening: Listening, pass_state: PassState) -> None:
    """Updates the worker's state from what the provisioner has recorded about its machine.

    If the machine is reported gone, the worker ends at once, without waiting for missed heartbeats.
    """
    gone = worker.machine_state == Worker.MachineState.GONE
    if worker.state == State.PROVISIONING:
        late = listening.silence_after(worker.last_active_at) > JOIN_TIMEOUT.total_seconds()
        if worker.token_digest and (lacking := missing_abilities(worker, pass_state)):
            advice = worker.sandbox_advice if "mounts" in lacking else ""
            _fail(worker, pass_state, f"Its machine lacks {describe_abilities(lacking)}. {advice}".strip())
        elif worker.token_digest:
            worker.state, pass_state.run_again = State.STARTING, True
        elif (worker.machine_error or gone or late) and not worker.waits_for_place:
            _fail(worker, pass_state, worker.machine_error or "Its agent never joined. The worker's log may say why.")
    elif worker.state == State.STOPPING:
        if gone or pass_state.pools[worker.pool_id].purge:
            _mark_gone(worker, pass_state, f"Worker {worker} was removed." if gone else f"Worker {worker} was purged.")
    elif worker.state != State.FAILED and gone:
        _mark_gone(worker, pass_state, f"The machine of worker {worker} is gone.", worker.machine_error)
    elif worker.state != State.FAILED and worker.lost_at and not pass_state.is_kept(worker):
        remove(worker, pass_state)


def _apply_drain_or_evict(worker: Worker, pass_state: PassState) -> None:
    """Acts on a warning that the worker's machine will end, such as a spot notice or a Slurm time limit.

    Once `drain_at` or `evict_at` has passed, this requests the worker's removal, so that the pool starts a replacement.
    """
    evicted = bool(worker.effective_evict_at and worker.effective_evict_at <= pass_state.now)
    drained = bool(worker.drain_at and worker.drain_at <= pass_state.now)
    # A job pool's worker drains only after it has run the job that it was created for.
    if drained and pass_state.pools[worker.pool_id].job_id:
        drained = is_idle(worker, pass_state) and worker.allocations.exists()
    if not worker.removal_requested_at and (evicted or drained):
        worker.removal_requested_at = pass_state.now
        pass_state.add_worker_event(worker, f"Worker {worker} takes no new jobs. {worker.effective_notice}".strip())


def _fail(worker: Worker, pass_state: PassState, failure: str) -> None:
    """Marks the worker as failed. Its replacement waits longer after each consecutive failure of the version."""
    assert worker.version_id
    version = pass_state.version(worker.version_id)
    version.failures, version.last_failure = version.failures + 1, failure
    delay = backoff.delay(version.failures - 1, first=FIRST_RETRY_DELAY, limit=MAX_RETRY_DELAY)
    worker.state, worker.failure, worker.retry_at = State.FAILED, failure, pass_state.now + timedelta(seconds=delay)
    pass_state.add_worker_event(worker, f"Worker {worker} failed on {version}: {failure}")


def _mark_gone(worker: Worker, pass_state: PassState, message: str, why: str = "") -> None:
    """Marks the worker GONE and ends its allocations. `message` becomes a pool event, and `why` their `detail`."""
    _mark_jobs_due(worker, pass_state)
    cause, nodes = Cause.VANISHED, _live_allocations(worker).exclude(attempt=None)
    if worker.effective_fault == Worker.Fault.PREEMPTED:
        cause = Cause.STOPPED
        attempts = Attempt.objects.filter(id__in=nodes.values("attempt_id"), interruption="")
        attempts.update(interruption=EndReason.EVICTED, interrupted_on=worker.name)
    elif worker.effective_fault == Worker.Fault.OUT_OF_MEMORY and nodes.count() == 1:
        cause = Cause.OUT_OF_MEMORY  # With several nodes, it is unknown which of them used the memory.
    detail = why or worker.effective_notice or "it is gone"
    ending = {"cause": cause.value, "detail": detail, "ended_at": worker.last_seen}
    _live_allocations(worker).update(observed=Phase.ENDED, **ending)
    if worker.id in pass_state.kept_until:
        overdue = not pass_state.is_kept(worker)
        unsaved.close(unsaved.kept(worker=worker), Outcome.EXPIRED if overdue else Outcome.LOST, pass_state.now)
    worker.state, worker.revision, pass_state.run_again = State.GONE, worker.revision + 1, True
    pass_state.add_worker_event(worker, message)


def _mark_jobs_due(worker: Worker, pass_state: PassState) -> None:
    mark_due(_live_allocations(worker).values_list("job_id", flat=True), pass_state.now)


def _live_allocations(worker: Worker) -> QuerySet[Allocation]:
    return Allocation.objects.filter(observed__in=LIVE, worker_id=worker.id)
