"""Gives each task's event_callback runs a worker, one at a time and in order. No job ever waits for them."""

from collections import Counter

from jobs.models import Allocation
from jobs.routing.owner_status import OwnerStatus
from jobs.scheduler import queries
from jobs.scheduler.state import BATCH_SIZE, PassState
from skyweb.protocol import LIVE, Cause, Phase, Want

MOST_PER_WORKER = 4  # They take no share of the worker, so their number is what is bounded.


def dispatch(pass_state: PassState) -> None:
    if not queries.has_live_callbacks():
        return
    live = Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.CALLBACK).exclude(desired=Want.STOP)
    running = list(live.exclude(worker=None))
    load = Counter(callback.worker_id for callback in running)
    busy_jobs = set()
    for callback in running:
        if pass_state.worker(callback.worker_id).out_of_reach:
            pass_state.set_desired(
                pass_state.changes.track(callback), Want.STOP
            )  # It may have run, so it is not run again.
        else:
            busy_jobs.add(callback.job_id)
    # A worker that is draining still serves: a pool that is going down owes its jobs their last callbacks.
    usable = [worker for worker in pass_state.workers.values() if worker.status in ("READY", "DRAINING")]
    served = live.filter(worker=None, task__pool__in={worker.pool_id for worker in usable})
    owned = served.annotate(owner_status=queries.allocation_owner_status())
    # Any others wait until their owner may launch again.
    due = owned.filter(owner_status__in=[OwnerStatus.ADMIN.value, OwnerStatus.MEMBER.value, OwnerStatus.DELETED.value])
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
            and load[worker.id] < MOST_PER_WORKER
            and (by_admin or not worker.admins_only)
        ]
        if candidates and callback.job_id not in busy_jobs:
            worker = min(candidates, key=lambda worker: (not pass_state.takes_jobs(worker), load[worker.id]))
            pass_state.changes.track(callback).worker_id = worker.id
            worker.revision += 1
            load[worker.id] += 1
        busy_jobs.add(callback.job_id)


def drop_unserved(pool_id: int) -> None:
    unserved = Allocation.objects.filter(observed=Phase.ASSIGNED, worker=None, task__pool_id=pool_id)
    unserved.update(observed=Phase.ENDED, cause=Cause.STOPPED.value)
