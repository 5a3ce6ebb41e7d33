"""Notices that the clock has jumped forward, for work that could not be undone if it came back."""

import threading
import time
from collections import deque
from datetime import timedelta

TRUSTED_AFTER = 86_400  # Seconds for which a jump must last.
SMALLEST_JUMP = 60


class JumpDetector:
    def __init__(self) -> None:
        # The clock's distances from the uptime, rising, each with the uptime at which it was last seen.
        self._offsets: deque[tuple[float, float]] = deque()
        self._lock = threading.Lock()
        self.forward_jump()

    def forward_jump(self) -> timedelta:
        """By how much it is ahead of where it was at some moment of the last day. Mostly that is nothing."""
        with self._lock:
            up = uptime()
            offset = time.time() - up
            while self._offsets and self._offsets[-1][0] > offset - 1:
                self._offsets.pop()
            self._offsets.append((offset, up))
            while self._offsets[0][1] < up - TRUSTED_AFTER:
                self._offsets.popleft()
            jump = offset - self._offsets[0][0]
        return timedelta(seconds=jump if jump >= SMALLEST_JUMP else 0)


def uptime() -> float:
    """Seconds, with those for which the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


detector = JumpDetector()
