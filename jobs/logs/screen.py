"""The text that a log shows once it is drawn. The log viewer's terminal.js draws by the same rules."""

import re
from collections.abc import Collection

MAX_COLUMN = 2048  # The farthest that a sequence can move the cursor to the right.
_UNPRINTED = bytes([*range(8), 11, 12, *range(14, 27), *range(28, 32), 127])
# Colours are nearly all of a log's escape sequences, and are much faster to remove by a pattern of their own.
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
# The escape sequences that neither move the cursor nor erase. The end of the data may cut one short.
_STYLE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*(?:[@EH-JL-~]|\Z)|\][^\x07\x1b\n]*(?:\x07|\x1b\\|\Z)|[()]?[^[\]\n]|\Z)")
# Splitting by this gives text, a move, its parameters, text, and so on.
_MOVE = re.compile(r"(\r|\x08+|\x1b\[([0-?]*)[ -/]*[A-DFGK]|\x1b)")
_OTHER_ROW = re.compile(r"\x1b\[[0-9]*[ABF]")
_MOVES = (b"\r", b"\b", b"\x1b")


def draw(output: bytes, letters: Collection[int] = ()) -> bytes:
    """Returns the text that remains after carriage returns, backspaces, cursor moves and erasures, line for line.

    Each line is drawn by itself. What it writes on another row follows after a carriage return. Drawing is
    slow, so a line that lacks one of the lower-case `letters`, in either case, may be left empty.
    """
    text = unstyled(output)
    if b"\r" in text:  # A move at the end of a line changes nothing in it. tqdm's nested bars end with the first.
        text = text.replace(b"\x1b[A\n", b"\n").replace(b"\r\n", b"\n")
    if not has_moves(text):
        return text
    lines, lowered = text.split(b"\n"), text.lower().split(b"\n")
    kept, drawn = list(range(len(lines))), [b""] * len(lines)
    for letter in letters:
        kept = [index for index in kept if letter in lowered[index]]
    for index in kept:
        drawn[index] = _draw_line(lines[index].decode(errors="replace")).encode()
    return b"\n".join(drawn)


def unstyled(output: bytes) -> bytes:
    """Removes what neither prints nor moves the cursor, such as colours and links' targets."""
    if b"\x1b" in output and b"\x1b" in (output := _COLOUR.sub(b"", output)):
        output = _STYLE.sub(b"", output)
    return output.translate(None, _UNPRINTED) if any(byte in output for byte in _UNPRINTED) else output


def has_moves(unstyled_text: bytes) -> bool:
    return any(move in unstyled_text for move in _MOVES)


def _draw_line(line: str) -> str:
    erased = max(line.rfind("\r\x1b[2K"), line.rfind("\r\x1b[K"), line.rfind("\x1b[2K\r"))
    if erased > 0 and not _OTHER_ROW.search(line, 0, erased):
        line = line[erased:]
    row = ""
    if "\x1b" not in line and "\b" not in line:  # A plain progress bar, which is drawn faster from its last state back.
        for state in reversed(line.split("\r")):
            row += state[len(row) :]
        return row
    row, *rest = _MOVE.split(line)
    rows, column = [], len(row)
    for move, parameters, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        command = move[-1]
        count = (int(parameters[:9]) if parameters and parameters.isdigit() else 0) or 1
        if command in "ABF":
            rows.append(row)
            row = ""
        if command in "\rF":
            column = 0
        elif command in "\bD":
            column = max(0, column - (len(move) if command == "\b" else count))
        elif command in "CG":
            column = min(MAX_COLUMN, column + count if command == "C" else count - 1)
        elif command == "K" and parameters != "1":
            row = "" if parameters == "2" else row[:column]
        if text:
            row = row[:column].ljust(column) + text + row[column + len(text) :]
            column += len(text)
    return "\r".join(filter(None, [*rows, row]))
