"""Files as the bodies of streamed replies."""

import asyncio
import threading
from collections.abc import Generator


class FileStream:
    """Reads a generator on threads. The handler closes it when the reply ends, whether or not any of it was sent."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        self._lock = threading.Lock()  # A cancelled read goes on, and a generator cannot be closed while it runs.

    def __aiter__(self) -> "FileStream":
        return self

    async def __anext__(self) -> bytes:
        if (chunk := await asyncio.to_thread(self._read)) is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        await asyncio.to_thread(self._close)

    def _read(self) -> bytes | None:
        with self._lock:
            return next(self._chunks, None)

    def _close(self) -> None:
        with self._lock:
            self._chunks.close()
