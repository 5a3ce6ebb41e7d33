"""What a supervisor keeps from one job to the next, and lends to each job's runtime."""

import os
import signal
from collections.abc import Sequence

from skyweb.agent.runtime.spare_folder import SpareFolder
from skyweb.agent.sandbox import system_layer
from skyweb.agent.sandbox.handle import Sandbox
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.sandbox.network.handle import Network
from skyweb.agent.system import cgroups, processes
from skyweb.agent.system.cgroups import Cgroup
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment


class Children:
    """Finds the scripts' leftover processes where the kernel cannot reparent those to a sandbox's init process."""

    def __init__(self) -> None:
        self.is_subreaper = processes.become_subreaper()
        self.groups: list[int] = []  # The scripts' process groups.

    def track_group(self, group: int) -> None:
        self.groups.append(group)

    def forget_empty_groups(self) -> None:
        self.groups = [group for group in self.groups if processes.send(-group, 0)]


class SupervisorResources:
    """The sandbox, cgroup and folder that a supervisor sets up once, so that short jobs do not wait for them."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.children = Children()
        self.spare_folder = SpareFolder(settings.jobs)
        self._settings = settings
        self._shared_cgroup: Cgroup | None = None
        self._sandbox: Sandbox | None = None
        # For the supervisor, and for each init process that it has not reaped.
        self._counters = {os.getpid(): processes.WriteCounter(os.getpid())}

    def bytes_written(self) -> int:
        """Returns the bytes written so far by the supervisor, and by all its jobs' processes that have ended."""
        return sum(counter.read() for counter in self._counters.values())

    def reap(self) -> dict[int, int]:
        """Returns the exit code of each child that has ended, by pid."""
        exit_codes = processes.reap()[0]
        self.children.forget_empty_groups()
        for pid in exit_codes.keys() & self._counters.keys():
            self._counters.pop(pid).close()
        if self._sandbox and self._sandbox.pid in exit_codes:
            self._sandbox.is_free = False
        return exit_codes

    def acquire_sandbox(self, assignment: Assignment, binds: Sequence[Bind], network: Network | None) -> Sandbox:
        has_layer = system_layer.is_used(self._settings, assignment)
        if binds or network or has_layer or not (self._sandbox and self._sandbox.can_take(assignment)):
            if self._sandbox:
                self._sandbox.close()
            self._sandbox = Sandbox(self._settings, assignment, binds, network, has_layer)
            self._counters[self._sandbox.pid] = processes.WriteCounter(self._sandbox.pid)
        return self._sandbox

    def resume_sandbox(self) -> None:
        """Resumes the init process if SIGSTOP has suspended it, since no script can start or end until then."""
        for pid in self._counters.keys() - {os.getpid()}:
            processes.resume(pid)

    def acquire_cgroup(self, memory_limit: float | None) -> Cgroup | None:
        """Returns a new cgroup if the job has a memory limit, or else a reused one. None if cgroups cannot be used."""
        settings = self._settings
        if not settings.cgroups:
            return None
        if memory_limit:
            return Cgroup(settings.cgroups, cgroups.name(settings.tag, os.getpid(), "memory"), memory_limit)
        if not self._shared_cgroup:
            self._shared_cgroup = Cgroup(settings.cgroups, cgroups.name(settings.tag, os.getpid(), "jobs"), None)
        return self._shared_cgroup

    def release_cgroup(self, cgroup: Cgroup) -> None:
        if cgroup is not self._shared_cgroup:
            cgroup.remove()

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        for pid in self._counters.keys() - {os.getpid()}:
            processes.send(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.spare_folder.discard()
        if self._shared_cgroup:
            self._shared_cgroup.remove()
