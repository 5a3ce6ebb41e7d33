"""Assigns callbacks to workers. A job's callbacks run one at a time, in order, and never delay the job."""

from collections import Counter

from jobs.models import Allocation
from jobs.routing.owner_status import OwnerStatus
from jobs.scheduler import queries
from jobs.scheduler.state import BATCH_SIZE, PassState
from pools.models import WorkerStatus
from skyweb.protocol import LIVE, Cause, Phase, Want

# The most callbacks that run on one worker at once. They take no share of it, so nothing else limits them.
MAX_PER_WORKER = 4


def dispatch(pass_state: PassState) -> None:
    if not queries.has_live_callbacks():
        return
    live = Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.CALLBACK).exclude(desired=Want.STOP)
    running = list(live.exclude(worker=None))
    load = Counter(callback.worker_id for callback in running)
    busy_jobs = set()
    for callback in running:
        if pass_state.worker(callback.worker_id).is_lost_or_gone:
            # The callback may already have run on the lost worker, so stop it instead of running it again elsewhere.
            pass_state.set_desired(pass_state.changes.track(callback), Want.STOP)
        else:
            busy_jobs.add(callback.job_id)
    # Draining workers run callbacks too. Otherwise the final callbacks of jobs in a pool that is being removed would
    # never run.
    statuses = (WorkerStatus.READY, WorkerStatus.DRAINING)
    usable = [worker for worker in pass_state.workers.values() if worker.status in statuses]
    pending = live.filter(worker=None, task__pool__in={worker.pool_id for worker in usable})
    with_status = pending.annotate(owner_status=queries.allocation_owner_status())
    # If a job's owner has been deleted, the loop below ends its callbacks without running them. If the owner may not
    # launch for another reason, such as being deactivated, the callbacks stay pending.
    due = with_status.filter(
        owner_status__in=[OwnerStatus.ADMIN.value, OwnerStatus.MEMBER.value, OwnerStatus.DELETED.value]
    )
    for callback in due.select_related("task__shape").order_by("id")[:BATCH_SIZE]:
        assert callback.task
        if callback.owner_status == OwnerStatus.DELETED:
            pass_state.changes.track(callback).observed, callback.cause = Phase.ENDED, Cause.STOPPED
            continue
        by_admin = callback.task.shape.request.by_admin and callback.owner_status == OwnerStatus.ADMIN
        candidates = [
            worker
            for worker in usable
            if worker.pool_id == callback.task.pool_id
            and load[worker.id] < MAX_PER_WORKER
            and (by_admin or not worker.admins_only)
        ]
        if candidates and callback.job_id not in busy_jobs:
            worker = min(candidates, key=lambda worker: (not pass_state.takes_jobs(worker), load[worker.id]))
            pass_state.changes.track(callback).worker_id = worker.id
            worker.revision += 1
            load[worker.id] += 1
        busy_jobs.add(callback.job_id)


def drop_pending(pool_id: int) -> None:
    """Ends the callbacks of a removed pool that never got a worker."""
    pending = Allocation.objects.filter(observed=Phase.ASSIGNED, worker=None, task__pool_id=pool_id)
    pending.update(observed=Phase.ENDED, cause=Cause.STOPPED.value)
