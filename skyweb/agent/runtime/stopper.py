"""Ends a job's processes: SIGTERM, a grace period, then SIGKILL."""

import signal
import time
from collections.abc import Callable

from skyweb.agent.runtime.resources import Children
from skyweb.agent.system import processes
from skyweb.agent.system.termination import Termination

TERM_DELAY = 0.25  # Seconds from a script's own exit to SIGTERM, since its children may be about to exit too.
KILL_INTERVAL = 0.05
HELPER_EXIT_TIMEOUT = 20  # Seconds that the data process or the container engine gets to exit, before SIGKILL.


class Stopper:
    """Signals the supervisor's descendants. Call `advance` at each `deadline` for as long as any is left.

    If the script exited by itself, output filters such as `tee` get extra time before the grace period starts, so that
    no output is lost.
    """

    def __init__(self, children: Children, grace: float, script_exited: bool) -> None:
        self._children, self._grace, self._waits_for_filters = children, grace, script_exited
        self._term_at: float | None = time.monotonic() + TERM_DELAY * script_exited
        self._kill_at = self._term_at + grace
        self._termination: Termination | None = None

    def limit_grace(self, grace: float) -> None:
        """Brings SIGKILL forward to at most `grace` seconds from now. With 0, no further SIGTERM is sent."""
        self._waits_for_filters = False
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        if not grace:
            self._term_at = self._termination = None

    def record_output(self) -> None:
        if self._termination:
            self._termination.record_output()

    def deadline(self) -> float:
        """When to call `advance` next, on the monotonic clock.

        Without a subreaper this is every KILL_INTERVAL, because an orphan's exit then sends the supervisor no SIGCHLD.
        """
        if not self._children.is_subreaper or (self._termination and not self._termination.is_done):
            return time.monotonic() + KILL_INTERVAL
        return self._term_at or self._kill_at

    def advance(self, spared: int | None, before_signal: Callable[[int], None]) -> None:
        """Sends the signals that are due, except to `spared` and its descendants. `before_signal` gets each number."""
        now = time.monotonic()
        if self._term_at and now >= self._term_at:
            self._term_at = None
            before_signal(signal.SIGTERM)
            self._terminate(spared)
        self._wait_for_filters(now)
        if now >= self._kill_at:
            before_signal(signal.SIGKILL)
            delay = self._kill(spared)
            self._kill_at = time.monotonic() + delay

    def _terminate(self, spared: int | None) -> None:
        self._termination = Termination(self._children.groups, spared, self._waits_for_filters)

    def _wait_for_filters(self, now: float) -> None:
        if self._termination and not self._termination.is_done:
            self._termination.advance()
            if self._waits_for_filters:
                self._kill_at = now + self._grace

    def _kill(self, spared: int | None) -> float:
        """Sends SIGKILL to the job's processes, and returns the seconds until it should be sent again."""
        processes.signal_descendants(signal.SIGKILL, self._children.groups, spared)
        return KILL_INTERVAL
