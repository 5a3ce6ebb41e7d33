"""Actions that create, pause, resume and delete schedules."""

from dataclasses import dataclass, replace

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from jobs.actions import ownership
from jobs.actions.submit import Launch, create_jobs, draft
from jobs.models import Schedule, Submission
from jobs.routing import router
from jobs.schedules import cron
from skyweb.base.database import writing
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Forbidden, NotFound
from users import audit
from users.access import Caller, visible_workspaces
from users.encryption import seal

MAX_SCHEDULES = 100  # The most schedules that one user may have.


@dataclass(frozen=True)
class Timing:
    cron: str
    time_zone: str = "UTC"
    overlap: str = Schedule.Overlap.SKIP
    missed: str = Schedule.Missed.ONCE


def visible_schedules(caller: Caller) -> QuerySet[Schedule]:
    found = Schedule.objects.filter(workspace__in=visible_workspaces(caller))
    return found.select_related("owner", "workspace").defer("sealed_launch", "yaml").order_by("id")


def get_schedule(caller: Caller, schedule_id: int) -> Schedule:
    if schedule := visible_schedules(caller).filter(id=schedule_id).first():
        return schedule
    raise NotFound(f"There is no schedule {schedule_id}. `skyweb schedules` lists them.")


def create_schedule(caller: Caller, launch: Launch, timing: Timing) -> tuple[Schedule, list[str]]:
    """Returns the new schedule and the task file's warnings. Refuses anything that a launch would refuse now."""
    schedule, submission = draft_schedule(caller, launch, timing)
    with writing(wake=None):
        own = caller.user.schedules.all()
        if taken := own.filter(name=schedule.name).first():
            raise Conflict(f"You already have {taken}. Delete it, or give this one another name.")
        if own.count() >= MAX_SCHEDULES:
            raise Conflict(f"A user may have at most {MAX_SCHEDULES} schedules. Delete one first.")
        # Create a job and roll it back, to apply every check of a real launch, such as caps.
        with transaction.atomic():
            create_jobs(caller, submission, {0: None}, [])
            transaction.set_rollback(True)
        schedule.save()
        audit.record(caller, "schedule.create", f"{schedule}: {schedule.cron} in {schedule.time_zone}")
    return schedule, submission.warning_texts


def draft_schedule(caller: Caller, launch: Launch, timing: Timing) -> tuple[Schedule, Submission]:
    caller.require_member("make schedules")
    caller.require_own_credentials("make schedules")
    now = timezone.now()
    expression, zone = cron.checked(timing.cron, timing.time_zone, now)
    submission, _ = draft(caller, launch)
    router.route(caller, submission)  # Raises if no pool or infra could ever run the tasks.
    return Schedule(
        owner=caller.user,
        workspace=submission.workspace,
        name=submission.spec.name,
        **vars(replace(timing, cron=expression, time_zone=zone)),
        next_at=next(cron.times_after(expression, zone, now)),
        planned_at=now,
        active_since=now,
        pool=submission.pool,
        owners=ownership.owners_now(submission, with_secrets=True),
        sealed_launch=seal(to_json(replace(launch, workspace=submission.workspace.name))),
        yaml=submission.yaml,
        uploads=submission.uploads,
        notify=submission.spec.notify if "failure" in submission.spec.notify_on else [],
    ), submission


def set_paused(caller: Caller, schedule_id: int, paused: bool) -> Schedule:
    """Pauses or resumes a schedule. Runs that fall in a pause are not recorded as missed, and never launched."""
    if not paused:
        caller.require_own_credentials("resume schedules")
    with writing(wake=None):
        schedule = _get_to_change(caller, schedule_id)
        if paused != (schedule.next_at is None):
            schedule.planned_at = schedule.active_since = now = timezone.now()
            schedule.next_at = None if paused else next(cron.times_after(schedule.cron, schedule.time_zone, now))
            schedule.save(update_fields=["next_at", "planned_at", "active_since"])
            audit.record(caller, "schedule.pause" if paused else "schedule.resume", str(schedule))
    return schedule


def delete_schedule(caller: Caller, schedule_id: int) -> None:
    """Deletes a schedule. Its jobs are kept, and running ones continue."""
    with writing(wake=None):
        schedule = _get_to_change(caller, schedule_id)
        audit.record(caller, "schedule.delete", str(schedule))
        schedule.delete()


def _get_to_change(caller: Caller, schedule_id: int) -> Schedule:
    caller.require_member("change schedules")
    if not caller.may_change((schedule := get_schedule(caller, schedule_id)).owner_id):
        raise Forbidden(f"Only its owner or an admin may change schedule {schedule_id}.")
    return schedule
