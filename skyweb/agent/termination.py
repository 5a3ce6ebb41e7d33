"""Sends TERM to a job's processes. Those that only pass its output on, such as `tee`, get it last."""

import signal
import time
from collections.abc import Collection

from skyweb.agent import processes
from skyweb.agent.processes import Process

QUIET = 2  # Seconds for which a filter has nothing to do before it gets TERM too.
FILTER_PATIENCE = 30  # After a script's own end, for filters that are still at work.
LOOK_INTERVAL = 0.1


class Termination:
    """A filter ends by itself once those that write to it have gone, and then nothing that they wrote is lost."""

    def __init__(self, groups: Collection[int], spared: int | None, script_has_ended: bool) -> None:
        self._spared, self._script_has_ended = spared, script_has_ended
        self._started_at = self._active_at = self._looked_at = time.monotonic()
        job = processes.own_descendants(spared)
        filters = self._filters(job)
        self._told = {process.pid for process in job} - filters
        self.is_done = not filters
        if self.is_done:
            processes.signal_descendants(signal.SIGTERM, groups, spared)
        else:
            _terminate(self._told)

    def note_output(self) -> None:
        if self._script_has_ended:
            self._active_at = time.monotonic()

    def advance(self) -> None:
        now = time.monotonic()
        if self.is_done or now < self._looked_at + LOOK_INTERVAL:
            return
        self._looked_at, job = now, {process.pid for process in processes.own_descendants(self._spared)}
        filters = {pid for pid in job - self._told if processes.pipe_of(pid, 0)}
        if job & self._told or (self._script_has_ended and any(map(processes.has_unread_input, filters))):
            self._active_at = now
        is_overdue = self._script_has_ended and now >= self._started_at + FILTER_PATIENCE
        self.is_done = is_overdue or now >= self._active_at + QUIET
        if self.is_done:
            _terminate(job - self._told)

    def _filters(self, job: list[Process]) -> set[int]:
        readers = {process.pid: pipe for process in job if (pipe := processes.pipe_of(process.pid, 0))}
        if self._script_has_ended or not readers:
            return set(readers)
        # A job that is being stopped must start nothing new, and whatever handles TERM wants to hear of it now.
        written = {processes.pipe_of(process.pid, stream) for process in job for stream in (1, 2)}
        parents = {process.parent for process in job}
        fed = {pid for pid, pipe in readers.items() if pipe in written}
        return {pid for pid in fed - parents if not processes.handles(pid, signal.SIGTERM)}


def _terminate(pids: Collection[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGCONT):  # A stopped process would never act on TERM.
        for pid in pids:
            processes.send(pid, number)
