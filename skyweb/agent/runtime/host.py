"""The host runtime, which runs each script as a plain child process of the supervisor."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from skyweb.agent.runtime.base import Event, Runtime, RuntimeContext, ScriptExited
from skyweb.agent.system import cgroups, processes

# Seconds until the first check of a script for a SIGTERM handler, and the fewest seconds between checks.
FIRST_HANDLER_CHECK, MIN_HANDLER_CHECK_INTERVAL = 0.25, 0.02
_SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]


class HostRuntime(Runtime):
    def __init__(self, context: RuntimeContext) -> None:
        super().__init__(context)
        self._cgroup: cgroups.Cgroup | None = None
        self._earlier_oom_kills = 0
        self._handlers = _TermHandlerWatch()

    def prepare(self) -> bool:
        context = self._context
        self._cgroup = context.resources.acquire_cgroup(context.settings.memory_limit(context.assignment))
        self._earlier_oom_kills = self._worker_oom_kills()
        return True

    def start(self, stage: str) -> None:
        context, resources = self._context, self._context.resources
        self._handlers = _TermHandlerWatch()
        command, environment = context.home.command(stage), context.home.environment(stage)
        # An interactive shell complains that it has no terminal, so its stderr starts as /dev/null, like its stdin.
        # Its first command then redirects stderr to the log.
        redirects = [(context.output, 1), (0 if context.home.interactive else 1, 2)]
        limits = self._cgroup.entered() if self._cgroup else contextlib.nullcontext()
        with limits, resources.process.raised_oom_score(context.settings.oom_score(context.assignment)):
            self.pid = self._spawn(command, environment, redirects)
        resources.children.track_group(self.pid)

    @property
    def next_poll_at(self) -> float | None:
        return self._handlers.next_check_at if self.pid else None

    @property
    def may_handle_term(self) -> bool:
        return self._handlers.any_seen

    def poll(self, exit_codes: Mapping[int, int]) -> list[Event]:
        if self.pid is None:
            return []
        if self.pid not in exit_codes:
            # A script's SIGTERM handler is visible even after it exits, until it is reaped.
            self._handlers.check(self.pid)
            return []
        code, self.pid = exit_codes[self.pid], None
        killed = code == 128 + signal.SIGKILL and self._worker_oom_kills() > self._earlier_oom_kills
        return [ScriptExited(code, killed or bool(code and self._cgroup and self._cgroup.ran_out_of_memory()))]

    def close(self) -> bool:
        if self._cgroup:
            self._context.resources.release_cgroup(self._cgroup)
        return True

    def _spawn(self, command: list[str], environment: dict[str, str], redirects: list[tuple[int, int]]) -> int:
        """Starts the shell in a process group of its own. Each of `redirects` is a pair of arguments for `dup2`."""
        actions = [(os.POSIX_SPAWN_DUP2, *redirect) for redirect in redirects]
        with self._context.settings.user.impersonate():
            os.chdir(self._context.home.workdir)
            # Start a process group, not a session: `posix_spawn` lacks `setsid` in conda's Pythons. A group is enough,
            # since the supervisor has no terminal.
            pid = os.posix_spawn(
                command[0], command, environment, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS
            )
        os.chdir("/")
        return pid

    def _worker_oom_kills(self) -> int:
        """Counts the OOM kills in the worker's own cgroup, for workers such as pods that give jobs no cgroup."""
        group = self._context.settings.worker_memory_cgroup
        return cgroups.oom_kills(Path(group)) if group else 0


class _TermHandlerWatch:
    """Notes whether any process of a script has had a SIGTERM handler.

    It has to check while the script runs, because Python removes its handlers before it exits.
    """

    def __init__(self) -> None:
        self.any_seen = False
        self._started_at = self._checked_at = time.monotonic()

    @property
    def next_check_at(self) -> float | None:
        """When to check next, at doubling intervals. Job output and the agent's pings cause extra checks."""
        if self.any_seen:
            return None
        return self._checked_at + max(FIRST_HANDLER_CHECK, self._checked_at - self._started_at)

    def check(self, script_pid: int) -> None:
        now = time.monotonic()
        if not self.any_seen and now >= self._checked_at + MIN_HANDLER_CHECK_INTERVAL:
            self._checked_at, self.any_seen = now, processes.any_handles(script_pid, signal.SIGTERM)
