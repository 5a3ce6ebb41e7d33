"""The supervisor: a process that runs one allocation at a time, and outlives the agent.

The agent connects to the supervisor's socket and sends lines of JSON. A supervisor can outlive an update of the agent,
so later versions must keep this format:

    {"id": 7, "want": 2, "hosts": {}}     what the server wants; with "assignment" as well, start the job
                                          ("waited" is then the seconds for which the agent has had it)
                                          with "kill": [CAUSE, DETAIL], end the job with no grace period
    {"quit": true}                        end the job as lost, and exit
    {"ping": true}                        send a notification; only for a record that has `answers_pings`

The supervisor sends back notifications: single bytes, which mean that the allocation's record or log may have changed.
"""

import contextlib
import json
import select
import socket
import time
from pathlib import Path
from typing import Any

from skyweb.agent.runtime.resources import SupervisorResources
from skyweb.agent.supervision.ending import Trigger
from skyweb.agent.supervision.execution import Execution
from skyweb.agent.supervision.states import State
from skyweb.agent.system.folder import Folder
from skyweb.agent.system.settings import WorkerSettings
from skyweb.agent.system.signals import SHUTDOWN_SIGNALS, Signals
from skyweb.protocol import Assignment, Cause, Want, build

# Seconds before the supervisor notifies the agent of a change. The delay batches log output, and lets a very short job
# report only its end.
NOTIFY_DELAY = 0.02
FOLDER_CHECK_INTERVAL = 5  # Seconds between checks that the worker folder still exists, while no agent is connected.


class Supervisor:
    def __init__(self, settings: WorkerSettings, name: str, listener: socket.socket) -> None:
        self._settings, self._name, self._listener = settings, name, listener
        self._folder = Folder(Path(settings.folder))
        self._signals = Signals(*SHUTDOWN_SIGNALS)
        self._resources = SupervisorResources(settings)
        self._agent: socket.socket | None = listener.accept()[0]
        self._unread = bytearray()
        self._job: Execution | None = None
        self._notify_at: float | None = None
        self._is_exiting = False

    def serve(self) -> None:
        """Runs jobs. Returns when it has no job, and either the agent has disconnected or it was told to exit."""
        while self._job or (self._agent and not self._is_exiting):
            ready = self._wait()
            if self._job:
                self._advance(self._job, ready)
        (self._folder.supervisors / self._name).unlink(missing_ok=True)
        if self._agent:
            self._agent.close()  # Before the slow part, so that the agent sends no job here.
        self._resources.close()

    def _wait(self) -> list[int]:
        """Sleeps until an event or deadline, handles signals, output and messages, and returns what is readable."""
        job, sock = self._job, self._agent or self._listener
        sources = [self._signals.descriptor, sock.fileno(), *([job.output, *job.descriptors] if job else [])]
        now = time.monotonic()
        deadlines = [self._notify_at, job and job.deadline(), None if self._agent else now + FOLDER_CHECK_INTERVAL]
        timeout = min((min(max(0, deadline - now), 3600) for deadline in deadlines if deadline), default=None)
        ready = select.select(sources, [], [], timeout)[0]
        if self._signals.descriptor in ready and SHUTDOWN_SIGNALS.intersection(self._signals.take()):
            self._begin_exit("its machine is shutting down, or its supervisor was told to end", Trigger.SHUTDOWN_SIGNAL)
        if job and job.output in ready:
            job.read_output()
        if sock.fileno() in ready:
            self._read_agent()
        elif job and not self._agent and job.record.is_deleted():
            self._begin_exit("the agent's folder was deleted")
        return ready

    def _read_agent(self) -> None:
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
                self._handle_message(json.loads(line))

    def _handle_message(self, message: dict[str, Any]) -> None:
        if message.get("quit"):
            self._begin_exit("the worker was stopped")
            return
        if message.get("ping"):
            self._resources.resume_sandbox()
            if self._job:
                self._job.has_update = True
            return
        if fields := message.get("assignment"):
            assignment = build(Assignment, fields)
            self._job = Execution(self._settings, self._folder, assignment, self._name, self._resources)
            self._job.timer.startup.download = message.get("waited", 0)
        if self._job and self._job.id == message["id"]:
            if kill := message.get("kill"):
                self._job.kill(Cause(kill[0]), kill[1])
            self._job.update_want(Want(message["want"]), message["hosts"])

    def _begin_exit(self, detail: str, trigger: Trigger = Trigger.WORKER_STOPPED) -> None:
        self._is_exiting = True
        if self._job:
            self._job.abandon(detail, trigger)

    def _advance(self, job: Execution, ready: list[int]) -> None:
        job.advance(ready)
        now = time.monotonic()
        if job.state == State.ENDED:
            # An exiting supervisor notifies by closing its socket. Otherwise the agent would keep it for the next job.
            self._job, self._notify_at = None, None if self._is_exiting else now
            if self._is_exiting or not self._agent:
                job.record.sync()
        elif job.has_update and not self._notify_at:
            self._notify_at = now + NOTIFY_DELAY
        if self._notify_at and self._notify_at <= now:
            self._notify_at, job.has_update = None, False
            if self._agent:
                with contextlib.suppress(OSError):  # The agent has unread notifications already, or is gone.
                    self._agent.send(b"!", socket.MSG_DONTWAIT)
