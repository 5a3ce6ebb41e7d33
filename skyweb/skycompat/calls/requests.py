"""`sky api status`, `logs` and `cancel`, and the call with which the client fetches a request's result."""

import base64
import json
import pickle
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from django.db import Error
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from pydantic import BaseModel, Field

from jobs.logs.follow import KEEP_ALIVE
from skyweb.base.database import commits, on_thread, stream_threads, writing
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.web.fields import Text
from skyweb.skycompat import logs, signin
from skyweb.skycompat.calls.fields import Count
from skyweb.skycompat.models import Request
from skyweb.skycompat.outcomes import Outcome, Status, get_request, own_requests, printable_text, recheck, refresh_wait
from skyweb.skycompat.streams import StreamSlot
from users.access import caller_of

MAX_LISTED = 1000


class GetQuery(BaseModel):
    request_id: Annotated[Text, Field(min_length=1)]


def get(request: HttpRequest, query: GetQuery) -> HttpResponseBase:
    """Returns the result of an earlier call, from its `Request` row. If that is RUNNING, waits until it finishes."""
    caller = caller_of(request)
    row = refresh_wait(caller, get_request(caller, query.request_id))
    if row.status != Status.RUNNING:
        return JsonResponse(_payload(row, with_result=True))
    current_caller = recheck(request, row)

    def poll() -> Request:
        if current := current_caller():
            return refresh_wait(current, Request.objects.filter(id=row.id).first() or row)
        row.status = Status.CANCELLED
        return row

    async def wait() -> AsyncIterator[bytes]:
        latest, sent_at = row, 0.0
        while latest.status == Status.RUNNING:
            seen = commits().count
            with suppress(Error):
                latest = await on_thread(stream_threads, poll)
            if time.monotonic() > sent_at + KEEP_ALIVE:
                sent_at = time.monotonic()
                yield b" "  # Keeps proxies from timing out. JSON allows leading spaces.
            if latest.status == Status.RUNNING:
                await logs.wait_for_commit(seen)
        yield json.dumps(_payload(latest, with_result=True)).encode()

    return StreamSlot(caller).stream(wait(), "application/json")


class StreamQuery(BaseModel):
    request_id: Text = ""
    log_path: str = ""
    follow: bool = True
    tail: Count | None = None
    format: Text = "console"


def stream(request: HttpRequest, query: StreamQuery) -> HttpResponseBase:
    """Returns what the client prints for an earlier call: the log that its `Request` row names, or else `text`."""
    caller = caller_of(request)
    if query.log_path or not query.request_id:
        raise Forbidden(
            "skyweb does not do this: it does not show the server's files. Give the id of one of your requests."
        )
    row = get_request(caller, query.request_id)
    if "log" not in row.details:
        # Send no text for `format=plain`: the client saves that as a log file, where "no such job" does not belong.
        lines = [] if query.format == "plain" else printable_text(row.text).splitlines(keepends=True)
        return HttpResponse(lines[max(0, len(lines) - query.tail) if query.tail is not None else 0 :], "text/plain")
    source = logs.Source(**row.details["log"] | ({} if query.tail is None else {"tail": query.tail}))
    follow = query.follow and row.status == Status.RUNNING
    return StreamSlot(caller).stream(logs.lines(source, caller, recheck(request, row), follow, query.format != "plain"))


class StatusQuery(BaseModel):
    all_status: bool = False
    limit: Count = MAX_LISTED
    cluster_name: Text = ""


def status(request: HttpRequest, query: StatusQuery) -> HttpResponse:
    caller, id_prefixes = caller_of(request), request.GET.getlist("request_ids")
    rows = own_requests(caller).defer("packed_result", "text").order_by("-created_at")
    for row in rows.filter(status=Status.RUNNING)[:MAX_LISTED]:
        refresh_wait(caller, row)
    if id_prefixes:
        rows = _starting_with(rows, id_prefixes)
    elif not query.all_status:
        rows = rows.filter(status=Status.RUNNING)
    shown = [] if query.cluster_name else rows[: min(query.limit, MAX_LISTED)]
    return JsonResponse([_payload(row) | {"user_name": caller.user.username} for row in shown], safe=False)


class CancelBody(BaseModel):
    request_ids: list[Text] | None = None
    # None means --all-users. Any other value means the caller, since a client could send anyone's id.
    user_id: Text | None = None


def cancel(request: HttpRequest, body: CancelBody) -> Outcome:
    """Cancels requests that wait for a job or follow a log. The jobs themselves keep running."""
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


def _starting_with(rows: QuerySet[Request], id_prefixes: list[str]) -> QuerySet[Request]:
    if len(id_prefixes) > 100 or not all(id_prefixes):
        raise Refused("request_ids: name up to 100 requests, each by its id or the start of it.")
    return rows.filter(Q(*(Q(id__startswith=prefix) for prefix in id_prefixes), Q(id=""), _connector=Q.OR))


def _payload(row: Request, with_result: bool = False) -> dict[str, object]:
    """Returns a `Request` row as the JSON object that the `sky` client decodes."""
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
    """Encodes a field that the client unpickles. Only plain JSON values go in, and the server never unpickles."""
    return base64.b64encode(pickle.dumps(plain, protocol=4)).decode()
