"""A job's log: its output byte for byte, but for masked secrets and the size limit."""

import contextlib
from collections.abc import Iterable

from skyweb.agent.logs.logfile import LogFile
from skyweb.agent.logs.masking import Masker

MAX_END = 4 << 20  # How much of the end of a log is kept past the limit, and at most a quarter of the limit.


class JobLog:
    """What cannot be written yet, for the limit or for want of room, waits in memory. There the oldest gives way."""

    def __init__(self, file: LogFile, secrets: Iterable[str], limit: int) -> None:
        self._file, self._limit, self._masker = file, limit, Masker(secrets)
        self._end_size = min(limit // 4, MAX_END)
        self._start_left = limit - self._end_size
        self._waiting = bytearray()
        self._left_out = 0
        self._at_limit = False

    def write(self, output: bytes) -> None:
        self._waiting += self._masker.feed(output)
        with contextlib.suppress(OSError):
            if self._start_left > 0:
                self._store(self._start_left)
        if (excess := len(self._waiting) - self._end_size) > 0:
            del self._waiting[:excess]
            self._left_out += excess
            self._tell_of_limit()

    def masked(self, text: str) -> str:
        return self._masker.whole(text.encode(errors="replace")).decode(errors="replace")

    def close(self) -> None:
        """Raises OSError if the end of the log cannot be kept."""
        self._waiting += self._masker.flush()
        try:
            self._store(len(self._waiting))
        finally:
            self._file.close()

    def _store(self, most: int) -> None:
        if self._left_out:
            self._note(f"{self._left_out:,} bytes are left out here")
            self._left_out = 0
        before = self._file.written
        try:
            self._file.append(self._waiting[:most])
        finally:
            stored = self._file.written - before
            del self._waiting[:stored]
            self._start_left -= stored

    def _tell_of_limit(self) -> None:
        if self._start_left <= 0 and not self._at_limit:
            self._at_limit = True
            with contextlib.suppress(OSError):
                self._note(f"the log has reached its limit of {self._limit:,} bytes; its end follows when the job ends")

    def _note(self, text: str) -> None:
        notice = f"\n[skyweb: {text}]\n".encode()
        self._file.append(notice)
        self._start_left -= len(notice)
