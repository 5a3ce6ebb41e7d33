"""A call's outcome is stored under an id, by which its owner reads, streams, awaits or cancels it."""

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
from skyweb.skycompat.models import KEPT, Request
from skyweb.skycompat.streams import Place
from users.access import Caller, caller_of

Status = Request.Status
LISTINGS_KEPT = timedelta(minutes=15)
FAILED, NOT_FOUND = 100, 102
EXIT_CODES: dict[str, int] = {JobStatus.SUCCEEDED: 0, JobStatus.CANCELLED: 103}


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    text: str = ""  # For the user to read.
    error: str = ""  # The name of the exception that the client raises, with `value` as its message.
    log: logs.Source | None = None  # What the reply streams.
    follow: bool = False
    details: dict[str, Any] = field(default_factory=dict)


def reply(request: HttpRequest, name: str, outcome: Outcome, is_listing: bool) -> HttpResponseBase:
    """Stores the outcome, and gives its id."""
    caller, now = caller_of(request), timezone.now()
    place = Place(caller) if outcome.log else None
    row = Request(
        owner=caller.user, by_job=caller.job_id, name=f"sky.{name}", details=outcome.details, **_ended(outcome)
    )
    row.text, row.expires_at = outcome.text, now + (LISTINGS_KEPT if is_listing else KEPT)
    if outcome.follow or "job" in outcome.details:
        row.status = Status.RUNNING
    if outcome.log:
        row.details = row.details | {"log": asdict(outcome.log)}
    with writing(wake=None):
        Request.objects.filter(expires_at__lt=now).delete()
        row.save(force_insert=True)
    if place and outcome.log:
        lines = logs.lines(outcome.log, caller, recheck(request, row), outcome.follow)
        response: HttpResponseBase = place.stream(_concluded(lines, request, row), after=lambda: _forget(row))
    else:
        response = HttpResponse(printable_text(row.text), content_type="text/plain; charset=utf-8")
    response["X-Skypilot-Request-ID"] = row.id
    return response


def own_requests(caller: Caller) -> QuerySet[Request]:
    """Not even an admin reads another's, and a job's token reads only what it asked for."""
    return Request.objects.filter(owner=caller.user, by_job=caller.job_id, expires_at__gt=timezone.now())


def get_request(caller: Caller, start: str) -> Request:
    found = list(own_requests(caller).filter(id__startswith=start)[:2])
    if len(found) != 1:
        raise NotFound(f"You have {'several requests' if found else 'no request'} whose id starts with {start!r}.")
    return found[0]


def recheck(request: HttpRequest, row: Request) -> logs.Recheck:
    def caller_now() -> Caller | None:
        wanted = Request.objects.filter(id=row.id).exclude(status=Status.CANCELLED)
        if not (expires_at := wanted.values_list("expires_at", flat=True).first()):
            return None
        if expires_at < timezone.now() + KEPT / 2:  # A job can be followed for longer than a request is kept.
            with writing(wake=None):
                wanted.update(expires_at=timezone.now() + KEPT)
        return signin.identify(request)

    return caller_now


def exception(kind: str, message: str) -> dict[str, object]:
    return {"type": kind, "message": message, "args": [message]}


def refresh_wait(caller: Caller, row: Request) -> Request:
    """A wait has no process of its own. Whoever looks at it finds out whether it is over."""
    if row.status != Status.RUNNING or "job" not in row.details:
        return row
    job_id, deadline = row.details["job"], row.details.get("until")
    try:
        found = logs.Source(job_id, row.details["task"]).snapshot(caller)
    except NotFound:
        return _end(row, Outcome(NOT_FOUND))
    if found.finished:
        return _end(row, Outcome(EXIT_CODES.get(found.status, FAILED)))
    if deadline is not None and time.time() >= deadline:
        return _end(row, Outcome(f"Job {job_id} is still {found.status} at the timeout.", error="TimeoutError"))
    return row


def _end(row: Request, outcome: Outcome) -> Request:
    with writing(wake=None):
        Request.objects.filter(id=row.id, status=Status.RUNNING).update(**_ended(outcome))
        return Request.objects.filter(id=row.id).first() or row


def _ended(outcome: Outcome) -> dict[str, Any]:
    result = exception(outcome.error, outcome.value) if outcome.error else outcome.value
    packed = zlib.compress(json.dumps(result).encode(), 1)
    return {"status": Status.FAILED if outcome.error else Status.SUCCEEDED, "packed_result": packed}


async def _concluded(lines: AsyncIterator[bytes], request: HttpRequest, row: Request) -> AsyncIterator[bytes]:
    def conclude() -> None:
        if caller := signin.identify(request):
            refresh_wait(caller, row) if "job" in row.details else _end(row, Outcome())

    async for block in lines:
        yield block
    if row.status == Status.RUNNING:
        await on_thread(stream_threads, conclude)


def _forget(row: Request) -> None:
    """If it is still running when its stream is over, its follower has hung up."""
    if row.status == Status.RUNNING:
        with writing(wake=None):
            Request.objects.filter(id=row.id, status=Status.RUNNING).delete()


def printable_text(text: str) -> bytes:
    return logs.defused(f"{text}\n".encode(errors="replace")) if text else b""
