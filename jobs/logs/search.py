"""Searches a log of any size for the text that a reader sees in it, reading a limited part in each call."""

import bisect
import time
from collections.abc import Iterator
from dataclasses import dataclass

from jobs.logs import files, screen

# The bytes and the seconds after which one call stops, so that a request never blocks its thread for long.
MAX_BYTES, MAX_SECONDS = 32 << 20, 0.5
MAX_MATCHES = 100
CONTEXT = 120
# A line that is longer than a block is searched in pieces, which overlap by this many bytes. That is room for the
# longest text to search for, with a colour for each letter.
OVERLAP = 8192
MAX_ESCAPE = 1024


@dataclass(frozen=True)
class Match:
    offset: int
    text: str  # The matching line as it is drawn, cut to CONTEXT bytes on each side of the match.


@dataclass(frozen=True)
class Found:
    matches: list[Match]
    next: int | None  # The offset at which to continue, or None at the end of the log.
    size: int


def search(log_id: int, text: str, offset: int = 0) -> Found:
    """Returns one match for each matching line, ignoring the case of ASCII letters."""
    wanted, size = text.encode().lower(), files.size_of(log_id)
    stop, deadline = min(size, offset + MAX_BYTES), time.monotonic() + MAX_SECONDS
    matches: list[Match] = []
    while offset < stop:
        block, step = _next_block(log_id, offset)
        for start, end, shown in _matching_lines(block, wanted):
            if start < step:  # Otherwise the next block has it.
                matches.append(Match(offset + start, shown))
            if len(matches) == MAX_MATCHES:
                step = min(step, end)
                break
        offset += step
        if not step or len(matches) == MAX_MATCHES or time.monotonic() > deadline:
            break
    return Found(matches, offset if offset < size else None, size)


def _next_block(log_id: int, offset: int) -> tuple[bytes, int]:
    """Returns the bytes to search next, which are whole lines if possible, and how far on the block after starts."""
    block = files.read(log_id, offset, files.BLOCK)
    if len(block) < files.BLOCK:
        return block, len(block)
    if end := block.rfind(b"\n") + 1:
        return block[:end], end
    cut = len(block) - OVERLAP
    if b"\r" in block[:OVERLAP] and (redraw := block.rfind(b"\r", cut - OVERLAP, cut)) > 0:
        return b"", redraw  # A progress bar, whose later states are drawn over these.
    escape = block.rfind(b"\x1b", max(1, cut - MAX_ESCAPE), cut)  # A piece must not start inside a sequence.
    return block, escape if escape > 0 else cut


def _matching_lines(block: bytes, wanted: bytes) -> Iterator[tuple[int, int, str]]:
    """Yields, for each matching line, where in `block` its match starts and the line ends, and the text to show."""
    # Drawing adds only spaces and replacement characters. Looking for one byte is far faster than any other step.
    letters = bytes(set(wanted) - set(" \ufffd".encode()))
    if not all(lower in block or upper in block for lower, upper in zip(letters, letters.upper(), strict=True)):
        return
    drawn = screen.draw(block, letters)
    lowered = drawn.lower()
    if wanted not in lowered:
        return
    start = 0
    for line, shown, lower in zip(block.split(b"\n"), drawn.split(b"\n"), lowered.split(b"\n"), strict=True):
        if (at := lower.find(wanted)) >= 0:
            before = shown[max(0, at - CONTEXT) : at].rpartition(b"\r")[2]
            rest = shown[at : at + len(wanted) + CONTEXT].partition(b"\r")[0]
            yield start + _position_in(line, wanted), start + len(line) + 1, (before + rest).decode(errors="replace")
        start += len(line) + 1


def _position_in(line: bytes, wanted: bytes) -> int:
    """Returns the index of the byte that wrote the match's first letter, or the line's last if redraws composed it."""
    text = screen.unstyled(line).lower()
    at = text.rfind(wanted) if screen.has_moves(text.rstrip(b"\r")) else text.find(wanted)
    if at < 0:
        return len(line) - 1
    if len(text) == len(line):
        return at
    return bisect.bisect_right(range(len(line)), at, key=lambda index: len(screen.unstyled(line[: index + 1])))
