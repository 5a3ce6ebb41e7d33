"""One job's folders.

Paths are the machine's, except where `Home.inside` gives them as the job sees them. Once a script has started, the job
may have replaced anything in its folder with a link.
"""

import contextlib
import os
from pathlib import Path

from skyweb.agent.runtime import job_links
from skyweb.agent.runtime.hosts import HostsFiles
from skyweb.agent.sandbox.layout import CACHE, HOME, POOL, POOL_FOLDERS, Bind, Layout, in_mount_order
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import JOB_FOLDER, WorkerSettings
from skyweb.protocol import Assignment
from skyweb.snapshots import tree
from skyweb.snapshots.chunks import SnapshotError

WORKDIR = "sky_workdir"
WORKDIR_LINK = "workdir"  # In the folder that the agent keeps for the job: a link to `Home.workdir_layer`.
OVERLAY_MARKER = ".overlay"  # A file in the job's folder, if its home is an overlay.

# For each kind of home, the pool's folders that lie beneath the job's own.
_LAYERS: dict[str, tuple[str, ...]] = {"worker": POOL_FOLDERS, "user": ("tmp",)}


def folders_of(jobs: str, allocation: int) -> tuple[str, str]:
    """Returns a job's own folder, and the one that the agent keeps for it."""
    return f"{jobs}/{allocation}", f"{jobs}/{allocation}.data"


def process_marker(jobs: str | Path, allocation: int) -> str:
    """The value of $SKYWEB_PROCESS_MARKER, by which `processes.kill_marked` finds an allocation's stray processes.

    Jobs outlive an update of the agent, so every version must return this same string, even if the output folder moves.
    """
    return f"{jobs}/{allocation}/output"


class Home:
    """One job's own folder (`folder`) and its $HOME, which is private, the pool's, or the job user's own.

    `job_home` is the machine's path of $HOME, and `private_home` that of the home in the job's own folder.
    """

    def __init__(self, settings: WorkerSettings, assignment: Assignment) -> None:
        self.settings, self.assignment = settings, assignment
        self.folder, self.data = folders_of(settings.jobs, assignment.id)
        self.in_container = bool(assignment.image) and not settings.image
        self.has_mounts = self.in_container or settings.sandbox.mounts
        self._link = ""  # Where a job without mounts sees its folder, if not at its real path.
        self.kind = "worker" if assignment.prepares_home and assignment.home == "private" else assignment.home
        can_layer = bool(settings.sandbox.overlay_options) and not self.in_container
        self.layers = () if assignment.prepares_home else _LAYERS.get(self.kind, ())
        home = "home" if self.kind == "worker" and assignment.prepares_home else f"{assignment.id}/home"
        tmp = "tmp" if assignment.prepares_home else f"{assignment.id}/tmp"
        cache = f"caches/{assignment.owner or 'pool'}"
        overlays = self.layers if can_layer else ()
        self.layout = Layout(str(assignment.id), f"{assignment.id}.data", cache, home, tmp, overlays)
        self.private_home, self._cache = f"{self.folder}/home", f"{settings.jobs}/{cache}"
        self.job_home = settings.user.home if self.kind == "user" else f"{settings.jobs}/{home}"
        destinations = [mount.destination for mount in assignment.mounts] + [b.destination for b in assignment.buckets]
        has_own_workdir = assignment.git or f"~/{WORKDIR}" in destinations
        is_workdir_private = has_own_workdir and self.kind == "user" and not assignment.prepares_home
        self._workdir_parent = self.private_home if is_workdir_private else self.job_home
        self.workdir = f"{self._workdir_parent}/{WORKDIR}"
        self.hosts = HostsFiles(settings, assignment.group, self.folder, self.data, self.has_mounts)
        self.workdir_layer = ""  # The folder beneath the workdir, if that is an overlay.
        self.commands: str | None = None  # Kept by `scripts.commands`.
        self.variables: dict[str, str] = {}  # For all scripts, unless the task sets them.
        self.setup_variables: dict[str, str] = {}
        self.steps: dict[str, list[str]] = {}  # The bash script and arguments of each stage but `setup` and `run`.
        self.prelude = ""  # Shell commands that come before each script. `job_tools.prepare` sets this and the next.
        self.run_prefix: list[str] = []  # A bash command that is given the command of `run` as its arguments.

    def create(self, is_spare: bool) -> None:
        """Creates the job's folders, unless it got a `SpareFolder`, and writes its scripts.

        If an output was restored, two of the folders exist already.
        """
        restored = self.assignment.restore_output
        if not (restored or is_spare):
            os.mkdir(self.folder)
        if not is_spare:
            for path in (f"{self.folder}/output", self.private_home, f"{self.folder}/tmp"):
                if restored:
                    os.makedirs(path, exist_ok=True)
                else:
                    os.mkdir(path)
                self.settings.user.chown(path)
        if "home" in self.layout.overlays:
            _write_file(f"{self.folder}/{OVERLAY_MARKER}", b"")
        if self.assignment.lineage and not self.has_mounts:
            self._link = job_links.create(self.settings, self.assignment, self.folder)
        for stage, script in (("setup", self.assignment.setup), ("run", self.assignment.run)):
            if script:
                _write_file(f"{self.folder}/{stage}.sh", os.fsencode(script))

    def remove_link(self) -> None:
        if self._link:
            job_links.remove(self._link, self.folder)

    def inside(self, path: str) -> str:
        """Returns the path at which the job sees a path of the machine."""
        if self.has_mounts:
            home = f"{self.settings.jobs}/{self.layout.home}"
            for real, seen in ((home, HOME), (self.folder, JOB_FOLDER), (self._cache, CACHE)):
                if path == real or path.startswith(f"{real}/"):
                    return seen + path[len(real) :]
        elif self._link and is_within(path, self.folder):
            return self._link + path[len(self.folder) :]
        return path

    @property
    def path(self) -> str:
        """The job's $HOME."""
        return self.inside(self.job_home)

    @property
    def cache(self) -> str:
        """Where the job sees its owner's cache."""
        return self.inside(self._cache)

    def is_covered_by(self, destination: str) -> bool:
        """Whether a mount there would hide the job's own folder, or its home or output."""
        own = (self.inside(f"{self.folder}/{name}") for name in ("home", "output"))
        return not destination.startswith("~") and any(Path(path).is_relative_to(destination) for path in own)

    def locate(self, destination: str) -> Path:
        """Returns the real path of a mount's destination, with `~/` expanded."""
        if not destination.startswith("~/"):
            return Path(destination)
        in_workdir = destination.split("/")[1] == WORKDIR
        return Path(self._workdir_parent if in_workdir else self.job_home, destination[2:])

    def check_within(self, path: Path) -> None:
        """Raises Unavailable if `path` is in a home, and a link on the way to it leads out.

        An upload, a repository or an earlier job may have made the link, and the agent writes outside any sandbox.
        """
        real = Path(os.path.realpath(path))
        for home in {self.private_home, self.job_home} - {self.settings.user.home}:  # The real home is not checked.
            if path.is_relative_to(home) and not real.is_relative_to(os.path.realpath(home)):
                raise Unavailable(f"~/{path.relative_to(home)} is behind a link that leads out of the job's home")

    def may_modify(self, path: Path) -> bool:
        """Whether links can be created at `path` without affecting other jobs. A pool's setup may change any path."""
        return path.is_relative_to(self.private_home) or self.assignment.prepares_home

    def binds(self, data_binds: list[Bind]) -> list[Bind]:
        """Returns the bind mounts that the runtime must make, with parents before the mounts inside them.

        A job without mounts has links to the sources, which its sandbox must let it reach.
        """
        if not self.has_mounts:
            return data_binds
        binds = [Bind(self.hosts.own_etc_hosts, "/etc/hosts", read_only=True)] if self.hosts.own_etc_hosts else []
        if self.in_container:
            binds += [Bind(self.folder, JOB_FOLDER), Bind(self._cache, CACHE)]
            if self.job_home != self.private_home:
                binds.append(Bind(self.job_home, self.inside(self.job_home)))
            binds += [Bind(f"{self.settings.jobs}/{name}", f"{POOL}/{name}", read_only=True) for name in self.layers]
            if "home" in self.layers:  # As in `View.attach`.
                binds.append(Bind(self.private_home, f"{self.settings.jobs}/home"))
        binds += [bind._replace(destination=self.inside(bind.destination)) for bind in data_binds]
        return in_mount_order(binds)

    def create_cache(self) -> str:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._cache, 0o700)
            self.settings.user.chown(self._cache)
        return self._cache

    def create_workdir(self) -> None:
        """Creates the workdir, and links a private home's ~/.cache to the cache that its owner's jobs share.

        Call it after unpacking uploads, since an upload may create either path.
        """
        with self.settings.user.impersonate():
            with contextlib.suppress(FileExistsError):
                if not ("home" in self.layers and os.path.lexists(f"{self.settings.jobs}/home/{WORKDIR}")):
                    os.mkdir(self.workdir)
            if self.kind == "private" and not os.path.lexists(f"{self.job_home}/.cache"):
                os.symlink(self.cache, f"{self.job_home}/.cache")
            elif self.kind != "user" and not self.assignment.prepares_home:
                self._share_downloads()

    def _share_downloads(self) -> None:
        """Keeps downloads in the owner's cache, although a pool or an upload has given the job a ~/.cache."""
        self.variables |= {"PIP_CACHE_DIR": f"{self.cache}/pip", "UV_CACHE_DIR": f"{self.cache}/uv"}
        hub, pools = (".cache", "huggingface", "hub"), Path(self.settings.jobs, "home")
        if self.layers and (
            pools.joinpath(*hub).exists() or any((pools / one).is_symlink() for one in Path(*hub).parents)
        ):
            return  # The job needs the pool's models.
        with contextlib.suppress(OSError, SnapshotError):
            os.close(tree.open_folder(Path(self._cache), hub[1:]))
            folder = tree.open_folder(Path(self.job_home), hub[:-1])
            try:
                os.symlink(os.path.join(self.cache, *hub[1:]), hub[-1], dir_fd=folder)
            finally:
                os.close(folder)


def _write_file(path: str, data: bytes) -> None:
    """Writes with `os.open`, since this runs for every job and the built-in `open` doubles the system calls."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
