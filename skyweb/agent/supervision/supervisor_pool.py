"""The agent's connections to its supervisors, and its pool of idle supervisors."""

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

from skyweb.agent.system import processes
from skyweb.agent.system.folder import SUPERVISOR_NAME_SIZE, Folder
from skyweb.agent.system.settings import WorkerSettings

log = logging.getLogger(__name__)

IDLE_SECONDS = 3  # How long an idle supervisor is kept for the next job.
MAX_UNANSWERED_CHECKS = 60  # A supervisor that is silent for more `check` calls in a row than this is killed.
SEND_TIMEOUT = 30

_START_FORK_SERVER = (
    "import sys; sys.path.append(sys.argv[1]); from skyweb.agent.supervision.fork_server import main; main()"
)


class SupervisorConnection:
    """A connection to one supervisor. Once it is closed, the supervisor exits as soon as it has no job."""

    def __init__(self, name: str, sock: socket.socket, reusable: bool) -> None:
        self.name, self.reusable = name, reusable
        self.on_notify: Callable[[], None] | None = None
        self.closed = False
        self.idle_since = 0.0
        self.pid = 0  # The supervisor's pid, known once it has written a record.
        self._unanswered = 0  # The number of `check` calls since the supervisor last sent anything.
        self._sock = sock
        sock.settimeout(SEND_TIMEOUT)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._read)

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # If the supervisor is dead, `_read` will notice.
            self._sock.sendall(json.dumps(message, default=vars).encode() + b"\n")

    def check(self, answers_pings: bool) -> None:
        """Resumes the supervisor if SIGSTOP has suspended it, so that its job's result is not lost.

        Kills the supervisor if a ping has gone unanswered for MAX_UNANSWERED_CHECKS calls.
        """
        if self.closed or not self.pid:
            return
        if processes.resume(self.pid):
            log.warning("Supervisor %s was suspended by a signal, and has been resumed.", self.pid)
        if answers_pings:
            self._unanswered += 1
            if self._unanswered == 1:
                self.send({"ping": True})
            elif self._unanswered > MAX_UNANSWERED_CHECKS:
                log.warning("Supervisor %s does not answer. Killing it.", self.pid)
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
        if self.on_notify:
            self.on_notify()


class SupervisorPool:
    def __init__(self, folder: Folder, settings: WorkerSettings) -> None:
        self._folder, self._settings = folder, settings
        self._idle: list[SupervisorConnection] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._fork_server = self._start_fork_server()

    def acquire(self) -> SupervisorConnection:
        """Returns an idle supervisor, or asks the fork server for a new one.

        Restarts the fork server if it has died.
        """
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
        """Connects to a supervisor that an earlier agent started. Returns None if it is dead."""
        sock = self._folder.connect(name)
        # The supervisor may run an older version of the code, so it gets no further job.
        return SupervisorConnection(name, sock, reusable=False) if sock else None

    def release(self, connection: SupervisorConnection) -> None:
        """Takes back a supervisor whose job has ended."""
        connection.on_notify = None
        if connection.closed or not connection.reusable:
            connection.close()
            (self._folder.supervisors / connection.name).unlink(missing_ok=True)
            return
        loop = asyncio.get_running_loop()
        connection.idle_since = loop.time()
        self._idle.append(connection)
        self._idle_timer = self._idle_timer or loop.call_later(IDLE_SECONDS, self._close_idle)

    def resume_fork_server(self) -> None:
        """Resumes the fork server if SIGSTOP has suspended it, since no new supervisor can start until then."""
        with contextlib.suppress(OSError, ValueError):
            processes.resume(int(self._fork_server.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT)))

    def close(self) -> None:
        self._fork_server.close()
        while self._idle:
            self._idle.pop().close()

    def _close_idle(self) -> None:
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[0].idle_since <= loop.time() - IDLE_SECONDS:
            self._idle.pop(0).close()
        due = self._idle[0].idle_since + IDLE_SECONDS if self._idle else None
        self._idle_timer = loop.call_at(due, self._close_idle) if due else None

    def _start_fork_server(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        errors = os.open(self._folder.supervisors_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        import_path = Path(__file__).parents[3]  # A folder, or the bundle.
        # A proxy or a library path that only a login sets is for jobs. Supervisors must reach the server as we do.
        own = {name: value for name, value in self._settings.environment.items() if name in os.environ}
        with theirs, open(errors, "wb") as error_log:
            started = subprocess.run(
                [sys.executable, "-IS", "-Xutf8", "-c", _START_FORK_SERVER, import_path, self._folder.path],
                stdin=theirs.fileno(),
                stdout=error_log,
                stderr=error_log,
                cwd="/",
                env={**own, "SKYWEB_WORKER_SETTINGS": json.dumps(self._settings, default=vars)},
                start_new_session=True,
            )
        if started.returncode:
            raise OSError(f"supervisors cannot start; see {self._folder.supervisors_log}")
        return ours
