"""A timer by which the kernel kills this process. It needs no help from the process, so it also ends a stopped one."""

import ctypes
import math
import os
import signal
import struct
import time

SIGEV_SIGNAL, SIGEVENT_BYTES = 0, 64


class KillTimer:
    """For Linux. No child inherits it, and it stands still while the machine is suspended."""

    def __init__(self) -> None:
        self._library = ctypes.PyDLL(None, use_errno=True)  # Its calls are too short to give up the GIL for.
        if not hasattr(self._library, "timer_create"):  # glibc before 2.34.
            self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, SIGEV_SIGNAL).ljust(SIGEVENT_BYTES, b"\0")
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def set(self, seconds: float) -> None:
        """Replaces the earlier deadline."""
        self._library.timer_settime(self._timer, 0, struct.pack("4l", 0, 0, math.ceil(seconds), 0), None)
