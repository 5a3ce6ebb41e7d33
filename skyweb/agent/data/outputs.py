"""Restores $SKYWEB_OUTPUT from the server, and saves its changes there. The server's side is jobs/storage/outputs.py.

The job can change the folder during a save, and the agent may be root, so links in the folder are never followed.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import logging
import os
import signal
import stat
import sys
import threading
import time
import urllib.error
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from skyweb import archive
from skyweb.agent.data.uploads import BadUpload
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import background
from skyweb.agent.system.backoff import Backoff
from skyweb.agent.system.folder import MAX_DETAIL, remove
from skyweb.agent.system.server import NETWORK_ERRORS, Server
from skyweb.agent.system.space import SpaceCheck
from skyweb.protocol import OUTPUT_PIECE, OUTPUT_ROUTE, Cause, Observation

log = logging.getLogger(__name__)
T = TypeVar("T")

PART_BYTES = 4 << 20
TIMEOUT = 600  # Seconds. It is long because the server verifies a whole file before it answers the last piece.
TRIES = 5
ADOPTED_INTERVAL = 5  # Seconds between saves of an adopted job's output, until the server gives the real interval.
CLOCK_TICK = 1  # Seconds. A file that changed this recently could change again without getting new timestamps.
CONFLICT, NOT_WANTED, OUTAGES = 409, 410, (408, 429, 502, 503, 504)


class _Refusal(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Outage(Exception):
    """A network or server error, which is retried, unlike an error of the worker's disk."""


class Outputs:
    def __init__(self, settings: WorkerSettings, server: Server) -> None:
        self._settings, self._server = settings, server
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._outputs: dict[int, _Output] = {}  # Only for the allocations that have written or restored an output.

    async def restore(self, allocation: int) -> None:
        """Downloads the task's saved output, retrying through any outage.

        Raises BadUpload, or OSError for a disk error.
        """
        try:
            await background.in_thread(self._output(allocation).restore)
        except (_Refusal, archive.ArchiveError) as error:
            raise BadUpload(f"cannot restore $SKYWEB_OUTPUT: {error}") from None

    def watch(self, allocation: int, interval: float = ADOPTED_INTERVAL) -> None:
        """Saves the allocation's output every `interval` seconds."""

        async def save(output: _Output) -> None:
            await background.in_thread(output.save)
            if allocation in self._timers:
                self.watch(allocation, output.interval or interval)

        def save_if_any() -> None:
            if self._has_any(allocation):
                background.start(save(self._output(allocation)))
            else:
                self.watch(allocation, interval)

        if allocation > 0:  # Health checks have negative ids, and no output.
            self._timers[allocation] = asyncio.get_running_loop().call_later(interval, save_if_any)

    def finish(self, end: Observation, callback: Callable[[Observation], None]) -> None:
        """Saves the output for the last time, then calls `callback` with `end`.

        If the job succeeded but the save fails, the cause in `end` becomes UNSAVED.
        """

        async def save(output: _Output) -> None:
            if failure := await background.in_thread(output.save_last):
                had_succeeded = end.cause == Cause.EXITED and end.exit_code == 0
                callback(replace(end, cause=Cause.UNSAVED, detail=failure[:MAX_DETAIL]) if had_succeeded else end)
            else:
                callback(end)

        if timer := self._timers.pop(end.id, None):
            timer.cancel()
        if end.id < 0 or not self._has_any(end.id):
            callback(end)
        elif not (output := self._output(end.id)).finishing:
            output.finishing = True
            background.start(save(output))

    def unwatch(self, allocation: int) -> None:
        if timer := self._timers.pop(allocation, None):
            timer.cancel()
        if output := self._outputs.pop(allocation, None):
            output.dropped.set()

    def _output(self, allocation: int) -> "_Output":
        if allocation not in self._outputs:
            self._outputs[allocation] = _Output(self._settings, self._server, allocation)
        return self._outputs[allocation]

    def _has_any(self, allocation: int) -> bool:
        folder = f"{self._settings.jobs}/{allocation}/output"
        if allocation in self._outputs or os.access(f"{folder}.json", os.F_OK):
            return True
        try:
            with os.scandir(folder) as children:
                return any(children)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)


class _Output:
    """One allocation's output. Its methods block, so they run on threads."""

    def __init__(self, settings: WorkerSettings, server: Server, allocation: int) -> None:
        self.interval, self.finishing, self.dropped = 0.0, False, threading.Event()
        self._settings, self._server, self._id = settings, server, allocation
        self._route = OUTPUT_ROUTE.format(allocation=allocation)
        self._folder = Path(settings.jobs, str(allocation), "output")
        self._lock = threading.Lock()
        # The files that were open for writing at an earlier save: name -> (size, digest) at that time.
        self._open_files: dict[str, tuple[int, str]] = {}
        self._pieces = bytearray()
        # `_stamps`, `_failure` and `_restored_at` are also stored in this file, so that they survive an agent restart.
        self._state_file = self._folder.with_suffix(".json")
        # By path in the output: its `_stamp` when it was saved. An empty stamp makes the next save check the path
        # again.
        self._stamps: dict[str, str] = {}
        self._failure = ""  # Why the latest save failed.
        # When the server was last restored from a backup, as of the latest save.
        self._restored_at: float | None = None
        with contextlib.suppress(OSError, ValueError):
            self._stamps, self._failure, self._restored_at = json.loads(self._state_file.read_bytes())

    def restore(self) -> None:
        def fetch() -> None:
            remove([str(self._folder)])
            with self._translate_errors():
                self._response = self._server.open(self._route, timeout=TIMEOUT)
            with self._response:
                archive.extract(self, self._folder, self._folder, SpaceCheck(self._settings.jobs))

        # Remember when the server was last restored from a backup, so that `_save` can notice a later restore.
        restored_at = self._call("GET", "/terms").get("restored_at")
        self._retry_outages(fetch)
        if (user := self._settings.user).separate:
            # Bottom-up, so that the job user cannot replace a path with a link before that path is reached.
            for name in [*reversed(dict(_walk(self._folder))), ""]:
                os.lchown(self._folder / name, user.uid, user.gid)
        self._stamps = {name: _stamp(found) for name, (found, _) in _walk(self._folder)}
        self._restored_at = restored_at
        self._write_state_file()

    def read(self, size: int) -> bytes:
        """Lets `archive.extract` read the server's response as a file."""
        with self._translate_errors():
            if len(data := self._response.read(size)) < size and data.strip(b"\0"):
                raise ConnectionError("the answer was cut off")
            return data

    def save(self, last: bool = False) -> bool:
        """Sends what has changed to the server. Returns whether the save succeeded."""
        with self._lock:
            try:
                for tries_left in reversed(range(TRIES)):
                    try:
                        self._save(last)
                        return True
                    except (_Refusal, FileNotFoundError) as error:
                        if isinstance(error, _Refusal) and error.status != CONFLICT:
                            raise
                        if not tries_left:
                            raise _Refusal("its files kept changing while they were being read") from None
            except (_Refusal, OSError, ValueError) as error:
                self._fail(error)
            return False

    def save_last(self) -> str:
        """Saves the output for the last time. Returns "", or the reason if the save failed.

        After a failure, the output is moved to `unsaved/` in this worker's jobs folder.
        """
        unsaved = Path(self._settings.jobs, "unsaved", str(self._id))
        if not unsaved.exists() and self.save(last=True):
            return ""
        with contextlib.suppress(OSError):
            unsaved.parent.mkdir(mode=0o700, exist_ok=True)
            self._folder.rename(unsaved)
            log.warning("The output of allocation %s was not saved, and is in %s.", self._id, unsaved)
        return self._failure and f"{self._failure}. It is in {unsaved}"

    def _save(self, last: bool) -> None:
        listed = dict(_walk(self._folder))
        removed = list(self._stamps.keys() - listed.keys())
        due = [name for name, (found, _) in listed.items() if self._stamps.get(name) != _stamp(found)]
        if not (due or removed or self._failure or (last and self._restored_at is not None)):
            return
        terms = self._call("GET", "/terms")
        # If the server has been restored from a backup since the last save, it may have lost files, so check them all.
        if self._restored_at not in (None, terms.get("restored_at")):
            self._stamps, due = dict.fromkeys(self._stamps, ""), list(listed)
        self._restored_at = terms.get("restored_at")
        self.interval, held = terms["interval"], set(terms["held"])
        size = sum(found.st_size for found, _ in listed.values() if stat.S_ISREG(found.st_mode))
        if size > terms["max_bytes"] or len(listed) > terms["max_entries"]:
            raise _Refusal(terms["too_large"])
        changed, stamps, self._pieces = {}, {}, bytearray()
        for name in due:
            found, content = listed[name]
            size, checked_at = 0, time.time()
            if stat.S_ISREG(found.st_mode):
                with self._opened(name) as file:
                    found = os.fstat(file)
                    size, content = found.st_size, _digest(file, found.st_size)
                    if not last and (_is_being_written(file) or os.fstat(file).st_mtime_ns != found.st_mtime_ns):
                        # The file is still being written, and may be a half-written checkpoint. Save only the bytes
                        # that it had at the previous save, and only if they are unchanged, as in a growing log.
                        earlier, self._open_files[name] = self._open_files.get(name, (0, "")), (size, content)
                        if not 0 < earlier[0] <= size or _digest(file, earlier[0]) != earlier[1]:
                            continue
                        (size, content), checked_at = earlier, 0
                    if content not in held:
                        self._send(file, size, content)
                        held.add(content)
            changed[name] = found.st_mode, size, found.st_mtime, content
            stamps[name] = _stamp(found) if checked_at - found.st_ctime > CLOCK_TICK else ""
        self._flush()
        if changed or removed or self._failure:
            # If the reply to the POST below is lost, the server may or may not have applied it. So first mark these
            # paths as unsaved, which makes the next save send them again.
            self._stamps |= dict.fromkeys([*changed, *removed], "")
            self._write_state_file()
            self._call("POST", "", json.dumps({"changed": changed, "removed": removed}).encode())
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if name in listed} | stamps
        self._failure = ""
        self._write_state_file()

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        *parents, base = ["output", *name.split("/")]
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, folder := archive.open_folder(self._folder.parent, parents, create=False))
            opened.callback(os.close, file := os.open(base, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise FileNotFoundError(name)
            yield file

    def _send(self, file: int, size: int, digest: str) -> None:
        for offset in range(0, size or 1, PART_BYTES):
            data = os.pread(file, min(PART_BYTES, size - offset), offset)
            if len(self._pieces) + len(data) > PART_BYTES:
                self._flush()
            self._pieces += OUTPUT_PIECE.pack(bytes.fromhex(digest), size, offset, len(data)) + data

    def _flush(self) -> None:
        if self._pieces:
            self._call("PUT", "", bytes(self._pieces))
            self._pieces = bytearray()

    def _fail(self, error: Exception) -> None:
        unwanted = isinstance(error, _Refusal) and error.status == NOT_WANTED
        failure = "" if unwanted else str(error).encode(errors="backslashreplace").decode().rstrip(".")[:MAX_DETAIL]
        if failure and failure != self._failure:
            log.warning("Cannot save the output of allocation %s: %s", self._id, failure)
            with contextlib.suppress(_Refusal):
                self._call("POST", "/failure", failure.encode())
        self._failure = failure
        self._write_state_file()

    def _write_state_file(self) -> None:
        with contextlib.suppress(OSError):  # If the disk is full, the next agent may resend files or miss a removal.
            draft = self._state_file.with_suffix(".new")
            draft.write_text(json.dumps([self._stamps, self._failure, self._restored_at]))
            draft.replace(self._state_file)

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        def once() -> Any:
            with self._translate_errors(), self._server.open(self._route + path, method, body, TIMEOUT) as response:
                return json.loads(response.read() or b"null")

        return self._retry_outages(once)

    def _retry_outages(self, work: Callable[[], T]) -> T:
        backoff = Backoff()
        while True:
            try:
                return work()
            except _Outage as error:
                if not backoff.failures:
                    log.warning("The output of allocation %s waits for the server: %s", self._id, error)
                self.dropped.wait(backoff.next_delay())

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if self.dropped.is_set():
            raise _Refusal("the job has ended", NOT_WANTED)
        try:
            yield
        except NETWORK_ERRORS as error:
            if not isinstance(error, urllib.error.HTTPError) or error.code in OUTAGES:
                raise _Outage(error) from None
            detail = f"the server answered {error.code} {error.reason}"
            with error, contextlib.suppress(*NETWORK_ERRORS, ValueError, LookupError, TypeError):
                detail = json.loads(error.read(4096))["detail"]
            raise _Refusal(detail, error.code) from None


def _walk(root: Path) -> Iterator[tuple[str, tuple[os.stat_result, str]]]:
    """Yields each file, folder and link by name, with its stat and a link's target.

    A folder comes before its contents.
    """
    folders, count = [""] * os.path.lexists(root), 0
    while folders and count <= archive.MAX_ENTRIES:
        prefix = folders.pop()
        folder = archive.open_folder(root.parent, f"{root.name}/{prefix}".split("/")[:-1], create=False)
        try:
            for base in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    found = os.lstat(base, dir_fd=folder)
                    link = os.readlink(base, dir_fd=folder) if stat.S_ISLNK(found.st_mode) else ""
                    if link or stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                        count += 1
                        yield prefix + base, (found, link)
                    if stat.S_ISDIR(found.st_mode) and prefix.count("/") < archive.MAX_DEPTH:
                        folders.append(f"{prefix}{base}/")
        finally:
            os.close(folder)


def _stamp(found: os.stat_result) -> str:
    """Returns a string that changes whenever the file, folder or link does."""
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _digest(file: int, size: int) -> str:
    hasher = hashlib.sha256()
    for offset in range(0, size, PART_BYTES):
        hasher.update(os.pread(file, min(PART_BYTES, size - offset), offset))
    return hasher.hexdigest()


def _is_being_written(file: int) -> bool:
    """Whether any process has the file open for writing, in which case Linux refuses a read lease on it."""
    if sys.platform == "linux":
        try:
            # The default signal for a broken lease, SIGIO, would kill the agent.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
