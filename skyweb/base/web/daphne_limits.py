"""Size limits and back-pressure that Daphne lacks. This code uses Daphne's internals, so its version is pinned."""

import asyncio
import io
import json
import weakref
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from daphne.http_protocol import WebRequest
from django.core.handlers.asgi import ASGIRequest
from django.db import Error
from django.http import HttpRequest
from twisted.web.http import HTTPChannel

from skyweb import backoff
from skyweb.base.database import on_thread, request_threads

Send = Callable[[dict[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[dict[str, Any]]]
MAX_UNSENT_BYTES = 1 << 17
# The most that the bodies of all requests may total while they are buffered, before authentication.
MAX_BUFFERED_BYTES = 1 << 30
BUFFER_CHECK_BYTES = 1 << 17  # MAX_BUFFERED_BYTES is checked each time that a body grows by this much.


def refuse_bodies_over(limit: int, larger_limit_for: Callable[[HttpRequest], int]) -> None:
    """Patches Daphne to refuse a large body as it arrives. Unpatched, it loads the whole body into memory first.

    When a body exceeds `limit` bytes, reading pauses, and `larger_limit_for` is called on a thread with the request's
    path and headers. If it returns a higher limit, reading resumes, and the body stays in Twisted's temporary file,
    from which `with_large_body` reads it.
    """
    store_chunk, process = WebRequest.handleContentChunk, WebRequest.process
    buffered: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def refuse(request: Any, status: int, max_bytes: int = 0) -> None:
        detail = (
            f"A request's body may be {max_bytes >> 20} MiB at most." if max_bytes else "skyweb is busy. Try again."
        )
        if request.channel and not getattr(request, "refused", False):
            _send_error(request.channel, status, detail)
        request.refused = True

    def handle_chunk(request: Any, data: bytes) -> None:
        before = getattr(request, "body_size", 0)
        size = request.body_size = before + len(data)
        if size <= limit and size // BUFFER_CHECK_BYTES > before // BUFFER_CHECK_BYTES:
            buffered[request.content] = size
            if sum(size for file, size in buffered.items() if not file.closed) > MAX_BUFFERED_BYTES:
                refuse(request, 503)
        elif size > getattr(request, "body_limit", size):
            refuse(request, 413, request.body_limit)
        if getattr(request, "refused", False):
            return
        store_chunk(request, data)
        if before <= limit < size:
            request.channel.transport.pauseProducing()
            request.limit_check = asyncio.ensure_future(check_limit(request, _without_body(request)))

    async def check_limit(request: Any, head: HttpRequest) -> None:
        try:
            request.body_limit = max(limit, await on_thread(request_threads, larger_limit_for, head))
        except (Error, OSError):
            return refuse(request, 503)
        if request.body_size > request.body_limit:
            return refuse(request, 413, request.body_limit)
        if request.channel:
            request.channel.transport.resumeProducing()
        return None

    def process_unless_refused(request: Any) -> None:
        if request.channel and not getattr(request, "refused", False):
            if getattr(request, "body_size", 0) > limit:
                request.large_body, request.content = request.content, io.BytesIO()
            process(request)

    def process_after_limit_check(request: Any) -> None:
        # If the body exceeded `limit` only with its last chunk, `check_limit` may still be running, so wait for it.
        if limit_check := getattr(request, "limit_check", None):
            limit_check.add_done_callback(lambda _: process_unless_refused(request))
        else:
            process_unless_refused(request)

    WebRequest.handleContentChunk, WebRequest.process = handle_chunk, process_after_limit_check


def with_large_body(receive: Receive, send: Send) -> Receive:
    """Wraps `receive` to read, in blocks, a body that `refuse_bodies_over` left in its temporary file."""
    if (file := getattr(_connection_of(send), "large_body", None)) is None:
        return receive

    async def receive_block() -> dict[str, Any]:
        if not file.closed and (block := await asyncio.to_thread(file.read, 1 << 20)):
            return {"type": "http.request", "body": block, "more_body": True}
        file.close()
        return await receive()

    return receive_block


def refuse_long_lines() -> None:
    """Patches Twisted to answer 414 to an oversized URL or header. Unpatched, it hangs up, as in an outage."""

    def refuse(channel: Any, line: bytes) -> None:
        _send_error(channel, 414, "A request's address and headers may be 16 KiB at most.")

    HTTPChannel.lineLengthExceeded = refuse  # type: ignore[method-assign]


def with_back_pressure(send: Send) -> Send:
    """Wraps `send` to wait while over MAX_UNSENT_BYTES are unsent, or Daphne could queue a whole log in memory."""
    connection = _connection_of(send)

    async def send_when_drained(message: dict[str, Any]) -> None:
        retries = 0
        while _unsent_bytes(connection) > MAX_UNSENT_BYTES:
            await asyncio.sleep(backoff.delay(retries, first=0.001, limit=0.25))
            retries += 1
        await send(message)

    return send_when_drained


def allow_large_sends(send: Send) -> None:
    """Lifts Daphne's WebSocket message limit for sending only, since one task file may be larger than that limit."""
    if connection := _connection_of(send):
        send_message = connection.sendMessage

        def send_any_size(*arguments: Any) -> None:
            limit, connection.maxMessagePayloadSize = connection.maxMessagePayloadSize, 0
            try:
                send_message(*arguments)
            finally:
                connection.maxMessagePayloadSize = limit

        connection.sendMessage = send_any_size


def read_in_large_blocks(send: Send) -> None:
    """Makes Twisted read 256 KiB at a time instead of 64, so that a busy server keeps up with an agent's logs."""
    if transport := getattr(_connection_of(send), "transport", None):
        transport.bufferSize = 1 << 18


def abort_connection(send: Send) -> None:
    """Drops the connection. Call it when a streamed response fails midway, or Daphne leaves the client waiting."""
    if transport := getattr(_connection_of(send), "transport", None):
        transport.abortConnection()


def _send_error(channel: Any, status: int, detail: str) -> None:
    body = json.dumps({"detail": detail})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\nConnection: close"
    channel.transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    channel.transport.loseConnection()


def _without_body(request: Any) -> HttpRequest:
    """A Django request with the path and headers of a Twisted request, and an empty body."""
    headers = [(name.lower(), value) for name, values in request.requestHeaders.getAllRawHeaders() for value in values]
    path, host = request.channel._path.decode("latin-1").partition("?")[0], getattr(request.client, "host", None)
    return ASGIRequest({"method": "POST", "path": path, "headers": headers, "client": host and (host, 0)}, io.BytesIO())


def _connection_of(send: Send) -> Any:
    """Daphne's protocol object, which is the first argument of the partial `send`. None under another server."""
    return getattr(send, "args", [None])[0]


def _unsent_bytes(connection: Any) -> int:
    transport = getattr(connection, "transport", None)
    while transport is not None and not hasattr(transport, "dataBuffer"):
        transport = getattr(transport, "transport", None)  # TLS wraps the socket's own transport.
    if transport is None or not transport.connected:
        return 0
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen
