"""A sandbox's init process, which confines itself and then starts its supervisor's scripts and reaps their processes.

It is a fork of the supervisor, and stays in the supervisor's process group, which tells it from the job's processes.
Where there is a PID namespace it is process 1, so the kernel kills the job when it exits. It exits when its socket to
the supervisor closes.
"""

import contextlib
import errno
import gc
import os
import select
import signal
import socket
import time
from collections.abc import Sequence

from skyweb.agent.sandbox import landlock, messages, namespaces, policy
from skyweb.agent.sandbox.confinement import Confinement
from skyweb.agent.sandbox.layout import Bind, Layout
from skyweb.agent.sandbox.messages import Script, Status
from skyweb.agent.system import cgroups, linux, processes
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.settings import INIT_NAME, WorkerSettings
from skyweb.agent.system.signals import SHUTDOWN_SIGNALS, Signals
from skyweb.protocol import Assignment

# A script that ends sooner than this many seconds after its start is not checked for a SIGTERM handler.
MIN_HANDLER_CHECK_INTERVAL = 0.02
_SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]


class Init:
    """`assignment` is the first job's. Later jobs have the same policy, and one with `binds` or a layer is the last.

    `root` is a descriptor of `/` among the machine's own mounts.
    """

    def __init__(
        self,
        sock: socket.socket,
        root: int,
        settings: WorkerSettings,
        assignment: Assignment,
        binds: Sequence[Bind],
        has_layer: bool,
    ) -> None:
        gc.disable()  # A collected object of the supervisor could close a descriptor whose number is in use again.
        processes.close_inherited(sock.fileno(), root)
        for number in (*SHUTDOWN_SIGNALS, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        if os.getpid() == 1:  # Otherwise the job's `pgrep python` would always find this process.
            linux.set_name(INIT_NAME)
        self._socket, self._settings, self._assignment, self._binds = sock, settings, assignment, binds
        self._root, self._signals, self._oom_score = root, Signals(), processes.OomScore()
        self._has_layer = has_layer
        self._is_subreaper = processes.become_subreaper()
        # It is made for the first script, so that a failure is reported as that script's.
        self._confinement: Confinement | None = None
        self._has_processes = self._is_last = False
        self._script, self._started_at = 0, 0.0  # The running script's pid.

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready = select.select([self._socket.fileno(), self._signals.descriptor], [], [])[0]
                if self._signals.descriptor in ready:
                    self._signals.take()
                    self._reap()
                if self._socket.fileno() in ready:
                    fields, descriptors = messages.receive(self._socket)
                    self._start(Script(*fields), descriptors)
        if self._has_processes and os.getpid() != 1:
            processes.signal_descendants(signal.SIGKILL)

    def _start(self, script: Script, descriptors: list[int]) -> None:
        try:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            if not self._confinement:
                self._confinement = Confinement(
                    self._settings, self._assignment, self._binds, self._root, self._has_layer
                )
            if not self._confinement.has_job:
                self._confinement.admit(Layout(*script.layout))
            self._spawn(script, self._confinement.domain, output=descriptors[0], cgroup=descriptors[1:])
        except Unavailable as error:
            messages.send(self._socket, Status(has_processes=self._has_processes, error=str(error), is_bad_bind=True))
        except (OSError, ValueError) as error:
            number = (error.errno or 0) if isinstance(error, OSError) else errno.E2BIG
            status = Status(has_processes=self._has_processes, error=namespaces.describe(error), errno=number)
            messages.send(self._socket, status)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _spawn(self, script: Script, domain: landlock.Domain | None, output: int, cgroup: Sequence[int]) -> None:
        # An interactive shell complains that it has no terminal, so its stderr starts as /dev/null, like its stdin.
        # Its first command then redirects stderr to the log.
        actions = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, 0 if script.is_interactive else 1, 2)]
        command, user = script.command, self._settings.user
        is_root_in_pod = self._settings.image and not user.uid and policy.owns_machine(self._settings, self._assignment)
        # In a pod, these commands fetch apt's lists, which images leave out.
        if self._has_layer or (is_root_in_pod and "apt" in self._assignment.setup + self._assignment.run):
            script.environment["PATH"] = f"{self._settings.tools}/bin/root/first:{script.environment.get('PATH', '')}"

        def spawn() -> int:
            # Start a process group, not a session: `posix_spawn` lacks `setsid` in conda's Pythons. A group is enough,
            # since the supervisor has no terminal.
            return os.posix_spawn(
                command[0], command, script.environment, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS
            )

        def spawn_in_cgroup() -> int:
            with cgroups.entered(cgroup):  # In cgroup v1, this moves only the calling thread.
                return spawn()

        os.chdir("/")
        with cgroups.entered(() if domain else cgroup), self._oom_score.raised(script.oom_score), user.impersonate():
            self._script = domain.call(spawn_in_cgroup, script.is_last) if domain else spawn()
        self._started_at, self._is_last, self._has_processes = time.monotonic(), script.is_last, True
        if not self._is_subreaper:
            messages.send(self._socket, Status(has_processes=True, group=self._script))

    def _reap(self) -> None:
        if not (self._confinement and self._has_processes):
            return
        # A script's SIGTERM handler is visible even after it exits, until it is reaped.
        is_checked = self._script and time.monotonic() >= self._started_at + MIN_HANDLER_CHECK_INTERVAL
        had_handler = bool(is_checked) and processes.handles(self._script, signal.SIGTERM)
        exit_codes, self._has_processes = processes.reap()
        code = exit_codes.get(self._script)
        if code is not None:
            self._script = 0
        is_free = self._is_last and not self._has_processes and self._confinement.release()
        if code is not None or not self._has_processes:
            messages.send(self._socket, Status(code, had_handler, self._has_processes, is_free))
