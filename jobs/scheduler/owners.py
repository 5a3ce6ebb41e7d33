"""Stops queued tasks from starting with rights that their owner has lost since the launch."""

from dataclasses import replace

from jobs.actions.cancel import request_cancel
from jobs.models import Job, Shape, Task
from jobs.routing.owner_status import OwnerStatus
from jobs.scheduler.state import PassState
from jobs.states import EndReason, TaskState
from pools.infra import offers
from pools.models import Pool
from pools.workers.rooms import possible_rooms, worker_sizes

DEMOTED = "Its owner is no longer an admin, and the workers that it could use run jobs as the server's user."
DELETED = "Not run, because its owner has been deleted."
WAIT_REASONS = {
    OwnerStatus.OUTSIDER: "Its owner is not a member of the private workspace. An admin can add them to let it start.",
    OwnerStatus.VIEWER: "Its owner is now a viewer. The job can start if an admin gives them the role `user`.",
    OwnerStatus.DEACTIVATED: "Its owner has been deactivated. The job can start if an admin reactivates them.",
    OwnerStatus.DELETED: DELETED,
}


def check_owner(shape: Shape, status: OwnerStatus, pool: Pool) -> str:
    """Returns why the shape's tasks may not start, or "" if they may.

    If the owner is no longer an admin, it also clears `by_admin` on the shape's request, in memory only.
    """
    if status in WAIT_REASONS:
        return WAIT_REASONS[status]
    if shape.request.by_admin and status != OwnerStatus.ADMIN:
        shape.request = replace(shape.request, by_admin=False)
        return DEMOTED if _is_for_admins(pool) else ""
    return ""


def cancel_queued(shape: Shape, pass_state: PassState) -> None:
    queued = Task.objects.filter(state=TaskState.QUEUED, held=False, shape=shape)
    if request_cancel(Job.objects.filter(id__in=queued.values("job_id")), EndReason.CANCELLED, DELETED, pass_state.now):
        pass_state.run_again = True


def _is_for_admins(pool: Pool) -> bool:
    """Whether all the pool's workers run jobs as the server's user. For a job pool: whether any of its infras does."""
    if pool.job_id:
        used = {source["infra"] for sources in pool.versions.values_list("sources", flat=True) for source in sources}
        return any(provider.as_server for provider in offers.configured_providers() if provider.infra in used)
    rooms = worker_sizes(pool) if pool.infra else possible_rooms(pool)
    return bool(rooms) and all(room.admins_only for room in rooms)
