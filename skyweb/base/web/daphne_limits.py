"""Size limits, back-pressure and speed that Daphne lacks. This code uses its internals, so its version is pinned."""

import asyncio
import io
import json
import weakref
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import IO, Any

from daphne.http_protocol import WebRequest
from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.db import Error
from django.http import HttpRequest
from twisted.web.http import HTTPChannel

from skyweb import backoff
from skyweb.base.database import on_thread, request_threads
from skyweb.base.web.handler import transfer_threads
from skyweb.base.web.url_prefix import without_prefix

Send = Callable[[dict[str, Any]], Awaitable[None]]
MAX_UNSENT_BYTES = 1 << 17
# The most that the bodies of all requests may total while they are buffered, before authentication. Transfers have a
# total of their own, so that they cannot get a launch refused.
MAX_BUFFERED_BYTES = 1 << 30
BUFFER_CHECK_BYTES = 1 << 17  # MAX_BUFFERED_BYTES is checked each time that a body grows by this much.
LARGE_BODY_BYTES = 1 << 17
MAX_BYTES_IN_MEMORY = 32 << 20  # Large bodies are buffered in memory up to this total, and the rest in temporary files.
SOCKET_BLOCK_BYTES = 1 << 20


def refuse_bodies_over(limit: int, larger_limit_for: Callable[[HttpRequest], int]) -> None:
    """Patches Daphne to refuse a large body as it arrives. Unpatched, it loads the whole body into memory first.

    When a body exceeds `limit` bytes, reading pauses, and `larger_limit_for` is called on a thread with the request's
    path and headers. If it returns a higher limit, reading resumes.

    A large body also bypasses Daphne and Django, which would copy it in small pieces. `large_body` returns it.
    """
    open_body, store_chunk, process = WebRequest.gotLength, WebRequest.handleContentChunk, WebRequest.process
    in_memory, of_transfers, of_others = _Bodies(), _Bodies(), _Bodies()

    def got_length(request: Any, length: int | None) -> None:
        if length and length > LARGE_BODY_BYTES:
            if socket := _socket_of(request.channel):
                socket.bufferSize = SOCKET_BLOCK_BYTES
            if length <= min(limit, MAX_BYTES_IN_MEMORY - in_memory.total()):
                # With its final size from the start, the buffer is neither moved as it fills nor copied when read.
                request.content = io.BytesIO(bytes(length))
                in_memory[request.content] = length
                return
        open_body(request, length)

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
            buffered = of_transfers if transfer_threads(*_method_and_path(request)) else of_others
            buffered[request.content] = size
            if buffered.total() > MAX_BUFFERED_BYTES:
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
            if getattr(request, "body_size", 0) > LARGE_BODY_BYTES:
                request.large_body, request.content = request.content, io.BytesIO()
            process(request)

    def process_after_limit_check(request: Any) -> None:
        # If the body exceeded `limit` only with its last chunk, `check_limit` may still be running, so wait for it.
        if limit_check := getattr(request, "limit_check", None):
            limit_check.add_done_callback(lambda _: process_unless_refused(request))
        else:
            process_unless_refused(request)

    WebRequest.gotLength, WebRequest.handleContentChunk = got_length, handle_chunk
    WebRequest.process = process_after_limit_check


def large_body(send: Send) -> IO[bytes] | None:
    """Returns the request's body if `refuse_bodies_over` has kept it from Daphne. The caller must close it."""
    return getattr(_connection_of(send), "large_body", None)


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


def write_in_large_blocks(send: Send) -> None:
    """Lets Twisted write more than 128 KiB in each turn of the event loop."""
    if socket := _socket_of(_connection_of(send)):
        socket.SEND_LIMIT = SOCKET_BLOCK_BYTES


def abort_connection(send: Send) -> None:
    """Drops the connection. Call it when a streamed response fails midway, or Daphne leaves the client waiting."""
    if transport := getattr(_connection_of(send), "transport", None):
        transport.abortConnection()


class _Bodies(weakref.WeakKeyDictionary[IO[bytes], int]):
    """The size of each of some requests' bodies, which counts until its file is closed."""

    def total(self) -> int:
        for file in [file for file in self if file.closed]:
            del self[file]
        return sum(self.values())


def _send_error(channel: Any, status: int, detail: str) -> None:
    body = json.dumps({"detail": detail})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\nConnection: close"
    channel.transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    channel.transport.loseConnection()


def _without_body(request: Any) -> HttpRequest:
    """A Django request with the path and headers of a Twisted request, and an empty body."""
    headers = [(name.lower(), value) for name, values in request.requestHeaders.getAllRawHeaders() for value in values]
    path, host = settings.URL_PREFIX + _method_and_path(request)[1], getattr(request.client, "host", None)
    scope = {"method": "POST", "root_path": settings.URL_PREFIX, "path": path, "headers": headers}
    return ASGIRequest(scope | {"client": host and (host, 0)}, io.BytesIO())


def _method_and_path(request: Any) -> tuple[str, str]:
    """Of a request whose body is still arriving. The path is like `path_info`."""
    path = request.channel._path.decode("latin-1").partition("?")[0]
    return request.channel._command.decode("latin-1"), without_prefix(path)


def _connection_of(send: Send) -> Any:
    """Daphne's protocol object, which is the first argument of the partial `send`. None under another server."""
    return getattr(send, "args", [None])[0]


def _socket_of(connection: Any) -> Any:
    transport = getattr(connection, "transport", None)
    while transport is not None and not hasattr(transport, "dataBuffer"):
        transport = getattr(transport, "transport", None)  # TLS wraps the socket's own transport.
    return transport


def _unsent_bytes(connection: Any) -> int:
    if (transport := _socket_of(connection)) is None or not transport.connected:
        return 0
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen
