"""Runs a program for a job, such as git, in a sandbox that has the job's policy."""

import dataclasses
import os
import select
from collections.abc import Sequence

from skyweb.agent.runtime.home import Home
from skyweb.agent.sandbox.handle import Sandbox
from skyweb.agent.sandbox.layout import HOME, Bind, Layout
from skyweb.agent.sandbox.messages import Script
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment

MAX_OUTPUT = 1 << 16  # Bytes. Only the end of a longer output is kept.


class Confined:
    """The programs get an empty home, their owner's cache, no GPU, and `paths` at their real places."""

    def __init__(
        self, settings: WorkerSettings, assignment: Assignment, home: Home, paths: Sequence[str], name: str = "confined"
    ) -> None:
        self._settings, data = settings, home.layout.data
        own = f"{data}/{name}"
        self._layout = Layout(own, data, home.layout.cache, f"{own}/home", f"{own}/tmp", ())
        for folder in (self._layout.home, self._layout.tmp):
            os.makedirs(f"{settings.jobs}/{folder}")
            settings.user.chown(f"{settings.jobs}/{folder}")
        self.cache = home.create_cache()
        self.home = HOME if settings.sandbox.mounts else f"{settings.jobs}/{self._layout.home}"
        self.own_home = self.home
        if assignment.home == "user":
            self.home = settings.user.home
        binds = [Bind(path, path) for path in map(os.path.realpath, (self.cache, *paths))]
        self._sandbox = Sandbox(settings, dataclasses.replace(assignment, gpus=[]), binds, None)

    def run(self, command: list[str], environment: dict[str, str]) -> tuple[int, str]:
        """Returns the exit code, and the output mixed with the errors, once all the program's processes are gone."""
        reader, writer = os.pipe()
        try:
            self._settings.user.chown(writer)
            script = Script(
                command, environment, is_interactive=False, oom_score=0, layout=tuple(self._layout), is_last=False
            )
            self._sandbox.start(script, [writer])
            code, output, has_processes = 0, b"", True
            sources = [reader, self._sandbox.socket.fileno()]
            while ready := select.select(sources, [], [], None if has_processes else 0)[0]:
                if reader in ready:
                    output = (output + os.read(reader, MAX_OUTPUT))[-MAX_OUTPUT:]
                elif not (status := self._sandbox.read()) or status.error:
                    raise OSError(f"cannot run {command[0]}: {status.error if status else 'its sandbox was killed'}")
                else:
                    code, has_processes = status.exit_code or code, status.has_processes
            return code, output.decode(errors="replace")
        finally:
            os.close(reader)
            os.close(writer)

    def close(self) -> None:
        self._sandbox.close()
