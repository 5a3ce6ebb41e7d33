"""The web server's side of the agents' sockets: what the hub and the consumer keep in memory, around the real sync."""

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
    """One direction of a connection. It keeps order, so a message is lost only with all that follow it."""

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
        self.sockets, self.news = [], {}
        self.down_until = 0
        self.listening_since = None
        self.last_heard = {}  # By machine, as far as the database has been told.

    @property
    def up(self):
        return self.history.clock >= self.down_until

    def crash(self, seconds):
        for socket in self.sockets:
            socket.server_has_left = True
        self.sockets, self.news, self.listening_since = [], {}, None
        self.down_until = max(self.down_until, self.history.clock + seconds)

    def dial(self, machine):
        if not self.up:
            return None
        self.sockets.append(Socket(machine, admit_agents([machine.hello], self.history.now)[0][0]))
        self.last_heard[machine] = self.history.clock
        return self.sockets[-1]

    def hang_up(self, socket):
        socket.server_has_left = True
        self.sockets.remove(socket)
        self._news_of(socket).closed = True

    def receive(self):
        for socket in [one for one in self.sockets if one.machine.reachable]:
            # What an abandoned socket had in flight may arrive late, even after its successor has spoken.
            if socket.agent_has_left and self.history.stormy and self.history.random.random() < 0.5:
                continue
            while socket.to_server.waiting:
                self._take(socket, socket.to_server.take())
            if socket.agent_has_left:
                self.hang_up(socket)

    def record(self):
        if not self.up:
            return
        news, self.news = self.news, {}
        if news:
            record_reports({connection: said for connection, (_, said) in news.items()}, self.history.now)
        for connection, (machine, said) in news.items():
            if machine.socket and machine.socket.connection is connection:
                self.last_heard[machine] = max(self.last_heard[machine], said.heard_at.timestamp())
        record_listening(self.history.now, fresh=self.listening_since is None)
        self.listening_since = self.listening_since or self.history.clock
        for machine, heard in self.last_heard.items():
            self.history.promises.silent(machine, self.history.clock - max(heard, self.listening_since))

    def update(self):
        by_connection = {socket.connection: socket for socket in self.sockets}
        for connection, message in pending_messages(by_connection) if by_connection else ():
            if message:
                by_connection[connection].to_agent.put(protocol.encode(message))
            if not isinstance(message, Desired):
                self.hang_up(by_connection[connection])

    def _take(self, socket, message):
        connection, now = socket.connection, self.history.now
        if isinstance(message, str):
            connection.heard_at = now
            self._news_of(socket).add(protocol.decode(message), now)
            socket.to_agent.put(protocol.encode(Stored()))
            return
        allocation, offset, data = message
        if allocation in connection.allocations:
            log_files.write(allocation, offset, data)
        socket.to_agent.put(protocol.encode(Stored(len(data))))

    def _news_of(self, socket):
        return self.news.setdefault(socket.connection, (socket.machine, PendingReports(socket.connection.heard_at)))[1]
