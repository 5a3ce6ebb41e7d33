"""Cuts a log's bytes into lines that any store takes."""

from typing import NamedTuple

from jobs.logs.terminal import strip_escapes

BLOCK, MOST_LINES = 128 << 10, 1000
LONGEST = 32 << 10  # Even if every byte is escaped, that is under the 256 KiB of a Google Cloud entry.


class Line(NamedTuple):
    offset: int  # In its log. With the log's name, it tells a line that is sent twice.
    text: str


def cut(block: bytes, offset: int, final: bool) -> tuple[list[Line], int]:
    """The lines, and the offset after them. An unfinished one waits for its end, unless no more will come."""
    lines: list[Line] = []
    start = 0
    while start < len(block) and len(lines) < MOST_LINES:
        end = block.find(b"\n", start, start + LONGEST + 2) + 1
        if not end and len(block) >= start + LONGEST + 2:
            end = _break_in(block, start)
        elif not end and final:
            end = len(block)
        elif not end:
            break
        lines.append(Line(offset + start, _text(block[start:end])))
        start = end
    return lines, offset + start


def _break_in(block: bytes, start: int) -> int:
    """Between two drawings of a progress bar, or else between two characters."""
    if (redrawn := block.rfind(b"\r", start + 1, start + LONGEST)) > 0:
        return redrawn
    ends = range(start + LONGEST, start + LONGEST - 4, -1)
    return next((end for end in ends if block[end] & 0xC0 != 0x80), ends[0])


def _text(raw: bytes) -> str:
    """Without colours, and of a line that is drawn many times only the last."""
    return strip_escapes(raw.decode(errors="backslashreplace")).rstrip("\r\n").rpartition("\r")[2]
