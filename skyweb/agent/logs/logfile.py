"""A job's log file. While the disk is full, the log overflows into memory, so that the job neither fails nor waits."""

import contextlib
import os

from skyweb.agent.system.folder import read_range, secrets_folder

MAX_OVERFLOW = 64 << 20
COPY_SIZE = 1 << 20


class LogFile:
    """The supervisor appends to the log, and the agent reads it.

    While the disk is full, bytes go to the overflow: a sparse file in /dev/shm, in which each byte has the same offset
    as in the log. The overflow is removed only after all of it has been copied to the disk.
    """

    def __init__(self, path: str, tag: str, allocation: int) -> None:
        self.path, self.overflow_path = path, f"{secrets_folder(tag, allocation)}.log"
        self.written = 0
        self._on_disk = 0
        self._file: int | None = None  # Opened on the first write, so a job with no output creates no file.
        self._overflow: int | None = None

    def resume(self) -> None:
        """Goes on after what the log holds already, which is what the agent wrote while it fetched the job's files."""
        with contextlib.suppress(FileNotFoundError):
            self.written = self._on_disk = os.stat(self.path).st_size

    def append(self, data: bytes | bytearray) -> None:
        """Raises OSError if neither the disk nor /dev/shm has room. `written` then shows how much was stored."""
        end = self.written + len(data)
        with contextlib.suppress(OSError):
            self._flush_overflow()
            while self.written < end:
                self._write_to_disk(data[self.written - end :])
                self.written = self._on_disk
        while self.written < end:
            if self.written - self._on_disk > MAX_OVERFLOW:
                raise OSError("its disk cannot be written")
            if self._overflow is None:
                self._overflow = os.open(self.overflow_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            self.written += os.pwrite(self._overflow, data[self.written - end :], self.written)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._flush_overflow()
        for descriptor in (self._file, self._overflow):
            if descriptor is not None:
                os.close(descriptor)

    def size(self) -> int:
        # Measure the overflow file first. In the other order, bytes moved from it to the disk in between would be
        # missed.
        in_memory = self._overflow_size()
        try:
            return max(in_memory, os.stat(self.path).st_size)
        except FileNotFoundError:
            return in_memory

    def read(self, offset: int, size: int) -> bytes:
        if data := read_range(self.path, offset, size):
            return data
        in_memory = read_range(self.overflow_path, offset, size) if self._overflow_size() else b""
        # Read the disk file again, in case the supervisor has just moved the overflow into it.
        return read_range(self.path, offset, size) or in_memory

    def _overflow_size(self) -> int:
        try:
            found = os.lstat(self.overflow_path)
        except OSError:
            return 0
        # Ignore another user's file, since anyone can create one in /dev/shm.
        return found.st_size if found.st_uid == os.geteuid() else 0

    def _flush_overflow(self) -> None:
        if self._overflow is None:
            return
        while self._on_disk < self.written:
            self._write_to_disk(os.pread(self._overflow, COPY_SIZE, self._on_disk))
        overflow, self._overflow = self._overflow, None
        os.close(overflow)
        os.unlink(self.overflow_path)

    def _write_to_disk(self, data: bytes | bytearray) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._on_disk += os.write(self._file, data)
