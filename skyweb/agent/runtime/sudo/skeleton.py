"""Builds and caches skeletons: copies of a system folder's tree of folders, which the job user owns.

An overlay shows each folder with the owner of its topmost layer, so a skeleton lets the job user add, replace and
delete files anywhere. It also has copies of the files that programs change in place. It is read and made with the job
user's rights, so a file or folder that the user may not read becomes an empty one.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from skyweb.agent.sandbox.layout import overlay_attribute
from skyweb.agent.sandbox.policy import Access, Policy
from skyweb.agent.sandbox.system_layer import COMMANDS, LAYERED, PROGRAMS, SYSTEM_MOUNTS
from skyweb.agent.system import linux
from skyweb.agent.system.folder import remove
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import WorkerSettings

# Folders whose files are copied, less those in _NOT_COPIED.
COPIED = (
    *("/etc", "/var/lib/dpkg", "/var/cache/debconf", "/var/lib/ucf", "/var/lib/pam", "/var/lib/xml-core"),
    *("/var/lib/sgml-base", "/var/lib/systemd/deb-systemd-helper-enabled", "/var/lib/rpm", "/var/lib/dnf"),
)
# dpkg only ever replaces the first. A copy of the others would not follow the machine's.
_NOT_COPIED = ("/var/lib/dpkg/info", "/etc/resolv.conf", "/etc/ld.so.cache")
_ALSO_COPIED = re.compile(r"/var/lib/(apt/lists/.*Release(\.gpg)?|shells\.state)")
# The job starts with these folders empty. Files in the last, from an upgrade of the machine, would stop the job's apt.
_BLANK = ("/var/log/apt", "/var/cache/swcatalog", "/var/cache/app-info", "/var/lib/dpkg/updates")
# Locks, and logs that programs append to. The job starts with empty ones.
_EMPTIED = (
    *("/var/lib/apt/lists/lock", "/var/cache/apt/archives/lock", "/var/log/dpkg.log"),
    *("/var/log/alternatives.log", "/var/log/fontconfig.log", "/var/log/faillog", "/var/log/lastlog"),
    *("/var/log/dnf.log", "/var/log/dnf.rpm.log", "/var/log/dnf.librepo.log", "/var/log/hawkey.log"),
)
# Walking the folders of PROGRAMS takes seconds, so their skeletons are renewed only when one of these changes.
_PACKAGE_MARKS = (
    *("/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/var/lib/rpm/Packages"),
    *("/usr/bin", "/usr/lib", "/usr/share", "/usr/local", "/usr/local/lib", "/usr/local/share"),
)
_MAX_VAR_DEPTH = 5  # Packages keep no deeper folders there, and the machine may have large trees of data.
_SUDO = "/usr/bin/sudo"


def link_all(settings: WorkerSettings, policy: Policy, links: Path) -> None:
    """Fills the new folder `links` as `SystemLayer` expects. A skeleton is kept for as long as a job links to it."""
    cache, kept = Path(settings.jobs, "system/skeletons"), list[str]()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()  # A power cut may leave a skeleton with empty files.
    for folder in (cache, links):
        folder.mkdir(parents=True, exist_ok=True)
    with open(cache.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for top in LAYERED:
            plan = _Plan(settings, policy, top)
            if top not in plan.mounts and os.path.isdir(top) and not os.path.islink(top):
                key = hashlib.sha256(repr((boot, plan.key())).encode()).hexdigest()[:16]
                if not (skeleton := cache / f"{top[1:]}-{key}").exists():
                    _remove_unused(settings, cache, top)
                    plan.build(skeleton)
                (links / top[1:]).symlink_to(skeleton)
                kept += plan.kept
    (links / "kept").write_text(json.dumps(kept))


class _Plan:
    """What the skeleton of one folder holds."""

    def __init__(self, settings: WorkerSettings, policy: Policy, top: str) -> None:
        self.mounts = linux.mount_points().keys() - SYSTEM_MOUNTS
        self.kept: list[str] = []  # Folders that the job user may write anyway, or that have a socket.
        self._user, self._policy, self._top = settings.user, policy, top
        self._folders: list[str] = []
        self._closed: list[str] = []  # Folders that start empty, as those do that the job user may not enter.
        self._files: dict[str, tuple[int, int]] = {}  # Those to copy, each with its inode and time of change.
        self._empty: list[str] = []

    def key(self) -> object:
        """Returns something that changes when the skeleton must."""
        if self._top in PROGRAMS:
            return [os.stat(path).st_ctime_ns for path in _PACKAGE_MARKS if os.path.exists(path)]
        self._walk()
        return self._folders, self._closed, self._files, self._empty

    def build(self, skeleton: Path) -> None:
        if not self._folders:
            self._walk()
        draft = skeleton.with_name("draft")
        remove([str(draft)])
        draft.mkdir()
        self._user.chown(str(draft))

        def copy_of(path: str) -> str:
            return f"{draft}{path.removeprefix(self._top)}"

        with self._user.impersonate():
            self._fill(copy_of)
        for path in self._closed:
            os.setxattr(copy_of(path), overlay_attribute("opaque"), b"y")
        draft.rename(skeleton)

    def _fill(self, copy_of: Callable[[str], str]) -> None:
        for path in (*self._folders[1:], *self._closed):
            os.mkdir(copy_of(path))
        for path in self._empty:
            Path(copy_of(path)).touch()
        for path in self._files:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(path, copy_of(path), follow_symlinks=False)
        if os.path.dirname(_SUDO) in self._folders:
            os.symlink(f"{COMMANDS}/sudo", copy_of(_SUDO))

    def _walk(self) -> None:
        with self._user.impersonate():
            self._visit(self._top)

    def _visit(self, folder: str) -> None:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except PermissionError:
            if not os.access(folder, os.X_OK):
                self._closed.append(folder)
            elif self._top == "/var":
                self.kept.append(folder)
            return
        except FileNotFoundError:
            return
        if self._top == "/var" and self._must_keep(folder, entries):
            self.kept.append(folder)
            return
        self._folders.append(folder)
        is_copied = is_within(folder, *COPIED) and folder not in _NOT_COPIED
        is_deepest = self._top == "/var" and folder.count("/") == _MAX_VAR_DEPTH and not is_copied
        for entry in entries:
            if self._policy.rules.get(entry.path) == Access.HIDDEN:
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.path in _BLANK:
                    self._closed.append(entry.path)
                elif not is_deepest and entry.path not in self.mounts:
                    self._visit(entry.path)
            elif entry.path in _EMPTIED:
                self._empty.append(entry.path)
            elif (is_copied and entry.path not in _NOT_COPIED) or _ALSO_COPIED.fullmatch(entry.path):
                self._add_file(entry.path)

    def _must_keep(self, folder: str, entries: list[os.DirEntry[str]]) -> bool:
        """An overlay would throw away what the job writes there, and cannot connect to a socket such as SSSD's."""
        if os.access(folder, os.W_OK) and self._policy.access(folder) == Access.WRITE:
            return True
        usual = (entry.is_symlink() or entry.is_dir() or entry.is_file() for entry in entries)
        return folder != self._top and not all(usual)

    def _add_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            found = os.lstat(path)
            if stat.S_ISLNK(found.st_mode) or (stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK)):
                self._files[path] = found.st_ino, found.st_ctime_ns
            elif stat.S_ISREG(found.st_mode):
                self._empty.append(path)


def _remove_unused(settings: WorkerSettings, cache: Path, top: str) -> None:
    used = set()
    for data in Path(settings.jobs).glob("*.data"):
        with contextlib.suppress(OSError):
            used.add((data / f"system/skeleton{top}").readlink())
    for skeleton in set(cache.glob(f"{top[1:]}-*")) - used:
        # It is renamed first, so that one that is half removed is never used.
        remove([str(cache / "draft")])
        remove([str(skeleton.rename(cache / "draft"))])
