"""Prints tables, JSON and messages.

Data goes to stdout, and everything else to stderr. Control characters are stripped, so that text from other users
cannot send escape sequences to the terminal.
"""

import json
import os
import re
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

Reply = Mapping[str, Any]  # Any JSON object of the API.

# Every control character except newline, and the Unicode marks that change the direction of text.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {"SUCCEEDED": "green", "READY": "green", "RUNNING": "cyan", "RECOVERING": "yellow", "CANCELLED": "yellow"}
_BAR_WIDTH = 30
_WRAPPED_HEADINGS = ("DETAILS", "EVENT")  # A last column with one of these headings may wrap.
_MIN_WRAPPED_WIDTH, _MIN_SHORTENED_WIDTH = 30, 12


def notice(text: str) -> None:
    click.echo(strip_controls(text), err=True)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def report(reply: object, as_json: bool, done: str) -> None:
    """Prints the message `done` on stderr, after the API's reply on stdout if `as_json` is set."""
    if as_json:
        print_json(reply)
    notice(done)


def print_list(reply: object, as_json: bool, rows: Iterable[Mapping[str, object]], if_empty: str) -> None:
    """Prints a list as JSON or as a table. Each row maps column headings to cells."""
    if as_json:
        print_json(reply)
    elif rows := list(rows):
        print_table([heading.upper() for heading in rows[0]], (list(row.values()) for row in rows))
    else:
        notice(if_empty)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], may_shorten: Sequence[str] = ()) -> None:
    """Prints a table, with `-` for empty cells and colours in the STATUS column.

    On a narrow terminal, the columns in `may_shorten` are truncated, and a last column in _WRAPPED_HEADINGS wraps or
    moves below its row. In a pipe, each row is one full line unless COLUMNS is set.
    """
    lines = [list(headings), *([_cell(value) for value in row] for row in rows)]
    sentences = [line.pop() if headings[-1] in _WRAPPED_HEADINGS else "" for line in lines]
    widths = {column[0]: max(map(width, column)) for column in zip(*lines, strict=True)}
    screen = _screen_width()
    while (indent := sum(widths.values()) + 2 * len(widths)) - 2 > screen and may_shorten:
        widest = max(may_shorten, key=widths.__getitem__)
        if widths[widest] <= _MIN_SHORTENED_WIDTH:
            break
        widths[widest] -= 1
    is_below = screen - indent < min(_MIN_WRAPPED_WIDTH, max(map(len, sentences)))
    for line, sentence in zip(lines, sentences, strict=True):
        text = "".join(
            _padded(cell, max_width, heading) for cell, (heading, max_width) in zip(line, widths.items(), strict=True)
        )
        if not is_below:
            text += f"\n{' ' * indent}".join(_wrapped(sentence, max(screen - indent, 1)))
        elif sentence not in ("-", headings[-1]):
            text = "\n    ".join([text.rstrip(), *_wrapped(sentence, screen - 4)])
        click.echo(text.rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints a `Name: value` line for each field that is not empty."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    max_width = max(map(len, shown)) + 1
    for name, value in shown.items():
        click.echo(f"{name + ':':{max_width}}  {_cell(value)}")


def show_progress(done: int, total: int) -> None:
    if not sys.stderr.isatty():
        return
    filled = _BAR_WIDTH * done // total
    bar = f"[{'#' * filled:{_BAR_WIDTH}}] {100 * done // total:3}% of {total / 2**20:.1f} MiB"
    # Leave the cursor at the start of the line, so that the next message overwrites the bar.
    click.echo(f"\x1b[K{bar if done < total else ''}\r", err=True, nl=False)


def strip_controls(text: str) -> str:
    return _CONTROLS.sub("", text.expandtabs(4))


def shorten(text: str, max_width: int) -> str:
    return text if len(text) <= max_width else text[: max_width - 3] + "..."


def width(text: str) -> int:
    """The width in terminal cells: two for a wide character, and none for a combining mark."""
    if text.isascii():
        return len(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _cell(value: object) -> str:
    return "-" if value is None else strip_controls(str(value)).replace("\n", " ").strip() or "-"


def _wrapped(sentence: str, max_width: int) -> list[str]:
    return [sentence] if len(sentence) <= max_width else textwrap.wrap(sentence, max_width, break_on_hyphens=False)


def _padded(cell: str, max_width: int, heading: str) -> str:
    while width(cell) > max_width:
        cell = shorten(cell, min(max_width, len(cell) - 1))
    colour = "red" if cell.startswith("FAILED") else _COLOURS.get(cell)
    padding = " " * (max_width - width(cell) + 2)
    return (click.style(cell, fg=colour) if colour and heading == "STATUS" else cell) + padding


def _screen_width() -> int:
    """The width to fit tables to, or sys.maxsize in a pipe. $COLUMNS applies even there, because `watch` sets it."""
    columns = os.get_terminal_size(sys.stdout.fileno()).columns if sys.stdout.isatty() else 0
    if os.environ.get("COLUMNS", "").isdecimal():
        columns = int(os.environ["COLUMNS"])
    return max(columns, _MIN_WRAPPED_WIDTH) if columns else sys.maxsize
