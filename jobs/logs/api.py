"""The REST routes that stream, read and search the logs of jobs and of pool setups."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from ninja import Field, P, Query, QueryEx, Router, Schema

from jobs.access import get_job
from jobs.logs import files, search
from jobs.logs import follow as follow_logs
from pools.access import get_pool, get_worker
from skyweb.base.errors import NotFound
from skyweb.base.web.fields import Id, Text
from skyweb.base.web.openapi import BYTES, TEXT, returns
from users.access import Caller, caller_of
from users.signin.authentication import authenticate_request

router = Router(tags=["logs"])
Count = Annotated[int, Field(ge=0, le=10**9)]
MAX_RANGE_BYTES = 1 << 20
MAX_OFFSET = 1 << 50
LOG = returns(TEXT | BYTES, description="The log's text, or bytes for `format=frames`.")
RANGE = returns(BYTES, headers={"Log-Size": {"schema": {"type": "integer"}}})


# Query parameters: where to start reading, and in which format.
class Reading(Schema):
    follow: bool = False
    tail: Count | None = Field(None, description="Start this many lines from the end.")
    tail_bytes: Count | None = Field(None, description="Start at most this many bytes from the current end.")
    format: Literal["raw", "frames"] = Field(
        "raw", description="`frames` labels each piece; see docs/reference/api.md."
    )
    # `max_length` leaves room for headers: the web server refuses a request whose URL and headers exceed 16 KiB.
    cursor: str | None = Field(None, max_length=12_000, description="A frame's cursor, to resume after that frame.")
    download: bool = False

    def start(self, snapshot: follow_logs.Snapshot) -> follow_logs.Cursor:
        if self.cursor:
            cursor = follow_logs.Cursor.parse(self.cursor)
        else:
            cursor = follow_logs.Cursor() if self.tail is None else follow_logs.Cursor.at_tail(snapshot, self.tail)
        if self.tail_bytes is not None:
            cursor.skip_all_but(snapshot, self.tail_bytes)
        return cursor


# Query parameters: which of a job's logs to read.
class Choice(Schema):
    task: Text | None = Field(None, description="The task's name, or its stage counting from 0.")
    attempt: int | None = Field(None, ge=1, le=10**9)
    node: Count | None = None


@router.get("/jobs/{int:job_id}/logs", openapi_extra=LOG)
def read_job_logs(
    request: HttpRequest, job_id: Id, reading: Query[Reading], choice: Query[Choice]
) -> StreamingHttpResponse:
    """Streams every matching log of the job, oldest first. The output is exact, except that secrets are masked."""
    source = follow_logs.JobLogs.of(get_job(caller_of(request), job_id), choice.task, choice.attempt, choice.node)
    choices = {"task": source.stage, "attempt": source.attempt, "node": source.node}
    name = "-".join([f"job-{job_id}", *(f"{key}-{value}" for key, value in choices.items() if value is not None)])
    return _stream(request, reading, name, source.snapshot, lambda caller: get_job(caller, job_id))


@router.get("/pools/{pool}/workers/{worker}/logs", openapi_extra=LOG)
def read_worker_logs(request: HttpRequest, pool: Text, worker: Text, reading: Query[Reading]) -> StreamingHttpResponse:
    """The output of the pool's setup on one worker. Following ends when the worker is ready or has failed."""
    found = get_worker(get_pool(caller_of(request), pool), worker)
    source = follow_logs.SetupLogs(found.id)
    return _stream(request, reading, found.name, source.snapshot, lambda caller: get_pool(caller, pool))


@router.get("/jobs/{int:job_id}/logs/range", openapi_extra=RANGE)
def read_log_range(
    request: HttpRequest,
    job_id: Id,
    choice: Query[Choice],
    offset: QueryEx[int, P(ge=0, le=MAX_OFFSET)] = 0,
    size: QueryEx[int, P(ge=0, le=MAX_RANGE_BYTES)] = files.BLOCK,
) -> HttpResponse:
    """Returns a range of bytes from the newest matching log. The `Log-Size` header gives the log's full length."""
    log_id = _newest_log(request, job_id, choice)
    data = files.read(log_id, offset, size)
    return HttpResponse(data, content_type="application/octet-stream", headers={"Log-Size": files.size_of(log_id)})


@router.get("/jobs/{int:job_id}/logs/search", response=search.Found)
def search_log(
    request: HttpRequest,
    job_id: Id,
    choice: Query[Choice],
    text: QueryEx[str, P(min_length=1, max_length=200)],
    offset: QueryEx[int, P(ge=0, le=MAX_OFFSET)] = 0,
) -> search.Found:
    """Finds up to 100 lines in up to 32 MiB of the newest matching log. Pass `next` as `offset` to continue."""
    return search.search(_newest_log(request, job_id, choice), text, offset)


def _newest_log(request: HttpRequest, job_id: int, choice: Choice) -> int:
    source = follow_logs.JobLogs.of(get_job(caller_of(request), job_id), choice.task, choice.attempt, choice.node)
    if found := source.snapshot().logs:
        return found[-1].id
    raise NotFound(f"Job {job_id} has no such log yet.")


def _stream(
    request: HttpRequest,
    reading: Reading,
    name: str,
    snapshot: Callable[[], follow_logs.Snapshot],
    check_access: Callable[[Caller], object],
) -> StreamingHttpResponse:
    def refresh() -> follow_logs.Snapshot | None:
        try:
            return snapshot() if (caller := authenticate_request(request)) and check_access(caller) else None
        except NotFound:
            return None

    first = snapshot()
    cursor = reading.start(first)

    async def body() -> AsyncIterator[bytes]:
        async for header, data in follow_logs.frames(refresh, first, cursor, reading.follow):
            yield json.dumps(header).encode() + b"\n" + data if reading.format == "frames" else data

    content_type = "text/plain; charset=utf-8" if reading.format == "raw" else "application/octet-stream"
    response = StreamingHttpResponse(body(), content_type=content_type, headers={"X-Accel-Buffering": "no"})
    if reading.download:
        response["Content-Disposition"] = f'attachment; filename="{name}.log"'
    return response
