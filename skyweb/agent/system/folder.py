"""The agent's folder, and the record that it keeps of each allocation.

token, agent.pid        who this worker is; the running agent holds a lock on the second
allocations/ID.state    written by the agent to claim the id, and from then on by the supervisor alone
allocations/ID.log
supervisors/NAME        each supervisor's socket
uploads/, bundles/, volumes/
server-users            who may hold the server's port, if that is on loopback
journal/                what it has run of late, for a server that is restored from a backup
reserve                 space that is given up when the disk is full
notice, heard           why the machine is about to go, if it is; touched while the server answers
jobs/                   all that the job user may reach; under /var/tmp if it cannot reach this folder
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from skyweb.protocol import Observation, build

# Written in full at the claim and overwritten in place, so that a result can be recorded on a full disk.
RECORD_SIZE = 4096
MAX_DETAIL = 250
SUPERVISOR_NAME_SIZE = 16
_encode = json.JSONEncoder(default=vars).encode


class CannotStart(Exception):
    """Something that the machine's owner has to put right. Starting again would not help."""


@dataclass
class Record:
    """Supervisors outlive an update of the agent, so a later version must still read this."""

    observation: Observation
    supervisor: str
    gpus: list[int]
    pid: int = 0  # The supervisor's. Signalled only while its socket is open.
    memory_request: float | None = None  # As in the assignment.
    answers_pings: bool = False
    written_before: int | None = None  # The supervisor's count of bytes written, at the job's start and at its end.
    written_after: int | None = None
    result: Observation | None = None  # How the script ended, while the supervisor is still clearing up after it.

    def write(self, descriptor: int) -> None:
        self.observation.detail = self.observation.detail[:MAX_DETAIL]
        text = _encode(self).encode()
        os.pwrite(descriptor, (b"%08x%s" % (zlib.crc32(text), text)).ljust(RECORD_SIZE), 0)


class Folder:
    """Paths on a job's hot path are strings: pathlib would cost as much as the system calls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.allocations = path / "allocations"
        self.supervisors = path / "supervisors"
        self.uploads = path / "uploads"
        self.notice, self.heard = path / "notice", path / "heard"
        self.bundles = path / "bundles"
        self.journal, self.reserve = path / "journal", path / "reserve"
        self.token, self.server_users = path / "token", path / "server-users"
        self.pid_file = path / "agent.pid"
        self.supervisors_lock = path / "supervisors.lock"  # Shared by all of them, for as long as they live.
        self.supervisors_log = path / "supervisors.log"  # Empty, unless one of them has crashed.

    def create(self) -> None:
        for private in (self.allocations, self.supervisors, self.uploads, self.bundles):
            private.mkdir(mode=0o700, exist_ok=True)

    def state(self, allocation: int) -> str:
        return f"{self.allocations}/{allocation}.state"

    def log(self, allocation: int) -> str:
        return f"{self.allocations}/{allocation}.log"

    def claimed(self) -> list[int]:
        return sorted(int(state.stem) for state in self.allocations.glob("*.state"))

    def claim(self, record: Record) -> None:
        """Only the holder of the folder's lock claims, and an id that has a record is never started again."""
        descriptor = os.open(self.state(record.observation.id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            record.write(descriptor)
        finally:
            os.close(descriptor)

    def read(self, allocation: int) -> Record | None:
        """None if it is missing, was lost in a power cut, or is being written right now."""
        data = read_range(self.state(allocation), 0, RECORD_SIZE).rstrip()
        if data[:8] != b"%08x" % zlib.crc32(data[8:]):
            return None
        return build(Record, json.loads(data[8:]))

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

    def dial(self, supervisor: str) -> socket.socket | None:
        """None if it is dead: the socket listens from before the supervisor's birth until its exit."""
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
        """A socket's path is limited to about 100 bytes, so a long one goes through a descriptor."""
        direct = self.supervisors / supervisor
        descriptor = os.open(self.supervisors, os.O_RDONLY)
        try:
            yield str(direct) if len(bytes(direct)) < 100 else f"/proc/self/fd/{descriptor}/{supervisor}"
        finally:
            os.close(descriptor)


def read_range(path: str, offset: int, size: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def sync(paths: Iterable[str]) -> None:
    """Makes those that exist survive a power cut."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.fsync(file.fileno())


def secrets_folder(tag: str, allocation: int | str) -> str:
    """For secrets that have to be files. In memory, wherever there is such a place."""
    return f"{'/dev/shm' if sys.platform == 'linux' else '/tmp'}/skyweb-{tag}-{allocation}"


def remove(paths: list[str]) -> None:
    """One `rm` for many jobs is far cheaper than `shutil.rmtree`, and has no limit on depth."""
    if stuck := unmount(paths):  # Going into one would empty a bucket.
        paths = [path for path in paths if not any(f"{point}/".startswith(f"{path}/") for point in stuck)]
    for start in range(0, len(paths), 500):
        batch = paths[start : start + 500]
        if subprocess.run(["rm", "-rf", "--", *batch], capture_output=True).returncode and os.geteuid():
            subprocess.run(["chmod", "-R", "u+rwX", *batch], capture_output=True)  # A job left read-only folders.
            subprocess.run(["rm", "-rf", "--", *batch], capture_output=True)


def unmount(paths: list[str]) -> list[str]:
    """Detaches all that is mounted at or below these paths. Returns what is mounted there still."""
    points = _mounts_below(paths)
    for point in reversed(points):
        for command in (["umount", "-l"], ["fusermount3", "-uz"], ["fusermount", "-uz"]):
            with contextlib.suppress(OSError):
                if not subprocess.run([*command, point], capture_output=True).returncode:
                    break
    return points and _mounts_below(paths)


def _mounts_below(paths: list[str]) -> list[str]:
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return []
    fields = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]) for line in lines)
    roots = tuple(f"{path}/" for path in paths)
    return [point for point in map(os.fsdecode, fields) if f"{point}/".startswith(roots)]
