"""Cancels jobs."""

from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, Min, QuerySet
from django.utils import timezone

from jobs.access import among, select_jobs
from jobs.actions.matching import Choice, Chosen, Matched, Matching, choose
from jobs.actions.shown import Shown
from jobs.models import Event, Job, Submission, Task
from jobs.states import UNFINISHED, EndReason, Status, TaskState
from skyweb.base.db import bulk
from skyweb.base.errors import NotFound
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
    matched: Matched | None = None  # Set if filters chose the jobs.


def cancel(caller: Caller, choice: Choice, dry_run: bool = False) -> Cancelled:
    """Cancels the chosen jobs. Once this returns they will end as CANCELLED, even if the server crashes."""
    chosen, actor = _choose(caller, choice), caller.user.username

    def cancel_batch(jobs: QuerySet[Job]) -> None:
        message, now = f"Cancelled by {actor}.", timezone.now()
        _cancel_pending_in_bulk(jobs, message, now, actor)
        request_cancel(jobs, EndReason.CANCELLED, message, now, actor)
        audit.record(caller, "job.cancel", listed(sorted(jobs.values_list("id", flat=True)), 100) + chosen.note)

    # The newest go first, or the end of one batch would let the next start, or fail the jobs that depend on it.
    cancelling = chosen.ids if dry_run else chosen.change(cancel_batch, newest_first=True)
    already_ended = chosen.unsuited + len(chosen.ids) - len(cancelling)
    if isinstance(choice, Matching | Shown) or not already_ended:
        return Cancelled(cancelling, 0, matched=chosen.matched)
    latest_tries = select_jobs(caller, choice).values("latest_try")
    retries = Job.objects.filter(id__in=latest_tries, ended_at=None, cancel_requested_at=None)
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


def _choose(caller: Caller, choice: Choice) -> Chosen:
    """Like `choose`, except that a name, a pool, `all` or `all_users` alone means what it does to `sky jobs cancel`."""
    if not isinstance(choice, Matching) or choice.selectors not in ({"name"}, {"pool"}, {"all"}, {"all_users"}):
        return choose(caller, choice, "cancel")
    everyones = choice.model_copy(update={"all_users": caller.is_admin})
    if choice.name is None:
        # These mean "leave nothing running", so it is no error if nothing is.
        return choose(caller, everyones if choice.pool else choice, "cancel", or_none=True)
    # Names are not unique, so an admin cancels other users' jobs by name only if none of their own matches.
    try:
        return choose(caller, choice, "cancel")
    except NotFound:
        return choose(caller, everyones, "cancel")


def _cancel_pending_in_bulk(jobs: QuerySet[Job], message: str, now: datetime, actor: str) -> None:
    """Ends the pending members of large arrays with a few bulk updates.

    Members whose end triggers more work (a later stage, a callback, a dependent job) are left to the scheduler. So is
    one member of each array, so that the scheduler rechecks the array's limits and sends its notifications.
    """
    waiting = jobs.filter(status=Status.PENDING)
    sizes = waiting.order_by().values_list("submission").annotate(Min("id"), Count("id"))
    firsts = {array_id: first for array_id, first, _ in sizes.filter(id__count__gte=MIN_BULK_CANCEL)}
    arrays = [
        array.id
        for array in Submission.objects.filter(id__in=firsts)
        if len(array.spec.tasks) == 1 and not array.spec.tasks[0].event_callback
    ]
    # With the index, SQLite would look up every pair of an array and a chosen id.
    members = waiting.filter(among("submission", arrays), dependents=None).exclude(id__in=firsts.values())
    tasks = Task.objects.filter(job__in=members)
    if not (task_ids := dict(tasks.values_list("job", "id"))):
        return
    outcome = {"ended_at": now, "failure_reason": message}
    tasks.update(**outcome, state=TaskState.ENDED, end_reason=EndReason.CANCELLED)
    request = {"cancel_requested_at": now, "cancel_reason": EndReason.CANCELLED, "cancel_message": message}
    members.update(**outcome, **request, status=Status.CANCELLED, queued_as=None, due_at=None, wait_reason="")
    bulk.insert_copies(Event(at=now, status=Status.CANCELLING, actor=actor, message=CANCEL_REQUESTED), job_id=task_ids)
    end = Event(at=now, status=Status.CANCELLED, message=message)
    bulk.insert_copies(end, job_id=task_ids, task_id=task_ids.values())
