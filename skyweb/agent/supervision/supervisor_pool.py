"""The agent's end of its supervisors: getting one, talking to it, and letting it go."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import processes
from skyweb.agent.system.folder import SUPERVISOR_NAME_SIZE, Folder

log = logging.getLogger(__name__)

IDLE_SECONDS = 3
HUNG_AFTER = 60  # Checks in a row that a supervisor leaves unanswered.
SEND_TIMEOUT = 30

_START_FORK_SERVER = (
    "import sys; sys.path.append(sys.argv[1]); from skyweb.agent.supervision.fork_server import main; main()"
)


class SupervisorConnection:
    """A connection to one supervisor. Closing it lets the supervisor leave once it has no job."""

    def __init__(self, name: str, sock: socket.socket, reusable: bool) -> None:
        self.name, self.reusable = name, reusable
        self.on_nudge: Callable[[], None] | None = None
        self.closed = False
        self.idle_since = 0.0
        self.pid = 0  # Known once it has written a record.
        self._unanswered = 0  # Checks since it last said anything.
        self._sock = sock
        sock.settimeout(SEND_TIMEOUT)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._read)

    def send(self, order: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # If it is dead, `_read` is about to find out.
            self._sock.sendall(json.dumps(order, default=vars).encode() + b"\n")

    def check(self, answers_pings: bool) -> None:
        """A supervisor that has been stopped goes on, and says how its job really ended. One that hangs is killed."""
        if self.closed or not self.pid:
            return
        if processes.resume(self.pid):
            log.warning("Supervisor %s had been stopped, and now goes on.", self.pid)
        if answers_pings:
            self._unanswered += 1
            if self._unanswered == 1:
                self.send({"ping": True})
            elif self._unanswered > HUNG_AFTER:
                log.warning("Supervisor %s does not answer, and is killed.", self.pid)
                processes.send(self.pid, signal.SIGKILL)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().remove_reader(self._sock.fileno())
            self._sock.close()

    def _read(self) -> None:
        try:
            alive = os.read(self._sock.fileno(), 4096)
        except ConnectionError:
            alive = b""
        self._unanswered = 0
        if not alive:
            self.close()
        if self.on_nudge:
            self.on_nudge()


class SupervisorPool:
    def __init__(self, folder: Folder, settings: WorkerSettings) -> None:
        self._folder, self._settings = folder, settings
        self._idle: list[SupervisorConnection] = []
        self._dismissal: asyncio.TimerHandle | None = None
        self._fork_server = self._start_fork_server()

    def acquire(self) -> SupervisorConnection:
        while self._idle:
            if not (connection := self._idle.pop()).closed:
                return connection
        name = os.urandom(SUPERVISOR_NAME_SIZE // 2).hex()
        with self._folder.listen(name) as listener:
            sock = self._folder.connect(name)
            assert sock
            try:
                socket.send_fds(self._fork_server, [name.encode()], [listener.fileno()])
            except ConnectionError:
                self._fork_server.close()
                self._fork_server = self._start_fork_server()
                socket.send_fds(self._fork_server, [name.encode()], [listener.fileno()])
        return SupervisorConnection(name, sock, reusable=True)

    def adopt(self, name: str) -> SupervisorConnection | None:
        sock = self._folder.connect(name)
        return SupervisorConnection(name, sock, reusable=False) if sock else None  # It may be of an older version.

    def release(self, connection: SupervisorConnection) -> None:
        connection.on_nudge = None
        if connection.closed or not connection.reusable:
            connection.close()
            (self._folder.supervisors / connection.name).unlink(missing_ok=True)
            return
        loop = asyncio.get_running_loop()
        connection.idle_since = loop.time()
        self._idle.append(connection)
        self._dismissal = self._dismissal or loop.call_later(IDLE_SECONDS, self._dismiss)

    def resume_fork_server(self) -> None:
        """If it has been stopped, the supervisors that were asked of it do not come."""
        with contextlib.suppress(OSError, ValueError):
            processes.resume(int(self._fork_server.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT)))

    def close(self) -> None:
        self._fork_server.close()
        while self._idle:
            self._idle.pop().close()

    def _dismiss(self) -> None:
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[0].idle_since <= loop.time() - IDLE_SECONDS:
            self._idle.pop(0).close()
        due = self._idle[0].idle_since + IDLE_SECONDS if self._idle else None
        self._dismissal = loop.call_at(due, self._dismiss) if due else None

    def _start_fork_server(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        errors = os.open(self._folder.supervisors_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        code = Path(__file__).parents[3]  # A folder, or the bundle.
        with theirs, open(errors, "wb") as error_log:
            started = subprocess.run(
                [sys.executable, "-IS", "-Xutf8", "-c", _START_FORK_SERVER, code, self._folder.path],
                stdin=theirs.fileno(),
                stdout=error_log,
                stderr=error_log,
                cwd="/",
                env={**self._settings.environment, "SKYWEB_WORKER_SETTINGS": json.dumps(self._settings, default=vars)},
                start_new_session=True,
            )
        if started.returncode:
            raise OSError(f"supervisors cannot start; see {self._folder.supervisors_log}")
        return ours
