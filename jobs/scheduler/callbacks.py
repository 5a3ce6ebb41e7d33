"""Assigns callbacks to workers. A job's callbacks run one at a time, in order, and never delay the job."""

from collections import Counter

from django.db.models import F

from jobs.models import Allocation
from jobs.routing.owner_status import OwnerStatus
from jobs.scheduler import queries
from jobs.scheduler.state import BATCH_SIZE, PassState
from pools.models import Worker, WorkerStatus
from skyweb.protocol import LIVE, Cause, Phase, Want

# The most callbacks that run on one worker at once. They take no share of it, so nothing else limits them.
MAX_PER_WORKER = 4


def dispatch(pass_state: PassState) -> None:
    """Gives due callbacks their workers. If any worker takes one user at a time, call it before planning too."""
    if not queries.has_live_callbacks():
        return
    live = Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.CALLBACK).exclude(desired=Want.STOP)
    live = live.annotate(owner_id=F("job__owner_id"))
    running = list(live.exclude(worker=None))
    pass_state.callback_holds = [(callback.worker_id or 0, callback.owner_id) for callback in running]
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
    usable = [worker for worker in usable if worker.state == Worker.State.READY]  # A drained one may lack its setup.
    pending = live.filter(worker=None, task__pool__in={worker.pool_id for worker in usable})
    with_status = pending.annotate(owner_status=queries.allocation_owner_status())
    # If a job's owner has been deleted, the loop below ends its callbacks without running them. If the owner may not
    # launch for another reason, such as being deactivated, the callbacks stay pending.
    due = with_status.filter(
        owner_status__in=[OwnerStatus.ADMIN.value, OwnerStatus.MEMBER.value, OwnerStatus.DELETED.value]
    )
    kept_out: dict[tuple[int, int], list[Worker]] = {}  # By user and pool: the workers that all have other users.
    for callback in due.select_related("task__shape").order_by("id")[:BATCH_SIZE]:
        assert callback.task
        if callback.owner_status == OwnerStatus.DELETED:
            pass_state.changes.track(callback).observed, callback.cause = Phase.ENDED, Cause.STOPPED
            continue
        by_admin = callback.task.shape.request.by_admin and callback.owner_status == OwnerStatus.ADMIN
        allowed = [one for one in usable if one.pool_id == callback.task.pool_id and (by_admin or not one.admins_only)]
        allowed = [one for one in allowed if not one.drained_at] or allowed  # Let a drained worker empty.
        admitting = _admitting(callback.owner_id, allowed, pass_state) if pass_state.has_one_user_workers else allowed
        candidates = [worker for worker in admitting if load[worker.id] < MAX_PER_WORKER]
        if candidates and callback.job_id not in busy_jobs:
            worker = min(candidates, key=lambda worker: (not pass_state.takes_jobs(worker), load[worker.id]))
            pass_state.changes.track(callback).worker_id = worker.id
            worker.revision += 1
            load[worker.id] += 1
            _hold(worker, callback.owner_id, pass_state)
        elif allowed and not admitting:
            kept_out.setdefault((callback.owner_id, callback.task.pool_id), allowed)
        busy_jobs.add(callback.job_id)
    # Let a worker empty for these callbacks, or an endless queue of another user's jobs would keep them out for good.
    for (owner, _), allowed in kept_out.items():
        _hold(min(allowed, key=lambda worker: pass_state.rooms[worker.id].others(owner)), owner, pass_state)


def _admitting(owner: int, workers: list[Worker], pass_state: PassState) -> list[Worker]:
    """Returns the workers that no other user keeps this one off.

    If it can, it leaves out those where the callback would delay others: one that is empty, or emptying for a job.
    """
    rooms = pass_state.rooms
    admitting = [worker for worker in workers if not rooms[worker.id].others(owner)]
    harmless = [
        worker
        for worker in admitting
        if (users := rooms[worker.id].users) is None or (users.get(owner) and not worker.held_for)
    ]
    return harmless or admitting


def _hold(worker: Worker, owner: int, pass_state: PassState) -> None:
    if worker.one_user_at_a_time:
        pass_state.rooms[worker.id].hold_for(owner)
        pass_state.callback_holds.append((worker.id, owner))


def drop_pending(pool_id: int) -> None:
    """Ends the callbacks of a removed pool that never got a worker."""
    pending = Allocation.objects.filter(observed=Phase.ASSIGNED, worker=None, task__pool_id=pool_id)
    pending.update(observed=Phase.ENDED, cause=Cause.STOPPED.value)
