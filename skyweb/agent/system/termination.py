"""Sends TERM to a job's processes. Filters that pass its output on, such as `tee`, get TERM last."""

import signal
import time
from collections.abc import Collection

from skyweb.agent.system import processes

# The programs that count as output filters, and so get TERM last, while the script still runs. Any other reader of a
# pipe gets TERM at once, or it could mistake its truncated input for complete input, and store a wrong result.
LOG_FILTERS = ("cat", "cut", "grep", "sed", "tee", "tr", "ts")
FILTER_IDLE_TIMEOUT = 2  # Seconds that output filters such as `tee` may be idle before they get TERM too.
FILTER_WAIT_AFTER_INPUT = 5  # Seconds that an output filter may go on working after it has read all its input.
MAX_FILTER_WAIT = 30
CHECK_INTERVAL = 0.1


class Termination:
    """Sends TERM to a job's processes, but gives output filters such as `tee` time to finish, so no output is lost."""

    def __init__(self, groups: Collection[int], spared: int | None, script_has_ended: bool) -> None:
        self._spared = spared
        self._started_at = self._last_input_at = self._last_active_at = self._checked_at = time.monotonic()
        self._cpu_seconds = 0.0
        job = {process.pid for process in processes.own_descendants(spared)}
        candidates = job if script_has_ended else {pid for pid in job if processes.name_of(pid) in LOG_FILTERS}
        self._terminated = job - {pid for pid in candidates if processes.input_pipes(pid)}
        self.is_done = self._terminated == job
        if self.is_done:
            processes.signal_descendants(signal.SIGTERM, groups, spared)
        else:
            _terminate(self._terminated)

    def record_output(self) -> None:
        self._last_active_at = time.monotonic()

    def advance(self) -> None:
        """Sends TERM to the output filters once a timeout has passed. Call it repeatedly until `is_done`."""
        now = time.monotonic()
        if self.is_done or now < self._checked_at + CHECK_INTERVAL:
            return
        self._checked_at, job = now, processes.own_descendants(self._spared)
        filters = {process.pid: process.own_seconds for process in job if process.pid not in self._terminated}
        if len(filters) < len(job) or any(map(processes.has_unread_input, filters)):
            self._last_input_at = self._last_active_at = now
        if (cpu_seconds := sum(filters.values())) != self._cpu_seconds:
            self._cpu_seconds, self._last_active_at = cpu_seconds, now
        self.is_done = now >= min(
            self._last_active_at + FILTER_IDLE_TIMEOUT,
            self._last_input_at + FILTER_WAIT_AFTER_INPUT,
            self._started_at + MAX_FILTER_WAIT,
        )
        if self.is_done:
            _terminate(filters)


def _terminate(pids: Collection[int]) -> None:
    """Suspends the processes while sending TERM, so that none reacts to another's exit before getting its own."""
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
        for pid in pids:
            processes.send(pid, number)
