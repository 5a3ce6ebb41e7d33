"""A mounted bucket, and the sending of its last writes.

rclone's own queue is not relied on at the end. It may wait an hour for a file, it can mark a file as sent when it has
sent the one before, and an upload that it has abandoned can still arrive after a newer one.
"""

import contextlib
import json
import os
import re
import stat
import subprocess
import time
from collections import Counter
from pathlib import Path

from skyweb.agent.data.rclone import Remote
from skyweb.agent.system import commands, processes
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.folder import read_range, unmount

MOUNT_PATIENCE = 120
FAILING_PATIENCE = 120  # Seconds for which uploads may fail, with none succeeding, before a flush gives up.
STRAGGLE = 5  # Seconds that an abandoned upload is given to arrive, before the bucket's copy is looked at.
WARNING_INTERVAL = 60
SHARED_PATIENCE = 3600
_SETBACK = re.compile(r" : (.*): vfs cache: (?:upload canceled|failed to upload .*?: (.*(?:\ncaused by.*)?))")
_NEW_VERSION = re.compile(r' INFO  : (.*): vfs cache: (?:queuing for upload|renamed in cache to "(.*)")')
# The folders for what is left when the mount ends. A file that was rewritten is sent unless the bucket's is as new.
_UNSENT, _REWRITTEN, _INCOMPLETE = "unsent", "rewritten", "incomplete"


class Mounted:
    def __init__(self, url: str, remote: Remote, point: Path, cache: Path, flags: list[str]) -> None:
        self.left = cache / "left"
        self._url, self._remote, self._point, self._cache, self._log = url, remote, point, cache, cache / "log"
        self._environment = remote.environment | {"RCLONE_CONFIG_STORE_NO_CHECK_BUCKET": "true"}
        self._set_back: set[str] = set()
        self._read, self._failures, self._quiet_until, self._settled_at = 0, 0, 0.0, 0.0
        with self._log.open("wb") as log:
            command = ["rclone", "mount", "--log-level=INFO", "--stats=0", *flags, remote.path, str(point)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=self._environment)

    def wait(self) -> None:
        deadline = time.monotonic() + MOUNT_PATIENCE
        while not os.path.ismount(self._point):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise Unavailable(f"cannot mount {self._url}: {self._last_words()}")
            time.sleep(0.02)

    def check(self) -> None:
        if self._process.poll() is not None:
            raise Unavailable(f"the mount of {self._url} ended early: {self._last_words()}")
        lines = read_range(str(self._log), self._read, self._log.stat().st_size - self._read).rpartition(b"\n")[0]
        self._read += len(lines)
        for name, why in _SETBACK.findall(lines.decode(errors="replace")):
            abandoned = not why or "context canceled" in why
            self._set_back.add(name)
            self._failures += not abandoned
            self._settled_at = time.monotonic() + STRAGGLE
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + WARNING_INTERVAL
                why = "it was changed before its upload ended" if abandoned else why
                commands.write_to_log(f"[skyweb: {self._url} does not have the latest {name} yet: {why}]")

    def flush(self) -> None:
        """Lets the uploads that are under way finish, ends the mount, and sends the rest."""
        self.check()
        failures = self._failures
        while self._is_busy() and self._failures == failures:
            time.sleep(0.1)
            self.check()
        deadline = time.monotonic() + STRAGGLE  # A mark is brought up to date just after its file is closed.
        while time.monotonic() < deadline and not all(_state(mark)[1] for mark in _dirty(self._cache)):
            time.sleep(0.1)
        self.close()
        self._send(_UNSENT, "--no-check-dest")
        if _files(self.left / _REWRITTEN):
            time.sleep(max(0, self._settled_at - time.monotonic()))
        self._send(_REWRITTEN, "--update")
        if self.unsent():
            raise Unavailable(f"{self.shortfall()}: they were changed in place, and the rest could not be read")

    def close(self) -> None:
        """What the bucket may lack is then in `left`."""
        self._process.kill()
        self._process.wait()
        if not unmount([str(self._point)]):
            with contextlib.suppress(FileNotFoundError):
                self._point.rmdir()  # So that nothing can take it for the bucket.
        with self._log.open(errors="surrogateescape") as log:
            versions = Counter(found[2] or found[1] for line in log if (found := _NEW_VERSION.search(line)))
        rewritten = self._set_back | {name for name, count in versions.items() if count > 1}
        for store in self._cache.glob("vfsMeta/*"):
            marks = Path(store, self._remote.path.partition(":")[2])
            for mark in _files(marks):
                name, (dirty, whole) = os.path.relpath(mark, marks), _state(mark)
                data = self._cache / "vfs" / Path(mark).relative_to(store.parent)
                kinds = [_UNSENT if whole else _INCOMPLETE] * dirty + [_REWRITTEN] * (whole and name in rewritten)
                for kind in kinds if data.exists() else ():
                    (self.left / kind / name).parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        (self.left / kind / name).hardlink_to(data)
                data.unlink(missing_ok=True)

    def unsent(self) -> int:
        return len({os.lstat(file).st_ino for file in _files(self.left)})

    def shortfall(self) -> str:
        return f"{self.unsent()} of the files written did not reach {self._url}"

    def _is_busy(self) -> bool:
        """An upload holds its file open for reading. A file that is still being closed is open for writing too."""
        held = [link for link, path in _open_files(self._process.pid) if path.is_relative_to(self._cache / "vfs")]
        try:
            return any(not link.lstat().st_mode & stat.S_IWUSR for link in held) or bool(held and _dirty(self._cache))
        except FileNotFoundError:
            return True

    def _send(self, kind: str, flag: str) -> None:
        """Goes on for as long as the uploads are getting somewhere."""
        folder, deadline = self.left / kind, None
        command = ["rclone", "move", flag, "--no-traverse", "--transfers=16", "--retries=1", str(folder)]
        while count := len(_files(folder)):
            done = subprocess.run([*command, self._remote.path], capture_output=True, env=self._environment)
            if len(_files(folder)) < count:
                deadline = None
            elif time.monotonic() >= (deadline := deadline or time.monotonic() + FAILING_PATIENCE):
                raise Unavailable(f"{self.shortfall()}: {commands.reason(done.stderr.decode(errors='replace'))}")
            else:
                time.sleep(1)

    def _last_words(self) -> str:
        tail = read_range(str(self._log), max(0, self._log.stat().st_size - 2000), 2000).decode(errors="replace")
        return commands.reason(re.sub(".* INFO  : .*", "", tail))


def flush_shared(cache: Path) -> None:
    """For a pool's mount, where other jobs write too: waits for the files that are closed by now, and no others."""
    waiting, since = _dirty(cache), time.monotonic()
    for process in processes.snapshot() if waiting else ():
        names = {path.name for _, path in _open_files(process.pid) if not path.is_relative_to(cache)}
        waiting = {mark for mark in waiting if Path(mark).name not in names}
    while left := waiting & _dirty(cache):
        if left != waiting:
            waiting, since = left, time.monotonic()
        elif time.monotonic() - since > SHARED_PATIENCE:
            raise Unavailable(f"{Path(min(left)).name} has not reached the pool's bucket")
        time.sleep(0.2)


def _dirty(cache: Path) -> set[str]:
    return {mark for mark in _files(cache / "vfsMeta") if _state(mark)[0]}


def _state(mark: str) -> tuple[bool, bool]:
    """Whether rclone has yet to send a cached file, and whether the cache has all of it."""
    try:
        fields = json.loads(read_range(mark, 0, 1 << 24))
    except ValueError:  # It is being rewritten, as it is after an upload.
        return True, True
    return fields["Dirty"], sum(part["Size"] for part in fields["Rs"] or ()) >= fields["Size"]


def _files(folder: Path) -> list[str]:
    return [f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names]


def _open_files(pid: int) -> list[tuple[Path, Path]]:
    found = []
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append((link, link.readlink()))
    return found
