"""Pauses transfers while a launch, a cancel or another write is served, which then has the cores and the disk."""

import contextlib
import threading
import time
from collections.abc import Iterator

MAX_PAUSE = 0.1  # Seconds.
_writes = 0
_changed = threading.Condition()
_thread = threading.local()


@contextlib.contextmanager
def before_transfers() -> Iterator[None]:
    global _writes
    with _changed:
        _writes += 1
    try:
        yield
    finally:
        with _changed:
            _writes -= 1
            _changed.notify_all()


def wait_for_writes() -> None:
    """Call it between the steps of a transfer. A thread works for as long as it paused, so writes cannot starve it."""
    if _writes and (began := time.monotonic()) >= getattr(_thread, "works_until", 0):
        with _changed:
            _changed.wait_for(lambda: not _writes, MAX_PAUSE)
        _thread.works_until = 2 * time.monotonic() - began
