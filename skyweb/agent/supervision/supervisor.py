"""A process that runs one job at a time, and outlives the agent.

The agent connects to its socket and sends lines of JSON, which a later version of the agent must still send:

    {"id": 7, "want": 2, "hosts": {}}     with "assignment" as well to start it
                                          with "kill": [CAUSE, DETAIL] to end it with no grace period
    {"quit": true}                        stop the job soon, as lost
    {"ping": true}                        answer; only if its record says that it can

Back go single bytes, which only say that the allocation's record or log may have changed.
"""

import contextlib
import json
import os
import select
import signal
import socket
import time
from pathlib import Path
from typing import Any

from skyweb.agent.runtime.resources import SupervisorResources
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.supervision.ending import Trigger
from skyweb.agent.supervision.execution import Execution, State
from skyweb.agent.system.folder import Folder
from skyweb.protocol import Assignment, Cause, Want, build

NUDGE_DELAY = 0.02  # Gathers lines of output, and spares the server every phase but the last of a very short job.
ORPHAN_CHECK = 5
SHUTDOWN_SIGNALS = {signal.SIGTERM, signal.SIGHUP}  # systemd sends both to a login session.


class Signals:
    """Turns signals into something to wait for beside other descriptors."""

    def __init__(self) -> None:
        self.descriptor, self._writer = os.pipe()
        for end in (self.descriptor, self._writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *SHUTDOWN_SIGNALS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def take(self) -> bytes:
        try:
            return os.read(self.descriptor, 4096)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        os.close(self.descriptor)
        os.close(self._writer)


class Supervisor:
    def __init__(self, settings: WorkerSettings, name: str, listener: socket.socket) -> None:
        self._settings, self._name, self._listener = settings, name, listener
        self._folder = Folder(Path(settings.folder))
        self._signals = Signals()
        self._resources = SupervisorResources(settings)
        self._agent: socket.socket | None = listener.accept()[0]
        self._unread = bytearray()
        self._job: Execution | None = None
        self._nudge_at: float | None = None
        self._leaving = False

    def serve(self) -> None:
        while self._job or (self._agent and not self._leaving):
            self._wait()
            if self._job:
                self._advance(self._job)
        (self._folder.supervisors / self._name).unlink(missing_ok=True)
        self._resources.close()

    def _wait(self) -> None:
        job, line = self._job, self._agent or self._listener
        sources = [self._signals.descriptor, line.fileno(), *([job.output, *job.descriptors] if job else [])]
        now = time.monotonic()
        deadlines = [self._nudge_at, job and job.deadline(), None if self._agent else now + ORPHAN_CHECK]
        timeout = min((min(max(0, deadline - now), 3600) for deadline in deadlines if deadline), default=None)
        ready = select.select(sources, [], [], timeout)[0]
        if self._signals.descriptor in ready and SHUTDOWN_SIGNALS.intersection(self._signals.take()):
            self._leave("its machine is shutting down, or its supervisor was told to end", Trigger.SHUTDOWN_SIGNAL)
        if job and job.output in ready:
            job.read_output()
        if line.fileno() in ready:
            self._listen()
        elif job and not self._agent and job.record.is_deleted():
            self._leave("the agent's folder was deleted")

    def _listen(self) -> None:
        if not self._agent:
            self._agent = self._listener.accept()[0]
            return
        try:
            data = self._agent.recv(1 << 16)
        except ConnectionError:
            data = b""
        self._unread += data
        if not data:
            self._agent.close()
            self._agent, self._unread = None, bytearray()
        elif b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._obey(json.loads(line))

    def _obey(self, order: dict[str, Any]) -> None:
        if order.get("quit"):
            self._leave("the worker was stopped")
            return
        if order.get("ping"):
            if self._job:
                self._job.has_update = True
            return
        if fields := order.get("assignment"):
            assignment = build(Assignment, fields)
            self._job = Execution(self._settings, self._folder, assignment, self._name, self._resources)
        if self._job and self._job.id == order["id"]:
            if kill := order.get("kill"):
                self._job.kill(Cause(kill[0]), kill[1])
            self._job.update_want(Want(order["want"]), order["hosts"])

    def _leave(self, detail: str, trigger: Trigger = Trigger.WORKER_STOPPED) -> None:
        self._leaving = True
        if self._job:
            self._job.abandon(detail, trigger)

    def _advance(self, job: Execution) -> None:
        job.advance()
        now = time.monotonic()
        if job.state == State.ENDED:
            self._job, self._nudge_at = None, now
            if self._leaving or not self._agent:
                job.record.sync()
        elif job.has_update and not self._nudge_at:
            self._nudge_at = now + NUDGE_DELAY
        if self._nudge_at and self._nudge_at <= now:
            self._nudge_at, job.has_update = None, False
            if self._agent:
                with contextlib.suppress(OSError):  # It has nudges unread, or is gone.
                    self._agent.send(b"!", socket.MSG_DONTWAIT)
