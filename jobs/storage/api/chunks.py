"""The bodies of the routes that move chunks, which skyweb/snapshots/transfer.py describes."""

import errno
import os
from collections.abc import Callable, Generator

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse

from jobs.storage.chunks import Scope, is_short_of_space
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web import priority
from skyweb.base.web.streams import BLOCK_BYTES, FileStream
from skyweb.snapshots import chunks
from skyweb.snapshots.chunks import MissingChunk, SnapshotError
from skyweb.snapshots.transfer import BATCH_BYTES, BATCH_CHUNKS

CONTENT_TYPE = "application/octet-stream"


def missing(request: HttpRequest, scope: Scope) -> HttpResponse:
    store = scope.store
    lacking = [digest for digest in _digests(request) if not store.touch(digest)]
    return HttpResponse(chunks.pack_digests(lacking), content_type=CONTENT_TYPE)


def receive(request: HttpRequest, scope: Scope) -> HttpResponse:
    body, store = body_of(request), scope.store
    if is_short_of_space(scope.folder.parents[1], len(body)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    priority.wait_for_writes()
    try:
        store.receive(list(chunks.frames(body)))
    except SnapshotError as error:
        raise Refused(str(error)) from None
    return HttpResponse(status=204)


def read(
    request: HttpRequest, scope: Scope, may_read: Callable[[str], bool] = lambda digest: True
) -> StreamingHttpResponse:
    """Sends the first few of the requested chunks. The reply ends early at one that is missing."""
    digests, store = _digests(request), scope.store
    if not all(map(may_read, digests)):
        raise NotFound("The snapshot has no such chunk.")
    sizes: list[int] = []
    for digest in digests:
        if sum(sizes) >= BATCH_BYTES or (size := store.size_of(digest)) is None:
            break
        sizes.append(size)
    headers = [chunks.frame_header(digest, size) for digest, size in zip(digests, sizes, strict=False)]

    def blocks() -> Generator[bytes, None, None]:
        parts: list[bytes] = []
        room = BLOCK_BYTES
        for digest, header, size in zip(digests, headers, sizes, strict=False):
            with store.open(digest) as file:
                # If the chunk was replaced meanwhile, the reply is cut off, and the client asks again.
                if file.seek(0, os.SEEK_END) != size:
                    raise MissingChunk(digest)
                file.seek(0)
                parts.append(header)
                room -= len(header)
                while data := file.read(max(room, 1)):
                    parts.append(data)
                    if (room := room - len(data)) <= 0:
                        yield b"".join(parts)
                        parts, room = [], BLOCK_BYTES
        yield b"".join(parts)

    length = sum(sizes) + sum(map(len, headers))
    return StreamingHttpResponse(FileStream(blocks()), content_type=CONTENT_TYPE, headers={"Content-Length": length})


def check(request: HttpRequest, scope: Scope, may_read: Callable[[str], bool]) -> HttpResponse:
    """Deletes those of the listed chunks that are damaged. A receiver asks for it, since `read` hashes nothing."""
    scope.store.discard_damaged(filter(may_read, _digests(request)))
    return HttpResponse(status=204)


def body_of(request: HttpRequest) -> bytes:
    """Reads the request's body. Avoids `request.body`, whose cached copy stays in memory until garbage collection."""
    try:
        data = request.read(settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1)
    except ValueError:  # Django closes the body when the sender disconnects.
        raise Refused("The request was abandoned.") from None
    if len(data) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
        raise RequestDataTooBig
    return data


def _digests(request: HttpRequest) -> list[str]:
    if len(body := body_of(request)) % 32 or len(body) > 32 * BATCH_CHUNKS:
        raise Refused(f"The body must be at most {BATCH_CHUNKS} digests, of 32 bytes each.")
    return chunks.unpack_digests(body)
