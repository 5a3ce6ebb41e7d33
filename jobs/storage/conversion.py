"""Turns the members of a tar or a zip, which come in any order and can be read only once, into a snapshot."""

import os
import tempfile
from collections.abc import Iterable

from django.conf import settings

from jobs.storage.chunks import Scope
from skyweb.snapshots import chunks
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.chunks import Bytes
from skyweb.snapshots.manifest import MAX_PACKED_BYTES, Entry
from skyweb.snapshots.tree import File

# An entry without its chunks, and its bytes in pieces of CHUNK_BYTES.
Member = tuple[Entry, Iterable[bytes]]


def to_snapshot(members: Iterable[Member], scope: Scope) -> str:
    """Stores the members durably in the scope, and returns their snapshot's digest."""
    store, files, large = scope.store, [], Index()

    def add(digest: str, data: Bytes) -> None:
        if not store.touch(digest):
            store.put(digest, chunks.encode(data, compress=True))

    # Small files are packed in the order of their names, so they wait on disk until all names are known. A `File`'s
    # `inode` holds its position there.
    with tempfile.TemporaryFile(dir=settings.UPLOAD_DIR) as small:
        for entry, pieces in members:
            files.append(file := File(entry.name, entry.mode, entry.size, entry.mtime_ns, 0, small.tell(), entry.link))
            if entry.size <= MAX_PACKED_BYTES:
                small.writelines(pieces)
                continue
            digests = []
            for piece in pieces:
                digests.append(chunks.digest_of(piece))
                add(digests[-1], piece)
            large.remember(file, entry._replace(sha256=digests[0] if len(digests) == 1 else "", chunks=tuple(digests)))
        small.flush()
        builder = Builder(files, large, is_stable=lambda file: False)
        digest = builder.build(lambda file, offset, length: os.pread(small.fileno(), length, file.inode + offset), add)
    store.sync()
    return digest
