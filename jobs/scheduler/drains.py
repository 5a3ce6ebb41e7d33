"""Puts drains into force, finds the workers that they have emptied, and keeps pools from undoing them."""

from jobs.models.queries import work_on
from jobs.scheduler.state import PassState
from pools.maintenance.coverage import Drains
from pools.maintenance.queries import all_drains
from pools.models import LOCAL, Drain, Pool, PoolEvent, Worker


def begin(pass_state: PassState) -> None:
    """Starts the drains whose time has come, and drains the workers that have joined since. Call it first."""
    for drain in pass_state.drains.rows:
        if drain.pool_id and drain.pool_id not in pass_state.pools:
            Drain.objects.filter(id=drain.id).delete()
        elif drain.worker_id and drain.worker_id not in pass_state.workers and not drain.host:
            _pass_on_or_end(drain, pass_state)  # That of an SSH host covers the worker's successor already.
        else:
            continue
        pass_state.drains = Drains(all_drains())  # Or this pass could give a job to the worker that now has the drain.
    drains = pass_state.drains
    for drain in drains.rows:
        if not drain.in_force and drain.starts_at <= pass_state.now:
            pass_state.changes.track(drain).in_force = True
            message = f"The {drain} has begun{drain.ending}"
            for pool in pass_state.pools.values():
                if drain.pool_id == pool.id or not (drain.pool_id or pool.job_id):
                    pass_state.add(PoolEvent(pool=pool, worker_id=drain.worker_id, at=pass_state.now, message=message))
    for worker in pass_state.workers.values() if drains.rows else ():
        if worker.drained_at or drains.covering(worker):
            drains.apply_to(worker)


def mark_emptied(pass_state: PassState) -> None:
    """Finds the drained workers that have nothing left to do.

    Call it after the pass has saved the callbacks that it dispatched, because an emptied worker gets none.
    """
    drained = [worker for worker in pass_state.workers.values() if worker.drained_at] if pass_state.drains.rows else []
    if not drained:
        return
    busy = {worker_id for worker_id, _, _ in work_on([worker.id for worker in drained])}
    for worker in drained:
        was_emptied, worker.emptied = worker.emptied, worker.id not in busy and not worker.unreported
        if worker.emptied and not was_emptied:
            pass_state.add_worker_event(worker, f"Worker {worker} is drained: nothing runs on it.")
        if worker.emptied and worker.offer and not worker.removal_requested_at and needs_stand_in(worker, pass_state):
            worker.removal_requested_at, pass_state.run_again = pass_state.now, True  # Or it would be billed for good.
    pass_state.save()


def needs_stand_in(worker: Worker, pass_state: PassState) -> bool:
    """Whether the worker is idle and under a drain of its own in an autoscaling pool, which then does not count it."""
    if not (worker.drained_at and (own := pass_state.drains.own(worker)) and own.in_force):
        return False
    return _autoscales(pass_state.pools[worker.pool_id]) and not pass_state.rooms[worker.id].occupants


def is_spared(worker: Worker, pass_state: PassState) -> bool:
    """Whether a drained local or SSH worker stays though it is lost or outdated, since its machine is being worked on.

    It still goes if a user removes it, brings its pool down or makes the pool smaller.
    """
    if not (worker.drained_at and worker.infra and worker.token_digest) or worker.offer:
        return False
    pool = pass_state.pools[worker.pool_id]
    if worker.removal_requested_at or pool.down_requested_at or worker.state == Worker.State.FAILED:
        return False
    return bool(worker.lost_at) or worker.version_id != pool.version_id


def keeps_size(pool: Pool, pass_state: PassState) -> bool:
    """Whether a drained pool does not scale down, because its machines cost nothing and it will need them again."""
    return pass_state.drains.closes(pool.id) and not any(worker.offer for worker in pass_state.workers_of(pool.id))


def is_closing(worker: Worker, pass_state: PassState) -> bool:
    """Whether a waiting task may not use the worker, and a drain of its own is scheduled."""
    if worker.drained_at or not pass_state.drains.own(worker):
        return False
    return any(worker.id in shape.request.excluded for shape in pass_state.waiting_shapes[worker.pool_id])


def _autoscales(pool: Pool) -> bool:
    return not pool.job_id and pool.min_workers < pool.max_workers


def _pass_on_or_end(drain: Drain, pass_state: PassState) -> None:
    """Gives a gone local worker's scheduled drain to the worker that has replaced it. Ends any other gone worker's."""
    gone, row = pass_state.worker(drain.worker_id), Drain.objects.filter(id=drain.id)
    # `evict` is set on a worker that a user removed.
    if gone.infra == LOCAL and not (drain.in_force or gone.evict) and (heir := _successor(gone, drain, pass_state)):
        row.update(worker=heir)
        message = f"Worker {heir} replaces {gone}, so it will be drained at {drain.time_text}{drain.ending}"
        pass_state.add_worker_event(heir, message)
    else:
        row.delete()
        pass_state.add_worker_event(gone, f"Worker {gone} is gone, so its drain has ended.")
    pass_state.run_again = True


def _successor(gone: Worker, drain: Drain, pass_state: PassState) -> Worker | None:
    """Of the local workers that were made since the drain was ordered, one with the same GPUs, or else the newest."""
    drained = Drain.objects.exclude(worker=None).values("worker")
    later = Worker.objects.filter(pool=gone.pool_id, infra=LOCAL, created_at__gt=drain.created_at).exclude(
        id__in=drained
    )
    live = later.exclude(state__in=(Worker.State.STOPPING, Worker.State.GONE))
    return max(live, key=lambda worker: (any(gpu in gone.gpus for gpu in worker.gpus), worker.id), default=None)
