"""Sends TERM to a job's processes. Those that pass its output on, such as `tee`, get it last."""

import signal
import time
from collections.abc import Collection

from skyweb.agent.system import processes

# In a job that is being stopped, any other reader could take the end of its input for the whole, and store a result.
LOG_FILTERS = ("cat", "cut", "grep", "sed", "tee", "tr", "ts")
QUIET = 2  # Seconds for which a filter has nothing to do before it gets TERM too.
AFTER_INPUT = 5  # For one that is still printing or computing, but has read all. It may be no filter.
FILTER_PATIENCE = 30
LOOK_INTERVAL = 0.1


class Termination:
    """A filter ends by itself once those that write to it have gone, and then nothing that they wrote is lost."""

    def __init__(self, groups: Collection[int], spared: int | None, script_has_ended: bool) -> None:
        self._spared = spared
        self._started_at = self._fed_at = self._worked_at = self._looked_at = time.monotonic()
        self._cpu_seconds = 0.0
        job = {process.pid for process in processes.own_descendants(spared)}
        candidates = job if script_has_ended else {pid for pid in job if processes.name_of(pid) in LOG_FILTERS}
        self._told = job - {pid for pid in candidates if processes.input_pipes(pid)}
        self.is_done = self._told == job
        if self.is_done:
            processes.signal_descendants(signal.SIGTERM, groups, spared)
        else:
            _terminate(self._told)

    def note_output(self) -> None:
        self._worked_at = time.monotonic()

    def advance(self) -> None:
        now = time.monotonic()
        if self.is_done or now < self._looked_at + LOOK_INTERVAL:
            return
        self._looked_at, job = now, processes.own_descendants(self._spared)
        filters = {process.pid: process.own_seconds for process in job if process.pid not in self._told}
        if len(filters) < len(job) or any(map(processes.has_unread_input, filters)):
            self._fed_at = self._worked_at = now
        if (cpu_seconds := sum(filters.values())) != self._cpu_seconds:
            self._cpu_seconds, self._worked_at = cpu_seconds, now
        self.is_done = now >= min(
            self._worked_at + QUIET, self._fed_at + AFTER_INPUT, self._started_at + FILTER_PATIENCE
        )
        if self.is_done:
            _terminate(filters)


def _terminate(pids: Collection[int]) -> None:
    """All are stopped meanwhile, so that none sees another end before it has its own signal."""
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
        for pid in pids:
            processes.send(pid, number)
