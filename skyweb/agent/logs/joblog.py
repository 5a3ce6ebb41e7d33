"""Turns a job's output into its log: the same bytes, with secrets masked and the size limit applied."""

import contextlib
import re
from collections.abc import Iterable

from skyweb.agent.logs import error_line
from skyweb.agent.logs.logfile import LogFile
from skyweb.agent.logs.masking import Masker
from skyweb.agent.logs.terminal import plain_text
from skyweb.agent.system import commands

MAX_TAIL = 4 << 20  # The most bytes kept from the end of a log that is over its limit.
RECENT_SIZE = 8192
SEARCHED_SIZE = 128 << 10  # How much of the end of a script's output is kept, at least, to find its error line.
MAX_MISSING = 5
# What bash and dash print, as in `run.sh: line 3: conda: command not found`.
_NOT_FOUND = re.compile(rb": (?:line )?\d+: ([\w.+-]{1,80}): (?:command )?not found\n")


class JobLog:
    """Keeps the head and the tail of a long log.

    Output that cannot be written yet, because of the limit or a full disk, is buffered in memory. When the buffer is
    full, its oldest bytes are dropped.
    """

    def __init__(self, file: LogFile, secrets: Iterable[str], limit: int) -> None:
        self._file, self._limit, self._masker = file, limit, Masker(secrets)
        self._tail_size = min(limit // 4, MAX_TAIL)
        self._head_remaining = limit - self._tail_size
        self._buffer = bytearray()
        self.recent = b""  # The end of the output so far, with secrets masked.
        self._script_output = bytearray()  # The end of the latest script's output, with secrets masked.
        self._dropped = 0
        self._at_limit = False
        self._missing: dict[bytes, None] = {}  # The first commands that a shell could not find.
        file.resume()

    def write(self, output: bytes) -> None:
        masked = self._masker.feed(output)
        self._buffer += masked
        if len(self._missing) < MAX_MISSING and b"not found\n" in (text := self.recent[-128:] + masked):
            self._missing |= dict.fromkeys(_NOT_FOUND.findall(text))
        self.recent = (self.recent + masked[-RECENT_SIZE:])[-RECENT_SIZE:]
        self._script_output += masked
        if len(self._script_output) > 2 * SEARCHED_SIZE:
            del self._script_output[:-SEARCHED_SIZE]
        with contextlib.suppress(OSError):
            if self._head_remaining > 0:
                self._store(self._head_remaining)
        if (excess := len(self._buffer) - self._tail_size) > 0:
            del self._buffer[:excess]
            self._dropped += excess
            self._announce_limit()

    def start_script(self) -> None:
        """Keeps what earlier scripts printed out of `error_line`."""
        self._script_output.clear()

    def error_line(self, was_killed: bool) -> str:
        # Mask again, because a secret that had a colour code in its middle is whole once the codes are gone.
        return error_line.find(self.masked(plain_text(bytes(self._script_output))), was_killed)

    def name_missing_commands(self) -> None:
        """Says which commands were not found, since a script without `set -e` goes on after that, and may succeed."""
        if names := b", ".join(list(self._missing)[:MAX_MISSING]).decode():
            text = f"the script went on although it could not find {names}. With `set -e` it would have failed there"
            self.write(b"\n" * (self.recent[-1:] != b"\n") + commands.notice(text))

    def masked(self, text: str) -> str:
        return self._masker.whole(text.encode(errors="replace")).decode(errors="replace")

    def close(self) -> None:
        """Writes the buffered end of the log, and closes the file. Raises OSError if it cannot be written."""
        held_back = self._masker.flush()
        self._buffer += held_back
        self._script_output += held_back
        try:
            self._store(len(self._buffer))
        finally:
            self._file.close()

    def _store(self, max_bytes: int) -> None:
        if self._dropped:
            self._append_notice(f"{self._dropped:,} bytes are left out here")
            self._dropped = 0
        before = self._file.written
        try:
            self._file.append(self._buffer[:max_bytes])
        finally:
            stored = self._file.written - before
            del self._buffer[:stored]
            self._head_remaining -= stored

    def _announce_limit(self) -> None:
        if self._head_remaining <= 0 and not self._at_limit:
            self._at_limit = True
            with contextlib.suppress(OSError):
                self._append_notice(
                    f"the log has reached its limit of {self._limit:,} bytes; its end follows when the job ends"
                )

    def _append_notice(self, text: str) -> None:
        notice = b"\n" + commands.notice(text)
        self._file.append(notice)
        self._head_remaining -= len(notice)
