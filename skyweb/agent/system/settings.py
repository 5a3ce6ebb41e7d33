"""What all jobs on this worker have in common: their user, folders, variables and limits."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from skyweb.agent.system.processes import MACHINE_MEMORY
from skyweb.protocol import Assignment

# Where a job with mounts of its own sees its folder, and what skyweb gives to every job. Checkpoints and pools'
# environments store these paths, so they cannot change.
JOB_FOLDER, TOOLS = "/skyweb", "/skyweb-tools"
INIT_NAME = b"skyweb-sandbox"  # What `ps` shows for process 1 of a sandbox.


@dataclass
class SandboxSupport:
    """What this worker can make for a job. See `skyweb.agent.sandbox.support`."""

    mounts: bool = False
    pids: bool = False  # A PID namespace, with its own /proc.
    network: bool = False  # See `skyweb.agent.sandbox.network`.
    landlock: int = 0  # The version of Landlock, if it is used.
    overlay_options: str = ""  # The mount options with which overlayfs works on the jobs' disk, if any do.
    system_layer: bool = False  # See `skyweb.agent.sandbox.system_layer`.
    advice: str = ""  # Why there is nothing stronger, and what would allow it.


@dataclass
class GpuDevice:
    """One of the machine's GPUs. See `skyweb.agent.sandbox.devices`."""

    vendor: str
    nodes: list[str]  # Its own nodes in /dev.
    index: int | None = None  # As in an assignment. None if the agent cannot use it, or cannot tell its index.
    uuid: str = ""


@dataclass
class JobUser:
    """The account that jobs run as."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    separate: bool  # Whether this account differs from the agent's, in which case the agent is root.

    def chown(self, path: str | int) -> None:
        """Makes the job user the owner of a path or descriptor."""
        if self.separate:
            os.chown(path, self.uid, self.gid)

    def popen_arguments(self) -> dict[str, Any]:
        """Returns the arguments with which `subprocess` runs a program as the job user, with a minimal environment."""
        identity = {"user": self.uid, "group": self.gid, "extra_groups": self.groups} if self.separate else {}
        environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return {**identity, "cwd": "/", "env": environment}

    @contextlib.contextmanager
    def impersonate(self) -> Iterator[None]:
        """Takes on the job user's identity for the duration of the block.

        Root remains only as the saved set-user-ID, which `exec` discards. So `posix_spawn` can start a job as the job
        user, without a costly fork.
        """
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
    """What all jobs on this worker have in common.

    `discovery.py` and `abilities.py` fill it in when the agent starts. The fork server gets a copy as JSON.
    """

    folder: str  # The worker folder.
    jobs: str  # The folder that holds each job's own folder, each user's cache, and what a pool's setup made.
    tag: str  # An id for this agent, used in the names of its cgroups, containers and temporary files.
    url: str  # The server's URL.
    user: JobUser
    bash: str
    environment: dict[str, str]  # The environment variables that every job outside a container starts with.
    cgroups: dict[str, str]  # Controller -> the folder of the agent's cgroup. Empty if limits cannot be enforced.
    # The agent's own environment variables, without SKYWEB_*. They are for rclone, Docker and Podman.
    agent_environment: dict[str, str] = field(default_factory=dict, repr=False)
    image: str = ""  # Set if the agent itself runs in a container of this image, which no other agent shares.
    # The worker is a pod or a Slurm job, so its cluster may signal or kill any of its processes.
    externally_managed: bool = False
    # The cgroup in which to count OOM kills, for a pod or Slurm job that cannot give each job a cgroup.
    worker_memory_cgroup: str = ""
    limits_advice: str = ""  # Why `cgroups` is empty, and what to change.
    sandbox: SandboxSupport = field(default_factory=SandboxSupport)
    hidden_paths: list[str] = field(default_factory=list)  # Hidden from jobs, beyond what `policy` finds by itself.
    private_list: str = ""  # The folder of the account's list of more such paths. See `private_paths`.
    gpu_devices: list[GpuDevice] = field(default_factory=list)
    hides_gpus: bool = False  # The driver passes over the GPUs that the sandbox hides, and numbers the rest from 0.
    engine: str = ""  # The path of `docker` or `podman`.
    engine_kind: str = ""  # `docker` or `podman`, whatever the program is called.
    template: str = ""  # The virtualenv that jobs' own are copies of, relative to `jobs` and to `tools`.
    conda: list[str] = field(default_factory=list)  # The root of the worker's own, then its other folders of envs.
    memory: float = 0  # The worker's memory, in GiB.
    cpus: float = 0  # The worker's CPUs, if they are fewer than its jobs can see.
    has_gpus: bool = False  # The machine has any, whether or not the worker offers them.
    # What the machine's profile sets. Unlike those in `environment`, they bring no hidden path into sight.
    machine_variables: dict[str, str] = field(default_factory=dict)
    login_folders: list[str] = field(default_factory=list)  # The folders of code in the jobs' search paths.
    login_private: list[str] = field(default_factory=list)  # What stays hidden in the folders that a login shows.
    container_zone: str = ""  # The shell command that gives a container the machine's time zone.

    @property
    def commands(self) -> str:
        """The folder of the commands that skyweb gives to jobs. It is on their PATH."""
        return f"{self.jobs}/bin"

    @property
    def tools(self) -> str:
        """Where a job outside a container sees the folders `bin` and `python` of the jobs folder."""
        return TOOLS if self.sandbox.mounts else self.jobs

    def memory_limit(self, assignment: Assignment) -> float | None:
        """Returns the job's hard limit in GiB. A job with only a memory request may use all of the worker's memory."""
        return assignment.memory or (self.memory if assignment.memory_request else None)

    def oom_score(self, assignment: Assignment) -> int:
        """Returns an oom_score_adj that makes the kernel kill the process that is furthest over its job's request."""
        if assignment.memory_request is None:
            return 0
        return max(0, round(1000 * (1 - assignment.memory_request * 2**30 / MACHINE_MEMORY)))
