"""The bounds that Daphne lacks. They use its internals, so it is pinned and tests check them."""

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

from skyweb.base import backoff
from skyweb.base.database import on_thread, request_threads

Send = Callable[[dict[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[dict[str, Any]]]
MAX_UNSENT_BYTES = 1 << 17
MAX_HELD_BYTES = 1 << 30  # Of all bodies together, whose senders are not known yet.
HELD_STEP = 1 << 17


def refuse_bodies_over(limit: int, larger_for: Callable[[HttpRequest], int]) -> None:
    """Daphne reads a whole body, to disk and then into memory, before the application can refuse it.

    At the limit, reading stops until `larger_for` has seen the request's head, on a thread, and given its own limit.
    A larger body stays in Twisted's file, for `with_large_body`.
    """
    keep_chunk, process = WebRequest.handleContentChunk, WebRequest.process
    held: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def refuse(request: Any, status: int, most: int = 0) -> None:
        detail = f"A request's body may be {most >> 20} MiB at most." if most else "skyweb is busy. Send this again."
        if request.channel and not getattr(request, "refused", False):
            _refuse(request.channel, status, detail)
        request.refused = True

    def handle_chunk(request: Any, data: bytes) -> None:
        before = getattr(request, "body_size", 0)
        size = request.body_size = before + len(data)
        if size <= limit and size // HELD_STEP > before // HELD_STEP:
            held[request.content] = size
            if sum(one for file, one in held.items() if not file.closed) > MAX_HELD_BYTES:
                refuse(request, 503)
        elif size > getattr(request, "body_limit", size):
            refuse(request, 413, request.body_limit)
        if getattr(request, "refused", False):
            return
        keep_chunk(request, data)
        if before <= limit < size:
            request.channel.transport.pauseProducing()
            request.judging = asyncio.ensure_future(judge(request, _head_of(request)))

    async def judge(request: Any, head: HttpRequest) -> None:
        try:
            request.body_limit = max(limit, await on_thread(request_threads, larger_for, head))
        except (Error, OSError):
            return refuse(request, 503)
        if request.body_size > request.body_limit:
            return refuse(request, 413, request.body_limit)
        if request.channel:
            request.channel.transport.resumeProducing()
        return None

    def hand_over(request: Any) -> None:
        if request.channel and not getattr(request, "refused", False):
            if getattr(request, "body_size", 0) > limit:
                request.large_body, request.content = request.content, io.BytesIO()
            process(request)

    def process_once_judged(request: Any) -> None:
        if judging := getattr(request, "judging", None):  # A body's end may arrive with the byte that passes the limit.
            judging.add_done_callback(lambda _: hand_over(request))
        else:
            hand_over(request)

    WebRequest.handleContentChunk, WebRequest.process = handle_chunk, process_once_judged


def with_large_body(receive: Receive, send: Send) -> Receive:
    """Hands over a body that was kept out of memory, a block at a time."""
    if (file := getattr(_connection_of(send), "large_body", None)) is None:
        return receive

    async def receive_block() -> dict[str, Any]:
        if not file.closed and (block := await asyncio.to_thread(file.read, 1 << 20)):
            return {"type": "http.request", "body": block, "more_body": True}
        file.close()
        return await receive()

    return receive_block


def refuse_long_lines() -> None:
    """Twisted hangs up without a word, which a client takes for an outage."""

    def refuse(channel: Any, line: bytes) -> None:
        _refuse(channel, 414, "A request's address and headers may be 16 KiB at most.")

    HTTPChannel.lineLengthExceeded = refuse  # type: ignore[method-assign]


def with_back_pressure(send: Send) -> Send:
    """Makes `send` wait while the reader lags. Daphne would queue a whole log in memory."""
    connection = _connection_of(send)

    async def patient_send(message: dict[str, Any]) -> None:
        retries = 0
        while _unsent_bytes(connection) > MAX_UNSENT_BYTES:
            await asyncio.sleep(backoff.delay(retries, first=0.001, limit=0.25))
            retries += 1
        await send(message)

    return patient_send


def allow_large_sends(send: Send) -> None:
    """Daphne applies its limit on what a socket receives to what it sends too, and one task file may pass that."""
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
    """Twisted reads 64 KiB for each turn of the loop, and on a busy server a loud job's log would fall behind."""
    if transport := getattr(_connection_of(send), "transport", None):
        transport.bufferSize = 1 << 18


def hang_up(send: Send) -> None:
    """When a streamed reply fails midway, Daphne leaves the client waiting for ever."""
    if transport := getattr(_connection_of(send), "transport", None):
        transport.abortConnection()


def _refuse(channel: Any, status: int, detail: str) -> None:
    body = json.dumps({"detail": detail})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\nConnection: close"
    channel.transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    channel.transport.loseConnection()


def _head_of(request: Any) -> HttpRequest:
    headers = [(name.lower(), one) for name, values in request.requestHeaders.getAllRawHeaders() for one in values]
    path, host = request.channel._path.decode("latin-1").partition("?")[0], getattr(request.client, "host", None)
    return ASGIRequest({"method": "POST", "path": path, "headers": headers, "client": host and (host, 0)}, io.BytesIO())


def _connection_of(send: Send) -> Any:
    return getattr(send, "args", [None])[0]


def _unsent_bytes(connection: Any) -> int:
    transport = getattr(connection, "transport", None)
    while transport is not None and not hasattr(transport, "dataBuffer"):
        transport = getattr(transport, "transport", None)  # TLS wraps the socket's own transport.
    if transport is None or not transport.connected:
        return 0
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen
