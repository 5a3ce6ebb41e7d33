"""Streams a file as the body of a response without blocking the event loop."""

import asyncio
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from skyweb.base.web import priority

# Each block costs a change of threads, and a slow reader keeps about two in memory.
BLOCK_BYTES = 1 << 19
_threads = ThreadPoolExecutor(4, "file")  # Not asyncio's own, on which host names are looked up.


class FileStream:
    """Iterates a blocking generator on threads. `Handler` calls `aclose` when the response ends, even if unread."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        # Makes `_close` wait for a read that is still running after a cancel, since closing a running generator raises.
        self._lock = threading.Lock()

    def __aiter__(self) -> "FileStream":
        return self

    async def __anext__(self) -> bytes:
        if (chunk := await asyncio.get_running_loop().run_in_executor(_threads, self._read)) is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        await asyncio.get_running_loop().run_in_executor(_threads, self._close)

    def _read(self) -> bytes | None:
        priority.wait_for_writes()
        with self._lock:
            return next(self._chunks, None)

    def _close(self) -> None:
        with self._lock:
            self._chunks.close()
