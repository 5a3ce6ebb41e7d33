"""Splits a log's bytes into lines that are short enough for every log store."""

from typing import NamedTuple

from skyweb.agent.logs.terminal import strip_escapes

BLOCK, MAX_LINES = 128 << 10, 1000
# Longer lines are split, so that even with every byte escaped, a line is under Google Cloud's limit of 256 KiB.
MAX_LINE_BYTES = 32 << 10


class Line(NamedTuple):
    offset: int  # The byte offset in the log. With the log's id, it lets a store detect a line that was sent twice.
    text: str


def cut(block: bytes, offset: int, final: bool) -> tuple[list[Line], int]:
    """Returns the lines in `block`, which starts at `offset`, and the offset after the last of them.

    A last line with no newline is held back, unless `final` says that the log has ended.
    """
    lines: list[Line] = []
    start = 0
    while start < len(block) and len(lines) < MAX_LINES:
        end = block.find(b"\n", start, start + MAX_LINE_BYTES + 2) + 1
        if not end and len(block) >= start + MAX_LINE_BYTES + 2:
            end = _split_point(block, start)
        elif not end and final:
            end = len(block)
        elif not end:
            break
        lines.append(Line(offset + start, _clean_line(block[start:end])))
        start = end
    return lines, offset + start


def _split_point(block: bytes, start: int) -> int:
    """Returns where to split an overlong line: at a carriage return, or else at a UTF-8 character boundary."""
    if (redrawn := block.rfind(b"\r", start + 1, start + MAX_LINE_BYTES)) > 0:
        return redrawn
    ends = range(start + MAX_LINE_BYTES, start + MAX_LINE_BYTES - 4, -1)
    return next((end for end in ends if block[end] & 0xC0 != 0x80), ends[0])


def _clean_line(raw: bytes) -> str:
    """Decodes a line and strips terminal escape sequences.

    If carriage returns redraw the line, as in a progress bar, only its final text is kept.
    """
    return strip_escapes(raw.decode(errors="backslashreplace")).rstrip("\r\n").rpartition("\r")[2]
