"""The REST routes that launch, list, show, cancel, retry and wait for jobs."""

import json
import time
from asyncio import sleep
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from django.db import Error
from django.http import HttpRequest, StreamingHttpResponse
from django.utils import timezone
from ninja import Field, Header, P, Query, QueryEx, Router, Schema, Status
from pydantic import BeforeValidator, StrictInt

from jobs import replies
from jobs.access import MAX_TARGETS, get_job, select_jobs
from jobs.actions.cancel import Cancelled, cancel
from jobs.actions.matching import Choice, Matching, choice_of
from jobs.actions.preview import Preview, preview
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.submit import Launch, Submitted, draft, submit
from jobs.listing import arrays
from jobs.listing.filters import Filters, refuse_empty
from jobs.listing.progress import JobProgress, JobSet, pending_reason, progress_of
from jobs.listing.search import Selection
from jobs.states import UNFINISHED
from skyweb.base.database import commits, on_thread, stream_threads
from skyweb.base.db.wakeups import POLL_INTERVAL
from skyweb.base.errors import Refused
from skyweb.base.web.fields import NO_NUL, Body, Id, LongText, Name, Text
from skyweb.base.web.paging import Paging, list_of
from skyweb.base.web.task_input import FileEdits, FileInput
from users.access import caller_of

router = Router(tags=["jobs"])

Targets = Annotated[
    list[StrictInt | Text], Field(max_length=MAX_TARGETS, description="Job ids, or array ids like A12.")
]
# Comma-separated names. Kept short because the web server limits a whole URL to 16 KiB.
FieldNames = Annotated[str, Field(max_length=1000)]
GitCommit = Annotated[str, Field(pattern=r"^[0-9a-zA-Z-]{0,100}$")]
SecretFiles = Annotated[
    list[LongText],
    Field(max_length=100, description="Files with secrets, which a client leaves out when it uploads for a retry."),
]
IDEMPOTENCY_KEY: Any = Header("", alias="Idempotency-Key", max_length=150, pattern=NO_NUL)
MIN_POLL_INTERVAL = 0.05  # The minimum seconds between the database queries of one POST /jobs/wait.
MAX_EVENTS = 5000


class LaunchIn(FileInput):
    yaml: str
    pool: Name | None = None
    num_jobs: int | None = None
    after: Targets | None = None
    command: LongText = ""
    git_commit: GitCommit | None = None
    secret_files: SecretFiles = []

    def launch(self) -> Launch:
        return Launch(
            self.yaml,
            self.file_name,
            self.overrides(),
            pool=self.pool,
            workspace=self.workspace,
            num_jobs=self.num_jobs,
            after=self.after or [],
            uploads=self.uploads,
            command=self.command,
            git_commit=self.git_commit or "",
            secret_files=self.secret_files,
        )


class ChoiceIn(Body, Matching):
    """Chooses jobs by `job_ids`, or by the filters of `GET /jobs`, all of which must match."""

    job_ids: Targets | None = None
    dry_run: bool = Field(False, description="Changes nothing, and gives the reply that the request would get.")

    def choice(self) -> Choice:
        return choice_of(self.job_ids, self)


class CancelIn(ChoiceIn):
    pass


class JobsIn(Body):
    job_ids: Annotated[Targets, Field(min_length=1)]


class RetryIn(JobsIn, FileEdits):
    fresh: bool = Field(False, description="Starts from nothing, with a new task id.")
    resume: bool = Field(False, description="Goes on from the saved output even though variables or code change.")
    snapshot: Id | None = Field(None, description="The snapshot to go back to.")
    with_dependents: bool = Field(False, description="Also retries the jobs that were cancelled because of these.")
    worker: Text | None = Field(None, min_length=1, description="Retries only the jobs that failed on this worker.")
    yaml: str | None = Field(None, description="A new task file, which replaces the original's file and flags.")
    pool: Text | None = Field(None, description="An empty name drops the pool that the launch named.")
    command: LongText = ""
    git_commit: GitCommit | None = None
    secret_files: SecretFiles = []

    def options(self) -> Retry:
        origin = self.command, self.git_commit or "", self.secret_files
        edits = Edits(self.overrides(), self.pool, self.yaml, self.file_name, self.uploads, *origin)
        return Retry(self.fresh, self.resume, self.snapshot, self.with_dependents, edits, self.worker)


# A client that is generated from the schema may send a plain JobsIn, so the schema names both.
RetryBody = Annotated[RetryIn, BeforeValidator(lambda body: body, json_schema_input_type=RetryIn | JobsIn)]


class WaitIn(JobsIn):
    timeout: float = Field(30, ge=0, le=60)


class EventPaging(Paging):
    limit: int = Field(MAX_EVENTS, ge=1, le=MAX_EVENTS)


class WaitOut(Schema):
    done: bool
    status_counts: dict[str, int]
    progress: JobProgress
    pending_reason: str | None


@router.post("/jobs", response={201: Submitted})
def launch_jobs(request: HttpRequest, body: LaunchIn, key: str = IDEMPOTENCY_KEY) -> Status[Submitted]:
    """Answers once the jobs are committed. Repeating a request with the same Idempotency-Key creates no more jobs."""
    return Status(201, submit(caller_of(request), body.launch(), key))


@router.post("/jobs/dry-run", response=Preview)
def dry_run_jobs(request: HttpRequest, body: LaunchIn) -> Preview:
    """Shows where each task would run and its hourly price, or refuses as a launch would. No uploads are needed."""
    caller = caller_of(request)
    caller.require_member("launch jobs")
    return preview(caller, draft(caller, body.launch(), dry_run=True)[0])


@router.get("/jobs", response=replies.JobList)
def list_jobs(
    request: HttpRequest,
    filters: Query[Filters],
    limit: QueryEx[int, P(ge=1, le=1000)] = 100,
    cursor: Text | None = None,
    fields: QueryEx[
        list[FieldNames] | None, P(description="Repeat it, or separate with commas.", max_length=100)
    ] = None,
    group_arrays: QueryEx[bool, P(description="Returns one summary row for each array.")] = False,
) -> replies.JobList:
    """Lists the jobs that match the filters, newest first."""
    caller, now = caller_of(request), timezone.now()
    for name in Filters.model_fields:
        if name in request.GET:
            refuse_empty(name, request.GET.getlist(name))
    wanted = {name.strip() for names in fields or () for name in names.split(",") if name.strip()}
    if unknown := wanted - set(replies.JobOut.__annotations__):
        raise Refused(f"fields: {min(unknown)!r} is not one of {', '.join(replies.JobOut.__annotations__)}.")
    jobs = Selection(caller, filters, group_arrays=group_arrays)
    page = jobs.page(limit, cursor)
    summaries = arrays.summaries([job for job in page.jobs if job.array_number in page.array_counts], now)
    rows: list[Any] = [
        replies.array_out(job, now, array) if (array := summaries.get(job.array_number)) else replies.job_out(job, now)
        for job in page.jobs
    ]
    if wanted:
        rows = [{name: value for name, value in row.items() if name in wanted} for row in rows]
    return {
        "jobs": rows,
        "total": jobs.counts.total(),
        "total_no_filter": Selection(caller, Filters()).counts.total(),
        "status_counts": jobs.counts,
        "next": page.next,
    }


@router.post("/jobs/cancel", response=Cancelled)
def cancel_jobs(request: HttpRequest, body: CancelIn) -> Cancelled:
    """Cancels the jobs that `job_ids` names, or the unfinished ones that match the filters."""
    return cancel(caller_of(request), body.choice(), body.dry_run)


@router.post("/jobs/retry", response={200: Submitted, 201: Submitted})
def retry_jobs(request: HttpRequest, body: RetryBody, key: str = IDEMPOTENCY_KEY) -> Status[Submitted]:
    """Continues ended jobs as new jobs. Answers 200, and makes none, if their retries are already under way."""
    submitted = retry(caller_of(request), body.job_ids, key, body.options())
    return Status(200 if submitted.job_ids == submitted.already_retried else 201, submitted)


@router.post("/jobs/wait", response=WaitOut)
def wait_for_jobs(request: HttpRequest, body: WaitIn) -> StreamingHttpResponse:
    """Answers as soon as all the jobs have ended, or when the timeout passes."""
    jobs = select_jobs(caller_of(request), body.job_ids)
    deadline = time.monotonic() + body.timeout
    named = JobSet.named(body.job_ids)

    def state() -> dict[str, object]:
        counts = named.counts()
        progress = progress_of(named, counts, timezone.now())
        return {
            "done": not counts.keys() & set(UNFINISHED),
            "status_counts": counts,
            "progress": progress,
            "pending_reason": pending_reason(named, counts, progress),
        }

    async def answer() -> AsyncIterator[bytes]:
        while time.monotonic() < deadline:
            seen = commits().count
            with suppress(Error):
                if not await on_thread(stream_threads, jobs.filter(status__in=UNFINISHED).exists):
                    break
            await sleep(MIN_POLL_INTERVAL)
            await commits().after(seen, min(POLL_INTERVAL, deadline - time.monotonic()))
        yield json.dumps(await on_thread(stream_threads, state)).encode()

    return StreamingHttpResponse(answer(), content_type="application/json")


@router.get("/jobs/{int:job_id}", response=replies.JobDetail)
def show_job(request: HttpRequest, job_id: Id) -> replies.JobDetail:
    return replies.job_detail(get_job(caller_of(request), job_id), timezone.now())


@router.get("/jobs/{int:job_id}/events", response=list_of("events", replies.EventOut))
def list_job_events(request: HttpRequest, job_id: Id, paging: Query[EventPaging]) -> object:
    """Lists the job's events, oldest first."""
    events = get_job(caller_of(request), job_id).events.select_related("task").order_by("id")
    return paging.page("events", events, lambda page: list(map(replies.event_out, page)))
