"""Measures free disk space, and recognizes errors that mean a full disk."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from skyweb.protocol import Cause
from skyweb.sizes import size_text

MAX_LOW_MARK = 512 << 20
CHECK_EVERY = 1 << 18  # Bytes written between two checks of the free space.


class Space(NamedTuple):
    """A disk's size and free space, in bytes.

    If a smaller fraction of inodes than of blocks is free, `free` is that fraction of `total`.
    """

    total: int
    free: int
    # If inodes are scarcer than blocks, the bytes that each file counts as (total / inodes). Otherwise 0.
    file_cost: int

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
        """The bytes to keep free. A job that wrote more than this is stopped if it leaves less than this free."""
        return min(self.total // 8, MAX_LOW_MARK)


class SpaceCheck:
    """Call it with the size of each piece of a job's files before writing it. Raises OSError at a low disk."""

    def __init__(self, path: str | Path, written: int = 0) -> None:
        self._path, self._written, self._checked = path, written, written

    def __call__(self, size: int) -> None:
        self._written += size
        if self._written - self._checked >= CHECK_EVERY:
            self._checked, space = self._written, Space.of(self._path)
            if space.total and space.free - size < min(space.low_mark, self._written):
                sizes = f"after {size_text(self._written)} of the job's files, on a disk of {size_text(space.total)}"
                raise OSError(f"{os.strerror(errno.ENOSPC)} {sizes}")


def is_disk_full(error: BaseException | str) -> bool:
    """Whether an error means a full disk, judged by its text, since git, rclone, Docker and jobs give no errno."""
    return any(os.strerror(code).lower() in str(error).lower() for code in (errno.ENOSPC, errno.EDQUOT))


def cause_of_failed_start(error: Exception, path: str) -> Cause:
    """Returns NO_ROOM if `error` says that the disk is full and the disk is indeed low, or else LAUNCH_FAILED.

    Starting a job writes very little, so any other failure is a fault of the worker.
    """
    with contextlib.suppress(OSError):
        if is_disk_full(error) and (space := Space.of(path)).free < space.low_mark:
            return Cause.NO_ROOM
    return Cause.LAUNCH_FAILED


def walk(top: str, device: int) -> Iterator[tuple[str, os.stat_result]]:
    """Yields every path under `top`. It follows no links and stays on `device`, so it never enters a mounted bucket."""
    paths = [top]
    while paths:
        with contextlib.suppress(OSError):
            yield (path := paths.pop()), (found := os.lstat(path))
            if stat.S_ISDIR(found.st_mode) and found.st_dev == device:
                paths += [f"{path}/{name}" for name in os.listdir(path)]
