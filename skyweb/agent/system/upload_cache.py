"""The files of the worker's cache of uploads. The agent fills it, and each job's data process unpacks from it.

chunks/DIGEST       a chunk, which any number of uploads may share
whole/DIGEST        exists once all of an upload's chunks do, and lists them, root first; its time is that of last use
"""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.system.space import SpaceCheck
from skyweb.snapshots import chunks, manifest
from skyweb.snapshots.chunks import MissingChunk, SnapshotError
from skyweb.snapshots.extract import extract
from skyweb.snapshots.store import FolderStore

MAX_LOCKS = 256  # Each takes a file descriptor. The agent holds all of a job's uploads too, until it restarts.


@contextlib.contextmanager
def in_use(cache: Path, digests: list[str]) -> Iterator[None]:
    """Keeps uploads from being evicted, also by an agent that has restarted and does not know that a job needs them."""
    with contextlib.ExitStack() as stack:
        for digest in digests[:MAX_LOCKS]:
            fcntl.flock(stack.enter_context(Path(cache, "whole", digest).open("rb")), fcntl.LOCK_SH)
        yield


class Chunks(FolderStore):
    file_mode = 0o644  # See `CachedUpload`.


class CachedUpload(Chunks):
    """An upload in the cache. Open it as the agent's user, and then any user can unpack it.

    The job user cannot reach the chunks by their path, since the cache's own folder is private. It reads them through a
    descriptor of their folder, which only this process has.
    """

    def __init__(self, cache: Path, digest: str) -> None:
        super().__init__(cache / "chunks")
        self._list = cache / "whole" / digest
        with self._list.open("rb") as file:
            self._root = file.read(32).hex()
        self._descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        os.fchmod(self._descriptor, 0o711)

    def __enter__(self) -> "CachedUpload":
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        try:
            if isinstance(error, MissingChunk) or (isinstance(error, SnapshotError) and self._has_discarded()):
                self._list.unlink(missing_ok=True)  # The next try fetches what is missing.
                raise OSError(f"the worker's cache has lost a part of upload {self._list.name[:12]}")
        finally:
            os.close(self._descriptor)

    def get(self, digest: str) -> bytes:
        try:
            with open(os.open(digest, os.O_RDONLY, dir_fd=self._descriptor), "rb", buffering=0) as file:
                return file.readall()
        except FileNotFoundError:
            raise MissingChunk(digest) from None

    @functools.cached_property
    def entries(self) -> list[manifest.Entry]:
        # The job's user owns the files, and must be able to read one that the sender could read only through its group.
        listed = manifest.read(self, self._root)
        return [one if one.mode & 0o400 else one._replace(mode=one.mode | 0o400) for one in listed]

    def unpack(self, destination: Path, within: Path, jobs: str, dated_now: bool = False) -> None:
        """Writes the files. With `dated_now`, their times keep their order, but all lie in the last moment."""
        entries = self.entries
        if dated_now:
            times, now = sorted({entry.mtime_ns for entry in entries}, reverse=True), time.time_ns()
            moved = {old: now - 1000 * rank for rank, old in enumerate(times)}
            entries = [entry._replace(mtime_ns=moved[entry.mtime_ns]) for entry in entries]
        extract(self, entries, destination, within, SpaceCheck(jobs))

    def _has_discarded(self) -> bool:
        """Deletes the upload's damaged chunks, and says whether there were any. Another job may have done so first."""
        return not self._list.exists() or self.discard_damaged(chunks_of(self._list))


def chunks_of(listed: Path) -> list[str]:
    """Returns the chunks that a file in whole/ lists."""
    return chunks.unpack_digests(listed.read_bytes())
