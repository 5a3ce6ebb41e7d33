"""Actions that change a waiting job's priority or hold, and the limits of users and workspaces."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from django.db.models import Q, QuerySet
from django.utils import timezone

from jobs.actions.matching import Choice, Chosen, Matched, Matching, choose, transaction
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
    matched: Matched | None = None  # Set if filters chose the jobs.


def set_priority(caller: Caller, choice: Choice, priority: int, dry_run: bool = False) -> Changed:
    if abs(priority) > MAX_PRIORITY:
        raise Refused(f"priority: give a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
    with transaction(dry_run):
        chosen = _choose(caller, choice, "change the priority of", "waiting", _is_waiting())
        jobs, limits = chosen.jobs, Limits()
        # Check the owner's priority ceiling only for jobs whose priority rises. A user may lower a priority that an
        # admin set, even if it stays above the ceiling.
        for payer in jobs.filter(priority__lt=priority).values_list("owner", "workspace").distinct():
            limits.require_priority(caller, payer, priority)
        if not dry_run:
            # Skip a group's member that is queued for another attempt. Its priority must stay above MAX_PRIORITY, or it
            # could deadlock with a job that waits for the rest of the group's workers.
            Task.objects.filter(job__in=jobs, priority__lte=MAX_PRIORITY).update(priority=priority)
            _update(caller, chosen, "job.priority", f"Priority set to {priority}.", priority=priority)
        return Changed(_ids(jobs), chosen.unsuited, chosen.matched)


def set_held(caller: Caller, choice: Choice, held: bool, dry_run: bool = False) -> Changed:
    verb = "hold" if held else "release"
    with transaction(dry_run):
        if held:
            chosen = _choose(caller, choice, verb, "waiting", _is_waiting())
        elif isinstance(choice, Matching):
            chosen = replace(choose(caller, choice, verb, "held", Q(held=True)), unsuited=0)
        else:
            chosen = _choose(caller, choice, verb, "unfinished", Q(status__in=UNFINISHED))
        if not dry_run:
            Task.objects.filter(job__in=chosen.jobs).update(held=held)
            _update(caller, chosen, f"job.{verb}", "Put on hold." if held else "Released.", held=held)
        return Changed(_ids(chosen.jobs), chosen.unsuited, chosen.matched)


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
    """Like `choose`, but also leaves out the jobs named by id that do not suit. Raises Conflict if none does."""
    chosen = choose(caller, choice, verb, state, suits)
    if isinstance(choice, Matching):
        return chosen
    if not chosen.jobs.filter(suits).exists():
        raise Conflict(f"You can only {verb} a waiting job, and {listed(choice, 5)} has started or ended.")
    return Chosen(chosen.jobs.filter(suits), unsuited=chosen.jobs.exclude(suits).count())


def _update(caller: Caller, chosen: Chosen, action: str, message: str, **values: int) -> None:
    """Gives the jobs the values, and records that for those which had others."""
    jobs = chosen.jobs.exclude(**values)
    if job_ids := _ids(jobs):
        bulk.insert_copies(Event(at=timezone.now(), actor=caller.user.username, message=message), job_id=job_ids)
        audit.record(caller, action, f"{listed(job_ids, 100)}{chosen.note}: {message}")
        jobs.update(**values)


def _ids(jobs: QuerySet[Job]) -> list[int]:
    return list(jobs.order_by("id").values_list("id", flat=True))
