"""Where one job lives: its folders, files, variables and shell. Runs in the supervisor.

The job's folder belongs to the agent's user, so its entries can be trusted. Anything deeper belongs to the job user,
and is only ever written with that user's rights.
"""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import NamedTuple

from skyweb import archive
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system.space import SpaceCheck
from skyweb.protocol import Assignment, Mount

VIRTUALENV = ".skyweb-venv"
WORKDIR = "sky_workdir"

_SHELL = 'if [ -f ~/.bashrc ]; then shopt -s expand_aliases; . ~/.bashrc; cd "$1"; fi; shift; . "$0"'
# A person's .bashrc usually returns early unless the shell is interactive, and an interactive shell ignores TERM.
_INTERACTIVE_SHELL = (
    'exec 2>&1; [ -f ~/.bashrc ] && . ~/.bashrc; cd "$1"; export -f $(compgen -A function) >/dev/null 2>&1;'
    ' exec "$BASH" "$0"'
)
# All that a container gets of the worker's variables. The others speak of files that it does not have.
_PORTABLE = re.compile(r"(?i)\w+_proxy|TZ|PYTHONUNBUFFERED|CUDA_DEVICE_ORDER|(NCCL|GLOO|HF)_\w+|(PIP|UV)_\w*INDEX\w*")


class Bind(NamedTuple):
    source: str
    destination: str
    trusted: bool = False  # The agent wrote it, and the job cannot.


def process_marker(jobs: str | Path, allocation: int) -> str:
    """The value of $SKYWEB_PROCESS_MARKER, by which `processes.kill_marked` finds an allocation's stray processes.

    Jobs outlive an update of the agent, so every version must compute the same value, wherever the output is.
    """
    return f"{jobs}/{allocation}/output"


class Home:
    def __init__(self, settings: WorkerSettings, assignment: Assignment) -> None:
        self._settings, self._assignment = settings, assignment
        self.folder = f"{settings.jobs}/{assignment.id}"
        self._output = f"{self.folder}/output"
        self._hosts: dict[str, str] = {}
        self._kind = "worker" if assignment.prepares_home and assignment.home == "private" else assignment.home
        self._own = f"{self.folder}/home"
        self._path = {"worker": f"{settings.jobs}/home", "user": settings.user.home}.get(self._kind, self._own)
        destinations = [mount.destination for mount in assignment.mounts] + [b.destination for b in assignment.buckets]
        brings_workdir = assignment.git or f"~/{WORKDIR}" in destinations
        self._workdir_parent = self._own if brings_workdir and not assignment.prepares_home else self._path
        self.workdir = f"{self._workdir_parent}/{WORKDIR}"
        self.contained = bool(assignment.image) and not settings.image
        self._named = bool(assignment.group) and (self.contained or settings.namespaces)

    def create(self) -> None:
        restored = self._assignment.restore_output
        if not restored:
            os.mkdir(self.folder)
        for path in (self._output, self._own) if self._workdir_parent == self._own else (self._output,):
            os.makedirs(path, exist_ok=True) if restored else os.mkdir(path)
            self._settings.user.give(path)
        for stage, script in (("setup", self._assignment.setup), ("run", self._assignment.run)):
            if script:
                with open(f"{self.folder}/{stage}.sh", "wb") as file:
                    file.write(os.fsencode(script))

    def locate(self, destination: str) -> Path:
        if not destination.startswith("~/"):
            return Path(destination)
        in_workdir = destination.split("/")[1] == WORKDIR
        return Path(self._workdir_parent if in_workdir else self._path, destination[2:])

    def owns(self, path: Path) -> bool:
        return path.is_relative_to(self._own) or self._assignment.prepares_home

    def unpack(self, mount: Mount) -> None:
        destination = self.locate(mount.destination)
        homes = map(Path, (self._own, self._path))
        within = next((home for home in homes if destination.is_relative_to(home)), destination.parent)
        with Path(self._settings.folder, "uploads", mount.digest).open("rb") as packed, self._settings.user.acting():
            source = Path(f"/dev/fd/{packed.fileno()}")  # Its folder is out of the user's reach.
            if within == Path(self._own):
                archive.unpack(source, destination, within, SpaceCheck(self._settings.jobs))
            else:
                self._unpack_shared(mount, source, destination, within)

    def binds(self, brought: list[Bind]) -> list[Bind]:
        """All that must be mounted for the scripts, each after whatever it lies in."""
        names = [Bind(f"{self.folder}/etc-hosts", "/etc/hosts", trusted=True)] if self._named else []
        if self.contained:
            shared = f"{self._settings.jobs}/cache" if self._path == self._own else self._path
            brought = [Bind(self.folder, self.folder), Bind(shared, shared), *brought]
        else:
            brought = [bind for bind in brought if bind.source != bind.destination]
        latest = {bind.destination: bind for bind in (*names, *brought)}
        return sorted(latest.values(), key=lambda bind: bind.destination.count("/"))

    def furnish(self) -> None:
        """After unpacking, so that a mount may take the place of either of these."""
        with self._settings.user.acting():
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.workdir)
            if self._path == self._own:
                with contextlib.suppress(FileExistsError):
                    os.symlink(f"{self._settings.jobs}/cache", f"{self._path}/.cache")

    def set_hosts(self, hosts: dict[str, str]) -> None:
        if hosts and hosts != self._hosts:
            draft = Path(self.folder, "hosts.new")
            draft.write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
            draft.replace(f"{self.folder}/hosts")
            if group := self._assignment.group:
                self._name_hosts("".join(f"{address} {name}.{group}\n" for name, address in hosts.items()))
            self._hosts = hosts

    def _name_hosts(self, lines: str) -> None:
        """In place, since a mount stays with the file that it was made of."""
        path = f"{self.folder}/etc-hosts" if self._named else "/etc/hosts"
        if self._named or (self._settings.image and os.access(path, os.W_OK)):
            ours = f".{self._assignment.group}\n"
            with open("/etc/hosts", errors="replace") as machines:
                text = "".join(line.rstrip() + "\n" for line in machines if not line.endswith(ours)) + lines
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                file.write(text)
                file.truncate()

    @property
    def interactive(self) -> bool:
        return self._kind == "user" and not self.contained

    def command(self, stage: str) -> list[str]:
        shell = ["--norc", "--noediting", "-ic", _INTERACTIVE_SHELL] if self.interactive else ["-c", _SHELL]
        return [self._settings.bash, *shell, f"{self.folder}/{stage}.sh", self.workdir]

    def environment(self, stage: str) -> dict[str, str]:
        settings, assignment = self._settings, self._assignment
        venv = f"{settings.jobs}/home/{VIRTUALENV}" if self._kind == "user" else f"{self._path}/{VIRTUALENV}"
        if self.contained:
            machine = {name: value for name, value in settings.environment.items() if _PORTABLE.fullmatch(name)}
            machine["USER"] = settings.user.name if settings.user.separate else "root"
        else:
            path = f"{venv}/bin:{self._path}/.local/bin:{settings.environment['PATH']}"
            machine = {**settings.environment, "PATH": path, "SKYWEB_VENV": venv}
        variables = {
            **machine,
            "HOME": self._path,
            **assignment.env,
            **(assignment.setup_env if stage == "setup" else assignment.run_env),
            **assignment.secrets,
            "SKYWEB_OUTPUT": self._output,
            "SKYWEB_PROCESS_MARKER": process_marker(settings.jobs, assignment.id),
        }
        if stage == "run" or assignment.prepares_home:
            gpus = range(len(assignment.gpus)) if self.contained and has_nvidia_devices() else assignment.gpus
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        if self._hosts:
            variables["SKYWEB_HOSTS_FILE"] = f"{self.folder}/hosts"
        if assignment.api_access:
            variables["SKYWEB_URL"], variables["SKYPILOT_API_SERVER_ENDPOINT"] = settings.url, f"{settings.url}/sky"
        return variables

    def _unpack_shared(self, mount: Mount, source: Path, destination: Path, within: Path) -> None:
        """Jobs that bring the same files take turns, and do not rewrite them under one that is running."""
        with Path(self._settings.jobs, "home/.skyweb-mounts").open("a+", encoding="utf-8") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            journal.seek(0)
            lines = [line for line in journal.read().splitlines() if line.endswith(f" {destination}")]
            if lines[-1:] != [f"{mount.digest} {destination}"] or not destination.exists():
                print(f"unfinished {destination}", file=journal, flush=True)
                archive.unpack(source, destination, within, SpaceCheck(self._settings.jobs))
                print(f"{mount.digest} {destination}", file=journal)


def has_nvidia_devices() -> bool:
    """If so, a container is given just its own, and counts them from 0."""
    return os.path.exists("/dev/nvidiactl")
