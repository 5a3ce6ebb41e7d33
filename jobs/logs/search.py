"""Finding text in a log of any size, a bounded stretch at a time."""

import re
from dataclasses import dataclass

from jobs.logs import files
from jobs.logs.terminal import plain_text

MOST_BYTES = 32 << 20  # For one call, so that a request never holds its thread for long.
MOST_MATCHES = 100
CONTEXT = 120
LINE_END = re.compile(rb"[\r\n]")


@dataclass(frozen=True)
class Match:
    offset: int
    text: str  # Its line, or the part of it around the match.


@dataclass(frozen=True)
class Found:
    matches: list[Match]
    next: int | None  # Where to go on from, unless the end was reached.
    size: int


def search(log_id: int, text: str, offset: int = 0) -> Found:
    """One match for each line. The case of ASCII letters is ignored."""
    wanted, size = text.encode().lower(), files.size_of(log_id)
    stop = min(size, offset + MOST_BYTES)
    matches: list[Match] = []
    while offset < stop and len(matches) < MOST_MATCHES:
        # The overlap finds a match that starts in this block and ends in the next.
        block = files.read(log_id, offset, files.BLOCK + len(wanted) - 1).lower()
        position = 0
        while len(matches) < MOST_MATCHES and (at := block.find(wanted, position)) >= 0:
            match, line_end = _around(log_id, offset + at, len(wanted))
            matches.append(match)
            position = line_end - offset
        offset += position if len(matches) == MOST_MATCHES else max(position, files.BLOCK)
    return Found(matches, offset if offset < size else None, size)


def _around(log_id: int, offset: int, length: int) -> tuple[Match, int]:
    """The match, and the offset at which its text ends."""
    before = LINE_END.split(files.read(log_id, max(0, offset - CONTEXT), min(offset, CONTEXT)))[-1]
    rest = files.read(log_id, offset, length + CONTEXT)
    shown = rest[:length] + LINE_END.split(rest[length:])[0]
    return Match(offset, plain_text(before + shown)), offset + len(shown)
