"""The lock on which SQLite's writers take turns. SQLite's own waiters poll, and can starve; the kernel wakes ours."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from django.db import OperationalError

_in_process = threading.Lock()  # Held by whoever holds the file's lock or waits for it.


@contextmanager
def held(path: Path, within: float) -> Iterator[None]:
    deadline, complaint = time.monotonic() + within, f"the write lock was not free within {within:g} s"
    if not _in_process.acquire(timeout=within):
        raise OperationalError(complaint)
    try:
        lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        _in_process.release()
        raise
    taken: Future[None] = Future()
    try:
        _take(lock, taken)
        try:
            taken.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            raise OperationalError(complaint) from None
        yield
    finally:
        taken.add_done_callback(lambda _: _release(lock))  # At once, or when the abandoned wait ends.


def _take(lock: int, taken: Future[None]) -> None:
    """`flock` has no time limit, so a thread does the waiting."""

    def wait() -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            taken.set_exception(error)
        else:
            taken.set_result(None)

    with suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        taken.set_result(None)
        return
    try:
        threading.Thread(target=wait, name="write lock", daemon=True).start()
    except RuntimeError as error:  # No more threads can be made.
        taken.set_exception(OperationalError(str(error)))


def _release(lock: int) -> None:
    os.close(lock)
    _in_process.release()
