"""Stores the outcome of a call as a Request, which the client then fetches by its id.

SkyPilot's server runs most calls in the background and replies with a request id. Here the call has already run when
the id is sent, unless it waits for a job or follows a log.
"""

import json
import time
import zlib
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils import timezone

from jobs.states import Status as JobStatus
from skyweb.base.database import on_thread, stream_threads, writing
from skyweb.base.errors import NotFound
from skyweb.skycompat import logs, signin
from skyweb.skycompat.models import REQUEST_LIFETIME, Request
from skyweb.skycompat.streams import StreamSlot
from users.access import Caller, caller_of

Status = Request.Status
LISTING_LIFETIME = timedelta(minutes=15)
FAILED, NOT_FOUND = 100, 102  # The `sky` client's exit codes for a job that failed, and one that was not found.
EXIT_CODES: dict[str, int] = {JobStatus.SUCCEEDED: 0, JobStatus.CANCELLED: 103}


@dataclass(frozen=True)
class Outcome:
    """What a call's handler returns. `value` is the result that the client decodes."""

    value: Any = None
    text: str = ""  # Printed by the client.
    error: str = ""  # If set, the client raises the exception of this name, with `value` as its message.
    log: logs.Source | None = None  # The log or events to stream in the response, in place of `text`.
    follow: bool = False
    # Stored in `Request.details`. A wait sets `job` (an id), `task` and `until` (Unix time); a download sets `folder`
    # and `files`.
    details: dict[str, Any] = field(default_factory=dict)


def reply(request: HttpRequest, name: str, outcome: Outcome, is_listing: bool) -> HttpResponseBase:
    """Stores the outcome, and returns a response with the request's id in a header and the text or log as its body."""
    caller, now = caller_of(request), timezone.now()
    slot = StreamSlot(caller) if outcome.log else None
    row = Request(
        owner=caller.user, by_job=caller.job_id, name=f"sky.{name}", details=outcome.details, **_result_fields(outcome)
    )
    row.text, row.expires_at = outcome.text, now + (LISTING_LIFETIME if is_listing else REQUEST_LIFETIME)
    if outcome.follow or "job" in outcome.details:
        row.status = Status.RUNNING
    if outcome.log:
        row.details = row.details | {"log": asdict(outcome.log)}
    with writing(wake=None):
        Request.objects.filter(expires_at__lt=now).delete()
        row.save(force_insert=True)
    if slot and outcome.log:
        lines = logs.lines(outcome.log, caller, recheck(request, row), outcome.follow)
        response: HttpResponseBase = slot.stream(
            _finish_after_stream(lines, request, row), on_close=lambda: _delete_if_abandoned(row)
        )
    else:
        response = HttpResponse(printable_text(row.text), content_type="text/plain; charset=utf-8")
    response["X-Skypilot-Request-ID"] = row.id
    return response


def own_requests(caller: Caller) -> QuerySet[Request]:
    """Returns the caller's unexpired `Request` rows. Even an admin or a job's token gets only those that it made."""
    return Request.objects.filter(owner=caller.user, by_job=caller.job_id, expires_at__gt=timezone.now())


def get_request(caller: Caller, id_prefix: str) -> Request:
    found = list(own_requests(caller).filter(id__startswith=id_prefix)[:2])
    if len(found) != 1:
        raise NotFound(f"You have {'several requests' if found else 'no request'} whose id starts with {id_prefix!r}.")
    return found[0]


def recheck(request: HttpRequest, row: Request) -> logs.Recheck:
    """Returns a function that authenticates `request` again, giving None if that fails or `row` is cancelled."""

    def current_caller() -> Caller | None:
        not_cancelled = Request.objects.filter(id=row.id).exclude(status=Status.CANCELLED)
        if not (expires_at := not_cancelled.values_list("expires_at", flat=True).first()):
            return None
        if expires_at < timezone.now() + REQUEST_LIFETIME / 2:
            # Postpone the row's expiry, because a job can be followed for longer than REQUEST_LIFETIME.
            with writing(wake=None):
                not_cancelled.update(expires_at=timezone.now() + REQUEST_LIFETIME)
        return signin.authenticate(request)

    return current_caller


def exception(kind: str, message: str) -> dict[str, object]:
    """Returns an exception in the JSON form from which the client rebuilds it."""
    return {"type": kind, "message": message, "args": [message]}


def refresh_wait(caller: Caller, row: Request) -> Request:
    """Finishes a `Request` that waits for a job, if the job has ended or the wait has timed out. Returns the row.

    No background process finishes such rows, so call this before reading one's status.
    """
    if row.status != Status.RUNNING or "job" not in row.details:
        return row
    job_id, deadline = row.details["job"], row.details.get("until")
    try:
        found = logs.Source(job_id, row.details["task"]).snapshot(caller)
    except NotFound:
        return _finish(row, Outcome(NOT_FOUND))
    if found.finished:
        return _finish(row, Outcome(EXIT_CODES.get(found.status, FAILED)))
    if deadline is not None and time.time() >= deadline:
        return _finish(row, Outcome(f"Job {job_id} is still {found.status} at the timeout.", error="TimeoutError"))
    return row


def _finish(row: Request, outcome: Outcome) -> Request:
    with writing(wake=None):
        Request.objects.filter(id=row.id, status=Status.RUNNING).update(**_result_fields(outcome))
        return Request.objects.filter(id=row.id).first() or row


def _result_fields(outcome: Outcome) -> dict[str, Any]:
    result = exception(outcome.error, outcome.value) if outcome.error else outcome.value
    packed = zlib.compress(json.dumps(result).encode(), 1)
    return {"status": Status.FAILED if outcome.error else Status.SUCCEEDED, "packed_result": packed}


async def _finish_after_stream(lines: AsyncIterator[bytes], request: HttpRequest, row: Request) -> AsyncIterator[bytes]:
    def finish() -> None:
        if caller := signin.authenticate(request):
            refresh_wait(caller, row) if "job" in row.details else _finish(row, Outcome())

    async for block in lines:
        yield block
    if row.status == Status.RUNNING:
        await on_thread(stream_threads, finish)


def _delete_if_abandoned(row: Request) -> None:
    """Deletes a request that is still RUNNING after its stream closed, which means that the client disconnected."""
    if row.status == Status.RUNNING:
        with writing(wake=None):
            Request.objects.filter(id=row.id, status=Status.RUNNING).delete()


def printable_text(text: str) -> bytes:
    return logs.escape_markers(f"{text}\n".encode(errors="replace")) if text else b""
