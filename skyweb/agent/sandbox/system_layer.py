"""Mounts a job's private layer over the system folders, in which the job user may change what only root could.

A folder becomes an overlay of the job's changes, its pool's, a skeleton that the job user owns, and the machine's
folder. The kernel refuses an overlay of a folder that has mounts in it, and one would show hidden paths. So such a
folder is split: the job gets a plain folder in its place, and each entry is dealt with by itself.

A layer's folder has:

upper/          the job's changes, at their paths from `/`
work/           the overlays' own folders
skeleton/NAME   a link to the skeleton of /NAME. See `skyweb.agent.runtime.sudo.skeleton`
skeleton/kept   the folders in which the skeleton found that the job must use the machine's own, as JSON
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.sandbox.policy import Access, Policy
from skyweb.agent.system import linux
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import JOB_FOLDER, TOOLS, WorkerSettings
from skyweb.protocol import Assignment

PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
LAYERED = (*PROGRAMS, "/etc", "/var")
# A mount at one of these is a part of the system. Any other is data or a driver, and stays as it is.
SYSTEM_MOUNTS = ("/usr", "/etc", "/var", "/var/lib", "/var/cache", "/var/log")
COMMANDS = f"{TOOLS}/bin/root"  # Where a job with mounts sees the files of `skyweb.agent.runtime.sudo.commands`.
# These only take new entries. What the machine has in them stays as it is.
_EXTENDED = ("/home", "/media", "/mnt", "/opt", "/srv")
_FOLDER = getattr(os, "O_PATH", 0) | os.O_DIRECTORY | os.O_NOFOLLOW  # macOS has no O_PATH.


def own_folder(settings: WorkerSettings, assignment: Assignment) -> str:
    return f"{settings.jobs}/{assignment.id}.data/system"


def pool_link(settings: WorkerSettings) -> str:
    """Returns the path of a link to the layer of the pool's setup, which exists if that setup has one."""
    return f"{settings.jobs}/system/pool"


def is_used(settings: WorkerSettings, assignment: Assignment) -> bool:
    """Whether the data process has prepared a layer for the job, or the job starts from one of its pool."""
    return settings.sandbox.system_layer and (
        os.access(own_folder(settings, assignment), os.F_OK) or _has_pool_layer(settings, assignment)
    )


class SystemLayer:
    """Create it before the process's root is changed, and call `mount` once the new root is a bind of `upper`.

    A pool's setup may still be changing its layer, so no link in that is followed.
    """

    def __init__(self, settings: WorkerSettings, assignment: Assignment, policy: Policy) -> None:
        self._settings, self._policy, self._user = settings, policy, settings.user
        folder = own_folder(settings, assignment)
        self.upper, self.mounts = f"{folder}/upper", {"/"}  # The job may write in all of `mounts`.
        for path in (self.upper, f"{folder}/work/empty"):
            os.makedirs(path)
            self._user.chown(path)
        self._machine, self._upper, self._work = (os.open(at, _FOLDER) for at in ("/", self.upper, f"{folder}/work"))
        self._pool, skeleton = None, Path(folder, "skeleton")
        if _has_pool_layer(settings, assignment):
            if not os.path.exists(pool := pool_link(settings)):
                raise OSError("what the pool's setup installed with sudo is gone from this worker")
            self._pool = os.open(f"{pool}/upper", _FOLDER)
            skeleton = skeleton if skeleton.exists() else Path(pool, "skeleton")
        self._skeletons = {path.name: os.open(path, os.O_PATH) for path in skeleton.iterdir() if path.is_dir()}
        self._mount_points = linux.mount_points().keys() - {"/"}
        self._kept = {*json.loads((skeleton / "kept").read_text()), *self._mount_points.difference(SYSTEM_MOUNTS)}
        self._kept |= {path for path, access in policy.rules.items() if access == Access.WRITE}
        hidden = (path for path, access in policy.rules.items() if access == Access.HIDDEN)
        obstacles = (*self._kept, *hidden, *self._mount_points)
        self._split = {*_EXTENDED, *(str(parent) for path in obstacles for parent in Path(path).parents)}
        self._on_machine = {*os.listdir("/"), JOB_FOLDER[1:], TOOLS[1:]}
        self.tops = [top[1:] for top in (*LAYERED, *_EXTENDED) if self._can_layer(top)]
        if (
            os.path.isdir("/root")
            and policy.access("/root") == Access.WRITE
            and not self._may(os.X_OK, "root", self._machine)
        ):
            self.tops.append("root")
        self._empty: set[str] = set()  # The hidden folders, in whose place the job has empty ones of its own.
        self._bound: set[str] = set()

    def mount(self) -> None:
        root = os.open("/", _FOLDER)
        for name in (*self.tops, *sorted(_names_in(self._pool) - self._on_machine)):
            machine = self._machine if name in self.tops else None
            self._add(f"/{name}", root, [self._pool, None, machine], self._skeletons.get(name))
        for descriptor in (root, self._machine, self._upper, self._work, self._pool, *self._skeletons.values()):
            if descriptor is not None:
                os.close(descriptor)

    def replaces(self, path: str) -> bool:
        """Whether the layer has dealt with a path of the policy, which then needs no mount."""
        is_below_hidden = any(path.startswith(f"{folder}/") for folder in self._empty)
        return path.split("/")[1] in self.tops and not is_below_hidden and not is_within(path, *self._bound)

    def _can_layer(self, top: str) -> bool:
        is_folder = top not in self._kept and os.path.isdir(top) and not os.path.islink(top)
        return is_folder and self._policy.access(top) != Access.HIDDEN and not self._is_kept(top, self._machine)

    def _is_kept(self, path: str, parent: int) -> bool:
        """Whether a folder of the machine stays as it is. What a job may write anyway must not be thrown away."""
        if path in self._kept or os.path.dirname(path) in _EXTENDED:
            return True
        is_open = self._policy.access(path) == Access.WRITE and not is_within(path, *PROGRAMS, "/etc")
        return is_open and self._may(os.W_OK, os.path.basename(path), parent)

    def _may(self, mode: int, name: str, folder: int) -> bool:
        with self._user.impersonate():
            return os.access(name, mode, dir_fd=folder)

    def _add(self, path: str, parent: int, sources: list[int | None], skeleton: int | None = None) -> None:
        """Adds an entry to a split folder. `sources` are that folder in the pool, the skeleton and the machine."""
        name, machine = os.path.basename(path), sources[-1]
        is_hidden = self._policy.rules.get(path) == Access.HIDDEN
        with contextlib.ExitStack() as stack:
            entries = [stack.enter_context(_opened(name, source)) for source in sources]
            entries[1] = entries[1] if skeleton is None else skeleton
            kinds = [*map(_kind_of, entries[:-1]), self._kind_on_machine(path, machine, entries[-1])]
            kind = kinds[-1] or next(filter(None, kinds), 0)
            entries = [entry if found == kind else None for entry, found in zip(entries, kinds, strict=True)]
            if kind == stat.S_IFDIR:
                os.mkdir(name, dir_fd=parent)
                os.chown(name, self._user.uid, self._user.gid, dir_fd=parent)
            if is_hidden:
                self._empty.add(path)
            elif kind == stat.S_IFLNK:
                os.symlink(os.readlink("", dir_fd=entries[-1] or next(filter(None, entries))), name, dir_fd=parent)
            elif kind != stat.S_IFDIR:
                self._add_file(path, parent, entries, kind)
            elif machine is not None and entries[-1] is not None and self._is_kept(path, machine):
                self._bind(path, entries[-1], parent)
            else:
                is_closed = machine is not None and not self._may(os.X_OK, name, machine)
                self._add_folder(path, parent, [*entries[:-1], None if is_closed else entries[-1]])

    def _kind_on_machine(self, path: str, parent: int | None, entry: int | None) -> int:
        """A mount is not asked for its status, because it may be a network disk that does not answer."""
        if parent is None or entry is None or path not in self._mount_points:
            return _kind_of(entry)
        listed = (each for each in list(os.scandir(_path_of(parent))) if each.name == os.path.basename(path))
        return stat.S_IFDIR if any(each.is_dir(follow_symlinks=False) for each in listed) else stat.S_IFREG

    def _add_folder(self, path: str, parent: int, sources: list[int | None]) -> None:
        if path in self._split:
            with self._user.impersonate():
                names = set[str]().union(*map(_names_in, sources))
            with _opened(os.path.basename(path), parent) as folder:
                assert folder is not None
                for name in sorted(names):
                    self._add(f"{path}/{name}", folder, sources)
        elif lower := [source for source in sources if source is not None]:
            self._overlay(path, parent, lower)

    def _add_file(self, path: str, parent: int, entries: list[int | None], kind: int) -> None:
        """Copies the pool's or the skeleton's file, or else mounts the machine's."""
        pool, skeleton, machine = entries
        if pool is not None and skeleton is None and machine is not None and not os.fstat(pool).st_size:
            pool = None  # It is only the point on which the machine's file was mounted.
        own = (pool or skeleton) if kind == stat.S_IFREG else None
        if own is None and machine is None:
            return
        with open(os.open(os.path.basename(path), os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=parent), "wb") as file:
            self._user.chown(file.fileno())
            if own is not None:
                os.fchmod(file.fileno(), os.fstat(own).st_mode & 0o777)
                with contextlib.suppress(PermissionError), open(_path_of(own), "rb") as original:
                    shutil.copyfileobj(original, file)
        if own is None and machine is not None:
            self._bind(path, machine, parent)

    def _bind(self, path: str, source: int, parent: int) -> None:
        point = f"{_path_of(parent)}/{os.path.basename(path)}"
        linux.mount(_path_of(source), point, linux.BIND | linux.RECURSIVE, name=path)
        self._bound.add(path)

    def _overlay(self, path: str, parent: int, lower: list[int]) -> None:
        point, work = f"{_path_of(parent)}/{os.path.basename(path)}", f"{_path_of(self._work)}/{len(self.mounts)}"
        flags, options = linux.NO_SETUID | linux.NO_DEVICES, self._settings.sandbox.overlay_options
        layers = ":".join(map(_path_of, lower))
        if self._user.separate:
            # An overlay reads its layers with the rights of its mounter, and shows a folder with the skeleton's owner.
            # So one that root mounted would open a folder that the machine has closed since the skeleton was made.
            reading = f"lowerdir={layers}:{_path_of(self._work)}/empty,{options.removesuffix(',volatile')}"
            with linux.file_rights_of(self._user.uid, self._user.gid, self._user.groups):
                linux.mount("overlay", point, flags | linux.READ_ONLY, "overlay", reading, path)
            layers = point
        os.mkdir(work)
        with _opened(path[1:], self._upper) as upper:
            assert upper is not None
            writing = f"lowerdir={layers},upperdir={_path_of(upper)},workdir={work},{options}"
            linux.mount("overlay", point, flags, "overlay", writing, path)
        self.mounts.add(path)


def _has_pool_layer(settings: WorkerSettings, assignment: Assignment) -> bool:
    is_setup = assignment.prepares_home and assignment.id > 0  # The health script's id is negative.
    return assignment.home != "private" and not is_setup and os.path.islink(pool_link(settings))


@contextlib.contextmanager
def _opened(name: str, folder: int | None) -> Iterator[int | None]:
    """Yields a descriptor of an entry, which may be a link, or None if there is none."""
    descriptor = None
    if folder is not None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _kind_of(entry: int | None) -> int:
    return 0 if entry is None else stat.S_IFMT(os.fstat(entry).st_mode)


def _names_in(folder: int | None) -> set[str]:
    with contextlib.suppress(PermissionError):
        return set() if folder is None else set(os.listdir(_path_of(folder)))
    return set()


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
