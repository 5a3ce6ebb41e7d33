"""How full a disk is, and how much of it is kept free."""

import contextlib
import errno
import os
from pathlib import Path
from typing import NamedTuple

from skyweb.protocol import Cause

MAX_LOW_MARK = 512 << 20
CHECK_EVERY = 1 << 18  # Bytes.


class Space(NamedTuple):
    """In bytes. A disk that has a smaller share left of its inodes than of its blocks is measured by them."""

    total: int
    free: int
    file_cost: int  # What each file then counts for, at least.

    @classmethod
    def of(cls, path: str | Path) -> "Space":
        disk = os.statvfs(path)
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        file_cost = total // disk.f_files if disk.f_files else 0
        if file_cost and disk.f_favail * file_cost < free:
            return cls(total, disk.f_favail * file_cost, file_cost)
        return cls(total, free, 0)

    @property
    def low_mark(self) -> int:
        """No job may bring the free space below this by writing more than this."""
        return min(self.total // 8, MAX_LOW_MARK)


class RoomCheck:
    """Is called with all that is about to be written for a job, and raises before that would fill the disk."""

    def __init__(self, path: str | Path, written: int = 0) -> None:
        self._path, self._written, self._checked = path, written, written

    def __call__(self, data: bytes) -> None:
        self._written += len(data)
        if self._written - self._checked >= CHECK_EVERY:
            self._checked, space = self._written, Space.of(self._path)
            if space.total and space.free - len(data) < min(space.low_mark, self._written):
                sizes = f"after {size_text(self._written)} of the job's files, on a disk of {size_text(space.total)}"
                raise OSError(f"{os.strerror(errno.ENOSPC)} {sizes}")


def is_out_of_room(error: BaseException | str) -> bool:
    """By its words, since git, rclone, the container engines and jobs give nothing else."""
    return any(os.strerror(code).lower() in str(error).lower() for code in (errno.ENOSPC, errno.EDQUOT))


def cause_of_failed_start(error: Exception, path: str) -> Cause:
    """A start writes only a few blocks. If they are refused on a disk that has room, the worker is broken."""
    with contextlib.suppress(OSError):
        if is_out_of_room(error) and (space := Space.of(path)).free < space.low_mark:
            return Cause.NO_ROOM
    return Cause.LAUNCH_FAILED


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
