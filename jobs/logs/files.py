"""Log files, one for each allocation. Chunks are written at their offsets, so a repeated chunk is harmless."""

import os
from pathlib import Path

from django.conf import settings

BLOCK = 1 << 18
# How far from the end of a log `start_of_tail` searches for newlines. The search blocks a request thread, and a
# progress bar can make one line gigabytes long.
MAX_TAIL_BYTES = 64 << 20
NOTICE_ROOM = 4096  # Bytes allowed past MAX_LOG_BYTES, for the agent's notice that it cut the log off.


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
    """Returns the offset at which the last `lines` lines start, and how many of that number the log lacks."""
    end = size_of(allocation_id)
    if not lines or not end:
        return end, lines
    earliest = max(0, end - MAX_TAIL_BYTES)
    end -= 1  # Skip the last byte: a final newline does not start another line.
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
