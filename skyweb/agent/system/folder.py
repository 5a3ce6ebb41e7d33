"""The layout of the worker folder, and the record that is kept there for each allocation.

token                   the secret that identifies this worker
agent.pid               the running agent's pid; the agent holds a lock on this file
allocations/ID.state    a Record: created by the agent to claim the id, then written only by the supervisor
allocations/ID.log
supervisors/NAME        each supervisor's socket
uploads/, bundles/
volumes/KEY             a volume's files, or a note of where they are. They stay when the worker is removed
server-users            the users who may own the server's port, if the server is on loopback
journal/                what this worker has run recently, for a server that is restored from a backup
reserve                 a file that reserves space, and is deleted when the disk is full
notice                  exists if the machine is about to be taken away, and says why
heard                   touched at each heartbeat that the server answers
keep.json               the server's settings for how long what could not be saved is kept
turn.json               whose jobs ran last, and what they left, on a worker that takes one user at a time
set-aside/              what may have been an earlier user's, from /tmp and the like; the agent never deletes it
in-place                the absolute paths that the last user's jobs made in a pod
jobs/                   the jobs' files; moved to /var/tmp if the job user cannot reach this folder
jobs/ID/                what a job may write: its home, output and tmp. The agent follows no link in it
jobs/ID.data/           what the agent keeps for that job, out of its reach: mounts, rclone's caches, layers
jobs/-PID.spare/        an empty job folder, which that supervisor keeps for its next job
jobs/caches/OWNER/      one user's ~/.cache
jobs/system/            skeletons for system layers, and `pool`, a link to the layer of the pool's setup
jobs/saved/             environments and workdirs for later jobs; see saved_folders.py
jobs/home/, jobs/tmp/   what the pool's setup prepared
jobs/unsaved/           outputs and bucket writes that could not be saved; each entry's mtime is when it came here
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.agent.system import kernel_tables
from skyweb.agent.system.paths import is_within
from skyweb.protocol import Keep, Observation, build

# A record is padded to this size and overwritten in place, so that a result can be recorded even on a full disk.
RECORD_SIZE = 4096
MAX_DETAIL = 250  # The most characters of an `Observation.detail` that are kept.
SUPERVISOR_NAME_SIZE = 16
UNSAVED = "unsaved"
OVERDUE_MARGIN = 600  # Seconds. It lets the server, which tells the owner, end the keeping of an output first.
_encode = json.JSONEncoder(default=vars).encode


class CannotStart(Exception):
    """The agent cannot run until the machine's owner fixes something, so restarting it would not help."""


@dataclass
class Stop:
    """What a job that did not succeed was writing in its output when it ended. Files are named by inode."""

    at: float  # When its script exited, or it was last signalled, as Unix time.
    was_running: bool = False  # The script was still running, and skyweb signalled it.
    is_sudden: bool = False  # Processes died before it could be seen what they were writing.
    has_handler: bool = False  # Some process could handle SIGTERM.
    killed_writing: list[int] = field(default_factory=list)  # Open in a process that the signal killed.
    handled_writing: list[int] = field(default_factory=list)  # Open only in processes that handle SIGTERM.
    is_disk_full: bool = False  # The script exited by itself with the disk nearly full, so a write may have failed.


@dataclass
class Record:
    """An allocation's state on disk. Agents and supervisors of different versions share it, so only add fields."""

    observation: Observation
    supervisor: str
    gpus: list[int]
    pid: int = 0  # The supervisor's pid. Signal it only while its socket is open, since pids are reused.
    memory_request: float | None = None  # As in the assignment.
    # False if the supervisor is too old to answer the pings by which the agent detects a hang.
    answers_pings: bool = False
    written_before: int | None = None  # `SupervisorResources.bytes_written` when the job started.
    written_after: int | None = None  # The same count when the job ended.
    result: Observation | None = None  # How the script ended, while the supervisor is still cleaning up.
    stop: Stop | None = None
    memory_limit: float | None = None  # The assignment's `memory`.
    prepares_home: bool = False  # As in the assignment.
    owner: str = ""  # As in the assignment.
    is_sandboxed: bool = False  # False if the supervisor is from before sandboxes.

    def write(self, descriptor: int) -> None:
        self.observation.detail = self.observation.detail[:MAX_DETAIL]
        text = _encode(self).encode()
        os.pwrite(descriptor, (b"%08x%s" % (zlib.crc32(text), text)).ljust(RECORD_SIZE), 0)


class Folder:
    """The worker folder. Paths used for every job are strings, since building `Path` objects is too slow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.allocations = path / "allocations"
        self.supervisors = path / "supervisors"
        self.uploads = path / "uploads"
        self.notice, self.heard = path / "notice", path / "heard"
        self.bundles, self.keep_file = path / "bundles", path / "keep.json"
        self.journal, self.reserve = path / "journal", path / "reserve"
        self.token, self.server_users = path / "token", path / "server-users"
        self.turn, self.set_aside, self.in_place = path / "turn.json", path / "set-aside", path / "in-place"
        self.pid_file = path / "agent.pid"
        self.supervisors_lock = path / "supervisors.lock"  # Every live supervisor holds a shared lock on it.
        self.supervisors_log = path / "supervisors.log"  # Empty unless a supervisor has crashed.

    def create(self) -> None:
        for private in (self.allocations, self.supervisors, self.uploads, self.bundles):
            private.mkdir(mode=0o700, exist_ok=True)

    def state(self, allocation: int) -> str:
        return f"{self.allocations}/{allocation}.state"

    def log(self, allocation: int) -> str:
        return f"{self.allocations}/{allocation}.log"

    def claimed(self) -> list[int]:
        """Returns the ids of the allocations that have a record."""
        return sorted(int(state.stem) for state in self.allocations.glob("*.state"))

    def claim(self, record: Record) -> None:
        """Creates an allocation's record, so that it cannot start twice. The agent must hold the folder's lock."""
        descriptor = os.open(self.state(record.observation.id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            record.write(descriptor)
        finally:
            os.close(descriptor)

    def read(self, allocation: int) -> Record | None:
        """Returns None if the record is missing, was corrupted by a power cut, or is being written right now."""
        data = read_range(self.state(allocation), 0, RECORD_SIZE).rstrip()
        if data[:8] != b"%08x" % zlib.crc32(data[8:]):
            return None
        return build(Record, json.loads(data[8:]))

    def keep(self) -> Keep:
        try:
            return build(Keep, json.loads(self.keep_file.read_bytes()))
        except (OSError, ValueError, TypeError, AttributeError):
            return Keep()

    def set_keep(self, keep: Keep) -> None:
        if keep != self.keep():
            # The file is overwritten in place, so that this works on a full disk.
            with (
                contextlib.suppress(OSError),
                open(os.open(self.keep_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file,
            ):
                file.write(_encode(keep).ljust(100))

    def listen(self, supervisor: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            with self._address(supervisor) as address:
                listener.bind(address)
            listener.listen()
        except OSError:
            listener.close()
            raise
        return listener

    def connect(self, supervisor: str) -> socket.socket | None:
        """Connects to a supervisor. Returns None only if it is dead, since its socket listens from before the fork."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self._address(supervisor) as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            return None
        return connection

    @contextlib.contextmanager
    def _address(self, supervisor: str) -> Iterator[str]:
        """Yields the path of a supervisor's socket. A path too long for a Unix socket gets a /proc/self/fd alias."""
        direct = self.supervisors / supervisor
        descriptor = os.open(self.supervisors, os.O_RDONLY)
        try:
            yield str(direct) if len(bytes(direct)) < 100 else f"/proc/self/fd/{descriptor}/{supervisor}"
        finally:
            os.close(descriptor)


def unsaved_since(jobs: str | Path) -> dict[Path, float]:
    """Maps each thing that is kept in a jobs folder because it could not be saved to the Unix time of its arrival."""
    found = {}
    for path in Path(jobs).glob(f"{UNSAVED}/*"):
        with contextlib.suppress(OSError):
            found[path] = path.lstat().st_mtime
    return found


def is_overdue(since: float, keep: Keep) -> bool:
    """Whether unsaved data that arrived at this Unix time may be deleted without the server's word."""
    return time.time() > since + keep.data + OVERDUE_MARGIN


def read_range(path: str, offset: int, size: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def has_output(job: str | Path) -> bool:
    """Whether anything is in the output of the job with this folder. Raises OSError, also if the output is a link."""
    try:
        descriptor = os.open(f"{job}/output", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return False
    try:
        with os.scandir(descriptor) as children:
            return any(children)
    finally:
        os.close(descriptor)


def sync(paths: Iterable[str]) -> None:
    """Calls fsync on each path that exists, so that it survives a power cut."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.fsync(file.fileno())


def secrets_folder(tag: str, allocation: int | str) -> str:
    """Returns the folder for an allocation's secret files. On Linux it is in memory, so they never reach a disk."""
    return f"{'/dev/shm' if sys.platform == 'linux' else '/tmp'}/skyweb-{tag}-{allocation}"


def remove(paths: list[str]) -> None:
    """Deletes the trees with `rm`, which is far cheaper than `shutil.rmtree` and has no limit on depth."""
    if stuck := unmount(paths):  # Deleting through a mount point would empty the mounted bucket.
        paths = [path for path in paths if not any(is_within(point, path) for point in stuck)]
    for start in range(0, len(paths), 500):
        batch = paths[start : start + 500]
        if subprocess.run(["rm", "-rf", "--", *batch], capture_output=True).returncode and os.geteuid():
            # A job may have left read-only folders.
            unlinked = [path for path in batch if not os.path.islink(path)]  # chmod follows a link that it is given.
            subprocess.run(["chmod", "-R", "u+rwX", *unlinked], capture_output=True)
            subprocess.run(["rm", "-rf", "--", *batch], capture_output=True)


def unmount(paths: list[str]) -> list[str]:
    """Detaches all that is mounted at or below these paths. Returns the mount points that remain."""
    points = _mounts_below(paths)
    for point in reversed(points):
        for command in (["umount", "-l"], ["fusermount3", "-uz"], ["fusermount", "-uz"]):
            with contextlib.suppress(OSError):
                if not subprocess.run([*command, point], capture_output=True).returncode:
                    break
    return points and _mounts_below(paths)


def _mounts_below(paths: list[str]) -> list[str]:
    try:
        mounts = kernel_tables.mounts()
    except OSError:
        return []
    prefixes = tuple(f"{path}/" for path in paths)  # There may be thousands, which is too many for `is_within`.
    return [mount.point for mount in mounts if f"{mount.point}/".startswith(prefixes)]
