"""Actions that change a waiting job's priority or hold, and the limits of users and workspaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from django.db.models import Q, QuerySet
from django.utils import timezone

from jobs.access import Target, require_job_owner, select_jobs
from jobs.models import Allocation, Event, Job, Limit, Task
from jobs.routing.limits import RANGES, Limits
from jobs.states import UNFINISHED, Status
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from skyweb.protocol import Phase
from skyweb.spec.limits import MAX_PRIORITY
from users import audit
from users.access import Caller, get_user, get_workspace

WAITING = (Status.PENDING, Status.RECOVERING)


@dataclass(frozen=True)
class Changed:
    job_ids: list[int]
    not_waiting: int


def set_priority(caller: Caller, targets: Sequence[Target], priority: int) -> Changed:
    if abs(priority) > MAX_PRIORITY:
        raise Refused(f"priority: give a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
    with writing():
        jobs, not_waiting = _waiting(caller, targets, "change the priority of", WAITING)
        limits = Limits()
        # Check the owner's priority ceiling only for jobs whose priority rises. A user may lower a priority that an
        # admin set, even if it stays above the ceiling.
        for payer in jobs.filter(priority__lt=priority).values_list("owner", "workspace").distinct():
            limits.require_priority(caller, payer, priority)
        # Skip a group's member that is queued for another attempt. Its priority must stay above MAX_PRIORITY, or it
        # could deadlock with a job that waits for the rest of the group's workers.
        Task.objects.filter(job__in=jobs, priority__lte=MAX_PRIORITY).update(priority=priority)
        _record(caller, jobs.exclude(priority=priority), "job.priority", f"Priority set to {priority}.")
        jobs.update(priority=priority)
        return Changed(_ids(jobs), not_waiting)


def set_held(caller: Caller, targets: Sequence[Target], held: bool) -> Changed:
    verb = "hold" if held else "release"
    with writing():
        jobs, not_waiting = _waiting(caller, targets, verb, WAITING if held else UNFINISHED)
        Task.objects.filter(job__in=jobs).update(held=held)
        _record(caller, jobs.exclude(held=held), f"job.{verb}", "Put on hold." if held else "Released.")
        jobs.update(held=held)
        return Changed(_ids(jobs), not_waiting)


def set_limit(caller: Caller, user: str | None, workspace: str | None, values: Mapping[str, float | None]) -> Limit:
    """Sets the limits of a user or a workspace, or with neither, the defaults for each user.

    A value of None removes that limit. Limits that are not in `values` stay as they are.
    """
    caller.require_admin("set limits")
    if user is not None and workspace is not None:
        raise Refused("Name a user or a workspace, not both.")
    for name, value in values.items():
        lowest, highest = RANGES[name]
        if value is not None and not lowest <= value <= highest:
            raise Refused(f"{name}: {value} is not from {lowest:,} to {highest:,}.")
    with writing():
        limit, _ = Limit.objects.update_or_create(
            user=None if user is None else get_user(caller, user),
            workspace=None if workspace is None else get_workspace(caller, workspace),
            defaults=values,
        )
        audit.record(caller, "limit.set", f"{limit}: {listed(f'{name}={value}' for name, value in values.items())}")
        if all(getattr(limit, name) is None for name in RANGES):
            limit.delete()
        return limit


def _waiting(
    caller: Caller, targets: Sequence[Target], verb: str, statuses: Sequence[str]
) -> tuple[QuerySet[Job], int]:
    """Returns the targeted jobs that are waiting, and how many are not. Raises Conflict if none is waiting."""
    caller.require_member(f"{verb} jobs")
    jobs = select_jobs(caller, targets)
    require_job_owner(caller, jobs, verb)
    # A prefetched job shows as STARTING, but it may return to the queue, so it counts as waiting.
    in_lanes = Allocation.objects.filter(observed=Phase.ASSIGNED).exclude(lane=None).values("job")
    waits = Q(status__in=statuses) | Q(status=Status.STARTING, id__in=in_lanes)
    if not jobs.filter(waits).exists():
        raise Conflict(f"You can only {verb} a waiting job, and {listed(targets, 5)} has started or ended.")
    return jobs.filter(waits), jobs.exclude(waits).count()


def _record(caller: Caller, jobs: QuerySet[Job], action: str, message: str) -> None:
    if job_ids := _ids(jobs):
        bulk.insert_copies(Event(at=timezone.now(), actor=caller.user.username, message=message), job_id=job_ids)
        audit.record(caller, action, f"{listed(job_ids, 100)}: {message}")


def _ids(jobs: QuerySet[Job]) -> list[int]:
    return list(jobs.order_by("id").values_list("id", flat=True))
