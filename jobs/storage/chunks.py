"""The server's chunks: where they are kept, which of them a snapshot needs, and the sweep that deletes the rest.

Chunks are kept apart by scope: one for each user's uploads, and one for the output of each job and the retries that
continue it. So knowing a digest gives no access to another scope's file, and does not tell that it exists.
"""

import contextlib
import fcntl
import functools
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

from skyweb.base.errors import Conflict, Refused
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import MissingChunk, SnapshotError, pack_digests, unpack_digests
from skyweb.snapshots.store import FolderStore, Store

_CACHED_PAGES = 4096
_MAX_CACHED_CHUNKS = 256  # A page that names more chunks than this is not cached, which bounds the cache's memory.


@dataclass(frozen=True)
class Scope:
    folder: Path

    @classmethod
    def of_uploads(cls, owner_id: int) -> "Scope":
        return cls(settings.UPLOAD_DIR / "chunks" / str(owner_id))

    @classmethod
    def of_outputs(cls, lineage: int) -> "Scope":
        return cls(settings.OUTPUT_DIR / "chunks" / str(lineage))

    @property
    def store(self) -> Store:
        return FolderStore(self.folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Store]:
        """Keeps other processes from sweeping the scope or publishing in it. Take it before the database's write lock.

        The lock is on a separate file, because a sweep may remove the folder, and NFS does not share locks on folders.
        """
        (locks := settings.HOME / "chunk-locks").mkdir(exist_ok=True)
        with (locks / str(zlib.crc32("/".join(self.folder.parts[-3:]).encode()) % 1024)).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self.store


class Summary(NamedTuple):
    entries: int
    size: int  # Of the files, in bytes.
    chunks: set[str]  # All that the snapshot needs, with its root and its pages.


def summary(scope: Scope, digest: str) -> Summary:
    """Reads and checks a snapshot's pages. Raises SnapshotError if one is missing or malformed."""
    pages = manifest.read_root(scope.store, digest)
    entries, size, needed = 0, 0, {digest, *pages}
    for page in pages:
        try:
            rows, page_size, packed = _cached_page_summary(scope, page)
        except _NotCached as large:
            rows, page_size, packed = large.args
        entries, size = entries + rows, size + page_size
        needed.update(unpack_digests(packed))
        if entries > manifest.MAX_ENTRIES:
            raise SnapshotError(f"The snapshot has more than {manifest.MAX_ENTRIES:,} entries.")
    return Summary(entries, size, needed)


def require_whole(scope: Scope, digest: str) -> tuple[Summary, int]:
    """Checks that the scope durably holds all of a snapshot, and returns its summary and the stored size of its chunks.

    Hold the scope's lock from this call until the snapshot's row is committed.
    """
    store = scope.store
    try:
        found, stored = summary(scope, digest), 0
        for needed in found.chunks:
            if (size := store.size_of(needed)) is None:
                raise MissingChunk(needed)
            stored += size
    except MissingChunk as error:
        raise Conflict(f"{error} Send the snapshot's chunks again.") from None
    except SnapshotError as error:
        raise Refused(str(error)) from None
    store.sync()
    return found, stored


def reachable(scope: Scope, snapshots: Iterable[str]) -> set[str]:
    """Returns the chunks that the snapshots need. Raises SnapshotError if that cannot be told."""
    needed: set[str] = set()
    for digest in set(snapshots):
        needed |= summary(scope, digest).chunks
    return needed


def sweep(scope: Scope, keep: set[str], grace: float) -> int:
    """Deletes the chunks that are not in `keep` and have not been used for `grace` seconds. Returns the bytes freed.

    Hold the scope's lock from the reading of the rows that `keep` comes from. The grace protects a transfer that has
    not been published yet. If a sweep takes one of its chunks anyway, the sender is told, and sends it again.
    """
    before = time.time() - grace
    unused = [one for one in scope.store.listing() if one.name not in keep and (not grace or one.used_at < before)]
    scope.store.delete(one.name for one in unused)
    return sum(one.size for one in unused)


class _NotCached(Exception):
    """Carries a page's summary past `lru_cache`, which does not keep exceptions."""


@functools.lru_cache(_CACHED_PAGES)
def _cached_page_summary(scope: Scope, page: str) -> tuple[int, int, bytes]:
    """A page never changes, so the cache saves reading all of a large folder's entries after each small edit."""
    rows = manifest.read_page(scope.store.read(page))
    firsts = [row for row in rows if not row.first_chunk]
    needed = {digest for row in rows for digest in row.chunks}
    found = len(firsts), sum(row.size for row in firsts), pack_digests(needed)
    if len(needed) > _MAX_CACHED_CHUNKS:
        raise _NotCached(*found)
    return found
