"""The server's chunks: where they are kept, which of them a snapshot needs, and the sweep that deletes the rest.

Chunks are kept apart by scope: one for each user's uploads, and one for the output of each job and the retries that
continue it. So knowing a digest gives no access to another scope's file, and does not tell that it exists.
"""

import bisect
import contextlib
import fcntl
import functools
import os
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

from jobs.storage import pins
from skyweb.base.errors import Conflict, Refused
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import Encoded, MissingChunk, SnapshotError, pack_digests, unpack_digests
from skyweb.snapshots.store import FolderStore, Store

# Chunks leave this much of the disk free, or a twentieth of it if that is less, so that the database and the logs can
# still be written.
MAX_RESERVE = 1 << 30
_CACHED_PAGES, _CACHED_SNAPSHOTS = 4096, 16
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

    @classmethod
    def named(cls, name: str) -> "Scope":
        kind, _, key = name.partition("-")
        return (cls.of_uploads if kind == "uploads" else cls.of_outputs)(int(key))

    @property
    def is_of_uploads(self) -> bool:
        return self.folder.parent.parent == settings.UPLOAD_DIR

    @property
    def key(self) -> int:
        """The owner's id, or the lineage."""
        return int(self.folder.name)

    @property
    def name(self) -> str:
        return f"{'uploads' if self.is_of_uploads else 'outputs'}-{self.key}"

    @property
    def store(self) -> Store:
        return _MarkingStore(self)

    def mark_unswept(self, since: float | None = None) -> None:
        """Tells retention that the scope may hold chunks that nothing needs, so that it need not search all scopes."""
        if not (mark := _marks() / self.name).exists():
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
        if since:
            os.utime(mark, (since, since))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Store]:
        """Keeps other processes from sweeping the scope or publishing in it. Take it before the database's write lock.

        The lock is on a separate file, because a sweep may remove the folder, and NFS does not share locks on folders.
        """
        with named_lock(str(zlib.crc32("/".join(self.folder.parts[-3:]).encode()) % 1024)):
            yield self.store


@contextlib.contextmanager
def named_lock(name: str, flags: int = 0) -> Iterator[None]:
    """Holds a lock that all the server's processes share. `flags` are added to `flock`'s."""
    (locks := settings.HOME / "chunk-locks").mkdir(exist_ok=True)
    with (locks / name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        yield


class _MarkingStore(FolderStore):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.folder)
        self._scope = scope

    def put_all(self, batch: Sequence[Encoded]) -> None:
        super().put_all(batch)
        self._scope.mark_unswept()  # Afterwards, because a sweep removes the mark before it lists the chunks.


class Summary(NamedTuple):
    entries: int
    size: int  # Of the files, in bytes.
    chunks: set[str]  # All that the snapshot needs, with its root and its pages.
    files: int  # The entries that are not folders.


def summary(scope: Scope, digest: str) -> Summary:
    """Reads and checks a snapshot's pages. Raises SnapshotError if one is missing or malformed."""
    pages = manifest.read_root(scope.store, digest)
    entries, files, size, needed = 0, 0, 0, {digest, *pages}
    for page in pages:
        rows, page_size, packed, page_files = _page_summary(scope, page)
        entries, files, size = entries + rows, files + page_files, size + page_size
        needed.update(unpack_digests(packed))
        if entries > manifest.MAX_ENTRIES:
            raise SnapshotError(f"The snapshot has more than {manifest.MAX_ENTRIES:,} entries.")
    return Summary(entries, size, needed, files)


@functools.lru_cache(_CACHED_SNAPSHOTS)
def chunk_test(scope: Scope, digest: str) -> Callable[[str], bool]:
    """Returns a test of whether the snapshot needs a chunk. Raises like `summary`.

    Every request of a download asks, so without the cache its time would grow with the square of its size.
    """
    packed = pack_digests(sorted(summary(scope, digest).chunks))

    def has(chunk: str) -> bool:
        wanted = bytes.fromhex(chunk)
        at = 32 * bisect.bisect_left(range(0, len(packed), 32), wanted, key=lambda start: packed[start : start + 32])
        return packed[at : at + 32] == wanted

    return has


def require_whole(scope: Scope, digest: str) -> tuple[Summary, int]:
    """Checks that the scope durably holds all of a snapshot, and returns its summary and the stored size of its chunks.

    Hold the scope's lock from this call until the snapshot's row is committed.
    """
    found = check_whole(scope, digest)
    scope.store.sync()
    return found


def check_whole(scope: Scope, digest: str) -> tuple[Summary, int]:
    """Like `require_whole`, without the sync. A damaged root or page is deleted, and counts as missing: a Conflict."""
    store = scope.store
    try:
        found, stored = summary(scope, digest), 0
        for needed in found.chunks:
            if (size := store.size_of(needed)) is None:
                raise MissingChunk(needed)
            stored += size
    except SnapshotError as error:
        with contextlib.suppress(SnapshotError):
            is_lacking = isinstance(error, MissingChunk) or store.discard_damaged([digest])
            if is_lacking or store.discard_damaged(manifest.read_root(store, digest)):
                raise Conflict(f"{error} Send the snapshot's chunks again.") from None
        raise Refused(str(error)) from None
    return found, stored


def reachable(scope: Scope, snapshots: Iterable[str]) -> set[str]:
    """Returns the chunks that the snapshots need.

    A damaged root or page is included, but what only it lists cannot be known, and could not be read anyway.
    """
    needed, pages = set(snapshots), set()
    for digest in needed:
        with contextlib.suppress(SnapshotError):
            pages.update(manifest.read_root(scope.store, digest))
    for page in pages:
        with contextlib.suppress(SnapshotError):
            needed.update(unpack_digests(_page_summary(scope, page)[2]))
    return needed | pages


def own_sizes(scope: Scope, holders: Iterable[Iterable[str]]) -> Iterator[int]:
    """Given the snapshots of each holder, yields the stored size of the chunks that no earlier holder needs."""
    store, counted = scope.store, set[str]()
    for snapshots in holders:
        own = reachable(scope, snapshots) - counted
        counted |= own
        yield sum(store.size_of(digest) or 0 for digest in own)


def unswept() -> Iterator[tuple[Scope, float]]:
    """Yields the scopes that may hold chunks that nothing needs, each with the time since which they may."""
    for mark in _marks().glob("*-*"):
        with contextlib.suppress(FileNotFoundError, ValueError):
            yield Scope.named(mark.name), mark.stat().st_mtime


def sweep(scope: Scope, keep: set[str], grace: float) -> int:
    """Deletes the chunks that are not in `keep` and have not been used for `grace` seconds. Returns the bytes freed.

    Hold the scope's lock from the reading of the rows that `keep` comes from. The grace protects a transfer that has
    not been published yet. If a sweep takes one of its chunks anyway, the sender is told, and sends it again.
    Commit the deletion of rows first, so that a backup which begins meanwhile cannot find them.
    """
    if (pinned := pins.of(scope.name)) is None:
        scope.mark_unswept()
        return 0
    (_marks() / scope.name).unlink(missing_ok=True)
    before, held = time.time() - grace, reachable(scope, pinned)
    left = {one for one in scope.store.listing() if one.name not in keep}
    unused = {one for one in left if one.name not in held and (not grace or one.used_at < before)}
    try:
        scope.store.delete(one.name for one in unused)
        left -= unused
    finally:
        if left:
            scope.mark_unswept(min(one.used_at for one in left))
    return sum(one.size for one in unused)


def is_short_of_space(folder: Path, wanted: int = 0) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free - wanted < min(MAX_RESERVE, disk.total // 20)


def _marks() -> Path:
    return settings.HOME / "unswept"


def _page_summary(scope: Scope, page: str) -> tuple[int, int, bytes, int]:
    try:
        return _cached_page_summary(scope, page)
    except _NotCached as large:
        return large.args


class _NotCached(Exception):
    """Carries a page's summary past `lru_cache`, which does not keep exceptions."""


@functools.lru_cache(_CACHED_PAGES)
def _cached_page_summary(scope: Scope, page: str) -> tuple[int, int, bytes, int]:
    """A page never changes, so the cache saves reading all of a large folder's entries after each small edit."""
    rows = manifest.read_page(scope.store.read(page))
    firsts = [row for row in rows if not row.first_chunk]
    needed = {digest for row in rows for digest in row.chunks}
    files = sum(not stat.S_ISDIR(row.mode) for row in firsts)
    found = len(firsts), sum(row.size for row in firsts), pack_digests(needed), files
    if len(needed) > _MAX_CACHED_CHUNKS:
        raise _NotCached(*found)
    return found
