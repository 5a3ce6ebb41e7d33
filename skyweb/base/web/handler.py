"""Django under ASGI, on a fixed set of threads.

The stock handler gives each request a thread and a database connection of its own, for as long as it streams.
Here every view is plain synchronous code that returns quickly. One that must wait returns a
StreamingHttpResponse over an async generator, which holds neither.
"""

import asyncio
from contextlib import nullcontext
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponseBase

from skyweb.base.database import on_thread, request_threads

# Changes are committed one by one anyway. The other threads stay free, so a burst of launches holds up no list.
CHANGES_AT_ONCE = 4


class Handler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._changing = asyncio.Semaphore(CHANGES_AT_ONCE)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self.handle(scope, receive, send)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        async with nullcontext() if request.method in ("GET", "HEAD") else self._changing:
            return await on_thread(request_threads, self._respond, request)

    async def send_response(self, response: HttpResponseBase, send: Any) -> None:
        try:
            await super().send_response(response, send)
        finally:
            # Django closes only its own wrapper. What a dropped stream holds would wait for the garbage collector.
            if close := getattr(getattr(response, "_iterator", None), "aclose", None):
                await asyncio.shield(close())  # A disconnect cancels this task, even after the last byte.

    def _respond(self, request: HttpRequest) -> HttpResponseBase:
        close_old_connections()
        return self.get_response(request)


class Consumer(AsyncWebsocketConsumer):
    async def dispatch(self, message: dict[str, Any]) -> None:
        # The stock method queues every message of every socket behind one shared thread.
        await getattr(self, message["type"].replace(".", "_"))(message)
