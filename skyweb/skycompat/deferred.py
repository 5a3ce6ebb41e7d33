"""A call's outcome is stored under an id, by which its owner reads, streams, awaits or cancels it."""

import base64
import json
import pickle
import threading
import time
import weakref
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Annotated, Any

from django.db import Error
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.utils import timezone
from pydantic import BaseModel, Field

from jobs.logs.follow import KEEP_ALIVE
from jobs.states import Status as JobStatus
from skyweb.base.database import commits, on_thread, reconnecting, stream_threads, writing
from skyweb.base.errors import Forbidden, NotFound, Refused
from skyweb.base.web.fields import Text
from skyweb.skycompat import logs, signin
from skyweb.skycompat.models import KEPT, Request
from users.access import Caller, caller_of

Status = Request.Status
LISTINGS_KEPT = timedelta(minutes=15)
MAX_STREAMS, MAX_STREAMS_EACH = 1000, 250
MOST_LISTED = 1000
FAILED, NOT_FOUND = 100, 102
EXIT_CODES: dict[str, int] = {JobStatus.SUCCEEDED: 0, JobStatus.CANCELLED: 103}
Count = Annotated[int, Field(ge=0, le=10**9)]


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    text: str = ""  # For the user to read.
    error: str = ""  # The name of the exception that the client raises, with `value` as its message.
    log: logs.Source | None = None  # What the reply streams.
    follow: bool = False
    details: dict[str, Any] = field(default_factory=dict)


class Busy(Refused):
    status = 503


class Place:
    """One of the bounded number of streams. It is free again once nothing refers to it."""

    taken: "weakref.WeakSet[Place]" = weakref.WeakSet()
    _lock = threading.Lock()

    def __init__(self, caller: Caller) -> None:
        self.user_id = caller.user.id
        with self._lock:
            holders = [place.user_id for place in self.taken]
            if len(holders) >= MAX_STREAMS or holders.count(self.user_id) >= MAX_STREAMS_EACH:
                raise Busy(f"{MAX_STREAMS:,} calls may wait or follow at once, {MAX_STREAMS_EACH} for each user.")
            self.taken.add(self)

    def stream(
        self,
        body: AsyncIterator[bytes],
        content_type: str = "text/plain; charset=utf-8",
        after: Callable[[], object] | None = None,
    ) -> StreamingHttpResponse:
        async def held() -> AsyncIterator[bytes]:
            try:
                async for block in body:
                    yield block
            finally:
                with self._lock:
                    self.taken.discard(self)
                if after:
                    stream_threads.submit(reconnecting, after)

        return StreamingHttpResponse(held(), content_type=content_type, headers={"X-Accel-Buffering": "no"})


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
        response = HttpResponse(_shown(row.text), content_type="text/plain; charset=utf-8")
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


class Named(BaseModel):
    request_id: Annotated[Text, Field(min_length=1)]


def get(request: HttpRequest, query: Named) -> HttpResponseBase:
    caller = caller_of(request)
    row = _settled(caller, get_request(caller, query.request_id))
    if row.status != Status.RUNNING:
        return JsonResponse(_payload(row, with_result=True))
    caller_now = recheck(request, row)

    def look() -> Request:
        if now := caller_now():
            return _settled(now, Request.objects.filter(id=row.id).first() or row)
        row.status = Status.CANCELLED
        return row

    async def wait() -> AsyncIterator[bytes]:
        latest, told_at = row, 0.0
        while latest.status == Status.RUNNING:
            seen = commits().count
            with suppress(Error):
                latest = await on_thread(stream_threads, look)
            if time.monotonic() > told_at + KEEP_ALIVE:
                told_at = time.monotonic()
                yield b" "  # JSON may start with these, and they keep proxies from hanging up.
            if latest.status == Status.RUNNING:
                await logs.pause(seen)
        yield json.dumps(_payload(latest, with_result=True)).encode()

    return Place(caller).stream(wait(), "application/json")


class Streaming(BaseModel):
    request_id: Text = ""
    log_path: str = ""
    follow: bool = True
    tail: Count | None = None
    format: Text = "console"


def stream(request: HttpRequest, query: Streaming) -> HttpResponseBase:
    caller = caller_of(request)
    if query.log_path or not query.request_id:
        raise Forbidden("skyweb does not do this: it shows no file of the server's. Name one of your requests.")
    row = get_request(caller, query.request_id)
    if "log" not in row.details:
        # A file is being saved, and what we had to say of a missing job is not its log.
        said = [] if query.format == "plain" else _shown(row.text).splitlines(keepends=True)
        return HttpResponse(said[max(0, len(said) - query.tail) if query.tail is not None else 0 :], "text/plain")
    source = logs.Source(**row.details["log"] | ({} if query.tail is None else {"tail": query.tail}))
    follow = query.follow and row.status == Status.RUNNING
    return Place(caller).stream(logs.lines(source, caller, recheck(request, row), follow, query.format != "plain"))


class Listing(BaseModel):
    all_status: bool = False
    limit: Count = MOST_LISTED
    cluster_name: Text = ""


def status(request: HttpRequest, query: Listing) -> HttpResponse:
    caller, starts = caller_of(request), request.GET.getlist("request_ids")
    rows = own_requests(caller).defer("packed_result", "text").order_by("-created_at")
    for row in rows.filter(status=Status.RUNNING)[:MOST_LISTED]:
        _settled(caller, row)
    if starts:
        rows = _starting_with(rows, starts)
    elif not query.all_status:
        rows = rows.filter(status=Status.RUNNING)
    shown = [] if query.cluster_name else rows[: min(query.limit, MOST_LISTED)]
    return JsonResponse([_payload(row) | {"user_name": caller.user.username} for row in shown], safe=False)


class Cancelling(BaseModel):
    request_ids: list[Text] | None = None
    user_id: Text | None = None  # Says only whether --all-users was left out.


def cancel(request: HttpRequest, body: Cancelling) -> Outcome:
    """Ends waits and follows. Their jobs run on."""
    caller = caller_of(request)
    rows = own_requests(caller)
    if body.request_ids is not None:
        rows = _starting_with(rows, body.request_ids)
    elif body.user_id is None:
        caller.require_admin("cancel all users' requests")
        rows = Request.objects.all()
    with writing(wake="web"):
        running = rows.filter(status=Status.RUNNING)
        cancelled = list(running.values_list("id", flat=True))
        running.update(status=Status.CANCELLED)
    return Outcome(cancelled)


def exception(kind: str, message: str) -> dict[str, object]:
    return {"type": kind, "message": message, "args": [message]}


def _starting_with(rows: QuerySet[Request], starts: list[str]) -> QuerySet[Request]:
    if len(starts) > 100 or not all(starts):
        raise Refused("request_ids: name up to 100 requests, each by its id or the start of it.")
    return rows.filter(Q(*(Q(id__startswith=start) for start in starts), Q(id=""), _connector=Q.OR))


def _settled(caller: Caller, row: Request) -> Request:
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
            _settled(caller, row) if "job" in row.details else _end(row, Outcome())

    async for block in lines:
        yield block
    if row.status == Status.RUNNING:
        await on_thread(stream_threads, conclude)


def _forget(row: Request) -> None:
    """If it is still running when its stream is over, its follower has hung up."""
    if row.status == Status.RUNNING:
        with writing(wake=None):
            Request.objects.filter(id=row.id, status=Status.RUNNING).delete()


def _payload(row: Request, with_result: bool = False) -> dict[str, object]:
    value = zlib.decompress(row.packed_result).decode() if with_result else "null"
    error = None
    if with_result and row.status == Status.FAILED:
        raised, value = json.loads(value), "null"
        error = {"type": raised["type"], "message": raised["message"], "object": _pickled(raised)}
    return {
        "request_id": row.id,
        "name": row.name,
        "status": row.status,
        "entrypoint": _pickled(None),
        "request_body": _pickled(None),
        "return_value": value,
        "error": json.dumps(error),
        "created_at": row.created_at.timestamp(),
        "user_id": signin.user_id(row.owner_id),
        "pid": None,
        "schedule_type": "short",
    }


def _pickled(plain: object) -> str:
    """The client unpickles these fields. They are made from JSON's types alone, and we never read one."""
    return base64.b64encode(pickle.dumps(plain, protocol=4)).decode()


def _shown(text: str) -> bytes:
    return logs.defused(f"{text}\n".encode(errors="replace")) if text else b""
