"""Acts on a worker that an array blames: tells the pool's owner, and on further evidence replaces it or sets it aside.

One user's script can fail wherever that user likes, so an array alone never takes a worker away from other users.
"""

from datetime import timedelta

from jobs.models import Suspicion
from jobs.notifications import outbox
from jobs.scheduler.state import LiveJob, PassState
from jobs.scheduler.suspects.records import ArrayTask
from pools.models import DEFAULT_POOL, Worker

Evidence = Suspicion.Evidence
BLAME_LASTS = timedelta(days=1)  # For this long, further evidence takes a blamed worker out of service.


def blame(row: Suspicion, evidence: Evidence, job: LiveJob, pass_state: PassState) -> None:
    """Keeps the array off the row's worker for good. `job` is one of its members."""
    worker = pass_state.workers[row.worker_id]
    pool = pass_state.pools[worker.pool_id]
    row.blamed_on, row.probed_at = evidence, None
    # Every workspace sees the pool `default`.
    array = "an array" if pool.name == DEFAULT_POOL and job.row.workspace.private else f"array A{row.array_id}"
    worker.blame, worker.blamed_at = f"{array} keeps off it: {row.verdict}", pass_state.now
    message = f"Worker {worker} is at fault, so {worker.blame}."
    pass_state.add_worker_event(worker, message)
    outbox.announce_broken_worker(pool, worker, f"blamed {row.id}", message, pass_state.now)
    outbox.announce_blame(job.row, job.submission, worker, row, pass_state.now)
    pass_state.save()
    if evidence == Evidence.HEALTH:
        _act_on_health(worker, pass_state)
    else:
        may_replace = not replaces_blamed(worker, (row.array_id, row.stage), pass_state)
        corroborate(worker, job.row.owner_id, pass_state, may_replace)


def corroborate(worker: Worker, user_id: int, pass_state: PassState, may_replace: bool = True) -> None:
    """Takes a blamed worker out of service if this user, whose job failed there, owns the pool or is a second user."""
    if not worker.blame or worker.broken or worker.removal_requested_at:
        return
    if user_id == pass_state.pools[worker.pool_id].owner_id:
        _take_out(worker, "the jobs of the pool's owner fail there", may_replace, pass_state)
        return
    blamed = Suspicion.objects.filter(worker=worker, blamed_on=Evidence.PEERS)
    if blamed.filter(failed_at__gt=pass_state.now - BLAME_LASTS).exclude(array__owner=user_id).exists():
        _take_out(worker, "the jobs of two users fail there", may_replace, pass_state)


def watch(worker: Worker, pass_state: PassState) -> None:
    """Follows the health script of a worker that has been blamed, and forgets an old blame."""
    assert worker.blamed_at
    if worker.broken or worker.removal_requested_at:
        return
    if worker.unhealthy:
        _act_on_health(worker, pass_state)
    elif (
        pass_state.now > worker.blamed_at + BLAME_LASTS
        or not Suspicion.objects.filter(worker=worker, blamed_on=Evidence.PEERS).exists()
    ):
        worker.blame, worker.blamed_at = "", None


def forget_suspicions(worker: Worker) -> None:
    Suspicion.objects.filter(worker=worker).delete()


def replaces_blamed(worker: Worker, task: ArrayTask, pass_state: PassState) -> bool:
    """Whether the worker was made after the array's members had failed on another with the same machine and GPUs."""
    rows = pass_state.suspicions.of(task).values()
    earlier = [row.worker_id for row in rows if row.blamed_on == Evidence.PEERS and row.failed_at < worker.created_at]
    hardware = Worker.objects.filter(id__in=earlier, machine=worker.machine).exclude(removal_requested_at=None)
    return bool(earlier and worker.machine) and worker.gpus in hardware.values_list("gpus", flat=True)


def _act_on_health(worker: Worker, pass_state: PassState) -> None:
    # A worker that cannot be replaced takes no jobs anyway, and returns when its script passes.
    if worker.infra and not worker.removal_requested_at:
        _take_out(worker, "its health check fails", True, pass_state)


def _take_out(worker: Worker, why: str, may_replace: bool, pass_state: PassState) -> None:
    """Its running jobs finish first."""
    pool = pass_state.pools[worker.pool_id]
    if worker.infra and may_replace:
        worker.removal_requested_at, pass_state.run_again = pass_state.now, True
        message = f"Worker {worker} is being replaced, because {why}."
    elif not any(other is not worker and pass_state.takes_jobs(other) for other in pass_state.workers_of(pool.id)):
        return  # The last worker stays, so that a wrong blame cannot stop the pool.
    else:
        worker.broken, worker.blame = True, why
        message = f"Worker {worker} was set aside, because {why}. `skyweb pool undrain {pool} {worker}` puts it back."
    pass_state.add_worker_event(worker, message)
    outbox.announce_broken_worker(pool, worker, f"out {worker.id} {worker.blamed_at}", message, pass_state.now)
