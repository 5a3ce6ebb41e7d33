"""The REST routes for schedules."""

from datetime import datetime

from django.db.models import Max
from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from typing_extensions import TypedDict

from jobs.api import LaunchIn
from jobs.models import Schedule, ScheduledRun
from jobs.schedules import actions
from skyweb.base.web.fields import Body, Id, Text
from skyweb.base.web.paging import Paging, list_of
from users.access import caller_of

router = Router(tags=["schedules"])


class ScheduleIn(LaunchIn):
    after: None = None
    cron: Text
    time_zone: Text = "UTC"
    overlap: Schedule.Overlap = Field(
        Schedule.Overlap.SKIP, description="What to do if the previous run has not ended."
    )
    missed: Schedule.Missed = Field(
        Schedule.Missed.ONCE, description="What to do about runs missed while the scheduler was down."
    )


class PauseIn(Body):
    paused: bool


class RunOut(TypedDict):
    due_at: datetime
    outcome: str
    message: str
    target: str | None


class ScheduleOut(TypedDict):
    schedule_id: int
    name: str
    user: str
    workspace: str
    cron: str
    time_zone: str
    overlap: str
    missed: str
    paused: bool
    next_at: datetime | None
    last_run: RunOut | None


class ScheduleDetail(ScheduleOut):
    yaml: str
    runs: list[RunOut]


class CreatedSchedule(ScheduleOut):
    warnings: list[str]


@router.post("/schedules", response={201: CreatedSchedule})
def create_schedule(request: HttpRequest, body: ScheduleIn) -> Status[CreatedSchedule]:
    timing = actions.Timing(body.cron, body.time_zone, body.overlap, body.missed)
    schedule, warnings = actions.create_schedule(caller_of(request), body.launch(), timing)
    return Status(201, {**_schedule_out(schedule, None), "warnings": warnings})


@router.get("/schedules", response=list_of("schedules", ScheduleOut))
def list_schedules(request: HttpRequest, paging: Query[Paging]) -> object:
    return paging.page("schedules", actions.visible_schedules(caller_of(request)), schedules_out)


@router.get("/schedules/{int:schedule_id}", response=ScheduleDetail)
def show_schedule(request: HttpRequest, schedule_id: Id) -> ScheduleDetail:
    """Shows a schedule with its latest runs, newest first."""
    return schedule_detail(actions.get_schedule(caller_of(request), schedule_id))


@router.patch("/schedules/{int:schedule_id}", response=ScheduleDetail)
def update_schedule(request: HttpRequest, schedule_id: Id, body: PauseIn) -> ScheduleDetail:
    return schedule_detail(actions.set_paused(caller_of(request), schedule_id, body.paused))


@router.delete("/schedules/{int:schedule_id}", response={204: None})
def delete_schedule(request: HttpRequest, schedule_id: Id) -> Status[None]:
    actions.delete_schedule(caller_of(request), schedule_id)
    return Status(204, None)


def schedules_out(found: list[Schedule]) -> list[ScheduleOut]:
    latest = ScheduledRun.objects.values("schedule").annotate(last=Max("id")).values("last")
    runs = {run.schedule_id: _run_out(run) for run in ScheduledRun.objects.filter(id__in=latest)}
    return [_schedule_out(one, runs.get(one.id)) for one in found]


def schedule_detail(schedule: Schedule) -> ScheduleDetail:
    runs = [_run_out(run) for run in schedule.runs.order_by("-id")]
    return {**_schedule_out(schedule, runs[0] if runs else None), "yaml": schedule.yaml, "runs": runs}


def _schedule_out(schedule: Schedule, last_run: RunOut | None) -> ScheduleOut:
    return {
        "schedule_id": schedule.id,
        "name": schedule.name,
        "user": schedule.owner.username,
        "workspace": schedule.workspace.name,
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "overlap": schedule.overlap,
        "missed": schedule.missed,
        "paused": schedule.next_at is None,
        "next_at": schedule.next_at,
        "last_run": last_run,
    }


def _run_out(run: ScheduledRun) -> RunOut:
    return {"due_at": run.due_at, "outcome": run.outcome, "message": run.message, "target": run.target or None}
