"""Ends this process when it hangs, so that its locks are freed and a new process can replace it.

A background thread checks each thread that is inside a `watching()` block. It also keeps resetting a kernel timer,
which kills the process if the background thread hangs too. No other process is involved, so this works the same under
`skyweb up`, under systemd, or with a standby scheduler.
"""

import json
import logging
import sqlite3
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

from skyweb import backoff
from skyweb.base.kill_timer import KillTimer

logger = logging.getLogger(__name__)
MIN_TIMEOUT = 5  # Seconds that a process may stall while it holds the write lock. Slow writes and restarts extend it.
LENIENT_FACTOR = 4  # Multiplies the watchdog's timeout while the process holds no lock that others wait for.
TICK = 0.5  # Seconds between checks.
# Seconds for which a restart or a slow write keeps the watchdog's timeout extended. Also the longest timeout.
HISTORY_SECONDS = 600
STARTS_BEFORE_BACKOFF = 2  # Each process start beyond this many within HISTORY_SECONDS doubles the watchdog's timeout.
_running: "Watchdog | None" = None


@dataclass(eq=False)
class WatchedBlock:
    """The state of a thread that is inside a `watching()` block.

    `age` grows by TICK at each check instead of following the clock, so a pause of the whole process does not count.
    """

    thread: threading.Thread
    clock: int  # The id of the thread's CPU clock. Unlike elapsed time, CPU time does not depend on the machine's load.
    factor: float  # Multiplies the watchdog's timeout for this block.
    # Returns a count of finished work, such as rows written. CPU use with no change in it suggests an endless loop.
    progress: Callable[[], int] = lambda: 0
    last_progress: int | None = None
    age: float = 0
    active_at: float = 0
    cpu_at_progress: float = 0
    last_cpu: float | None = None

    def is_hung(self, cpu: float, timeout: float) -> bool:
        """Returns whether the thread counts as hung. Call it once per TICK, with the thread's CPU time in seconds.

        With a limit of `factor * timeout`, a thread is hung if it has been inactive for the limit, has used twice the
        limit in CPU time without progress, or has been in the block for twelve times the limit.
        """
        self.age += TICK
        if (last_progress := self.progress()) != self.last_progress:
            self.last_progress, self.cpu_at_progress = last_progress, cpu
        if cpu != self.last_cpu or self._waits_for_cpu_or_disk():
            self.last_cpu, self.active_at = cpu, self.age
        limit = self.factor * timeout
        return self.age - self.active_at >= limit or cpu - self.cpu_at_progress >= 2 * limit or self.age >= 12 * limit

    def _waits_for_cpu_or_disk(self) -> bool:
        """Returns whether the thread is runnable or waiting for a disk. Neither is a hang that a restart would cure."""
        with suppress(OSError):
            return Path(f"/proc/self/task/{self.thread.native_id}/stat").read_text().rpartition(") ")[2][0] in "RD"
        return False


class Watchdog:
    def __init__(self, name: str, restart: Callable[[], object]) -> None:
        self.name, self.restart = name, restart
        self.blocks: set[WatchedBlock] = set()
        self.blocks_others = False
        self.timer: KillTimer | None = None
        self._extended, self._extended_until = 0.0, 0.0
        # An earlier process may have been killed for being merely slow, so repeated restarts get ever longer timeouts.
        self._extend(
            backoff.delay(self._count_start() - STARTS_BEFORE_BACKOFF, first=MIN_TIMEOUT, limit=HISTORY_SECONDS)
        )

    @property
    def timeout(self) -> float:
        return max(MIN_TIMEOUT, self._extended if time.monotonic() < self._extended_until else 0)

    def record_write(self, seconds: float) -> None:
        """Takes the duration of a finished write transaction, and raises the timeout to at least twice that."""
        self._extend(2 * seconds)

    def reset_kill_timer(self) -> None:
        if self.timer:
            self.timer.set(self.timeout * (1 if self.blocks_others else LENIENT_FACTOR))

    def run_forever(self) -> None:
        while True:
            self.reset_kill_timer()
            time.sleep(TICK)
            for block in list(self.blocks):
                # The watched thread has just ended, or closed its database connection.
                with suppress(OSError, sqlite3.Error):
                    if block.is_hung(time.clock_gettime(block.clock), self.timeout) and block in self.blocks:
                        self._restart_after_hang(block)

    def _restart_after_hang(self, block: WatchedBlock) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames().get(block.thread.ident or 0)))
        logger.error("The %s hangs, and is restarting. It has been here for %.0f s:\n%s", self.name, block.age, stack)
        self._count_start()  # Count an extra start, so that the next process already gets a longer timeout.
        self.restart()

    def _extend(self, seconds: float) -> None:
        if seconds > MIN_TIMEOUT and (seconds := min(seconds, HISTORY_SECONDS)) >= self.timeout:
            self._extended, self._extended_until = seconds, time.monotonic() + HISTORY_SECONDS

    def _count_start(self) -> int:
        """Records a process start in a file in the home, and returns the number of starts within HISTORY_SECONDS."""
        file, starts = settings.HOME / f"{self.name.replace(' ', '-')}.starts", [time.time()]
        with suppress(OSError, ValueError, TypeError):
            starts += [at for at in json.loads(file.read_text()) if abs(starts[0] - at) < HISTORY_SECONDS]
        with suppress(OSError):
            file.write_text(json.dumps(starts))
        return len(starts)


def start(name: str, restart: Callable[[], object]) -> None:
    """Starts the watchdog. Use it only in a process that is restarted when it exits.

    `restart` is called on a hang, and must end all of the process's threads.
    """
    global _running
    if sys.platform != "linux":
        return
    _running = Watchdog(name, restart)
    try:
        _running.timer = KillTimer()
    except OSError as error:
        logger.warning("The %s has no kill timer, so it will not be replaced if it freezes: %s", name, error)
    threading.Thread(target=_running.run_forever, name="watchdog", daemon=True).start()


def timeout() -> float | None:
    """Returns the current timeout in seconds, or None in a process with no watchdog, such as a management command."""
    return _running.timeout if _running else None


def record_write(seconds: float) -> None:
    if _running:
        _running.record_write(seconds)


@contextmanager
def watching(factor: float = 1, progress: Callable[[], int] = lambda: 0) -> Iterator[None]:
    """Restarts the process if this thread hangs inside the `with` block. `factor` multiplies the watchdog's timeout."""
    if not _running:
        yield
        return
    block = WatchedBlock(
        threading.current_thread(), time.pthread_getcpuclockid(threading.get_ident()), factor, progress
    )
    _running.blocks.add(block)
    try:
        yield
    finally:
        _running.blocks.discard(block)


@contextmanager
def blocking_others() -> Iterator[None]:
    """Makes the kernel kill a frozen process sooner, without LENIENT_FACTOR, during the `with` block.

    Use it while holding a lock that other processes wait for, and that only this process's death would free.
    """
    if not _running:
        yield
        return
    _running.blocks_others = True
    _running.reset_kill_timer()
    try:
        yield
    finally:
        _running.blocks_others = False
