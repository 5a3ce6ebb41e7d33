"""Limits how many streaming responses are open at once, in all and for each user."""

import threading
import weakref
from collections.abc import AsyncIterator, Callable

from django.http import StreamingHttpResponse

from skyweb.base.database import reconnecting, stream_threads
from skyweb.base.errors import Refused
from users.access import Caller

MAX_STREAMS, MAX_STREAMS_EACH = 1000, 250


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
