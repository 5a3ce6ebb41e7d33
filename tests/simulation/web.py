"""Stands in for the hub and the consumer, around the real code that admits agents and records their reports."""

from collections import deque
from dataclasses import dataclass, field

from jobs.agents.admission import admit_agents
from jobs.agents.connection import AgentConnection
from jobs.agents.desired_state import pending_messages
from jobs.agents.listening import record_listening
from jobs.agents.reports import PendingReports, record_reports
from jobs.logs import files as log_files
from skyweb import protocol
from skyweb.protocol import Desired, Stored
from tests.simulation.machines import Machine


@dataclass
class Stream:
    """One direction of a connection. Like TCP, it loses a message only together with all later ones."""

    waiting: deque = field(default_factory=deque)
    delivered: list = field(default_factory=list)

    def put(self, message):
        self.waiting.append(message)

    def take(self):
        self.delivered.append(self.waiting.popleft())
        return self.delivered[-1]


@dataclass
class Socket:
    machine: Machine
    connection: AgentConnection
    to_server: Stream = field(default_factory=Stream)
    to_agent: Stream = field(default_factory=Stream)
    agent_has_left: bool = False
    server_has_left: bool = False


class Web:
    def __init__(self, history):
        self.history = history
        self.sockets, self.pending = [], {}
        self.down_until = 0
        self.listening_since = None
        self.last_heard = {}  # By machine: the time of the last report that reached the database.

    @property
    def up(self):
        return self.history.clock >= self.down_until

    def crash(self, seconds):
        for socket in self.sockets:
            socket.server_has_left = True
        self.sockets, self.pending, self.listening_since = [], {}, None
        self.down_until = max(self.down_until, self.history.clock + seconds)

    def connect(self, machine):
        if not self.up:
            return None
        self.sockets.append(Socket(machine, admit_agents([machine.hello], self.history.now)[0][0]))
        self.last_heard[machine] = self.history.clock
        return self.sockets[-1]

    def disconnect(self, socket):
        socket.server_has_left = True
        self.sockets.remove(socket)
        self._pending_of(socket).closed = True

    def receive(self):
        for socket in [one for one in self.sockets if one.machine.reachable]:
            # Messages on an abandoned socket may arrive late, even after messages on the agent's new socket.
            if socket.agent_has_left and self.history.injects_faults and self.history.random.random() < 0.5:
                continue
            while socket.to_server.waiting:
                self._take(socket, socket.to_server.take())
            if socket.agent_has_left:
                self.disconnect(socket)

    def record(self):
        if not self.up:
            return
        pending, self.pending = self.pending, {}
        if pending:
            record_reports({connection: reports for connection, (_, reports) in pending.items()}, self.history.now)
        for connection, (machine, reports) in pending.items():
            if machine.socket and machine.socket.connection is connection:
                self.last_heard[machine] = max(self.last_heard[machine], reports.heard_at.timestamp())
        record_listening(self.history.now, fresh=self.listening_since is None)
        self.listening_since = self.listening_since or self.history.clock
        for machine, heard in self.last_heard.items():
            self.history.invariants.on_silence(machine, self.history.clock - max(heard, self.listening_since))

    def update(self):
        by_connection = {socket.connection: socket for socket in self.sockets}
        for connection, message in pending_messages(by_connection) if by_connection else ():
            if message:
                by_connection[connection].to_agent.put(protocol.encode(message))
            if not isinstance(message, Desired):
                self.disconnect(by_connection[connection])

    def _take(self, socket, message):
        connection, now = socket.connection, self.history.now
        if isinstance(message, str):
            connection.heard_at = now
            self._pending_of(socket).add(report := protocol.decode(message), now)
            connection.unsaved |= {one.id for one in report.unsaved}
            socket.to_agent.put(protocol.encode(Stored()))
            return
        allocation, offset, data = message
        if allocation in connection.allocations:
            log_files.write(allocation, offset, data)
        socket.to_agent.put(protocol.encode(Stored(len(data))))

    def _pending_of(self, socket):
        empty = PendingReports(socket.connection.heard_at)
        return self.pending.setdefault(socket.connection, (socket.machine, empty))[1]
