"""The global write lock: a file lock for SQLite, and the key of an advisory lock for PostgreSQL.

SQLite's own lock is not enough: writers poll for it, so one can lose to others indefinitely. With a file lock, the
kernel wakes waiting writers as soon as the lock is free.
"""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from django.db import OperationalError

POSTGRES_KEY = int.from_bytes(b"skyweb")
# Held while this process holds or waits for the file lock, so that at most one thread is ever blocked in `flock`.
_in_process = threading.Lock()


@contextmanager
def held(path: Path, timeout: float) -> Iterator[None]:
    """Holds an exclusive lock on the file. Raises OperationalError after waiting for `timeout` seconds."""
    deadline, message = time.monotonic() + timeout, f"the write lock was not free within {timeout:g} s"
    if not _in_process.acquire(timeout=timeout):
        raise OperationalError(message)
    try:
        lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        _in_process.release()
        raise
    acquired: Future[None] = Future()
    try:
        _acquire(lock, acquired)
        try:
            acquired.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            raise OperationalError(message) from None
        yield
    finally:
        # Releases the lock now or, after a timeout, as soon as the thread that is still blocked in `flock` gets it.
        acquired.add_done_callback(lambda _: _release(lock))


def _acquire(lock: int, acquired: Future[None]) -> None:
    """Locks the file and resolves `acquired`. `flock` has no timeout, so a separate thread does any waiting."""

    def wait() -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            acquired.set_exception(error)
        else:
            acquired.set_result(None)

    with suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        acquired.set_result(None)
        return
    try:
        threading.Thread(target=wait, name="write lock", daemon=True).start()
    except RuntimeError as error:  # The process has reached its limit of threads.
        acquired.set_exception(OperationalError(str(error)))


def _release(lock: int) -> None:
    os.close(lock)
    _in_process.release()
