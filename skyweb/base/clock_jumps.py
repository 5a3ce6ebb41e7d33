"""Detects forward jumps of the wall clock, which would make retention delete data early and inflate metered usage."""

import threading
import time
from collections import deque
from datetime import timedelta

TRUSTED_AFTER = 86_400  # Seconds. A jump that has lasted this long is accepted as the right time.
MIN_JUMP = 60  # Seconds. Smaller jumps are ignored.


class JumpDetector:
    def __init__(self) -> None:
        # The last day's readings, as (offset, uptime when last seen) in seconds. The offset is the wall clock minus the
        # uptime, so a forward jump raises it. Offsets are kept in ascending order, so the first is the lowest.
        self._offsets: deque[tuple[float, float]] = deque()
        self._lock = threading.Lock()
        self.forward_jump()

    def forward_jump(self) -> timedelta:
        """Returns how far the wall clock has jumped forward within the last day, which is usually zero."""
        with self._lock:
            up = uptime()
            offset = time.time() - up
            while self._offsets and self._offsets[-1][0] > offset - 1:
                self._offsets.pop()
            self._offsets.append((offset, up))
            while self._offsets[0][1] < up - TRUSTED_AFTER:
                self._offsets.popleft()
            jump = offset - self._offsets[0][0]
        return timedelta(seconds=jump if jump >= MIN_JUMP else 0)


def uptime() -> float:
    """Returns the seconds since boot, including time for which the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


detector = JumpDetector()
