"""Log files: one for each allocation, written by offset so that a repeated chunk changes nothing."""

import os
from pathlib import Path

from django.conf import settings

BLOCK = 1 << 18
LONGEST_TAIL = 64 << 20  # A progress bar can fill gigabytes with one line, and the search holds a request's thread.
NOTICE_ROOM = 4096  # The agent adds a line when it cuts a log off at the limit.


def path_of(allocation_id: int, suffix: str = ".log") -> Path:
    return settings.LOG_DIR / f"{allocation_id // 1000}/{allocation_id}{suffix}"


def write(allocation_id: int, offset: int, data: bytes | memoryview) -> None:
    if offset > settings.MAX_LOG_BYTES + NOTICE_ROOM:
        return
    with open(open_to_write(allocation_id), "wb") as file:
        if offset > file.seek(0, os.SEEK_END):
            raise ValueError(f"the log of allocation {allocation_id} would have a gap before byte {offset}")
        file.seek(offset)
        file.write(data)


def make_durable(allocation_id: int) -> None:
    descriptor = open_to_write(allocation_id)
    try:
        if os.fstat(descriptor).st_size:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def size_of(allocation_id: int) -> int:
    try:
        return path_of(allocation_id).stat().st_size
    except FileNotFoundError:
        return 0


def read(allocation_id: int, offset: int, size: int = BLOCK) -> bytes:
    try:
        with path_of(allocation_id).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
    except FileNotFoundError:
        return b""


def last_bytes(allocation_id: int, size: int) -> bytes:
    return read(allocation_id, max(0, size_of(allocation_id) - size), size)


def start_of_tail(allocation_id: int, lines: int) -> tuple[int, int]:
    """The offset at which the last so many lines start, and how many of them the log lacks."""
    end = size_of(allocation_id)
    if not lines or not end:
        return end, lines
    earliest = max(0, end - LONGEST_TAIL)
    end -= 1  # A final newline ends the last line; it starts no new one.
    while end > earliest:
        start = max(earliest, end - BLOCK)
        block = read(allocation_id, start, end - start)
        if (found := block.count(b"\n")) >= lines:
            return start + len(block.rsplit(b"\n", lines)[0]) + 1, 0
        end, lines = start, lines - found
    return earliest, 0 if earliest else lines - 1


def open_to_write(allocation_id: int, suffix: str = ".log") -> int:
    path = path_of(allocation_id, suffix)
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
