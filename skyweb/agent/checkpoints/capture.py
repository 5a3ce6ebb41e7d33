"""Keeps the bytes of an output's files as they were at one moment, until they have been sent."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import IO

from skyweb.agent.checkpoints.activity import Plan
from skyweb.agent.checkpoints.folder import OutputFolder
from skyweb.agent.system.space import Space
from skyweb.snapshots import tree
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.chunks import CHUNK_BYTES
from skyweb.snapshots.tree import File

# Files are copied up to this total. Larger ones are held open instead, which keeps them through a rename or a deletion
# at no cost, and are copied only for a job that has been seen to overwrite them.
ALWAYS_COPIED_BYTES = 256 << 20
MAX_HELD = 128
BLOCK = 4096  # A file system shares blocks between two files only at offsets that are multiples of this.


class Capture:
    """The files of a plan. A file that is not copied is checked as it is read, which may raise `tree.Changed`."""

    def __init__(self, folder: OutputFolder, index: Index, plan: Plan, now_ns: int, copies_all: bool = False) -> None:
        self._folder, self._index, self._copies_all = folder, index, copies_all
        self._spool: IO[bytes] | None = None  # It has no name, so it never outlives the agent.
        self._spool_size = 0
        self._copied: dict[File, int] = {}  # The offset in the spool.
        self._held: dict[File, int] = {}  # An open descriptor.
        self._stable: set[File] = set()  # The copied files that cannot have changed without their times changing.
        self.set_plan(plan, now_ns)

    def set_plan(self, plan: Plan, now_ns: int) -> None:
        """Replaces the plan by one that was listed at `now_ns`. Copies that are still right are used again."""

        def is_stable(file: File) -> bool:
            return stat.S_ISDIR(file.mode) or (file.is_older_than(now_ns) and file.name not in plan.open_names)

        self.plan, self._is_stable = plan, is_stable
        self.builder = Builder(plan.files.values(), self._index, is_stable, with_sha256=True)
        self._copied = {file: offset for file, offset in self._copied.items() if file in self._stable}
        for file in self._held.keys() - set(self.builder.unread):
            os.close(self._held.pop(file))

    @property
    def is_copied(self) -> bool:
        """Whether nothing that the job does from now on can spoil the capture."""
        return all(file in self._copied for file in self.builder.unread)

    @property
    def is_stable(self) -> bool:
        """Whether any later change to these files will show in their times."""
        return all(file.is_log or self._is_stable(file) for file in self.plan.files.values())

    @property
    def pinned_bytes(self) -> int:
        """The disk space that closing the capture would free."""
        return self._spool_size + sum(file.size for file, held in self._held.items() if not os.fstat(held).st_nlink)

    def hold(self, only_stable: bool = False) -> bool:
        """Copies or opens the files that must be read. Returns False if some are no longer as they were listed."""
        # Leave room for the job's next checkpoint.
        space, total = Space.of(self._folder.job), sum(file.size for file in self.plan.files.values())
        room, is_whole = space.free - space.low_mark - total, True
        for file in sorted(self.builder.unread, key=lambda file: file.size):
            if file in self._copied or file in self._held or (only_stable and not self._is_stable(file)):
                continue
            is_wanted = self._copies_all or self._spool_size + file.size <= ALWAYS_COPIED_BYTES
            try:
                if file.size <= room and (is_wanted or (file.name in self.plan.open_names and not file.is_log)):
                    room -= file.size
                    self._copy(file)
                elif len(self._held) < MAX_HELD:
                    self._held[file] = self._folder.open(file)
            except tree.Changed:
                is_whole = False
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                room = 0
        return is_whole

    def read(self, file: File, offset: int, length: int) -> bytes:
        if self._spool and file in self._copied:
            return os.pread(self._spool.fileno(), length, self._copied[file] + offset)
        with self._opened(file) as descriptor:
            return tree.read_listed(descriptor, file, offset, length, may_grow=file.is_log)

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
        if self._spool:
            self._spool.close()

    def _copy(self, file: File) -> None:
        self._spool = self._spool or tempfile.TemporaryFile(dir=self._folder.job, buffering=0)  # noqa: SIM115
        start = self._spool_size + (-self._spool_size % BLOCK if file.size >= BLOCK * 16 else 0)
        with self._opened(file) as source:
            _copy_range(source, self._spool.fileno(), file.size, start)
            tree.read_listed(source, file, file.size - 1, 1, may_grow=file.is_log)
        self._copied[file], self._spool_size = start, start + file.size
        if self._is_stable(file):
            self._stable.add(file)

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[int]:
        if file in self._held:
            yield self._held[file]
            return
        descriptor = self._folder.open(file)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _copy_range(source: int, target: int, size: int, start: int) -> None:
    """Copies a file's first `size` bytes to `start` in `target`, by sharing blocks where the file system can."""
    done = 0
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the call, and not for every file system.
        while done < size and (count := os.copy_file_range(source, target, size - done, done, start + done)):
            done += count
    while done < size and (data := os.pread(source, min(CHUNK_BYTES, size - done), done)):
        done += os.pwrite(target, data, start + done)
