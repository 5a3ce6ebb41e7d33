"""The supervisor's handle on a sandbox."""

import contextlib
import os
import socket
import time
from collections.abc import Sequence

from skyweb.agent.sandbox import init, messages, namespaces, policy
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.sandbox.messages import Script, Status
from skyweb.agent.sandbox.network.handle import Network
from skyweb.agent.system import processes
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment

# Seconds after which a sandbox takes no further job, because it has a copy of some of the machine's folders and files.
MAX_AGE = 10


class Sandbox:
    """Making namespaces costs more than a short job does, so a sandbox is kept for its user's next job."""

    def __init__(
        self,
        settings: WorkerSettings,
        assignment: Assignment,
        binds: Sequence[Bind],
        network: Network | None,
        has_layer: bool = False,
    ) -> None:
        self.is_free = False
        self._key, self._created_at = None if network else _key(assignment), time.monotonic()
        self.socket, theirs = socket.socketpair()
        root = os.open("/", getattr(os, "O_PATH", os.O_RDONLY))  # macOS has no O_PATH.

        def serve() -> None:
            init.Init(theirs, root, settings, assignment, binds, has_layer).serve()

        try:
            if settings.sandbox.mounts:
                self.pid = namespaces.fork(serve, settings.sandbox.pids, network)
            else:
                self.pid = processes.fork(serve)
        finally:
            theirs.close()
            os.close(root)

    def can_take(self, assignment: Assignment) -> bool:
        return self.is_free and self._key == _key(assignment) and time.monotonic() < self._created_at + MAX_AGE

    def start(self, script: Script, descriptors: Sequence[int]) -> None:
        self.is_free = False
        with contextlib.suppress(ConnectionError):  # The supervisor will reap the init process, and learn of it so.
            messages.send(self.socket, script, descriptors)

    def read(self) -> Status | None:
        """Call it when `socket` is readable. If the init process is gone, it closes the sandbox and returns None."""
        try:
            status = Status(*messages.receive(self.socket)[0])
        except EOFError:
            self.close()
            return None
        self.is_free = status.is_free
        return status

    @property
    def is_closed(self) -> bool:
        return self.socket.fileno() < 0

    def close(self) -> None:
        """Makes the init process exit, and kill whatever is left in the sandbox."""
        self.is_free = False
        self.socket.close()


def _key(assignment: Assignment) -> tuple[object, ...]:
    return assignment.owner, *policy.inputs_of(assignment)
