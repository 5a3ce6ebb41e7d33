"""The web server's side of the agents' sockets: what the hub and the consumer keep in memory, around the real sync."""

from collections import deque
from dataclasses import dataclass, field

from jobs.agents import sync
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
class Connection:
    machine: Machine
    link: sync.Link
    to_server: Stream = field(default_factory=Stream)
    to_agent: Stream = field(default_factory=Stream)
    agent_has_left: bool = False
    server_has_left: bool = False


class Web:
    def __init__(self, history):
        self.history = history
        self.connections, self.news = [], {}
        self.down_until = 0
        self.listening_since = None
        self.last_heard = {}  # By machine, as far as the database has been told.

    @property
    def up(self):
        return self.history.clock >= self.down_until

    def crash(self, seconds):
        for connection in self.connections:
            connection.server_has_left = True
        self.connections, self.news, self.listening_since = [], {}, None
        self.down_until = max(self.down_until, self.history.clock + seconds)

    def dial(self, machine):
        if not self.up:
            return None
        self.connections.append(Connection(machine, sync.greet([machine.hello], self.history.now)[0][0]))
        self.last_heard[machine] = self.history.clock
        return self.connections[-1]

    def hang_up(self, connection):
        connection.server_has_left = True
        self.connections.remove(connection)
        self._news_of(connection).closed = True

    def receive(self):
        for connection in [one for one in self.connections if one.machine.reachable]:
            # What an abandoned connection had in flight may arrive late, even after its successor has spoken.
            if connection.agent_has_left and self.history.stormy and self.history.random.random() < 0.5:
                continue
            while connection.to_server.waiting:
                self._take(connection, connection.to_server.take())
            if connection.agent_has_left:
                self.hang_up(connection)

    def record(self):
        if not self.up:
            return
        news, self.news = self.news, {}
        if news:
            sync.record({link: said for link, (_, said) in news.items()}, self.history.now)
        for link, (machine, said) in news.items():
            if machine.connection and machine.connection.link is link:
                self.last_heard[machine] = max(self.last_heard[machine], said.heard_at.timestamp())
        sync.beat(self.history.now, fresh=self.listening_since is None)
        self.listening_since = self.listening_since or self.history.clock
        for machine, heard in self.last_heard.items():
            self.history.promises.silent(machine, self.history.clock - max(heard, self.listening_since))

    def update(self):
        by_link = {connection.link: connection for connection in self.connections}
        for link, message in sync.updates(by_link) if by_link else ():
            if message:
                by_link[link].to_agent.put(protocol.encode(message))
            if not isinstance(message, Desired):
                self.hang_up(by_link[link])

    def _take(self, connection, message):
        link, now = connection.link, self.history.now
        if isinstance(message, str):
            link.heard_at = now
            self._news_of(connection).add(protocol.decode(message), now)
            connection.to_agent.put(protocol.encode(Stored()))
            return
        allocation, offset, data = message
        if allocation in link.allocations:
            log_files.write(allocation, offset, data)
        connection.to_agent.put(protocol.encode(Stored(len(data))))

    def _news_of(self, connection):
        return self.news.setdefault(connection.link, (connection.machine, sync.News(connection.link.heard_at)))[1]
