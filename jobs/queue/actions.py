"""Actions that change a waiting job's priority or hold, and the limits of users and workspaces."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from django.db.models import Q, QuerySet
from django.utils import timezone

from jobs.actions.matching import Choice, Chosen, Matched, Matching, choose
from jobs.actions.shown import Shown
from jobs.models import Allocation, Event, Job, Limit, Task
from jobs.routing.limits import RANGES, Limits
from jobs.states import WAITING, Status
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from skyweb.protocol import Phase
from skyweb.spec.limits import MAX_PRIORITY
from users import audit
from users.access import Caller, get_user, get_workspace


@dataclass(frozen=True)
class Changed:
    job_ids: list[int]
    not_waiting: int
    matched: Matched | None = None  # Set if filters chose the jobs.


def set_priority(caller: Caller, choice: Choice, priority: int, dry_run: bool = False) -> Changed:
    if abs(priority) > MAX_PRIORITY:
        raise Refused(f"priority: give a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
    chosen, limits = _choose(caller, choice, "change the priority of", "waiting", _is_waiting()), Limits()
    # Check the owner's priority ceiling only for jobs whose priority rises. A user may lower a priority that an admin
    # set, even if it stays above the ceiling.
    ids, rising = set(chosen.ids), chosen.query.filter(priority__lt=priority).values_list("id", "owner", "workspace")
    for payer in {(owner, workspace) for job_id, owner, workspace in rising if job_id in ids}:
        limits.require_priority(caller, payer, priority)

    def update(jobs: QuerySet[Job]) -> None:
        # Skip a group's member that is queued for another attempt. Its priority must stay above MAX_PRIORITY, or it
        # could deadlock with a job that waits for the rest of the group's workers.
        Task.objects.filter(job__in=jobs, priority__lte=MAX_PRIORITY).update(priority=priority)
        _update(caller, jobs, chosen, "job.priority", f"Priority set to {priority}.", priority=priority)

    return _changed(chosen, chosen.ids if dry_run else chosen.change(update))


def set_held(caller: Caller, choice: Choice, held: bool, dry_run: bool = False) -> Changed:
    verb = "hold" if held else "release"
    if held:
        chosen = _choose(caller, choice, verb, "waiting", _is_waiting())
    elif isinstance(choice, Matching | Shown):
        chosen = replace(choose(caller, choice, verb, "held", Q(held=True)), unsuited=0)
    else:
        chosen = _choose(caller, choice, verb, "unfinished", Q())

    def update(jobs: QuerySet[Job]) -> None:
        Task.objects.filter(job__in=jobs).update(held=held)
        _update(caller, jobs, chosen, f"job.{verb}", "Put on hold." if held else "Released.", held=held)

    # In this order, a job that starts between two batches does not overtake an older one.
    return _changed(chosen, chosen.ids if dry_run else chosen.change(update, newest_first=held))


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


def _is_waiting() -> Q:
    # A prefetched job shows as STARTING, but it may return to the queue, so it counts as waiting.
    in_lanes = Allocation.objects.filter(observed=Phase.ASSIGNED).exclude(lane=None).values("job")
    return Q(status__in=WAITING) | Q(status=Status.STARTING, id__in=in_lanes)


def _choose(caller: Caller, choice: Choice, verb: str, state: str, suits: Q) -> Chosen:
    """Like `choose`, but raises Conflict if none of the jobs that are named by id suits."""
    chosen = choose(caller, choice, verb, state, suits)
    if not (chosen.ids or isinstance(choice, Matching | Shown)):
        raise Conflict(f"You can only {verb} a waiting job, and {listed(choice, 5)} has started or ended.")
    return chosen


def _update(caller: Caller, jobs: QuerySet[Job], chosen: Chosen, action: str, message: str, **values: int) -> None:
    """Gives the jobs the values, and records that for those which had others."""
    jobs = jobs.exclude(**values)
    if job_ids := sorted(jobs.values_list("id", flat=True)):
        bulk.insert_copies(Event(at=timezone.now(), actor=caller.user.username, message=message), job_id=job_ids)
        audit.record(caller, action, f"{listed(job_ids, 100)}{chosen.note}: {message}")
        jobs.update(**values)


def _changed(chosen: Chosen, job_ids: list[int]) -> Changed:
    return Changed(job_ids, chosen.unsuited + len(chosen.ids) - len(job_ids), chosen.matched)
