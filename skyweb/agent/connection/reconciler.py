"""Makes what runs on this worker match the server's Desired, and decides what to send back.

It does no I/O and reads no clock, so that tests/simulation can run it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from skyweb.protocol import (
    LOG_CHUNK,
    LOG_WINDOW,
    MAX_MESSAGE,
    Assignment,
    Cause,
    Desired,
    LogChunk,
    Observation,
    Phase,
    Want,
    Wanted,
)


def has_failed(observation: Observation) -> bool:
    """Whether the allocation has ended badly, other than by being stopped or handed back."""
    if observation.phase != Phase.ENDED or observation.cause in (Cause.STOPPED, Cause.HANDED_BACK):
        return False
    return observation.cause != Cause.EXITED or observation.exit_code != 0


class Runner(Protocol):
    """Runs allocations. It reports their progress by calling `Reconciler.observe`, during these calls or later."""

    def start(self, assignment: Assignment, want: Want, hosts: dict[str, str]) -> None: ...

    def update_want(self, allocation: int, want: Want, hosts: dict[str, str]) -> None:
        """Lets the allocation go on to `run`, stops it, or updates its hosts. Repeating a call is harmless."""

    def read_log(self, allocation: int, offset: int, size: int) -> bytes: ...

    def forget(self, allocation: int) -> None: ...


@dataclass
class _Entry:
    observation: Observation
    log_size: int = 0
    want: Want | None = None  # None for an allocation adopted from an earlier agent, until a Desired arrives.
    hosts: dict[str, str] = field(default_factory=dict)
    dropped: bool = False  # The latest Desired does not list the allocation.
    # The next log offset to send. None unless a Desired on this connection lists the allocation.
    log_sent: int | None = None
    reported: Observation | None = None  # The last observation sent on this connection.
    lane: int = 0
    waiting: Assignment | None = None  # The assignment, until the allocation starts. Only a prefetched one has to wait.
    # Set by `hand_back_overdue`, whose next call returns the allocation to the server if it is still waiting.
    is_overdue: bool = False


class Reconciler:
    def __init__(self, runner: Runner, on_forget: Callable[[Observation], None] = lambda end: None) -> None:
        self._runner, self._on_forget = runner, on_forget
        self._entries: dict[int, _Entry] = {}
        self._unreported: set[int] = set()
        # The allocations with unsent log bytes, in round-robin order so that no log starves.
        self._unshipped: dict[int, None] = {}
        self._revision: int | None = None
        self._in_flight = 0  # Log bytes that were sent and that the server has not confirmed.
        self.has_waiting = False  # Whether any prefetched allocation is waiting in a lane.

    def reset_connection(self) -> None:
        """Call it for each new connection. Whatever was sent on an earlier connection is assumed to be lost."""
        self._revision, self._in_flight = None, 0
        self._unreported.clear()
        self._unshipped.clear()
        for entry in self._entries.values():
            entry.log_sent = entry.reported = None

    def apply_desired(self, desired: Desired) -> None:
        if self._revision is not None and desired.revision <= self._revision:
            return
        self._revision = desired.revision
        self.has_waiting = False  # Keeps `observe` from starting waiting allocations during the loops below.
        assignments = {assignment.id: assignment for assignment in desired.assignments}
        for allocation in sorted(self._entries.keys() - {wanted.id for wanted in desired.allocations}):
            self._drop(allocation)
        for wanted in desired.allocations:
            if wanted.id in self._entries:
                self._update_want(wanted.id, wanted.want, wanted.hosts)
            elif not self._add_entry(wanted, assignments.get(wanted.id)):
                continue
            entry = self._entries.get(wanted.id)
            if entry and entry.log_sent is None:
                entry.log_sent, entry.dropped, entry.lane = wanted.log_size, False, wanted.lane or wanted.id
                self._mark_unsent(entry)
        self._start_next_in_lanes()

    def observe(self, observation: Observation, log_size: int) -> None:
        """Records an allocation's progress. At start-up the runner also calls it for each allocation it adopts."""
        entry = self._entries.setdefault(observation.id, _Entry(observation))
        if entry.observation.phase != Phase.ENDED and observation.phase >= entry.observation.phase:
            entry.observation = observation
        entry.log_size = max(entry.log_size, log_size)
        if entry.dropped:
            self._drop(observation.id)
        elif entry.log_sent is not None:
            self._mark_unsent(entry)
        if observation.phase == Phase.ENDED and self.has_waiting:
            self._start_next_in_lanes()

    def observations(self) -> list[Observation]:
        """Returns the latest observation of every allocation that has not been forgotten."""
        return [entry.observation for entry in self._entries.values()]

    def hand_back_overdue(self) -> None:
        """Returns to the server each prefetched allocation that has been waiting since before the previous call."""
        for entry in list(self._entries.values()) if self.has_waiting else ():
            if entry.waiting and entry.is_overdue:
                self._hand_back(entry)
            entry.is_overdue = True

    def confirm_log_bytes(self, log_bytes: int) -> None:
        self._in_flight = max(0, self._in_flight - log_bytes)

    def take_chunk(self) -> LogChunk | None:
        """Returns the next log chunk to send, or None if there is none or LOG_WINDOW has no room for a full chunk."""
        while self._unshipped and self._in_flight + LOG_CHUNK <= LOG_WINDOW:
            allocation = next(iter(self._unshipped))
            del self._unshipped[allocation]
            entry = self._entries[allocation]
            assert entry.log_sent is not None
            offset = entry.log_sent
            data = self._runner.read_log(allocation, offset, min(LOG_CHUNK, entry.log_size - offset))
            if not data:
                # The log file is gone. Skip the rest, or the allocation's end would never be reported.
                entry.log_size = offset
            entry.log_sent += len(data)
            self._in_flight += len(data)
            self._mark_unsent(entry)
            if data:
                return LogChunk(allocation, offset, data)
        return None

    def take_observations(self) -> list[Observation]:
        """Returns the observations not yet sent on this connection, up to what fits in one report.

        An ended allocation is reported as still running until its whole log has been sent.
        """
        observations, bytes_left = [], MAX_MESSAGE // 2
        for allocation in sorted(self._unreported):
            entry = self._entries[allocation]
            observation = entry.observation
            if observation.phase == Phase.ENDED and allocation in self._unshipped:
                phase = Phase.SETUP if observation.in_setup else Phase.RUNNING
                phase = max(phase, entry.reported.phase) if entry.reported else phase
                observation = Observation(
                    allocation, phase, observation.started_at, published_port=observation.published_port
                )
            if observation != entry.reported:
                text = observation.detail + (observation.startup.environments if observation.startup else "")
                bytes_left -= 384 + 12 * len(text)  # JSON spends up to 12 bytes on a character.
                if bytes_left < 0:
                    break
                entry.reported = observation
                observations.append(observation)
            self._unreported.remove(allocation)
        return observations

    def _add_entry(self, wanted: Wanted, assignment: Assignment | None) -> bool:
        """Handles an allocation that is new to this agent, and returns whether it now has an entry."""
        if wanted.seen > Phase.ASSIGNED:
            detail = "the worker has no record of it"
            self.observe(Observation(wanted.id, Phase.ENDED, cause=Cause.VANISHED, detail=detail), 0)
        elif wanted.want == Want.STOP:
            cause = Cause.HANDED_BACK if wanted.lane else Cause.STOPPED
            self.observe(Observation(wanted.id, Phase.ENDED, cause=cause, in_setup=True), 0)
        elif assignment:
            entry = _Entry(Observation(wanted.id, Phase.ASSIGNED), 0, wanted.want, wanted.hosts, waiting=assignment)
            self._entries[wanted.id] = entry
            if not wanted.lane:
                self._start(entry)
        return wanted.id in self._entries

    def _start_next_in_lanes(self) -> None:
        # The lanes are recomputed after each start: an allocation can fail at once, and `observe` then starts others.
        while True:
            unended = [entry for entry in self._entries.values() if entry.observation.phase != Phase.ENDED]
            waiting = [one for one in unended if one.waiting]
            busy_lanes = {one.lane for one in unended if not one.waiting}
            self.has_waiting = bool(waiting)
            if not (entry := next((one for one in waiting if one.lane not in busy_lanes), None)):
                return
            # After a failure the server decides, or a broken worker would fail all the jobs that wait in its lanes.
            if any(one.lane == entry.lane and has_failed(one.observation) for one in self._entries.values()):
                self._hand_back(entry)
            else:
                self._start(entry)

    def _start(self, entry: _Entry) -> None:
        assert entry.waiting and entry.want
        assignment, entry.waiting = entry.waiting, None
        self._runner.start(assignment, entry.want, entry.hosts)

    def _hand_back(self, entry: _Entry) -> None:
        entry.waiting = None
        self.observe(Observation(entry.observation.id, Phase.ENDED, cause=Cause.HANDED_BACK, in_setup=True), 0)

    def _update_want(self, allocation: int, want: Want, hosts: dict[str, str]) -> None:
        entry = self._entries[allocation]
        want = max(want, entry.want or want)
        if entry.waiting and want == Want.STOP:
            self._hand_back(entry)
        elif entry.observation.phase != Phase.ENDED and (want, hosts) != (entry.want, entry.hosts):
            entry.want, entry.hosts = want, hosts
            self._runner.update_want(allocation, want, hosts)

    def _drop(self, allocation: int) -> None:
        """Stops an allocation that the server no longer lists, or forgets it if it has ended."""
        entry = self._entries[allocation]
        entry.dropped, entry.log_sent, entry.reported = True, None, None
        self._unreported.discard(allocation)
        self._unshipped.pop(allocation, None)
        if entry.observation.phase == Phase.ENDED:
            del self._entries[allocation]
            self._on_forget(entry.observation)
            self._runner.forget(allocation)
        else:
            self._update_want(allocation, Want.STOP, entry.hosts)

    def _mark_unsent(self, entry: _Entry) -> None:
        allocation = entry.observation.id
        # ASSIGNED is never reported, because the server records that phase from the start.
        if entry.observation.phase > Phase.ASSIGNED:
            self._unreported.add(allocation)
        if entry.log_sent is not None and entry.log_sent < entry.log_size:
            self._unshipped[allocation] = None
