"""What all jobs on this worker have in common: their user, folders, variables and limits."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from skyweb.agent.system.processes import MACHINE_MEMORY
from skyweb.protocol import Assignment


@dataclass
class JobUser:
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    separate: bool  # It is not the agent's user, so the agent is root.

    def give(self, path: str | int) -> None:
        if self.separate:
            os.chown(path, self.uid, self.gid)

    def popen_arguments(self) -> dict[str, Any]:
        identity = {"user": self.uid, "group": self.gid, "extra_groups": self.groups} if self.separate else {}
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return {**identity, "cwd": "/", "env": kept}

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Keeps root only as the saved id, which `exec` discards. So a job is spawned without a costly fork."""
        if not self.separate:
            yield
            return
        gid = os.getgid()
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, gid)
        os.setresuid(self.uid, self.uid, 0)
        try:
            yield
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(gid, gid, gid)


@dataclass
class WorkerSettings:
    folder: str
    jobs: str
    tag: str
    url: str
    user: JobUser
    bash: str
    environment: dict[str, str]
    cgroups: dict[str, str]
    own_environment: dict[str, str] = field(default_factory=dict, repr=False)  # For rclone and the engine.
    image: str = ""  # The agent runs in a container of this image, which it has to itself.
    borrowed: bool = False  # It runs in a pod or a Slurm job, whose owner may signal or kill any of its processes.
    own_memory_group: str = ""
    namespaces: bool = False
    engine: str = ""  # The path of `docker` or `podman`.
    engine_kind: str = ""
    memory: float = 0  # The worker's, in GiB.

    def memory_limit(self, assignment: Assignment) -> float | None:
        """A job that may go over its request may have all the worker's."""
        return assignment.memory or (self.memory if assignment.memory_request else None)

    def oom_score(self, assignment: Assignment) -> int:
        """An oom_score_adj with which the kernel too takes the process that is furthest over its job's request."""
        if assignment.memory_request is None:
            return 0
        return max(0, round(1000 * (1 - assignment.memory_request * 2**30 / MACHINE_MEMORY)))
