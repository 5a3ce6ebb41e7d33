"""Workers with the agent's real reconciler, and processes that exist only on the virtual clock."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from django.conf import settings

from skyweb import protocol
from skyweb.agent.connection.reconciler import Reconciler
from skyweb.protocol import Assignment, Cause, Desired, Observation, Phase, Refusal, Report, Stored, Want
from tests.simulation.workload import SERVE


@dataclass
class Process:
    machine: "Machine"
    assignment: Assignment
    want: Want
    seen: Observation
    step_ends_at: float = math.inf
    dies_at: float = math.inf
    stop_cause: Cause | None = None  # Set once the process has been sent TERM.
    log: bytes = b""

    @property
    def alive(self):
        return self.seen.phase != Phase.ENDED

    @property
    def succeeded(self):
        return self.seen.cause == Cause.EXITED and self.seen.exit_code == 0

    @property
    def task(self):
        """The job's id and the stage; None for a callback."""
        env = self.assignment.env
        return (int(env["SKYPILOT_MANAGED_JOB_ID"]), int(env["STAGE"])) if "SKYWEB_ATTEMPT" in env else None

    @property
    def attempt(self):
        return int(self.assignment.env["SKYWEB_ATTEMPT"])


class Machine:
    """A worker, and also its reconciler's Runner. `records` stands for its disk, and survives an agent restart."""

    run_seconds = (0, 5, 20, 50, 70)

    def __init__(self, history, hello):
        self.history, self.hello, self.random = history, hello, history.random
        self.records = {}
        self.reconciler = self.socket = None
        self.cut_off_until = self.down_until = self.answered_at = 0

    def __str__(self):
        return self.hello.name

    @property
    def reachable(self):
        return self.history.clock >= self.cut_off_until

    # Faults

    def kill_agent(self, seconds):
        self.reconciler, self.down_until = None, max(self.down_until, self.history.clock + seconds)
        self.disconnect()

    def lose_power(self, seconds, unsaved=()):
        self.kill_agent(seconds)
        for process in self.records.values():
            if process.alive:
                self._end(process, Cause.VANISHED)
                if process.assignment.id in unsaved:
                    process.log = None
        self.records = {key: process for key, process in self.records.items() if process.log is not None}

    def disconnect(self):
        if self.socket:
            self.socket.agent_has_left = True
        self.socket = None

    # The agent

    def tick(self):
        for process in list(self.records.values()):
            self._advance(process)
        if self.history.clock < self.down_until:
            return
        if not self.reconciler:
            self.reconciler = Reconciler(self)
            for process in list(self.records.values()):
                self.report(process)
        self.reconciler.hand_back_overdue()
        silent = self.history.clock > self.answered_at + protocol.MAX_MISSED_HEARTBEATS * settings.HEARTBEAT
        if self.socket and (silent or (self.reachable and self.socket.server_has_left)):
            self.disconnect()
        if not self.socket and self.reachable:
            self._connect()
        if self.socket:
            self._receive()
            self._send()

    def _connect(self):
        self.socket, self.answered_at = self.history.web.connect(self), self.history.clock
        self.reconciler.reset_connection()

    def _receive(self):
        while self.reachable and self.socket.to_agent.waiting:
            message = protocol.decode(self.socket.to_agent.take())
            self.answered_at = self.history.clock
            assert not isinstance(message, Refusal), message
            if isinstance(message, Desired):
                self.reconciler.apply_desired(message)
                self._release(message.release)
            elif isinstance(message, Stored):
                self.reconciler.confirm_log_bytes(message.log_bytes)

    def _send(self):
        window_is_full = self.history.injects_faults and self.random.random() < 0.2
        while not window_is_full and (chunk := self.reconciler.take_chunk()):
            self.socket.to_server.put(chunk)
        report = Report(self.history.clock, self.reconciler.take_observations(), unsaved=self._take_unsaved())
        self.socket.to_server.put(protocol.encode(report))

    def _take_unsaved(self):
        return []

    def _release(self, allocations):
        assert not allocations, "an output that the worker never had is released"

    # The runner

    def start(self, assignment, want, hosts):
        process = Process(self, assignment, want, Observation(assignment.id, Phase.ASSIGNED))
        self.history.invariants.on_start(process)
        self.records[assignment.id] = process
        if self.history.injects_faults and self.random.random() < 0.03:
            self._end(process, Cause.LAUNCH_FAILED)
        elif self.random.random() < 0.8:  # Otherwise the job is still fetching its files.
            self._advance(process)

    def update_want(self, allocation, want, hosts):
        process = self.records[allocation]
        process.want = max(process.want, want)
        self._advance(process)

    def read_log(self, allocation, offset, size):
        return self.records[allocation].log[offset : offset + size]

    def forget(self, allocation):
        if self.random.random() < 0.8:  # Otherwise the agent dies before it has removed the files.
            with suppress(KeyError):
                del self.records[allocation]

    def _advance(self, process):
        clock, seen, assignment = self.history.clock, process.seen, process.assignment
        if not process.alive:
            return
        overdue = seen.started_at and clock > seen.started_at + (assignment.time_limit or math.inf)
        if not process.stop_cause and (overdue or process.want == Want.STOP):
            process.stop_cause = Cause.TIME_LIMIT if overdue else Cause.STOPPED
            process.dies_at = clock + self.random.choice([0, 0, 8]) * bool(seen.started_at)
        if seen.started_at:
            process.log += f"{assignment.id} at {clock:.1f}\n".encode()
        if process.stop_cause:
            if clock >= process.dies_at:
                self._end(process, process.stop_cause, self.random.choice([0, 143]))
        elif seen.phase == Phase.ASSIGNED:
            seen.phase, seen.started_at = Phase.SETUP, clock
            process.step_ends_at = clock + self.random.uniform(0, 5) * bool(assignment.setup)
        if process.alive and not process.stop_cause:
            self._work(process)
        self.report(process)

    def _work(self, process):
        clock, seen, assignment = self.history.clock, process.seen, process.assignment
        if seen.phase == Phase.SETUP and clock >= process.step_ends_at:
            seen.phase = Phase.READY
            if assignment.setup and self.random.random() < 0.05:
                self._end(process, Cause.EXITED, 1)
        if seen.phase == Phase.READY and process.want == Want.RUN:
            self._run(process)
            seconds = self.random.choice(self.run_seconds) * bool(process.task and self.history.injects_faults)
            process.step_ends_at = math.inf if assignment.run == SERVE else clock + seconds
        if seen.phase == Phase.RUNNING and clock >= process.step_ends_at:
            self._end(process, Cause.EXITED, self.random.choices([0, 1, 75], [14, 3, 1])[0])

    def _run(self, process):
        self.history.invariants.on_run(process)
        process.seen.phase = Phase.RUNNING

    def _end(self, process, cause, exit_code=None):
        seen = process.seen
        seen.in_setup = seen.phase < Phase.RUNNING
        seen.phase, seen.ended_at, seen.cause, seen.exit_code = Phase.ENDED, self.history.clock, cause, exit_code
        self.report(process)

    def report(self, process):
        if self.reconciler and process.assignment.id in self.records:
            self.reconciler.observe(replace(process.seen), len(process.log))
