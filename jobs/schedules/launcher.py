"""Launches the schedules that are due, beside the scheduler: parsing a file and asking the policy can be slow.

A run's jobs, its record and the schedule's next time are one transaction, so a crash neither loses nor repeats it.
"""

import logging
from collections import deque
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain, takewhile

from cryptography.fernet import InvalidToken
from django.db import InterfaceError, OperationalError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from jobs.actions import ownership
from jobs.actions.cancel import request_cancel
from jobs.actions.submit import Launch, create_jobs, draft
from jobs.models import Event, Job, Schedule, ScheduledRun, Submission
from jobs.notifications import outbox
from jobs.schedules import cron
from jobs.states import UNFINISHED, EndReason
from skyweb.base.database import writing
from skyweb.base.db import bulk, sql
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import Forbidden, Refused
from skyweb.spec import SpecError
from users.access import Caller
from users.encryption import unseal

logger = logging.getLogger(__name__)
Outcome = ScheduledRun.Outcome
ON_TIME = timedelta(minutes=5)
CLOCKS_DIFFER_BY = timedelta(minutes=1)  # At most, between the server's processes.
MAX_RUN_HISTORY = 200


def launch_due(now: datetime) -> None:
    due_or_set_back = "next_at <= %s OR (next_at IS NOT NULL AND planned_at > %s) ORDER BY next_at"
    for schedule in sql.select(Schedule, due_or_set_back, now, now + CLOCKS_DIFFER_BY):
        try:
            if schedule.planned_at > now + CLOCKS_DIFFER_BY:
                _plan_again(schedule, now)
            if schedule.next_at and schedule.next_at <= now:
                _fire(schedule, now)
        except (OperationalError, InterfaceError):
            raise
        except Exception as error:  # Such as a zone that is no longer known. It would stay first, and stop the others.
            _give_up(schedule, error, now)


def _unchanged(schedule: Schedule) -> QuerySet[Schedule]:
    return Schedule.objects.filter(id=schedule.id, next_at=schedule.next_at, planned_at=schedule.planned_at)


def _give_up(schedule: Schedule, error: Exception, now: datetime) -> None:
    run = ScheduledRun(schedule=schedule, due_at=now)
    with writing(wake=None):
        if _unchanged(schedule).update(next_at=None):
            _refuse(schedule, run, error, now)
            run.save()


def _plan_again(schedule: Schedule, now: datetime) -> None:
    """The clock has gone back, so its next time is too late, and the times that it skipped are yet to come."""
    with writing(wake=None):
        if not _unchanged(schedule).exists():
            return
        start, recorded = now - ON_TIME, _recorded(schedule)
        if len(recorded) == MAX_RUN_HISTORY and min(recorded) > start:  # The record of a run of just now may have gone.
            start = now - timedelta(seconds=1)
        if schedule.active_since and schedule.active_since <= now:
            start = max(start, schedule.active_since)
        schedule.runs.filter(due_at__gt=start, outcome=Outcome.MISSED).delete()
        schedule.next_at, schedule.planned_at = _next_time(schedule, start, _recorded(schedule)), now
        schedule.save(update_fields=["next_at", "planned_at"])


def _fire(schedule: Schedule, now: datetime) -> None:
    passed, recorded = _passed(schedule, now), _recorded(schedule)
    is_late = now - passed[-1] > ON_TIME
    # A clock that was behind and has caught up passes times for which the schedule did not exist, or was paused.
    since = schedule.active_since
    earliest = min(since, now - ON_TIME) if since and schedule.planned_at < since - CLOCKS_DIFFER_BY else passed[0]
    runs = [
        ScheduledRun(schedule=schedule, due_at=at, outcome=Outcome.MISSED, message="The scheduler was not running.")
        for at in passed
        if at >= earliest and at not in recorded
    ]
    run = runs[-1] if runs and runs[-1].due_at == passed[-1] else None
    prepared = _prepare(schedule) if run and not (is_late and schedule.missed == Schedule.Missed.SKIP) else None
    with writing():
        if not _unchanged(schedule).update(next_at=_next_time(schedule, now, recorded), planned_at=now):
            return
        if run and prepared:
            run.outcome, run.message = Outcome.LAUNCHED, "Made up late." if is_late else ""
            try:
                if isinstance(prepared, Exception):
                    raise prepared
                with transaction.atomic():
                    _launch(schedule, prepared, run)
            except (OperationalError, InterfaceError):
                raise  # The database is in trouble, so the run stays due.
            except Exception as error:
                _refuse(schedule, run, error, now)
        ScheduledRun.objects.bulk_create(runs)
        schedule.runs.exclude(id__in=schedule.runs.order_by("-id").values("id")[:MAX_RUN_HISTORY]).delete()


def _recorded(schedule: Schedule) -> set[datetime]:
    return set(schedule.runs.values_list("due_at", flat=True))


def _next_time(schedule: Schedule, after: datetime, recorded: set[datetime]) -> datetime | None:
    """A time that a clock reaches for the second time is not due again."""
    return next((at for at in cron.times_after(schedule.cron, schedule.time_zone, after) if at not in recorded), None)


def _passed(schedule: Schedule, now: datetime) -> deque[datetime]:
    """The latest due times up to now. It looks back only as far as it must: a jump can span millions."""
    assert schedule.next_at
    reach = timedelta(minutes=MAX_RUN_HISTORY)
    while True:
        is_whole = reach >= now - schedule.next_at
        later = cron.times_after(schedule.cron, schedule.time_zone, schedule.next_at if is_whole else now - reach)
        passed = deque(chain([schedule.next_at] * is_whole, takewhile(now.__ge__, later)), MAX_RUN_HISTORY)
        if is_whole or len(passed) == MAX_RUN_HISTORY:
            return passed
        reach *= 4


def _prepare(schedule: Schedule) -> Submission | Exception:
    """With the owner's rights, the stored secrets and the admin policy as they are now."""
    try:
        if not (owner := schedule.owner).is_active or owner.removed_at:
            raise Forbidden(f"Its owner, {owner}, has been deactivated or removed.")
        Caller(owner).require_member("launch jobs")
        launch = from_json(Launch, unseal(schedule.sealed_launch))
        submission, _ = draft(Caller(owner), replace(launch, workspace=schedule.workspace.name))
        submission.pool = schedule.pool
        return submission
    except InvalidToken:
        return Refused("It cannot be decrypted. Restore encryption.key, or make the schedule again.")
    except Exception as error:
        return error


def _launch(schedule: Schedule, submission: Submission, run: ScheduledRun) -> None:
    earlier = Job.objects.filter(submission__in=[schedule.latest_id], status__in=UNFINISHED)
    if schedule.overlap == Schedule.Overlap.SKIP and (unfinished := earlier.first()):
        run.outcome, run.message = Outcome.SKIPPED, f"Job {unfinished.id}, of the run before, had not ended."
        return
    owners = ownership.owners_now(submission, with_secrets=True)
    ownership.require_same_owners(schedule.owners, owners, schedule.owner)
    if schedule.overlap == Schedule.Overlap.REPLACE:
        request_cancel(earlier, EndReason.CANCELLED, f"Replaced by the next run of {schedule}.", timezone.now())
    made = create_jobs(Caller(schedule.owner), submission, dict.fromkeys(range(submission.num_jobs)), [])
    bulk.insert_copies(Event(at=submission.created_at, message=f"Launched by {schedule}."), job_id=made.job_ids)
    Schedule.objects.filter(id=schedule.id).update(latest=submission, owners=owners | schedule.owners)
    run.target = made.array or str(made.job_ids[0])


def _refuse(schedule: Schedule, run: ScheduledRun, error: Exception, now: datetime) -> None:
    run.outcome, run.message = Outcome.REFUSED, str(error)
    if not isinstance(error, Refused | SpecError):  # One schedule that trips a fault of ours must not stop the others.
        logger.error("Could not launch %s", schedule, exc_info=error)
        run.message = "An internal error; see the scheduler's log."
    if schedule.owner.removed_at:
        Schedule.objects.filter(id=schedule.id).update(next_at=None)
    to = outbox.allowed(schedule.workspace_id).filter(name__in=schedule.notify)
    facts = {"title": f"A run of {schedule} was refused", "reason": run.message, "schedule_id": schedule.id}
    facts |= {"name": schedule.name, "user": schedule.owner.username, "workspace": schedule.workspace.name}
    outbox.post(
        to, f"schedule {schedule.id} {run.due_at}", now, "failure", outbox.page_path("schedule", schedule.id), **facts
    )
