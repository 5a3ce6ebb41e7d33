"""A job's way from the cause of its end to the death of its last process."""

import signal
import time
from collections.abc import Collection

from skyweb.agent.runtime.container import FILTER_WAIT, Container
from skyweb.agent.system import processes
from skyweb.agent.system.termination import Termination
from skyweb.protocol import Cause

SETTLE = 0.25  # After a script's own exit, for children that are about to end too.
KILL_INTERVAL = 0.05
HELPER_PATIENCE = 20  # For a data process or a container engine that has been told to end at once.

# A shutdown signals every process, in no set order. So a script's end, even with code 0 from a trap, may be only the
# first news of one. It is in doubt for these seconds, and stands if the supervisor gets no signal of its own.
DOUBT_AFTER_SIGNAL = 2
DOUBT_AFTER_HANDLER, SHARE_AFTER_HANDLER = 0.5, 0.03  # Or that share of the run, up to DOUBT_AFTER_SIGNAL.
DOUBT_OTHERWISE, SHARE_OTHERWISE = 0.1, 0.003  # The less of the two. For a handler that was not seen.
SHORTEST_DOUBT = 0.005
FIRST_LOOK, BETWEEN_LOOKS = 0.25, 0.02

_KILLED = {128 + number for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)}


def doubt_for(cause: Cause, exit_code: int | None, handled_term: bool, ran_for: float) -> float:
    if cause in (Cause.BAD_FILES, Cause.UNSAVED):  # git, rclone or the engine may have been signalled.
        return DOUBT_AFTER_HANDLER
    if cause != Cause.EXITED:
        return 0
    if exit_code in _KILLED:
        return DOUBT_AFTER_SIGNAL
    if handled_term:
        return min(ran_for, DOUBT_AFTER_SIGNAL, max(DOUBT_AFTER_HANDLER, ran_for * SHARE_AFTER_HANDLER))
    seconds = min(DOUBT_OTHERWISE, ran_for * SHARE_OTHERWISE)
    return seconds if seconds > SHORTEST_DOUBT else 0


class TermHandlers:
    """Whether any process of a script has had a handler for TERM. Python drops its own before it exits."""

    def __init__(self) -> None:
        self.any_seen = False
        self._started_at = self._looked_at = time.monotonic()

    @property
    def next_look(self) -> float | None:
        """Ever later. It also looks at each output, and whenever the agent pings."""
        return None if self.any_seen else self._looked_at + max(FIRST_LOOK, self._looked_at - self._started_at)

    def look(self, script: int, now: float) -> None:
        if not self.any_seen and now >= self._looked_at + BETWEEN_LOOKS:
            self._looked_at, self.any_seen = now, processes.any_handles(script, signal.SIGTERM)


class Ending:
    def __init__(self, cause: Cause, detail: str, grace: float, doubt: float) -> None:
        now = time.monotonic()
        self.cause, self.detail = cause, detail
        self.doubted_until = now + doubt if doubt else 0
        self._grace, self._is_patient = grace, cause == Cause.EXITED  # With filters that are still at work.
        self._term_at: float | None = now + SETTLE * self._is_patient
        self._kill_at = self._term_at + grace
        self._termination: Termination | None = None

    def hurry(self, grace: float) -> None:
        self.doubted_until, self._is_patient = 0, False
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        if not grace:
            self._term_at = self._termination = None

    def note_output(self) -> None:
        if self._termination:
            self._termination.note_output()

    def deadline(self, after: float) -> float:
        soon = time.monotonic() + KILL_INTERVAL
        if self._termination and not self._termination.is_done:
            return soon
        return min((at for at in (self.doubted_until, self._term_at or self._kill_at) if at > after), default=soon)

    def end_processes(self, container: Container | None, groups: Collection[int], spared: int | None) -> None:
        """Call it at each deadline for as long as any is left."""
        now = time.monotonic()
        if self._term_at and now >= self._term_at:
            self._term_at = None
            if container:
                container.terminate(self._is_patient)
            else:
                self._termination = Termination(groups, spared, self._is_patient)
        if self._termination and not self._termination.is_done:
            self._termination.advance()
            self._kill_at = now + self._grace if self._is_patient else self._kill_at
        if container and container.has_filters:
            container.has_filters = False
            self._kill_at += FILTER_WAIT * self._is_patient
        if now < self._kill_at:
            return
        if container and container.kill():  # Our own descendants are the engine's, and get time to clear up.
            self._kill_at = now + HELPER_PATIENCE
        else:
            processes.signal_descendants(signal.SIGKILL, groups, spared)
            self._kill_at = time.monotonic() + KILL_INTERVAL
