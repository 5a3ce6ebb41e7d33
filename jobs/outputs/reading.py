"""Reads outputs for users: their lists of files, a file, a tar, and the chunks of a download."""

import bisect
import contextlib
import functools
import itertools
import stat
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator

from jobs.models import Job, Snapshot
from jobs.outputs import holds, selection
from jobs.outputs.selection import Shown
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from skyweb.base.errors import Conflict, NotFound
from skyweb.base.web.streams import BLOCK_BYTES
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import Bytes, MissingChunk, SnapshotError
from skyweb.snapshots.listing import stored_name
from skyweb.snapshots.manifest import Entry
from skyweb.snapshots.store import Store

Blocks = Generator[bytes, None, None]


@contextlib.contextmanager
def held(job: Job, task: str | None = None, snapshot_id: int | None = None) -> Iterator[list[Shown]]:
    """Yields the snapshots that the arguments select. They stay whole until the block ends, whatever is saved."""
    while True:
        found = selection.shown(job, task, snapshot_id)
        digests = {one.snapshot.digest for one in found}
        with holds.reading(job.lineage, digests):
            kept = Snapshot.objects.filter(lineage=job.lineage, digest__in=digests).values_list("digest", flat=True)
            if digests == set(kept):
                try:
                    yield found
                except SnapshotError as error:
                    raise _damaged(job, error) from None
                return


def files(job: Job, found: list[Shown]) -> Iterator[Entry]:
    """Yields the files and links, without their chunks past a page's first row. It reads each page when it is due."""
    store = Scope.of_outputs(job.lineage).store
    for one in found:
        for page in manifest.read_root(store, one.snapshot.digest):
            for row in manifest.read_accepted_page(store.read(page)):
                if not (row.first_chunk or stat.S_ISDIR(row.mode)):
                    yield row._replace(name=one.prefix + row.name) if one.prefix else row


def as_tar(job: Job, task: str | None, snapshot_id: int | None) -> Blocks:
    def blocks() -> Blocks:
        with held(job, task, snapshot_id) as found:
            if not found:
                raise NotFound(f"Job {job.id} has no saved output. A job saves what it writes in $SKYWEB_OUTPUT.")
            entries = [
                entry._replace(name=one.prefix + entry.name)
                for one in found
                for entry in manifest.read(scope.store, one.snapshot.digest)
            ]
            _require_chunks(scope.store, entries)
            yield b""
            yield from _in_blocks(_tar(scope.store, entries))

    scope = Scope.of_outputs(job.lineage)
    return _started(blocks())


def one_file(job: Job, task: str | None, snapshot_id: int | None, path: str) -> tuple[int, Blocks]:
    store, size = Scope.of_outputs(job.lineage).store, 0

    def blocks() -> Blocks:
        nonlocal size
        with held(job, task, snapshot_id) as found:
            for one, name in itertools.product(found, dict.fromkeys([path, stored_name(path)])):
                if name.startswith(one.prefix) and (entry := _find(store, one, name.removeprefix(one.prefix))):
                    _require_chunks(store, [entry])
                    size = entry.size
                    yield b""
                    yield from _in_blocks(_content(store.read, entry))
                    return
        raise NotFound(f"The output of job {job.id} has no such file.")

    started = _started(blocks())
    return size, started


def fetchable(job: Job, digest: str) -> Callable[[str], bool]:
    """Returns a test for the chunks of a snapshot that those who see the job may read. Keeps them for a download."""
    rows = Snapshot.objects.filter(lineage=job.lineage, task__job=job, digest=digest)
    was_fetched = holds.is_fetched(job.lineage, job.id, digest)
    if was_fetched or rows.exists():
        holds.fetching(job.lineage, job.id, digest)
        if was_fetched or rows.exists():
            try:
                return chunks.chunk_test(Scope.of_outputs(job.lineage), digest)
            except SnapshotError as error:
                raise _damaged(job, error) from None
    raise NotFound(f"That snapshot of job {job.id} has been replaced or deleted.")


def _damaged(job: Job, error: SnapshotError) -> Conflict:
    return Conflict(f"The output of job {job.id} is damaged on the server's disk. {error} Try an earlier snapshot.")


def _find(store: Store, shown: Shown, name: str) -> Entry | None:
    """Returns the file of that name. Pages are sorted, so it reads only a few."""

    def rows(page: str) -> list[Entry]:
        return manifest.read_page(store.read(page))

    pages = manifest.read_root(store, shown.snapshot.digest)
    first = bisect.bisect_left(pages, name, key=lambda page: manifest.name_range(store.read(page))[1])
    later = itertools.chain.from_iterable(map(rows, pages[first:]))
    own = [row for row in itertools.takewhile(lambda row: row.name <= name, later) if row.name == name]
    if not own or not stat.S_ISREG(own[0].mode):
        return None
    return own[0]._replace(chunks=tuple(digest for row in own for digest in row.chunks))


def _require_chunks(store: Store, entries: Iterable[Entry]) -> None:
    """Raises for a missing chunk now, while the reply can still be an error."""
    for digest in {digest for entry in entries for digest in entry.chunks}:
        if store.size_of(digest) is None:
            raise MissingChunk(digest)


def _tar(store: Store, entries: list[Entry]) -> Iterator[Bytes]:
    read = functools.lru_cache(2)(store.read)  # Small files that follow each other share a chunk.
    for entry in entries:
        member = tarfile.TarInfo(entry.name)
        member.mode, member.mtime, member.size = entry.mode & 0o777, entry.mtime_ns / 10**9, entry.size
        if stat.S_ISDIR(entry.mode):
            member.type = tarfile.DIRTYPE
        elif entry.link:
            member.type, member.linkname = tarfile.SYMTYPE, entry.link
        yield member.tobuf(tarfile.PAX_FORMAT)
        yield from _content(read, entry)
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(read: Callable[[str], Bytes], entry: Entry) -> Iterator[Bytes]:
    for digest, _, length in entry.pieces():
        if len(piece := memoryview(read(digest))[entry.offset : entry.offset + length]) < length:
            raise SnapshotError(f"It lacks a part of {entry.name[:200]!r}.")
        yield piece


def _in_blocks(pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """Joins small pieces, since the web server changes threads for each block, and cuts large ones."""
    parts: list[Bytes] = []
    room = BLOCK_BYTES
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*parts, rest[:room]])
            parts, rest, room = [], rest[room:], BLOCK_BYTES
        # A view would keep its whole chunk in memory.
        parts.append(bytes(rest))
        room -= len(rest)
    yield b"".join(parts)


def _started(blocks: Blocks) -> Blocks:
    """Runs `blocks` to its first, empty block, so that it raises now, and cleans up even if it is never read."""
    next(blocks)
    return blocks
