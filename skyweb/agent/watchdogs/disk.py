"""Stops the job that is filling a disk, before its neighbours' writes fail. It needs no root and no quotas."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import background
from skyweb.agent.system.folder import Folder, Record, remove
from skyweb.agent.system.space import Space, is_disk_full, size_text
from skyweb.agent.watchdogs import disk_usage
from skyweb.agent.watchdogs.disk_usage import Usage
from skyweb.protocol import Cause, Observation, Phase

log = logging.getLogger(__name__)

FASTEST_WRITE = 4 << 30  # Bytes a second. The next look comes before a job this fast could reach the low mark.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 5
MAX_RESERVE = 32 << 20
STEP = 0.25  # Jobs are measured, which walks their files, whenever the free space has changed by this share.
REST = 4  # After that, not again for so many times as long as it took, unless the disk is low.
FAILS_WITHIN = 60  # Seconds from a full disk to the end of a job that it has made fail.
FULL_FOR = 3  # After so many seconds the worker says that its disk is full.
CLOCK_TICK = 0.01  # Files' times lag the clock.


@dataclass
class _Blame:
    allocation: int
    detail: str
    at: float


@dataclass
class _Disk:
    path: str
    history: list[Usage] = field(default_factory=list)  # Each has less free space than the one before.
    rests_until: float = 0
    full_at: float = 0  # The last time that it was seen full.
    blame: _Blame | None = None


class DiskWatchdog:
    def __init__(
        self,
        folder: Folder,
        settings: WorkerSettings,
        supervised: Callable[[], list[Record]],
        kill: Callable[[int, Cause, str], None],
    ) -> None:
        self.problem = ""  # Why the worker should get no new job.
        self.on_change: Callable[[], None] = lambda: None
        self._folder, self._settings, self._supervised, self._kill = folder, settings, supervised, kill
        paths = {os.stat(path).st_dev: path for path in ("/tmp", settings.jobs, settings.folder) if os.path.isdir(path)}
        self._disks = [_Disk(path) for path in paths.values()]
        self._reserve = _Reserve(folder)
        self._full_since: float | None = None
        self._lock = asyncio.Lock()

    async def watch(self, busy: asyncio.Event, make_room: Callable[[], None]) -> None:
        while True:
            room = float("inf")
            with contextlib.suppress(OSError):
                room = min([await self._look(disk) for disk in self._disks])
                await self._handle_full_disk(make_room)
            await asyncio.sleep(min(max(room / FASTEST_WRITE, SHORTEST_PAUSE), LONGEST_PAUSE))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(busy.wait(), 1)

    def may_explain(self, end: Observation, last_output: Callable[[], str]) -> bool:
        """Whether a full disk has to do with this end."""
        if end.cause != Cause.EXITED or not end.exit_code or end.id < 0:
            return end.cause in (Cause.DISK_FULL, Cause.NO_ROOM)
        for disk in self._disks:
            with contextlib.suppress(OSError):
                self._is_full(disk, Space.of(disk.path))
        # It can fill and empty again between two looks.
        return any(_was_full_for(end, disk) for disk in self._disks) or is_disk_full(last_output())

    async def explain(self, end: Observation) -> Observation:
        """The culprit's failure gets its real cause, and its files go. Any other job's is not held against it."""
        with contextlib.suppress(OSError):
            written = await background.in_thread(disk_usage.written_by_each, self._folder)
            own, others = written.pop(end.id, 0), max(written.values(), default=0)
            if end.cause == Cause.EXITED:
                end = await self._judge(end, heaviest_other=others if others > own else 0)
            if end.cause in (Cause.DISK_FULL, Cause.NO_ROOM):
                await background.in_thread(self._remove_files, end, others)
        return end

    async def _judge(self, end: Observation, heaviest_other: int) -> Observation:
        is_displaced = False
        for disk in self._disks:
            if _was_full_for(end, disk):
                await self._look(disk, search=True)
            if disk.blame and disk.blame.allocation == end.id:
                return replace(end, cause=Cause.DISK_FULL, detail=disk.blame.detail)
            is_blamed = disk.blame is not None and disk.blame.at >= (end.started_at or 0) and _was_full_for(end, disk)
            space = Space.of(disk.path)
            is_displaced |= is_blamed or heaviest_other > max(space.free / 2, space.low_mark) > 0
        return replace(end, cause=Cause.DISPLACED) if is_displaced else end

    def _remove_files(self, end: Observation, written_by_others: int) -> None:
        """The others need the room now. In shared folders, only a large new file that no other job could have made."""
        remove([f"{self._settings.jobs}/{end.id}/{name}" for name in ("home", "mounts")])
        if end.started_at:
            least = max(written_by_others, Space.of(self._settings.jobs).low_mark)
            disk_usage.remove_shared_files(self._settings, end.started_at - CLOCK_TICK, least)

    async def _look(self, disk: _Disk, search: bool = False) -> float:
        """Returns the free space above the low mark."""
        async with self._lock:
            space = Space.of(disk.path)
            self._is_full(disk, space)
            is_low, last = space.free < space.low_mark, disk.history[-1].free if disk.history else None
            has_changed = last is None or abs(space.free - last) > max(last * STEP, _reserve_size(space) / 4)
            has_sunk = is_low and last is not None and last >= space.low_mark
            if search or has_sunk or (has_changed and (is_low or time.monotonic() >= disk.rests_until)):
                await self._measure(disk, space)
            return space.free - space.low_mark if space.total else float("inf")

    async def _measure(self, disk: _Disk, space: Space) -> None:
        began = time.monotonic()
        now = await background.in_thread(disk_usage.measure, self._folder, self._settings, disk.path)
        disk.rests_until = time.monotonic() + REST * (time.monotonic() - began)
        disk.history = [*(usage for usage in disk.history if usage.free > now.free), now]
        roomy = [usage for usage in disk.history if usage.free >= now.free + space.low_mark]
        if space.free < space.low_mark and roomy and (found := disk_usage.find_culprit(roomy[-1], now)):
            allocation, size = found
            taken = f"made {size // space.file_cost:,} files on" if space.file_cost else f"wrote {size_text(size)} to"
            detail = f"this job {taken} a disk of {size_text(space.total)}, and left no room for others"
            disk.blame = _Blame(allocation, detail, time.time())
            log.warning("Allocation %s is filling the disk of %s.", allocation, disk.path)
            self._kill(allocation, Cause.DISK_FULL, detail)

    async def _handle_full_disk(self, make_room: Callable[[], None]) -> None:
        full = [disk.path for disk in self._disks if disk.path != "/tmp" and self._is_full(disk, Space.of(disk.path))]
        if not full:
            self._full_since = None
            self._report("")
            self._reserve.take()
            return
        self._full_since = self._full_since or time.monotonic()
        if time.monotonic() - self._full_since < FULL_FOR and not self._reserve.is_released:
            for disk in self._disks:  # First, or the culprit would have the reserve too.
                await self._look(disk, search=disk.path in full)
        self._reserve.release()
        if time.monotonic() - self._full_since >= FULL_FOR:
            self._report(f"the disk of {full[0]} is full")
            make_room()
            if not any(record.observation.phase in (Phase.SETUP, Phase.RUNNING) for record in self._supervised()):
                await background.in_thread(remove, [str(path) for path in Path(self._settings.jobs, "cache").iterdir()])

    def _is_full(self, disk: _Disk, space: Space) -> bool:
        """The reserve does not count as room. It also notes the time."""
        is_lent = self._reserve.is_released and disk.path == self._settings.folder
        if is_full := space.free < _reserve_size(space) * (1.25 if is_lent else 0.25):
            disk.full_at = time.time()
        return is_full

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
    return disk.full_at >= max(end.started_at or 0, (end.ended_at or 0) - FAILS_WITHIN)
