"""Chunks: how they are named, compressed, and framed in the body of a request."""

import hashlib
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

CHUNK_BYTES = 4 << 20
DIGEST = re.compile("[0-9a-f]{64}")
_PLAIN, _ZLIB = b"\0", b"z"  # The first byte of an encoded chunk.
_FRAME = struct.Struct("!32sI")  # A chunk's digest, and the length of the encoded chunk that follows.
# A chunk is compressed only if a sample from its middle shrinks to this fraction. zlib is far slower than a disk, and
# gains little on weights.
_SAMPLE_BYTES, _MAX_RATIO = 1 << 14, 0.6

Bytes = bytes | memoryview
OnChunk = Callable[[str, Bytes], None]  # Called with a chunk's digest and its plain bytes.
Encoded = tuple[str, Bytes]  # A chunk's digest, and the chunk as it is sent and stored.


class SnapshotError(ValueError):
    """A snapshot is damaged, too large or unsafe."""


class MissingChunk(SnapshotError):
    def __init__(self, digest: str) -> None:
        super().__init__(f"Chunk {digest[:12]} is missing.")


class Source(Protocol):
    """A place from which chunks can be read: a store on this machine, or the server."""

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        """Calls `on_chunk` once for each wanted digest, in any order and perhaps from several threads at once.

        The values of `wanted` are the chunks' approximate sizes. Raises SnapshotError if a chunk is missing or damaged.
        """


def digest_of(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(data: Bytes, compress: bool = False) -> bytes:
    """Returns the chunk as it is sent and stored."""
    return b"".join(encode_in_parts(data, compress))


def encode_in_parts(data: Bytes, compress: bool) -> tuple[bytes, Bytes]:
    """Like `encode`, but leaves the joining to the caller, which saves a copy."""
    sample = memoryview(data)[max(0, len(data) - _SAMPLE_BYTES) // 2 :][:_SAMPLE_BYTES] if compress else b""
    is_worth_trying = sample and len(zlib.compress(sample, 1)) < len(sample) * _MAX_RATIO
    if is_worth_trying and len(compressed := zlib.compress(data, 1)) < len(data):
        return _ZLIB, compressed
    return _PLAIN, data


def decode(digest: str, encoded: Bytes) -> Bytes:
    data: Bytes = memoryview(encoded)[1:]
    try:
        if encoded[:1] == _ZLIB:
            data = zlib.decompressobj().decompress(data, CHUNK_BYTES + 1)
    except zlib.error:
        raise SnapshotError(f"Chunk {digest[:12]} is damaged.") from None
    if max(len(data), len(encoded) - 1) > CHUNK_BYTES or digest_of(data) != digest:
        raise SnapshotError(f"Chunk {digest[:12]} is damaged.")
    return data


def frame_header(digest: str, length: int) -> bytes:
    return _FRAME.pack(bytes.fromhex(digest), length)


def frames(body: Bytes) -> Iterator[tuple[str, memoryview]]:
    """Yields the digest and the encoded bytes of each chunk in a request's or a reply's body."""
    rest = memoryview(body)
    while rest:
        if len(rest) < _FRAME.size or len(rest) < (end := _FRAME.size + _FRAME.unpack_from(rest)[1]):
            raise SnapshotError("A chunk is cut short.")
        yield rest[:32].hex(), rest[_FRAME.size : end]
        rest = rest[end:]


def pack_digests(digests: Iterable[str]) -> bytes:
    return bytes.fromhex("".join(digests))


def unpack_digests(body: bytes) -> list[str]:
    if len(body) % 32:
        raise SnapshotError("A list of digests must have 32 bytes for each.")
    return [body[start : start + 32].hex() for start in range(0, len(body), 32)]


def fetch_all(source: Source, digests: Iterable[str], size: int) -> dict[str, bytes]:
    """Returns a few chunks of about `size` bytes each, by digest."""
    found: dict[str, bytes] = {}
    source.fetch(dict.fromkeys(digests, size), lambda digest, data: found.update({digest: bytes(data)}))
    return found
