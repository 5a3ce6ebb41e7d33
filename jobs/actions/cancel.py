"""Cancels jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, QuerySet
from django.utils import timezone

from jobs.access import Target, among, require_job_owner, select_jobs, visible_jobs
from jobs.models import Event, Job, Submission, Task
from jobs.states import UNFINISHED, EndReason, Status, TaskState
from pools.access import get_pool
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.errors import NotFound, Refused
from skyweb.base.wording import listed
from users import audit
from users.access import Caller

CANCEL_REQUESTED = "Cancel requested."
# When at least this many pending members of an array are cancelled, the request ends them itself, in bulk, instead of
# leaving them to the scheduler.
MIN_BULK_CANCEL = 100


@dataclass(frozen=True)
class Cancelled:
    job_ids: list[int]
    already_ended: int
    running_retries: list[int] = field(default_factory=list)  # The unfinished retries of those that had ended.


def cancel(
    caller: Caller,
    job_ids: Sequence[Target] | None = None,
    name: str | None = None,
    pool: str | None = None,
    mine: bool = False,
    all_users: bool = False,
) -> Cancelled:
    """Cancels the selected jobs. Once this returns they will end as CANCELLED, even if the server crashes."""
    # Exactly one of these arguments must be given. An empty list or name is refused, not ignored, so that a mistake can
    # never cancel all jobs.
    given = [choice for choice in (job_ids, name, pool, mine, all_users) if choice not in (None, False)]
    if len(given) != 1 or not given[0]:
        raise Refused("Give exactly one of job_ids, name, pool, all and all_users.")
    caller.require_member("cancel jobs")
    if all_users:
        caller.require_admin("cancel all users' jobs")
    with writing():
        if job_ids:
            jobs = select_jobs(caller, job_ids)
            require_job_owner(caller, jobs, "cancel")
        else:
            jobs = visible_jobs(caller).filter(status__in=UNFINISHED)
            if name:
                jobs = jobs.filter(among("name", [name]))
            if pool:
                jobs = jobs.filter(among("pool", [get_pool(caller, pool).id]))
            # Names are not unique, so an admin cancels other users' jobs by name only if none of their own matches.
            own = jobs.filter(among("owner", [caller.user.id]))
            if mine or not caller.is_admin or (name and own.exists()):
                jobs = own
            if name and not jobs.exists():
                raise NotFound(f"You have no unfinished job named {name!r}.")
        actor, now = caller.user.username, timezone.now()
        message = f"Cancelled by {actor}."
        ended = _cancel_pending_in_bulk(jobs, message, now, actor)
        request_cancel(jobs, EndReason.CANCELLED, message, now, actor)
        cancelling = sorted([*ended, *jobs.filter(status=Status.CANCELLING).values_list("id", flat=True)])
        if cancelling:
            audit.record(caller, "job.cancel", listed(cancelling, 100))
        if not job_ids or not (already_ended := jobs.count() - len(cancelling)):
            return Cancelled(cancelling, 0)
        retries = Job.objects.filter(id__in=jobs.values("latest_try"), ended_at=None, cancel_requested_at=None)
        return Cancelled(cancelling, already_ended, list(retries.order_by("id").values_list("id", flat=True)))


def request_cancel(jobs: QuerySet[Job], reason: EndReason, message: str, now: datetime, actor: str = "") -> list[int]:
    """Flags the jobs for the scheduler to cancel, and returns the ids newly flagged.

    Call this inside a `writing()` transaction.
    """
    jobs = jobs.filter(status__in=UNFINISHED, cancel_requested_at=None)
    if job_ids := list(jobs.values_list("id", flat=True)):
        # The scheduler normally sets statuses. CANCELLING is set here so that it shows even if the scheduler is down.
        request = {"cancel_requested_at": now, "cancel_reason": reason, "cancel_message": message}
        jobs.update(**request, status=Status.CANCELLING, due_at=now)
        event_message = CANCEL_REQUESTED if actor else message
        bulk.insert_copies(Event(at=now, status=Status.CANCELLING, actor=actor, message=event_message), job_id=job_ids)
    return job_ids


def _cancel_pending_in_bulk(jobs: QuerySet[Job], message: str, now: datetime, actor: str) -> list[int]:
    """Ends the pending members of large arrays with a few bulk updates, and returns their ids.

    Members whose end triggers more work (a later stage, a callback, a dependent job) are left to the scheduler. So is
    one member of each array, so that the scheduler rechecks the array's limits and sends its notifications.
    """
    waiting = jobs.filter(status=Status.PENDING)
    ended: list[int] = []
    sizes = waiting.order_by().values_list("submission").annotate(Count("id")).filter(id__count__gte=MIN_BULK_CANCEL)
    for array in Submission.objects.filter(id__in=[array_id for array_id, _ in sizes]):
        if len(array.spec.tasks) > 1 or array.spec.tasks[0].event_callback:
            continue
        members = waiting.filter(submission=array, dependents=None)
        members = members.exclude(id__in=list(members.order_by("rank").values_list("id", flat=True)[:1]))
        tasks = Task.objects.filter(job__in=members)
        if not (task_ids := dict(tasks.values_list("job", "id"))):
            continue
        outcome = {"ended_at": now, "failure_reason": message}
        tasks.update(**outcome, state=TaskState.ENDED, end_reason=EndReason.CANCELLED)
        request = {"cancel_requested_at": now, "cancel_reason": EndReason.CANCELLED, "cancel_message": message}
        members.update(**outcome, **request, status=Status.CANCELLED, queued_as=None, due_at=None, wait_reason="")
        bulk.insert_copies(
            Event(at=now, status=Status.CANCELLING, actor=actor, message=CANCEL_REQUESTED), job_id=task_ids
        )
        end = Event(at=now, status=Status.CANCELLED, message=message)
        bulk.insert_copies(end, job_id=task_ids, task_id=task_ids.values())
        ended += task_ids
    return ended
