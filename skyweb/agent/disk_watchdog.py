"""Stops the job that is filling a disk, before its neighbours' writes fail. It needs no root and no quotas."""

import asyncio
import contextlib
import logging
import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from skyweb.agent import background, processes
from skyweb.agent.folder import Folder, Record, remove
from skyweb.agent.home import Site
from skyweb.agent.space import Space, size_text
from skyweb.protocol import Cause, Observation, Phase

log = logging.getLogger(__name__)

FASTEST_WRITE = 4 << 30  # Bytes a second. The next look comes before a job this fast could reach the low mark.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 5
MAX_RESERVE = 32 << 20
RECENT = 600  # Seconds. Only files that have changed since count against a job.
BLAME_LASTS = 60
FULL_FOR = 3  # After so many seconds the worker says that its disk is full.


@dataclass
class _Blame:
    allocation: int
    size: int
    detail: str
    at: float


@dataclass
class _Disk:
    path: str
    device: int
    searched_at: float = float("inf")  # Its free space at the last search for a culprit.
    full_at: float = 0  # The last time that it was seen full.
    blame: _Blame | None = None


class DiskWatchdog:
    def __init__(
        self,
        folder: Folder,
        site: Site,
        supervised: Callable[[], list[Record]],
        kill: Callable[[int, Cause, str], None],
    ) -> None:
        self.problem = ""  # Why the worker should get no new job.
        self.on_change: Callable[[], None] = lambda: None
        self._folder, self._site, self._supervised, self._kill = folder, site, supervised, kill
        paths = {os.stat(path).st_dev: path for path in ("/tmp", site.jobs, site.folder) if os.path.isdir(path)}
        self._disks = [_Disk(path, device) for device, path in paths.items()]
        self._reserve = _Reserve(folder)
        self._lock = asyncio.Lock()

    async def watch(self, make_room: Callable[[], None]) -> None:
        full_since = None
        while True:
            pause: float = LONGEST_PAUSE
            with contextlib.suppress(OSError):
                room = min([await self._look(disk) for disk in self._disks])
                pause = min(max(room / FASTEST_WRITE, SHORTEST_PAUSE if self._supervised() else 1), LONGEST_PAUSE)
                own = [disk for disk in self._disks if disk.path != "/tmp"]
                if not (full := [disk for disk in own if self._is_full(disk, Space.of(disk.path))]):
                    full_since = None
                    self._reserve.take()
                    self._report("")
                else:
                    full_since = full_since or time.monotonic()
                    self._reserve.release()  # Only now, or the culprit would have had it.
                    if time.monotonic() - full_since >= FULL_FOR:
                        self._report(f"the disk of {full[0].path} is full")
                        make_room()
                        await self._clear_cache()
            await asyncio.sleep(pause)

    def may_explain(self, end: Observation) -> bool:
        """Whether a full disk may be why a script failed."""
        if end.cause != Cause.EXITED or not end.exit_code or end.id < 0:
            return False
        for disk in self._disks:
            with contextlib.suppress(OSError):
                disk.full_at = time.time() if self._is_full(disk, Space.of(disk.path)) else disk.full_at
        return any(_was_full_for(end, disk) for disk in self._disks)

    async def explain(self, end: Observation) -> Observation:
        """The culprit's failure gets its real cause, and any other job's is not held against it."""
        for disk in self._disks:
            if _was_full_for(end, disk):
                with contextlib.suppress(OSError):
                    await self._look(disk, search=True)
                if blame := _recent_blame(disk):
                    if blame.allocation == end.id:
                        return replace(end, cause=Cause.DISK_FULL, detail=blame.detail)
                    return replace(end, cause=Cause.DISPLACED)
        return end

    async def _look(self, disk: _Disk, search: bool = False) -> float:
        """Returns the free space above the low mark."""
        async with self._lock:
            space = Space.of(disk.path)
            if self._is_full(disk, space):
                disk.full_at = time.time()
            if space.free >= space.low_mark:
                disk.searched_at = float("inf")
            elif search or space.free < disk.searched_at - _reserve_size(space) / 4:
                disk.searched_at = space.free
                await self._stop_culprit(disk, space)
            else:
                disk.searched_at = max(disk.searched_at, space.free)
            return space.free - space.low_mark if space.total else float("inf")

    async def _stop_culprit(self, disk: _Disk, space: Space) -> None:
        if not (found := await background.in_thread(self._find_culprit, disk, space, self._supervised())):
            return
        allocation, size = found
        earlier = _recent_blame(disk)
        if earlier and earlier.allocation != allocation and earlier.size >= size:
            return  # The earlier one's files are still in the way.
        detail = f"this job wrote {size_text(size)} to a disk of {size_text(space.total)}, and left no room for others"
        disk.blame = _Blame(allocation, size, detail, time.time())
        log.warning("Allocation %s is filling the disk of %s.", allocation, disk.path)
        self._kill(allocation, Cause.DISK_FULL, detail)

    def _find_culprit(self, disk: _Disk, space: Space, supervised: list[Record]) -> tuple[int, int] | None:
        """The job that has written the most of late, discounted by how long ago that was. It may have just ended."""
        everything, now = processes.snapshot(), time.time()
        trees = {record.observation.id: processes.descendants(everything, [record.pid]) for record in supervised}
        suspects = []
        for allocation in self._folder.claimed():
            held = [file for one in trees.get(allocation, ()) for file in processes.files_written_by(one.pid)]
            own = [*_walk(f"{self._site.jobs}/{allocation}", disk.device), *_walk(self._folder.log(allocation), -1)]
            files = {file.st_ino: file for file in (*own, *held) if file.st_dev == disk.device}
            size, idle = 0, None
            for file in sorted(files.values(), key=lambda file: -file.st_ctime):
                if (age := max(0, now - file.st_ctime)) < RECENT:
                    size += max(file.st_blocks * 512, space.file_cost)
                    idle = age if idle is None and size >= space.low_mark else idle
            if idle is not None:
                suspects.append((size / (1 + idle), allocation, size))
        return max(suspects)[1:] if suspects else None

    def _is_full(self, disk: _Disk, space: Space) -> bool:
        lent = self._reserve.is_released and disk.path == self._site.folder
        return space.free < _reserve_size(space) * (1.25 if lent else 0.25)

    async def _clear_cache(self) -> None:
        """What a job left in the shared `~/.cache` would keep the disk full for good."""
        if not any(record.observation.phase in (Phase.SETUP, Phase.RUNNING) for record in self._supervised()):
            await background.in_thread(remove, [str(path) for path in Path(self._site.jobs, "cache").iterdir()])

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            self.on_change()


class _Reserve:
    """A file that is deleted when the disk is full, so that the other jobs and the agent can write at once."""

    def __init__(self, folder: Folder) -> None:
        self.is_released = False
        self._path, self._is_taken = folder.reserve, False

    def take(self) -> None:
        if not self._is_taken and hasattr(os, "posix_fallocate"):
            self._is_taken, self.is_released = True, False
            with self._path.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _reserve_size(Space.of(self._path)))

    def release(self) -> None:
        self._is_taken, self.is_released = False, True
        self._path.unlink(missing_ok=True)


def _reserve_size(space: Space) -> int:
    return min(space.total // 16, MAX_RESERVE)


def _was_full_for(end: Observation, disk: _Disk) -> bool:
    return disk.full_at >= max(end.started_at or 0, (end.ended_at or 0) - BLAME_LASTS)


def _recent_blame(disk: _Disk) -> _Blame | None:
    return disk.blame if disk.blame and time.time() - disk.blame.at < BLAME_LASTS else None


def _walk(top: str, device: int) -> Iterator[os.stat_result]:
    """Follows no link, and enters folders only on that device, so no bucket."""
    paths = [top]
    while paths:
        with contextlib.suppress(OSError):
            yield (found := os.lstat(path := paths.pop()))
            if stat.S_ISDIR(found.st_mode) and found.st_dev == device:
                paths += [f"{path}/{name}" for name in os.listdir(path)]
