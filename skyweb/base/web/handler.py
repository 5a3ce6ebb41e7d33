"""An ASGI handler that runs Django's views on a fixed set of threads.

Django's own handler gives each request a thread and a database connection for as long as its response streams.
Here every view is synchronous and returns quickly. A view that must wait returns a StreamingHttpResponse over an
async generator, which holds no thread and no connection.
"""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import IO, Any

from channels.generic.websocket import AsyncWebsocketConsumer
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponseBase
from django.urls import set_script_prefix

from skyweb.base.database import archive_threads, on_thread, output_threads, request_threads, upload_threads
from skyweb.base.web import priority
from skyweb.base.web.streams import BLOCK_BYTES

# The most requests other than GET and HEAD that run at once. They commit one at a time anyway, and the limit keeps
# threads free for reads during a burst of launches.
MAX_CONCURRENT_WRITES = 4
BODY_FILE = "skyweb.body_file"  # The key in a request's scope of a file that holds its whole body, if there is one.
# The first match of a request's method and path counts. A launch sends its workdir, so uploads do not wait for outputs,
# nor for the checking of a whole tar, which may take minutes.
_TRANSFERS = [
    (re.compile(r"POST /api/v1/uploads/\w+$"), archive_threads),
    (re.compile(r"\w+ /(api/v1/(agent/)?uploads/|sky/upload_v2$)"), upload_threads),
    (re.compile(r"(POST|PUT) /api/v1/agent/outputs/\d+($|/chunks)"), output_threads),
    (re.compile(r"\w+ /api/v1/jobs/A?\d+/outputs[./]"), output_threads),
]


def transfer_threads(method: str | None, path: str) -> ThreadPoolExecutor | None:
    """Returns the threads for a request that is part of a transfer, or None for any other request."""
    line = f"{method} {path}"
    return next((threads for pattern, threads in _TRANSFERS if pattern.match(line)), None)


class Handler(ASGIHandler):
    chunk_size = BLOCK_BYTES

    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._write_slots = asyncio.Semaphore(MAX_CONCURRENT_WRITES)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with scope.get(BODY_FILE) or nullcontext():
            await self.handle(scope, receive, send)

    def create_request(self, scope: Any, body_file: IO[bytes]) -> Any:
        return super().create_request(scope, scope.get(BODY_FILE) or body_file)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        if threads := transfer_threads(request.method, request.path_info):
            return await on_thread(threads, self._respond_to_transfer, request)
        if request.method in ("GET", "HEAD"):
            return await on_thread(request_threads, self._respond, request)
        async with self._write_slots:
            with priority.before_transfers():
                return await on_thread(request_threads, self._respond, request)

    async def send_response(self, response: HttpResponseBase, send: Any) -> None:
        try:
            await super().send_response(response, send)
        finally:
            # Django closes only its wrapper around the stream. Close the stream too, to free its resources now.
            if close := getattr(getattr(response, "_iterator", None), "aclose", None):
                await asyncio.shield(close())  # Shielded, because a client's disconnect cancels this task.

    def _respond_to_transfer(self, request: HttpRequest) -> HttpResponseBase:
        priority.wait_for_writes()
        return self._respond(request)

    def _respond(self, request: HttpRequest) -> HttpResponseBase:
        close_old_connections()
        set_script_prefix(request.META["SCRIPT_NAME"])  # Django has set it only for the event loop's thread.
        return self.get_response(request)


class Consumer(AsyncWebsocketConsumer):
    async def dispatch(self, message: dict[str, Any]) -> None:
        # Skips Channels' closing of old database connections, which would queue every socket's messages on one thread.
        await getattr(self, message["type"].replace(".", "_"))(message)
