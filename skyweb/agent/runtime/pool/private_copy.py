"""Gives a job a private copy of its pool's files, on a worker that cannot mount an overlay.

The processes of the pool's setup can change its folders meanwhile, and must not lead the agent to other files. So each
entry is opened from its folder's descriptor, and no link is followed.
"""

import contextlib
import os
import re
import stat
import sys

from skyweb.agent.runtime.environments.copying import has_cloned
from skyweb.agent.runtime.pool.surveys import LARGE_FILE, Survey
from skyweb.agent.system.space import SpaceCheck
from skyweb.snapshots.tree import opened

REPOSITORY = ".git"  # The job's replaces the pool's, since two histories cannot be mixed.
_LINKED_PACKAGE_FILE = 4096  # Bytes. A smaller file takes no more space than a link does.
_FOLDER, _NEW_FILE = os.O_RDONLY | os.O_DIRECTORY, os.O_WRONLY | os.O_CREAT | os.O_EXCL
# Files in which installers write the home's full path: scripts, shell settings, and pointers to editable packages.
_NAMES_HOME = re.compile(r"home/(\.[^/]+|(.*/)?((conda)?bin/[^/]+|__editable__[^/]+\.py|[^/]+\.(pth|egg-link|sh)))")


class PrivateCopy:
    """Adds the pool's entries that the job's folder lacks. Use it as the job user, before the job starts.

    `pool` is where the job sees the pool's own folders. If the job's home has another path than that of the setup,
    `moved` holds the setup's and then the job's.
    """

    def __init__(self, jobs: str, job: str, survey: Survey, pool: str, moved: tuple[str, str] | None) -> None:
        self._jobs, self._job, self._pool, self._heavy = jobs, job, pool, set(survey.heavy_folders)
        self._moved = moved
        self._check_space, self._can_clone = SpaceCheck(jobs), sys.platform == "linux"

    def add(self, top: str) -> None:
        with (
            opened(f"{self._jobs}/{top}", _FOLDER, None) as source,
            opened(f"{self._job}/{top}", _FOLDER, None) as target,
        ):
            self._fill(source, target, top)

    def _fill(self, source: int, target: int, folder: str) -> None:
        own = set(os.listdir(target))
        for name in os.listdir(source):
            path = f"{folder}/{name}"
            try:
                found = os.lstat(name, dir_fd=source)
                if name not in own:
                    self._add_entry(source, target, name, path, found)
                elif _are_merged(name, found, os.lstat(name, dir_fd=target)):
                    with opened(name, _FOLDER, source) as inner_source, opened(name, _FOLDER, target) as inner_target:
                        self._fill(inner_source, inner_target, path)
            except FileNotFoundError:
                continue  # It has just been deleted.
            except PermissionError:  # It may belong to a container's user, as the job does.
                with contextlib.suppress(FileExistsError):
                    os.symlink(f"{self._pool}/{path}", name, dir_fd=target)

    def _add_entry(self, source: int, target: int, name: str, path: str, found: os.stat_result) -> None:
        if stat.S_ISLNK(found.st_mode):
            os.symlink(self._relocated(os.readlink(os.fsencode(name), dir_fd=source)), name, dir_fd=target)
        elif not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            return
        elif self._is_heavy(path, found):
            os.symlink(f"{self._pool}/{path}", name, dir_fd=target)
        elif stat.S_ISDIR(found.st_mode):
            with opened(name, _FOLDER, source) as inner_source:
                os.mkdir(name, 0o700, dir_fd=target)
                with opened(name, _FOLDER, target) as inner_target:
                    self._fill(inner_source, inner_target, path)
                    _copy_attributes(found, inner_target)
        elif not self._copy_file(source, target, name, path, found):
            os.unlink(name, dir_fd=target)
            os.symlink(f"{self._pool}/{path}", name, dir_fd=target)

    def _is_heavy(self, path: str, found: os.stat_result) -> bool:
        """Whether to link an entry without trying to copy it.

        The files of a heavy folder are only reached if the job has a folder of that name too.
        """
        if stat.S_ISDIR(found.st_mode):
            return path in self._heavy
        folder = path.rpartition("/")[0]
        # Installers replace a package's files and never write into them, so a link does as well as a copy.
        is_package_file = found.st_size >= _LINKED_PACKAGE_FILE and "/site-packages/" in folder
        return folder in self._heavy or (is_package_file and not self._can_clone)

    def _copy_file(self, source: int, target: int, name: str, path: str, found: os.stat_result) -> bool:
        """Returns False, and leaves an empty file, if the file is large and the file system cannot share its blocks."""
        # A Python that is reached through a link takes the pool's folder for its own.
        is_large = found.st_size >= LARGE_FILE and not re.search(r"/bin/python[\d.]+$", path)
        may_name_home = self._moved and not is_large and _NAMES_HOME.fullmatch(path)
        with opened(name, os.O_RDONLY, source) as old, opened(name, _NEW_FILE, target) as new:
            if may_name_home or not self._clone(old, new):
                if is_large:
                    return False
                data = os.read(old, found.st_size)
                data = self._relocated(data) if may_name_home and b"\0" not in data else data
                self._check_space(len(data))
                while data:
                    data = data[os.write(new, data) :]
            _copy_attributes(found, new)
        return True

    def _clone(self, old: int, new: int) -> bool:
        self._can_clone = self._can_clone and has_cloned(old, new)
        return self._can_clone

    def _relocated(self, text: bytes) -> bytes:
        """Replaces the path of the setup's home with that of the job's."""
        if not self._moved:
            return text
        old, new = map(os.fsencode, self._moved)
        return re.sub(re.escape(old) + rb"(?![\w.-])", lambda _: new, text)


def _are_merged(name: str, pools: os.stat_result, own: os.stat_result) -> bool:
    return stat.S_ISDIR(pools.st_mode) and stat.S_ISDIR(own.st_mode) and name != REPOSITORY


def _copy_attributes(found: os.stat_result, descriptor: int) -> None:
    os.fchmod(descriptor, found.st_mode & 0o1777)
    os.utime(descriptor, ns=(found.st_atime_ns, found.st_mtime_ns))  # Python's and make's caches depend on the times.
