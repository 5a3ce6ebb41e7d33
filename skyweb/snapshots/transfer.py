"""Sends chunks to the server, and fetches them from it. Uploads and outputs have these routes below their own:

    POST chunks/missing    digests, 32 bytes each   ->  those that the server lacks
    PUT  chunks            framed chunks
    POST chunks/read       digests                  ->  framed chunks: the first few, up to about BATCH_BYTES

Each request can be repeated, so a transfer goes on after a break.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from skyweb.snapshots import chunks, threads
from skyweb.snapshots.chunks import CHUNK_BYTES, Bytes, Encoded, MissingChunk, OnChunk

BATCH_BYTES, BATCH_CHUNKS = 16 << 20, 512
MAX_PUT_BYTES = CHUNK_BYTES + (1 << 20)
# A small machine keeps a core for launches and for its jobs. Senders spend part of their time waiting for the server.
SENDING_THREADS = min(3, os.cpu_count() or 1)
FETCHING_THREADS = max(1, min(3, (os.cpu_count() or 1) - 1))

# Given a method, a route below the upload's or output's own, and a body. It returns the reply's body, and retries
# through an outage.
Request = Callable[[str, str, bytes], bytes]
OnEncoded = Callable[[Sequence[Encoded]], None]


class Remote:
    """The chunks that the server holds for one user's uploads, or for one job's output."""

    def __init__(self, request: Request, compress: bool = False) -> None:
        self._request, self._compress = request, compress

    @contextlib.contextmanager
    def sending(self, on_sent: Callable[[int, int], None] = lambda checked, sent: None) -> Iterator[OnChunk]:
        """Yields a function that queues a chunk. When the block ends, the server has them all.

        After each batch, `on_sent` gets the batch's size, and the encoded size of the part that the server lacked.
        """
        batch: dict[str, Bytes] = {}
        size = 0

        def add(digest: str, data: Bytes) -> None:
            nonlocal batch, size
            batch[digest], size = data, size + len(data)
            if size >= BATCH_BYTES or len(batch) >= BATCH_CHUNKS:
                pool.start(send, batch, size)
                batch, size = {}, 0

        def send(full: dict[str, Bytes], checked: int) -> None:
            on_sent(checked, self._send(full))

        with threads.Pool(SENDING_THREADS) as pool:
            yield add
            if batch:
                send(batch, size)

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        def decode(received: Sequence[Encoded]) -> None:
            for digest, encoded in received:
                on_chunk(digest, chunks.decode(digest, encoded))

        self.fetch_encoded(wanted, decode)

    def fetch_encoded(self, wanted: Mapping[str, int], on_encoded: OnEncoded) -> None:
        """Like `fetch`, but passes on each reply's chunks together, as the server sent them, and not yet verified."""
        batch: list[str] = []
        size = 0
        with threads.Pool(FETCHING_THREADS) as pool:
            for digest, estimate in wanted.items():
                batch.append(digest)
                size += estimate
                if size >= BATCH_BYTES or len(batch) >= BATCH_CHUNKS:
                    pool.start(self._read, batch, on_encoded)
                    batch, size = [], 0
            self._read(batch, on_encoded)

    def _send(self, batch: dict[str, Bytes]) -> int:
        missing = chunks.unpack_digests(self._request("POST", "chunks/missing", chunks.pack_digests(batch)))
        parts: list[Bytes] = []
        size = total = 0
        for digest in missing:
            encoded = chunks.encode_in_parts(batch.pop(digest), self._compress)
            if size + (length := sum(map(len, encoded))) > MAX_PUT_BYTES:
                self._request("PUT", "chunks", b"".join(parts))
                parts, size = [], 0
            parts += chunks.frame_header(digest, length), *encoded
            size, total = size + length, total + length
        if parts:
            self._request("PUT", "chunks", b"".join(parts))
        return total

    def _read(self, digests: list[str], on_encoded: OnEncoded) -> None:
        while digests:
            received = list(chunks.frames(self._request("POST", "chunks/read", chunks.pack_digests(digests))))
            if not received or [digest for digest, _ in received] != digests[: len(received)]:
                raise MissingChunk(digests[0])
            on_encoded(received)
            digests = digests[len(received) :]
