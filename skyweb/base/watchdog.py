"""Ends this process when it hangs, so that its locks are freed and another takes its place.

A thread looks for other threads that hang, and keeps putting off a timer that kills the process if that thread stops
too. No process signals another, so it works alike under `skyweb up`, under systemd and beside a standby.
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

from skyweb.base import backoff
from skyweb.base.kill_timer import KillTimer

logger = logging.getLogger(__name__)
MIN_TIMEOUT = 5  # Seconds that a process may stand still while it holds up every other writer.
LENIENT_FACTOR = 4  # How many times longer it may take while it holds up nobody.
TICK = 0.5
REMEMBERED_FOR = 600
FREE_STARTS = 2
_running: "Watchdog | None" = None


@dataclass(eq=False)
class WatchedBlock:
    """Something that a thread should finish. Its age is counted in ticks, which a pause of the process does not add."""

    thread: threading.Thread
    clock: int  # Of the thread's CPU time, which is what shows progress however loaded the machine is.
    factor: float
    progress: Callable[[], int] = lambda: 0  # A count of what it has done. While that rises, it does not spin.
    done: int | None = None
    age: float = 0
    moved_at: float = 0
    cpu_when_done: float = 0
    last_cpu: float | None = None

    def is_hung(self, cpu: float, timeout: float) -> bool:
        """Call it once a tick. It has stood still, or it spins, or it polls for ever."""
        self.age += TICK
        if (done := self.progress()) != self.done:
            self.done, self.cpu_when_done = done, cpu
        if cpu != self.last_cpu or self._awaits_machine():
            self.last_cpu, self.moved_at = cpu, self.age
        limit = self.factor * timeout
        return self.age - self.moved_at >= limit or cpu - self.cpu_when_done >= 2 * limit or self.age >= 12 * limit

    def _awaits_machine(self) -> bool:
        """Whether it waits for a CPU or a disk, which a new process would wait for too."""
        with suppress(OSError):
            return Path(f"/proc/self/task/{self.thread.native_id}/stat").read_text().rpartition(") ")[2][0] in "RD"
        return False


class Watchdog:
    def __init__(self, name: str, restart: Callable[[], object]) -> None:
        self.name, self.restart = name, restart
        self.spans: set[WatchedBlock] = set()
        self.blocks_others = False
        self.timer: KillTimer | None = None
        self._extra, self._extra_until = 0.0, 0.0
        # If it is merely slow, each successor waits longer than the last, until one gets through.
        self._extend(backoff.delay(self._count_start() - FREE_STARTS, first=MIN_TIMEOUT, limit=REMEMBERED_FOR))

    @property
    def timeout(self) -> float:
        return max(MIN_TIMEOUT, self._extra if time.monotonic() < self._extra_until else 0)

    def record_write(self, seconds: float) -> None:
        """After a write that took so long, the next may take twice that."""
        self._extend(2 * seconds)

    def reset_kill_timer(self) -> None:
        if self.timer:
            self.timer.set(self.timeout * (1 if self.blocks_others else LENIENT_FACTOR))

    def run_forever(self) -> None:
        while True:
            self.reset_kill_timer()
            time.sleep(TICK)
            for span in list(self.spans):
                with suppress(OSError, sqlite3.Error):  # Its thread has just ended, or closed its connection.
                    if span.is_hung(time.clock_gettime(span.clock), self.timeout) and span in self.spans:
                        self._give_up(span)

    def _give_up(self, span: WatchedBlock) -> None:
        place = "".join(traceback.format_stack(sys._current_frames().get(span.thread.ident or 0)))
        logger.error("The %s hangs, and starts afresh. It has been here for %.0f s:\n%s", self.name, span.age, place)
        self._count_start()  # Counted twice, so that its successor is already more patient.
        self.restart()

    def _extend(self, seconds: float) -> None:
        if seconds > MIN_TIMEOUT and (seconds := min(seconds, REMEMBERED_FOR)) >= self.timeout:
            self._extra, self._extra_until = seconds, time.monotonic() + REMEMBERED_FOR

    def _count_start(self) -> int:
        """Returns how many there have lately been."""
        file, starts = settings.HOME / f"{self.name.replace(' ', '-')}.starts", [time.time()]
        with suppress(OSError, ValueError, TypeError):
            starts += [at for at in json.loads(file.read_text()) if abs(starts[0] - at) < REMEMBERED_FOR]
        with suppress(OSError):
            file.write_text(json.dumps(starts))
        return len(starts)


def start(name: str, restart: Callable[[], object]) -> None:
    """For a process that something starts again when it ends. `restart` must end every thread."""
    global _running
    if sys.platform != "linux":
        return
    _running = Watchdog(name, restart)
    try:
        _running.timer = KillTimer()
    except OSError as error:
        logger.warning("If the %s is stopped, it will not be replaced: it has no timer: %s", name, error)
    threading.Thread(target=_running.run_forever, name="watchdog", daemon=True).start()


def timeout() -> float | None:
    """None in a process that is not watched, such as a management command."""
    return _running.timeout if _running else None


def record_write(seconds: float) -> None:
    if _running:
        _running.record_write(seconds)


@contextmanager
def watching(factor: float = 1, progress: Callable[[], int] = lambda: 0) -> Iterator[None]:
    """The process starts afresh if this thread hangs in the block. `factor` multiplies the timeout."""
    if not _running:
        yield
        return
    span = WatchedBlock(threading.current_thread(), time.pthread_getcpuclockid(threading.get_ident()), factor, progress)
    _running.spans.add(span)
    try:
        yield
    finally:
        _running.spans.discard(span)


@contextmanager
def blocking_others() -> Iterator[None]:
    """For as long as the process holds a lock that only its end would free."""
    if not _running:
        yield
        return
    _running.blocks_others = True
    _running.reset_kill_timer()
    try:
        yield
    finally:
        _running.blocks_others = False
