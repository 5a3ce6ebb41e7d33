"""Reconciles what the server wants with what runs here. No I/O and no clock, so a simulation can drive it."""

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
    Observation,
    Phase,
    Want,
    Wanted,
)


class Runner(Protocol):
    """Whatever runs allocations. It answers through `Reconciler.observe`, at once or later."""

    def start(self, assignment: Assignment, want: Want, hosts: dict[str, str]) -> None: ...

    def steer(self, allocation: int, want: Want, hosts: dict[str, str]) -> None:
        """Lets it go on to `run`, stops it, or updates its hosts. May be repeated."""

    def read_log(self, allocation: int, offset: int, size: int) -> bytes: ...

    def forget(self, allocation: int) -> None: ...


@dataclass
class _Entry:
    observation: Observation
    log_size: int = 0
    want: Want | None = None  # None for one adopted from an earlier agent, until the server has spoken.
    hosts: dict[str, str] = field(default_factory=dict)
    dropped: bool = False  # The server no longer lists it.
    log_sent: int | None = None  # None unless this connection lists it.
    reported: Observation | None = None
    lane: int = 0
    held: Assignment | None = None  # Until its turn in its lane.
    is_overdue: bool = False


class Reconciler:
    def __init__(self, runner: Runner, on_forget: Callable[[Observation], None] = lambda end: None) -> None:
        self._runner, self._on_forget = runner, on_forget
        self._entries: dict[int, _Entry] = {}
        self._unreported: set[int] = set()
        self._unshipped: dict[int, None] = {}  # A queue, so that one loud job cannot starve the others' logs.
        self._revision: int | None = None
        self._in_flight = 0
        self.has_waiting = False

    def reset_connection(self) -> None:
        """Nothing sent on an earlier connection is taken to have arrived."""
        self._revision, self._in_flight = None, 0
        self._unreported.clear()
        self._unshipped.clear()
        for entry in self._entries.values():
            entry.log_sent = entry.reported = None

    def apply_desired(self, desired: Desired) -> None:
        if self._revision is not None and desired.revision <= self._revision:
            return
        self._revision = desired.revision
        self.has_waiting = False  # So that none starts until all of this has been read.
        assignments = {assignment.id: assignment for assignment in desired.assignments}
        for allocation in sorted(self._entries.keys() - {wanted.id for wanted in desired.allocations}):
            self._drop(allocation)
        for wanted in desired.allocations:
            if wanted.id in self._entries:
                self._steer(wanted.id, wanted.want, wanted.hosts)
            elif not self._admit(wanted, assignments.get(wanted.id)):
                continue
            entry = self._entries.get(wanted.id)
            if entry and entry.log_sent is None:
                entry.log_sent, entry.dropped, entry.lane = wanted.log_size, False, wanted.lane or wanted.id
                self._queue(entry)
        self._start_next_in_lanes()

    def observe(self, observation: Observation, log_size: int) -> None:
        """Takes the runner's news, which at start-up includes allocations left by an earlier agent."""
        entry = self._entries.setdefault(observation.id, _Entry(observation))
        if entry.observation.phase != Phase.ENDED and observation.phase >= entry.observation.phase:
            entry.observation = observation
        entry.log_size = max(entry.log_size, log_size)
        if entry.dropped:
            self._drop(observation.id)
        elif entry.log_sent is not None:
            self._queue(entry)
        if observation.phase == Phase.ENDED and self.has_waiting:
            self._start_next_in_lanes()

    def observations(self) -> list[Observation]:
        """Of all that it has not forgotten."""
        return [entry.observation for entry in self._entries.values()]

    def hand_back_overdue(self) -> None:
        """Gives up the allocations that were already waiting for their turn at the last call."""
        for entry in list(self._entries.values()) if self.has_waiting else ():
            if entry.held and entry.is_overdue:
                self._hand_back(entry)
            entry.is_overdue = True

    def confirm_log_bytes(self, log_bytes: int) -> None:
        self._in_flight = max(0, self._in_flight - log_bytes)

    def take_chunk(self) -> tuple[int, int, bytes] | None:
        """The allocation, offset and bytes to send next, if the window has room for a whole chunk."""
        while self._unshipped and self._in_flight + LOG_CHUNK <= LOG_WINDOW:
            allocation = next(iter(self._unshipped))
            del self._unshipped[allocation]
            entry = self._entries[allocation]
            assert entry.log_sent is not None
            offset = entry.log_sent
            data = self._runner.read_log(allocation, offset, min(LOG_CHUNK, entry.log_size - offset))
            if not data:
                entry.log_size = offset  # The file is gone, and waiting for it would hold back the result for ever.
            entry.log_sent += len(data)
            self._in_flight += len(data)
            self._queue(entry)
            if data:
                return allocation, offset, data
        return None

    def take_observations(self) -> list[Observation]:
        """What this connection has not been told yet, or as much of it as fits in a report."""
        observations, room = [], MAX_MESSAGE // 2
        for allocation in sorted(self._unreported):
            entry = self._entries[allocation]
            observation = entry.observation
            if observation.phase == Phase.ENDED and allocation in self._unshipped:
                phase = Phase.SETUP if observation.in_setup else Phase.RUNNING
                phase = max(phase, entry.reported.phase) if entry.reported else phase
                observation = Observation(allocation, phase, observation.started_at)
            if observation != entry.reported:
                room -= 256 + 12 * len(observation.detail)  # JSON spends up to 12 bytes on a character.
                if room < 0:
                    break
                entry.reported = observation
                observations.append(observation)
            self._unreported.remove(allocation)
        return observations

    def _admit(self, wanted: Wanted, assignment: Assignment | None) -> bool:
        if wanted.seen > Phase.ASSIGNED:
            detail = "the worker has no record of it"
            self.observe(Observation(wanted.id, Phase.ENDED, cause=Cause.VANISHED, detail=detail), 0)
        elif wanted.want == Want.STOP:
            cause = Cause.HANDED_BACK if wanted.lane else Cause.STOPPED
            self.observe(Observation(wanted.id, Phase.ENDED, cause=cause, in_setup=True), 0)
        elif assignment:
            entry = _Entry(Observation(wanted.id, Phase.ASSIGNED), 0, wanted.want, wanted.hosts, held=assignment)
            self._entries[wanted.id] = entry
            if not wanted.lane:
                self._start(entry)
        return wanted.id in self._entries

    def _start_next_in_lanes(self) -> None:
        while True:  # Afresh after each start, which may at once have failed and started others.
            unended = [entry for entry in self._entries.values() if entry.observation.phase != Phase.ENDED]
            held, busy = [one for one in unended if one.held], {one.lane for one in unended if not one.held}
            self.has_waiting = bool(held)
            if not (entry := next((one for one in held if one.lane not in busy), None)):
                return
            self._start(entry)

    def _start(self, entry: _Entry) -> None:
        assert entry.held and entry.want
        assignment, entry.held = entry.held, None
        self._runner.start(assignment, entry.want, entry.hosts)

    def _hand_back(self, entry: _Entry) -> None:
        entry.held = None
        self.observe(Observation(entry.observation.id, Phase.ENDED, cause=Cause.HANDED_BACK, in_setup=True), 0)

    def _steer(self, allocation: int, want: Want, hosts: dict[str, str]) -> None:
        entry = self._entries[allocation]
        want = max(want, entry.want or want)
        if entry.held and want == Want.STOP:
            self._hand_back(entry)
        elif entry.observation.phase != Phase.ENDED and (want, hosts) != (entry.want, entry.hosts):
            entry.want, entry.hosts = want, hosts
            self._runner.steer(allocation, want, hosts)

    def _drop(self, allocation: int) -> None:
        entry = self._entries[allocation]
        entry.dropped, entry.log_sent, entry.reported = True, None, None
        self._unreported.discard(allocation)
        self._unshipped.pop(allocation, None)
        if entry.observation.phase == Phase.ENDED:
            del self._entries[allocation]
            self._on_forget(entry.observation)
            self._runner.forget(allocation)
        else:
            self._steer(allocation, Want.STOP, entry.hosts)

    def _queue(self, entry: _Entry) -> None:
        allocation = entry.observation.id
        if entry.observation.phase > Phase.ASSIGNED:  # The server knows that much.
            self._unreported.add(allocation)
        if entry.log_sent is not None and entry.log_sent < entry.log_size:
            self._unshipped[allocation] = None
