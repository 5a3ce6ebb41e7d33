"""Limits how many streaming responses are open at once, in all and for each user."""

import threading
import weakref
from collections.abc import AsyncIterator, Callable

from django.http import StreamingHttpResponse

from skyweb.base.database import reconnecting, stream_threads
from skyweb.base.errors import Refused
from users.access import Caller

MAX_STREAMS, MAX_STREAMS_PER_USER = 1000, 250


class TooManyStreams(Refused):
    status = 503


class StreamSlot:
    """Permission to hold one streaming response open. Creating a slot raises TooManyStreams at the limit.

    `taken` is a WeakSet, so a slot is also released if its response is dropped before it starts to stream.
    """

    taken: "weakref.WeakSet[StreamSlot]" = weakref.WeakSet()
    _lock = threading.Lock()

    def __init__(self, caller: Caller) -> None:
        self.user_id = caller.user.id
        with self._lock:
            user_ids = [slot.user_id for slot in self.taken]
            if len(user_ids) >= MAX_STREAMS or user_ids.count(self.user_id) >= MAX_STREAMS_PER_USER:
                raise TooManyStreams(
                    f"At most {MAX_STREAMS:,} calls may wait or follow at once, {MAX_STREAMS_PER_USER} for each user."
                )
            self.taken.add(self)

    def stream(
        self,
        body: AsyncIterator[bytes],
        content_type: str = "text/plain; charset=utf-8",
        on_close: Callable[[], object] | None = None,
    ) -> StreamingHttpResponse:
        """Streams `body`. When the stream ends or the client disconnects, releases the slot and runs `on_close`."""

        async def release_at_end() -> AsyncIterator[bytes]:
            try:
                async for block in body:
                    yield block
            finally:
                with self._lock:
                    self.taken.discard(self)
                if on_close:
                    stream_threads.submit(reconnecting, on_close)

        return StreamingHttpResponse(release_at_end(), content_type=content_type, headers={"X-Accel-Buffering": "no"})
