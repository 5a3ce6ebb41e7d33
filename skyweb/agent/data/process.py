"""The data process, which fetches a job's code, data and image, watches its mounts, and cleans up after it.

The supervisor must never block, so it forks a data process for this work. The data process is not signalled along with
the job's processes, since it must still upload their cached writes. Commands are single bytes, and replies are lines
of JSON.
"""

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from skyweb.agent.data.job_data import JobData
from skyweb.agent.runtime.base import Completed, Event, Failed, RuntimeContext
from skyweb.agent.runtime.environments import reuse
from skyweb.agent.runtime.pool.layers import PoolLayers
from skyweb.agent.runtime.stopper import HELPER_EXIT_TIMEOUT
from skyweb.agent.runtime.sudo import preparation
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system import processes
from skyweb.protocol import Cause

STOP_CHECK_INTERVAL = 0.2
_SAVE_IMAGE, _EXIT = b"i", b"l"


class DataProcess:
    """The supervisor's handle on the data process. Like a runtime, it starts work and reports results from `poll`."""

    def __init__(self, context: RuntimeContext, layers: PoolLayers) -> None:
        self.pid: int | None = None  # Set while the process exists.
        self.binds: list[Bind] = []  # This and the next two are known once the fetch has completed.
        self.image_id = ""
        self.environments = reuse.Decision()
        self._context, self._layers = context, layers
        self._socket: socket.socket | None = None
        self._unread = b""
        self._grace: float | None = None  # Seconds that the data process may take to flush, or None for no limit.
        self._stopped_at: float | None = None
        self._terminated_at: float | None = None

    @property
    def is_needed(self) -> bool:
        assignment = self._context.assignment
        has_data = assignment.mounts or assignment.git or assignment.buckets or assignment.volumes
        has_pool_work = assignment.pool_mounts or self._layers.needs_data_process
        has_packages = reuse.may_apply(self._context.home) or preparation.needs_data_process(self._context.home)
        return bool(has_data or assignment.secret_files or assignment.image or has_pool_work or has_packages)

    def start(self) -> None:
        """`poll` reports `Completed` once all is fetched."""
        settings, assignment, home = self._context.settings, self._context.assignment, self._context.home
        output = self._context.output
        ours, theirs = socket.socketpair()
        self.pid = processes.fork(lambda: _serve(JobData(settings, assignment, home, self._layers), theirs, output))
        theirs.close()
        ours.setblocking(False)
        self._socket = ours

    @property
    def has_image_to_save(self) -> bool:
        """Whether this is a pool's setup in a container, which must be saved as the image for the pool's jobs."""
        return self._context.home.in_container and self._context.assignment.prepares_home

    def save_image(self) -> None:
        """Saves the container as the pool's image. `poll` then reports `Completed`."""
        self._send(_SAVE_IMAGE)

    @property
    def descriptors(self) -> list[int]:
        return [self._socket.fileno()] if self._socket else []

    @property
    def next_poll_at(self) -> float | None:
        return time.monotonic() + STOP_CHECK_INTERVAL if self._stopped_at and self.pid else None

    def poll(self, exit_codes: Mapping[int, int], job_has_started: bool) -> list[Event]:
        """Returns `Completed` and `Failed` events. A `Failed` with no detail means a SIGTERM that lost no data."""
        if not (self._socket and self.pid):
            return []
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        events = [self._handle_reply(json.loads(line)) for line in lines]
        if self.pid in exit_codes:
            processes.send(-self.pid, signal.SIGKILL)  # Its process group may still hold rclone or git.
            if exit_codes[self.pid]:
                cause = Cause.VANISHED if job_has_started else Cause.LAUNCH_FAILED
                events.append(Failed(cause, "the process that handles its files and mounts was killed"))
            self._socket.close()
            self._socket = self.pid = None
        return events

    def limit_grace(self, grace: float) -> None:
        """Limits the flush that follows `stop` to `grace` seconds. By default it may take as long as it needs."""
        self._grace = grace if self._grace is None else min(grace, self._grace)

    def stop(self, at_once: bool) -> None:
        """Asks the process to flush and exit, and later sends SIGTERM and SIGKILL. Call it until `pid` is None."""
        assert self.pid
        now, grace = time.monotonic(), 0 if at_once else self._grace
        if not self._stopped_at:
            self._stopped_at = now
            self._send(_EXIT)
        if self._terminated_at:
            if now >= self._terminated_at + HELPER_EXIT_TIMEOUT:
                processes.send(self.pid, signal.SIGKILL)
        elif grace is not None and now >= self._stopped_at + grace:
            self._terminated_at = now
            processes.send(self.pid, signal.SIGTERM)

    def _send(self, command: bytes) -> None:
        assert self._socket
        with contextlib.suppress(OSError):
            self._socket.send(command)

    def _handle_reply(self, reply: dict[str, Any]) -> Event:
        if "cause" in reply:
            return Failed(Cause(reply["cause"]), reply["detail"])
        if "binds" in reply:
            self.binds, self.image_id = [Bind(*bind) for bind in reply["binds"]], reply["image"]
            self.environments, self._context.home.workdir_layer = (
                reuse.Decision(**reply["environments"]),
                reply["layer"],
            )
        return Completed()


def _serve(data: JobData, sock: socket.socket, output: int) -> NoReturn:
    """The main function of the data process."""

    def reply(**fields: Any) -> None:
        sock.sendall(json.dumps(fields).encode() + b"\n")

    def interrupt(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    fetched = False
    try:
        os.setsid()
        os.dup2(output, 1)
        processes.close_inherited(sock.fileno())
        signal.signal(signal.SIGTERM, interrupt)
        with data.cleanup:
            reply(**data.fetch())
            fetched = True
            while data.must_stay:
                while not select.select([sock], [], [], 1 if data.mounted else None)[0]:
                    data.check()
                if sock.recv(1) != _SAVE_IMAGE:
                    break
                data.save_image()
                reply()
            data.flush()
    except BaseException as error:
        reply(cause=Cause.UNSAVED if fetched else data.cause_of(error), detail=str(error) or data.unsent_message)
    finally:
        os._exit(0)
