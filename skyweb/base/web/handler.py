"""An ASGI handler that runs Django's views on a fixed set of threads.

Django's own handler gives each request a thread and a database connection for as long as its response streams.
Here every view is synchronous and returns quickly. A view that must wait returns a StreamingHttpResponse over an
async generator, which holds no thread and no connection.
"""

import asyncio
from contextlib import nullcontext
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponseBase

from skyweb.base.database import on_thread, request_threads

# The most requests other than GET and HEAD that run at once. They commit one at a time anyway, and the limit keeps
# threads free for reads during a burst of launches.
MAX_CONCURRENT_WRITES = 4


class Handler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._write_slots = asyncio.Semaphore(MAX_CONCURRENT_WRITES)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self.handle(scope, receive, send)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        async with nullcontext() if request.method in ("GET", "HEAD") else self._write_slots:
            return await on_thread(request_threads, self._respond, request)

    async def send_response(self, response: HttpResponseBase, send: Any) -> None:
        try:
            await super().send_response(response, send)
        finally:
            # Django closes only its wrapper around the stream. Close the stream too, to free its resources now.
            if close := getattr(getattr(response, "_iterator", None), "aclose", None):
                await asyncio.shield(close())  # Shielded, because a client's disconnect cancels this task.

    def _respond(self, request: HttpRequest) -> HttpResponseBase:
        close_old_connections()
        return self.get_response(request)


class Consumer(AsyncWebsocketConsumer):
    async def dispatch(self, message: dict[str, Any]) -> None:
        # Skips Channels' closing of old database connections, which would queue every socket's messages on one thread.
        await getattr(self, message["type"].replace(".", "_"))(message)
