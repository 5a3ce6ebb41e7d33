"""Lists a job's output as it is to be saved, and opens its files.

The job can change the folder meanwhile, and the agent may be root. So no path is opened through a link, and the only
links whose targets are saved lead into the job's own home.
"""

import contextlib
import os
import posixpath
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.checkpoints import overlay
from skyweb.agent.runtime import job_links
from skyweb.agent.runtime.home import OVERLAY_MARKER, WORKDIR, WORKDIR_LINK
from skyweb.agent.sandbox.layout import POOL
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import JOB_FOLDER
from skyweb.snapshots import manifest, tree
from skyweb.snapshots.chunks import SnapshotError
from skyweb.snapshots.tree import File

REQUESTS = ".skyweb-checkpoint"  # The folder in the output through which `skyweb-checkpoint` asks for a snapshot.
_MAX_LINK_DEPTH, _MAX_LINK_CHAIN = 3, 40
_WORKDIR = f"home/{WORKDIR}"
Files = dict[str, File]


class OutputFolder:
    """`job` is the job's folder. `original` is where it was while the job ran, which absolute links may name."""

    def __init__(self, job: Path, original: Path) -> None:
        self.job, self.path, self._original = job, job / "output", str(original)
        self._jobs = original.parent
        self.notices: dict[str, str] = {}  # By a link's name: what the owner should know of it.
        self._followed: dict[str, str] = {}  # A link's name -> its target, relative to the job's folder.

    def scan(self) -> Files:
        files: Files = {}
        self._followed = {}
        self.job.stat()  # The job may delete its output, but a missing job folder must not pass for an empty output.
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISDIR(self.path.lstat().st_mode):
                raise NotADirectoryError("the job replaced it with a link or a file. Put links inside it instead")
            for file in self._scan("output", "", 0):
                files[file.name] = file
                if len(files) > manifest.MAX_ENTRIES:
                    raise SnapshotError(f"it has over {manifest.MAX_ENTRIES:,} files; pack small ones into an archive")
        return files

    def open(self, file: File) -> int:
        """Raises `tree.Changed` if the name no longer leads to the listed file."""
        return tree.open_file(self.job, self._location(file.name), file)

    def head(self, file: File, size: int) -> bytes:
        try:
            descriptor = self.open(file)
        except tree.Changed:
            return b""
        try:
            return os.pread(descriptor, size, 0)
        finally:
            os.close(descriptor)

    def now_ns(self) -> int:
        """Returns the time by the file system's clock, which on NFS is another machine's."""
        with contextlib.suppress(OSError):
            os.utime(self.job)
            return self.job.stat().st_mtime_ns
        return time.time_ns()

    @property
    def has_followed_links(self) -> bool:
        return bool(self._followed)

    def _scan(self, location: str, prefix: str, depth: int) -> Iterator[File]:
        folder = tree.open_folder(self.job, location.split("/"), create=False)
        for file in tree.scan_open(folder, lambda name, _: name != REQUESTS, prefix):
            if not file.link:
                yield file
                continue
            inner = posixpath.normpath(posixpath.join(posixpath.dirname(file.name[len(prefix) :]), file.link))
            if inner.split("/")[0] in ("", ".."):
                yield from self._resolve(file, depth)
            else:
                yield file

    def _resolve(self, link: File, depth: int) -> Iterator[File]:
        """Yields what to save for a link that leads out of the folder that is being listed."""
        target = self._target_of(self._location(link.name))
        top, _, rest = target.partition("/")
        if top == "output":  # Only a relative link stays right in a download, or on a worker with no namespaces.
            yield link._replace(link=posixpath.relpath(f"/{rest}", f"/{posixpath.dirname(link.name)}"))
            return
        shown = f"$SKYWEB_OUTPUT/{link.name} is a link to {link.link}"
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if (layer := self._workdir_layer(target)) and not os.path.lexists(self.job / target):
                target = overlay.beneath(self.job, _WORKDIR, layer, target) or target
            found = self._status(target) if top == "home" and depth < _MAX_LINK_DEPTH else None
            if found and (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
                self._followed[link.name] = target
                if not depth:
                    self.notices[link.name] = f"{shown}, which is deleted with the job, so a copy is saved instead."
                yield File.of(link.name, found)
                if stat.S_ISDIR(found.st_mode):
                    yield from self._scan_followed(link.name, target, depth)
                return
        if not depth:
            self.notices[link.name] = (
                f"{shown}, which is outside the output and is not saved. Copy it there to keep it."
            )
        yield link

    def _scan_followed(self, name: str, target: str, depth: int) -> Iterator[File]:
        """Yields what is in a folder of the job's home. The pool's own files there are saved as links."""
        folders, pools = {name: target}, (f"{POOL}/", f"{self._jobs}/home/")
        has_pools_files, is_overlay = False, os.path.lexists(self.job / OVERLAY_MARKER)
        for file in self._scan(target, f"{name}/", depth + 1):
            has_pools_files |= file.link.startswith(pools)
            if file.link and is_overlay:
                end = self._target_of(self._location(file.name))
                has_pools_files |= end.startswith("home/") and not os.path.lexists(self.job / end)
            if stat.S_ISDIR(file.mode) and self._location(file.name) == target + file.name[len(name) :]:
                folders[file.name] = self._location(file.name)
            yield file
        for inner, folder in folders.items():
            yield from self._scan_uploaded(inner, folder, depth)
        lower = self._relative(self._jobs / "home")
        for inner, folder in folders.items() if is_overlay else ():
            for path, found in overlay.entries_beneath(self.job, "home", lower, folder):
                has_pools_files = True
                file = File.of(f"{inner}/{posixpath.basename(path)}", found, f"{JOB_FOLDER}/home{path[len(lower) :]}")
                yield file._replace(mode=stat.S_IFLNK | 0o777, size=0)
        if has_pools_files:
            self.notices[name] = (
                f"$SKYWEB_OUTPUT/{name} is a link to a folder with files of the job's pool. Those are saved only as"
                " links, which work in that pool. Copy the folder into the output with `cp -rL` to keep them."
            )

    def _scan_uploaded(self, name: str, location: str, depth: int) -> Iterator[File]:
        """Yields the unchanged files of a large workdir that show through one of the job's folders."""
        layer = self._workdir_layer(location)
        for path, found in overlay.entries_beneath(self.job, _WORKDIR, layer, location) if layer else ():
            self._followed[inner := f"{name}/{posixpath.basename(path)}"] = path
            yield File.of(inner, found, self._read_link(path))
            if stat.S_ISDIR(found.st_mode):
                yield from self._scan(path, f"{inner}/", depth + 1)

    def _workdir_layer(self, location: str) -> str:
        """Returns the folder beneath the workdir, if that is an overlay and holds `location`, or else ""."""
        link = f"{self._original}.data/{WORKDIR_LINK}"
        return self._relative(link) if is_within(location, _WORKDIR) and os.path.exists(link) else ""

    def _relative(self, path: str | Path) -> str:
        return os.path.relpath(os.path.realpath(path), os.path.realpath(self.job))

    def _target_of(self, link: str) -> str:
        """Returns where a link leads as the job saw it. Both paths are relative to the job's folder.

        It stops at a link in the output, since that one is saved too.
        """
        job = path = os.path.realpath(self.job)
        names, followed = link.split("/")[::-1], 0
        tops = (self._original, os.path.realpath(self._original))
        while names:
            path = os.path.normpath(os.path.join(path, names.pop()))
            # Such a path may by now be a link to a later attempt's folder, so it is not followed.
            if path in tops or job_links.is_job_folder(path):
                path = job
            is_saved = followed and path.startswith(f"{job}/output/") and ".." not in names
            # The machine's other links are not the job's: its /tmp is another folder, and much is hidden from it.
            if path.startswith(f"{job}/") and not is_saved and (target := self._read_link(path[len(job) + 1 :])):
                if (followed := followed + 1) > _MAX_LINK_CHAIN:
                    return os.pardir
                path = "/" if target.startswith("/") else os.path.dirname(path)
                names += target.split("/")[::-1]
        return os.path.relpath(path, job)

    def _read_link(self, location: str) -> str:
        *parents, name = location.split("/")
        with contextlib.suppress(OSError), tree.opened_folder(self.job, parents) as folder:
            return os.readlink(name, dir_fd=folder)
        return ""

    def _status(self, location: str) -> os.stat_result:
        *parents, name = location.split("/")
        with tree.opened_folder(self.job, parents) as folder:
            return os.lstat(name, dir_fd=folder)

    def _location(self, name: str) -> str:
        """Returns the path of a listed file, relative to the job's folder."""
        for start in (name, *manifest.parents(name)) if self._followed else ():
            if start in self._followed:
                return self._followed[start] + name[len(start) :]
        return f"output/{name}"
