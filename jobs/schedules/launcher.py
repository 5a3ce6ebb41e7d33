"""Launches due schedules. This runs outside the scheduler's pass, because parsing and the admin policy can be slow.

A run is one due time of a schedule. One transaction writes the run's jobs, its `ScheduledRun` row and the schedule's
next due time, so a crash can neither lose nor repeat a run.
"""

import logging
from collections import deque
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain, takewhile

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from jobs.access import members_of
from jobs.actions import ownership
from jobs.actions.cancel import request_cancel
from jobs.actions.submit import create_jobs, draft
from jobs.models import Event, Job, Schedule, ScheduledRun, Submission
from jobs.notifications import outbox
from jobs.schedules import cron, queries
from jobs.schedules.frozen import launch_of, owner_of
from jobs.states import UNFINISHED, EndReason
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.errors import Refused
from skyweb.spec import SpecError
from users.access import Caller

logger = logging.getLogger(__name__)
Outcome = ScheduledRun.Outcome
LATE_AFTER = timedelta(minutes=5)
MAX_CLOCK_SKEW = timedelta(minutes=1)  # The largest expected difference between the clocks of the server's processes.
MAX_RUN_HISTORY = 200


def launch_due(now: datetime) -> None:
    for schedule in queries.due_schedules(now, now + MAX_CLOCK_SKEW):
        try:
            if schedule.planned_at > now + MAX_CLOCK_SKEW:
                _replan(schedule, now)
            if schedule.next_at and schedule.next_at <= now:
                _run_schedule(schedule, now)
        except (OperationalError, InterfaceError):
            raise
        # Any other error, such as a time zone that no longer exists, pauses the schedule. Otherwise it would stay due
        # and fail again at every poll.
        except Exception as error:
            _pause_after_error(schedule, error, now)


def _unchanged(schedule: Schedule) -> QuerySet[Schedule]:
    """Returns a queryset that holds the schedule only if it has not run or been changed since it was read."""
    as_read = {name: getattr(schedule, name) for name in ("id", "next_at", "planned_at", "edited_at")}
    return Schedule.objects.filter(**as_read)


def _pause_after_error(schedule: Schedule, error: Exception, now: datetime) -> None:
    run = ScheduledRun(schedule=schedule, due_at=now)
    with writing(wake=None):
        if _unchanged(schedule).update(next_at=None):
            _record_refusal(schedule, run, error, now)
            run.save()


def _replan(schedule: Schedule, now: datetime) -> None:
    """Recomputes `next_at` after the clock was set back. Otherwise nothing would run until the old `next_at`."""
    with writing(wake=None):
        if not _unchanged(schedule).exists():
            return
        start, recorded = now - LATE_AFTER, _recorded_times(schedule)
        # The stored runs are at their limit and all later than `start`, so a run since `start` may have been deleted.
        # Start from now instead, or that run could be launched twice.
        if len(recorded) == MAX_RUN_HISTORY and min(recorded) > start:
            start = now - timedelta(seconds=1)
        if schedule.active_since and schedule.active_since <= now:
            start = max(start, schedule.active_since)
        schedule.runs.filter(due_at__gt=start, outcome=Outcome.MISSED).delete()
        schedule.next_at, schedule.planned_at = _next_time(schedule, start, _recorded_times(schedule)), now
        schedule.save(update_fields=["next_at", "planned_at"])


def _run_schedule(schedule: Schedule, now: datetime) -> None:
    due_times, recorded = _due_times(schedule, now), _recorded_times(schedule)
    is_late = now - due_times[-1] > LATE_AFTER
    # A `planned_at` well before `active_since` means that the clock was set back. Once it is right again, ignore the
    # due times from before the schedule was created or resumed.
    since = schedule.active_since
    earliest = min(since, now - LATE_AFTER) if since and schedule.planned_at < since - MAX_CLOCK_SKEW else due_times[0]
    runs = [
        ScheduledRun(schedule=schedule, due_at=at, outcome=Outcome.MISSED, message="The scheduler was not running.")
        for at in due_times
        if at >= earliest and at not in recorded
    ]
    run = runs[-1] if runs and runs[-1].due_at == due_times[-1] else None
    prepared = _prepare(schedule) if run and not (is_late and schedule.missed == Schedule.Missed.SKIP) else None
    with writing():
        if not _unchanged(schedule).update(next_at=_next_time(schedule, now, recorded), planned_at=now):
            return
        if run and prepared:
            run.outcome, run.message = Outcome.LAUNCHED, "Launched after its due time." if is_late else ""
            try:
                if isinstance(prepared, Exception):
                    raise prepared
                with transaction.atomic():
                    _launch(schedule, prepared, run)
            except (OperationalError, InterfaceError):
                raise  # The database is unavailable. Roll back, so that the run stays due.
            except Exception as error:
                _record_refusal(schedule, run, error, now)
        ScheduledRun.objects.bulk_create(runs)
        schedule.runs.exclude(id__in=schedule.runs.order_by("-id").values("id")[:MAX_RUN_HISTORY]).delete()


def _recorded_times(schedule: Schedule) -> set[datetime]:
    return set(schedule.runs.values_list("due_at", flat=True))


def _next_time(schedule: Schedule, after: datetime, recorded: set[datetime]) -> datetime | None:
    """Returns the next due time that has no recorded run, so that a clock set back repeats no run."""
    return next((at for at in cron.times_after(schedule.cron, schedule.time_zone, after) if at not in recorded), None)


def _due_times(schedule: Schedule, now: datetime) -> deque[datetime]:
    """Returns the latest due times up to `now`, at most MAX_RUN_HISTORY of them.

    This searches back from `now` over a period that widens only as needed, because after a clock jump there can be
    millions of due times since `next_at`.
    """
    assert schedule.next_at
    window = timedelta(minutes=MAX_RUN_HISTORY)
    while True:
        covers_all = window >= now - schedule.next_at
        later = cron.times_after(schedule.cron, schedule.time_zone, schedule.next_at if covers_all else now - window)
        due_times = deque(chain([schedule.next_at] * covers_all, takewhile(now.__ge__, later)), MAX_RUN_HISTORY)
        if covers_all or len(due_times) == MAX_RUN_HISTORY:
            return due_times
        window *= 4


def _prepare(schedule: Schedule) -> Submission | Exception:
    """Returns the unsaved submission for a run, or the exception that prevented it, for the caller to record.

    It uses the owner's current rights and secrets, and the current admin policy.
    """
    try:
        submission, _ = draft(owner_of(schedule), replace(launch_of(schedule), workspace=schedule.workspace.name))
        submission.pool = schedule.pool
        return submission
    except Exception as error:
        return error


def _launch(schedule: Schedule, submission: Submission, run: ScheduledRun) -> None:
    earlier = Job.objects.filter(members_of([schedule.latest_id or 0]), status__in=UNFINISHED)
    if schedule.overlap == Schedule.Overlap.SKIP and (unfinished := earlier.first()):
        run.outcome, run.message = Outcome.SKIPPED, f"Job {unfinished.id}, from the previous run, had not ended."
        return
    owners = ownership.owners_now(submission, with_secrets=True)
    ownership.require_same_owners(schedule.owners, owners, schedule.owner)
    if schedule.overlap == Schedule.Overlap.REPLACE:
        request_cancel(earlier, EndReason.CANCELLED, f"Replaced by the next run of {schedule}.", timezone.now())
    submitted = create_jobs(Caller(schedule.owner), submission, dict.fromkeys(range(submission.num_jobs)), [])
    edited = f", which {schedule.edited_by} last edited" * (schedule.edited_by not in ("", schedule.owner.username))
    event = Event(at=submission.created_at, message=f"Launched by {schedule}{edited}.")
    bulk.insert_copies(event, job_id=submitted.job_ids)
    Schedule.objects.filter(id=schedule.id).update(latest=submission, owners=owners | schedule.owners, refusal="")
    run.target = submitted.array or str(submitted.job_ids[0])


def _record_refusal(schedule: Schedule, run: ScheduledRun, error: Exception, now: datetime) -> None:
    run.outcome, run.message = Outcome.REFUSED, str(error)
    # An unexpected error is logged, not raised, so that the other schedules still run.
    if not isinstance(error, Refused | SpecError):
        logger.error("Could not launch %s", schedule, exc_info=error)
        run.message = "An internal error; see the scheduler's log."
    Schedule.objects.filter(id=schedule.id).update(refusal=run.message, refused_at=now)
    if schedule.owner.removed_at:
        Schedule.objects.filter(id=schedule.id).update(next_at=None)
    to = outbox.allowed(schedule.workspace_id).filter(name__in=schedule.notify)
    details = {"title": f"A run of {schedule} was refused", "reason": run.message, "schedule_id": schedule.id}
    details |= {"name": schedule.name, "user": schedule.owner.username, "workspace": schedule.workspace.name}
    outbox.post(
        to, f"schedule {schedule.id} {run.due_at}", now, "failure", outbox.page_path("schedule", schedule.id), **details
    )
