"""A kernel timer that sends SIGKILL to this process. It fires even if the process is stopped or deadlocked."""

import ctypes
import math
import os
import signal
import struct
import time

SIGEV_SIGNAL, SIGEVENT_BYTES = 0, 64


class KillTimer:
    """Works only on Linux. Child processes do not inherit the timer, and it pauses while the machine is suspended."""

    def __init__(self) -> None:
        self._library = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, since these calls are short.
        if not hasattr(self._library, "timer_create"):  # glibc before 2.34.
            self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, SIGEV_SIGNAL).ljust(SIGEVENT_BYTES, b"\0")
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def set(self, seconds: float) -> None:
        """Sets the timer to fire in `seconds`, replacing any earlier deadline."""
        self._library.timer_settime(self._timer, 0, struct.pack("4l", 0, 0, math.ceil(seconds), 0), None)
