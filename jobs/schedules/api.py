"""The REST routes for schedules."""

from datetime import datetime
from typing import Annotated, Any, NotRequired

from django.db.models import Max
from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from pydantic import BeforeValidator
from typing_extensions import TypedDict

from jobs.api import IDEMPOTENCY_KEY, GitCommit, LaunchIn, SecretFiles
from jobs.models import Schedule, ScheduledRun
from jobs.schedules import actions
from jobs.schedules.frozen import Frozen
from skyweb.base.web.fields import Body, Id, LongText, Text
from skyweb.base.web.paging import Paging, list_of
from skyweb.base.web.task_input import FileEdits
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


class ScheduleEditIn(FileEdits):
    """Only the fields that are given change. Null removes a flag, or one key of `envs`, `secrets` or `sweep`."""

    # Factories keep the defaults out of the schema. A generated client would send them, and so change those fields.
    cron: Text = Field(default_factory=str)
    time_zone: Text = Field(default_factory=str)
    overlap: Schedule.Overlap = Field(default_factory=lambda: Schedule.Overlap.SKIP)
    missed: Schedule.Missed = Field(default_factory=lambda: Schedule.Missed.ONCE)
    paused: bool = Field(default_factory=bool)
    yaml: str = Field(default_factory=str, description="Under `secrets`, REDACTED keeps the value.")
    file_name: Text = Field(default_factory=str, description="The schedule's name, if nothing else gives one.")
    pool: Text | None = None
    workspace: Text = Field(default_factory=str, min_length=1)
    num_jobs: int | None = None
    envs: dict[str, str | None] | None = None
    secrets: dict[str, str | None] | None = None
    sweep: dict[str, str | None] | None = None
    command: LongText = ""
    git_commit: GitCommit = ""
    secret_files: SecretFiles = []


# A client that is generated from the schema may send a plain PauseIn, so the schema names both.
EditBody = Annotated[
    ScheduleEditIn, BeforeValidator(lambda body: body, json_schema_input_type=ScheduleEditIn | PauseIn)
]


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
    refusal: str | None  # Why its last launch was refused, unless what it runs has been edited since.
    edited_by: str | None
    edited_at: datetime | None


class ScheduleDetail(ScheduleOut):
    yaml: str
    pool: str | None
    num_jobs: int | None
    overrides: dict[str, Any]  # The flags that were given, without secrets.
    secret_names: list[str]  # Of the secrets that flags gave.
    secret_files: list[str]
    runs: list[RunOut]
    warnings: NotRequired[list[str]]  # After an edit.


class ScheduleLosses(TypedDict):
    warnings: list[str]


class CreatedSchedule(ScheduleOut):
    warnings: list[str]


@router.post("/schedules", response={201: CreatedSchedule})
def create_schedule(request: HttpRequest, body: ScheduleIn, key: str = IDEMPOTENCY_KEY) -> Status[CreatedSchedule]:
    """Repeating a request with the same Idempotency-Key returns the schedule that it made."""
    timing = actions.Timing(body.cron, body.time_zone, body.overlap, body.missed)
    schedule, warnings = actions.create_schedule(caller_of(request), body.launch(), timing, key)
    return Status(201, {**_schedule_out(schedule, None), "warnings": warnings})


@router.get("/schedules", response=list_of("schedules", ScheduleOut))
def list_schedules(request: HttpRequest, paging: Query[Paging]) -> object:
    return paging.page("schedules", actions.visible_schedules(caller_of(request)), schedules_out)


@router.get("/schedules/{int:schedule_id}", response=ScheduleDetail)
def show_schedule(request: HttpRequest, schedule_id: Id) -> ScheduleDetail:
    """Shows a schedule with its latest runs, newest first."""
    return schedule_detail(actions.get_schedule(caller_of(request), schedule_id))


@router.patch("/schedules/{int:schedule_id}", response=ScheduleDetail)
def update_schedule(request: HttpRequest, schedule_id: Id, body: EditBody) -> ScheduleDetail:
    """Edits, pauses or resumes a schedule. It keeps its runs, and all that is not given."""
    schedule, warnings = actions.update_schedule(caller_of(request), schedule_id, body.model_dump(exclude_unset=True))
    return {**schedule_detail(schedule), "warnings": warnings}


@router.get("/schedules/{int:schedule_id}/losses", response=ScheduleLosses)
def show_schedule_losses(request: HttpRequest, schedule_id: Id) -> ScheduleLosses:
    """Says what deleting the schedule would lose."""
    return {"warnings": actions.deletion_losses(actions.get_to_change(caller_of(request), schedule_id))}


@router.delete("/schedules/{int:schedule_id}", response={204: None})
def delete_schedule(request: HttpRequest, schedule_id: Id) -> Status[None]:
    actions.delete_schedule(caller_of(request), schedule_id)
    return Status(204, None)


def schedules_out(found: list[Schedule]) -> list[ScheduleOut]:
    latest = ScheduledRun.objects.filter(schedule__in=found).values("schedule").annotate(last=Max("id")).values("last")
    runs = {run.schedule_id: _run_out(run) for run in ScheduledRun.objects.filter(id__in=latest)}
    return [_schedule_out(one, runs.get(one.id)) for one in found]


def schedule_detail(schedule: Schedule) -> ScheduleDetail:
    runs = [_run_out(run) for run in schedule.runs.order_by("-id")]
    frozen = Frozen.for_display(schedule)
    return {
        **_schedule_out(schedule, runs[0] if runs else None),
        "yaml": schedule.yaml,
        "pool": frozen.launch.pool,
        "num_jobs": frozen.launch.num_jobs,
        "overrides": frozen.shown_flags,
        "secret_names": sorted(frozen.hidden_variables),
        "secret_files": list(frozen.launch.secret_files),
        "runs": runs,
    }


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
        "refusal": schedule.refusal or None,
        "edited_by": schedule.edited_by or None,
        "edited_at": schedule.edited_at,
    }


def _run_out(run: ScheduledRun) -> RunOut:
    return {"due_at": run.due_at, "outcome": run.outcome, "message": run.message, "target": run.target or None}
