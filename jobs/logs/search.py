"""Searches a log of any size for text, reading a limited number of bytes in each call."""

import re
from dataclasses import dataclass

from jobs.logs import files
from skyweb.agent.logs.terminal import plain_text

MAX_BYTES = 32 << 20  # Bytes searched in one call, so that a request never blocks its thread for long.
MAX_MATCHES = 100
CONTEXT = 120
LINE_END = re.compile(rb"[\r\n]")


@dataclass(frozen=True)
class Match:
    offset: int
    text: str  # The matching line, cut to CONTEXT bytes on each side of the match.


@dataclass(frozen=True)
class Found:
    matches: list[Match]
    next: int | None  # The offset at which to continue, or None at the end of the log.
    size: int


def search(log_id: int, text: str, offset: int = 0) -> Found:
    """Returns one match for each matching line, ignoring the case of ASCII letters."""
    wanted, size = text.encode().lower(), files.size_of(log_id)
    stop = min(size, offset + MAX_BYTES)
    matches: list[Match] = []
    while offset < stop and len(matches) < MAX_MATCHES:
        # Read a little past the block's end, to find a match that starts in this block and ends in the next.
        block = files.read(log_id, offset, files.BLOCK + len(wanted) - 1).lower()
        position = 0
        while len(matches) < MAX_MATCHES and (at := block.find(wanted, position)) >= 0:
            match, line_end = _match_with_context(log_id, offset + at, len(wanted))
            matches.append(match)
            position = line_end - offset
        offset += position if len(matches) == MAX_MATCHES else max(position, files.BLOCK)
    return Found(matches, offset if offset < size else None, size)


def _match_with_context(log_id: int, offset: int, length: int) -> tuple[Match, int]:
    """Returns the match at `offset` with the text around it, and the offset at which that text ends."""
    before = LINE_END.split(files.read(log_id, max(0, offset - CONTEXT), min(offset, CONTEXT)))[-1]
    rest = files.read(log_id, offset, length + CONTEXT)
    shown = rest[:length] + LINE_END.split(rest[length:])[0]
    return Match(offset, plain_text(before + shown)), offset + len(shown)
