"""Makes single mounts in a new mount namespace, also of paths that earlier mounts have hidden.

A root agent mounts as root, but looks up and creates the destinations that a task names with the job user's rights, so
that the job gains no access to anything.
"""

import contextlib
import errno
import os
import stat
import sys
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path

from skyweb.agent.sandbox.layout import STAGING, Bind, Layout
from skyweb.agent.system import linux
from skyweb.agent.system.settings import WorkerSettings


class Mounter:
    """Create it before the process's root is changed."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.own_mounts: set[str] = set()  # Mounts that the policy does not name, and that must become read-only.
        self._user, self._overlay_options = settings.user, settings.sandbox.overlay_options
        # The machine's root stays mounted beneath the new one, where only these descriptors reach it.
        self._host, self._jobs = os.open("/", os.O_PATH), os.open(settings.jobs, os.O_PATH)
        self._host_path = os.readlink(_path_of(self._host)).rstrip("/")

    def enter_jobs_folder(self) -> None:
        os.fchdir(self._jobs)

    def bind(self, binds: Sequence[Bind], layout: Layout) -> None:
        """Mounts a job's data. A destination in a folder that the job cannot write is made in a copy of that."""
        if binds:  # One may cover Python's library, and this process has rights that the job lacks.
            sys.meta_path.clear()
        sources = [self._open(bind.source) for bind in binds]
        for number, (bind, source) in enumerate(zip(binds, sources, strict=True)):
            with self._user.impersonate():
                target = Path(os.path.realpath(bind.destination))
                nearest = next(str(path) for path in (target, *target.parents) if os.path.lexists(path))
                is_writable = os.access(nearest, os.W_OK)
            if target.parts[1:2] == ("proc",):  # Later mounts name their sources by paths in it.
                raise OSError(f"cannot mount at {bind.destination}, which is in /proc. Choose another destination")
            if nearest != str(target) and not is_writable:
                # The copy is on disk, since jobs write beside their mounts.
                copy = f"{_path_of(self._jobs)}/{layout.data}/shadows/{urllib.parse.quote(nearest, safe='')}"
                os.makedirs(copy, exist_ok=True)
                self._user.chown(copy)
                self.shadow(nearest, copy=copy)
            with self._user.impersonate():
                point = _open_mount_point(target, source)
            if bind.upper:
                self._overlay(source, bind, point, f"{layout.data}/layers/{number}")
            else:
                _bind(source, point, str(target))
            if bind.read_only:
                remount_read_only(str(target), linux.mount_points()[str(target)])

    def reveal(self, path: str, target: str) -> None:
        """Mounts a path of the machine, unless it has gone or the job could not reach the target."""
        try:
            source = self._open(path)
            with self._user.impersonate():
                point = _open_mount_point(Path(target), source)
        except (FileNotFoundError, PermissionError):
            return
        _bind(source, point, target)

    def replace_file(self, path: str, content: bytes) -> None:
        self.enter_jobs_folder()
        linux.mount("tmpfs", STAGING, 0, "tmpfs")
        Path(STAGING, "file").write_bytes(content)
        linux.mount(f"{STAGING}/file", path, linux.BIND)
        linux.unmount(STAGING)
        remount_read_only(path, 0)

    def shadow(self, folder: str, without: Collection[str] = (), copy: str = "") -> None:
        """Covers `folder` with a copy whose entries are bind mounts of its own, so that some can be added or left out.

        The copy is made in the folder `copy`, or else in memory. No entry is asked for its status, because it may be
        a network disk that does not answer.
        """
        with self._user.impersonate():
            entries = list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []
            original = os.open(folder, os.O_PATH)
        if copy and os.readlink(_path_of(original)) != folder:
            raise OSError(errno.ELOOP, f"{folder} is behind a link")
        self.enter_jobs_folder()
        if copy:
            linux.mount(copy, STAGING, linux.BIND)
        else:
            self.mount_empty(STAGING)
        # Otherwise the recursive bind of an entry that contains the copy would duplicate all the mounts made so far.
        linux.mount("none", STAGING, linux.UNBINDABLE)
        os.chdir(STAGING)
        filled = os.open(".", os.O_PATH)
        for entry in (entry for entry in entries if entry.name not in without):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.name, dir_fd=original), entry.name)
                else:
                    source = os.open(entry.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=original)
                    _bind(source, _open_entry(filled, entry.name, entry.is_dir(follow_symlinks=False)), entry.path)
        os.close(filled)
        linux.mount("none", ".", linux.PRIVATE)
        linux.mount(".", _path_of(original), linux.MOVE, name=folder)
        os.close(original)
        if folder == "/":
            os.chroot(".")
        self.own_mounts.add(folder)

    def mount_empty(self, path: str) -> None:
        options = f"mode=755,uid={self._user.uid}" if self._user.separate else "mode=755"
        linux.mount("tmpfs", path, linux.NO_SETUID | linux.NO_DEVICES, "tmpfs", options)

    def _overlay(self, source: int, bind: Bind, point: int, work: str) -> None:
        """Mounts an overlay on `point`, and closes it and `source`. `work` is relative to the jobs folder."""
        upper, work = self._open(bind.upper), f"{_path_of(self._jobs)}/{work}"
        os.makedirs(work)
        options = f"lowerdir={_path_of(source)},upperdir={_path_of(upper)},workdir={work},{self._overlay_options}"
        linux.mount(
            "overlay", _path_of(point), linux.NO_SETUID | linux.NO_DEVICES, "overlay", options, bind.destination
        )
        for descriptor in (source, upper, point):
            os.close(descriptor)

    def _open(self, path: str) -> int:
        """Opens a real path on the machine, also if it is hidden."""
        descriptor = os.open(f".{path}", os.O_PATH, dir_fd=self._host)
        if os.readlink(_path_of(descriptor)).rstrip("/") != (self._host_path + path).rstrip("/"):
            raise OSError(errno.ELOOP, f"{path} has been replaced with a link")
        return descriptor


def remount_read_only(point: str, flags: int) -> None:
    try:
        linux.mount("none", point, flags | linux.REMOUNT | linux.BIND | linux.READ_ONLY)
    except OSError as error:
        # With these errors another mount covers this one, or the job cannot reach it either.
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.EACCES):
            raise


def _open_mount_point(target: Path, source: int) -> int:
    """Opens or creates a real path. It follows no link, since one could lead through this process's descriptors."""
    is_folder, point = stat.S_ISDIR(os.fstat(source).st_mode), os.open("/", os.O_PATH)
    for depth, name in enumerate(target.parts[1:], 2):
        parent = point
        try:
            point = _open_entry(parent, name, is_folder or depth < len(target.parts))
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(target)) from None
        finally:
            os.close(parent)
    return point


def _open_entry(folder: int, name: str, is_folder: bool) -> int:
    flags = os.O_PATH | os.O_NOFOLLOW | (os.O_DIRECTORY if is_folder else 0)
    with contextlib.suppress(FileNotFoundError):
        return os.open(name, flags, dir_fd=folder)
    with contextlib.suppress(FileExistsError):
        if is_folder:
            os.mkdir(name, dir_fd=folder)
        else:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder))
    return os.open(name, flags, dir_fd=folder)


def _bind(source: int, point: int, name: str) -> None:
    """Mounts one descriptor on another, and closes both."""
    linux.mount(_path_of(source), _path_of(point), linux.BIND | linux.RECURSIVE, name=name)
    os.close(point)
    os.close(source)


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
