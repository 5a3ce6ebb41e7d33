"""Reads and writes lists of users as CSV, in the dialects that spreadsheet programs use."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from skyweb.base.errors import Refused, TooLarge
from skyweb.base.web.csv_export import FORMULA_START, escape_formula
from skyweb.spec import SpecError, decode_text
from users import password_hashes
from users.models import User

MAX_BYTES = 1 << 20
MAX_ROWS = 5000
MAX_HEADER_LINE = 30  # The header must be within this many lines. A title and notes may precede it.
SAVE_AS = "In Excel, use Save As and choose “CSV UTF-8”, not plain “CSV”."
DELIMITERS = ",;\t|"
COLUMNS = ("username", "password", "password_hash", "role", "email", "active", "service_account")
# A heading, in lower case and without punctuation -> its column. `user` is not an alias for `username`, because it is
# also a role, and a data row could then be taken for the header.
HEADINGS = {column.replace("_", ""): column for column in COLUMNS} | {"emailaddress": "email"}


@dataclass(frozen=True)
class Row:
    number: int  # The row's number as a spreadsheet shows it.
    cells: dict[str, str]  # By column name. Empty cells are left out.
    overflows: bool  # Whether the row has a value beyond the last heading.


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    ignored_columns: list[str]


def read(source: bytes, file: str) -> Sheet:
    if len(source) > MAX_BYTES:
        raise TooLarge(f"{file} is over {MAX_BYTES:,} bytes. Split it.")
    if source.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Refused(f"{file} is a workbook. {SAVE_AS}")
    try:
        lines = io.StringIO(decode_text(source, file)).readlines()
    except SpecError as error:
        raise Refused(f"{file} is not UTF-8 text, at line {error.problems[0].line}. {SAVE_AS}") from None
    start, delimiter = _find_header(lines, file)
    headings = _split(lines[start], delimiter)
    columns = [_column(heading) for heading in headings]
    if repeated := [column for column in COLUMNS if columns.count(column) > 1]:
        raise Refused(f"{file}: row {start + 1} has two columns for {repeated[0]}. Keep one.")
    rows, number = [], start + 1
    try:
        for record in _records("".join(lines[start + 1 :]), delimiter):
            number += 1
            cells = [cell.strip() for cell in record]
            # Skip empty rows, and repeats of the header, which appear when files are concatenated.
            if any(cells) and [_column(cell) for cell in cells] != columns:
                known = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
                overflows = any(cell for position, cell in enumerate(cells) if not any(headings[position:]))
                rows.append(
                    Row(number, {name: _unescape_formula(name, cell) for name, cell in known.items()}, overflows)
                )
    except csv.Error:
        raise Refused(f'{file}: row {number + 1} has a stray or unclosed ". Inside quotes, write it as "".') from None
    if not 1 <= len(rows) <= MAX_ROWS:
        raise Refused(f"{file} has {len(rows):,} users. A file may have from 1 to {MAX_ROWS:,}.")
    return Sheet(rows, [heading for heading, column in zip(headings, columns, strict=True) if heading and not column])


def write(users: Iterable[User], with_hashes: bool) -> bytes:
    """Returns the users as CSV. Hashes go in a `password_hash` column, so that no importer takes them for passwords."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["username", "role", "email", "active", "service_account", *["password_hash"] * with_hashes])
    for user in users:
        flags = ["yes" if flag else "no" for flag in (user.is_active, user.is_service)]
        hashed = [password_hashes.from_stored(user.password)] * with_hashes
        writer.writerow([escape_formula(user.username), user.role, escape_formula(user.email), *flags, *hashed])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to recognise UTF-8.


def _find_header(lines: list[str], file: str) -> tuple[int, str]:
    """Returns the header's line index and delimiter: the pair that gives the most known headings, with `username`."""
    scores: dict[tuple[int, str], int] = {}
    other_headers: dict[tuple[int, str], int] = {}
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in DELIMITERS:
            columns = [_column(heading) for heading in _split(line, delimiter)]
            if known := len(set(columns) - {None}):
                (scores if "username" in columns else other_headers)[index, delimiter] = known
    if not scores and other_headers:
        row = max(other_headers, key=lambda position: other_headers[position])[0] + 1
        raise Refused(f"{file}: the header in row {row} has no `username` column. Give the users' names that heading.")
    if not scores:
        raise Refused(f"{file} has no `username` column. It needs a header row such as: username,password,role")
    return max(scores, key=lambda position: scores[position])


def _records(text: str, delimiter: str) -> Iterator[list[str]]:
    """Parses CSV rows strictly, since a stray quote could alter a password or swallow rows.

    Spaces around a quoted cell are allowed.
    """
    spaced_cell = rf'(?m)(?:^|(?<=[{delimiter}]))[ \xa0]*+("(?:[^"]|"")*+")[ \xa0]*'
    return csv.reader(io.StringIO(re.sub(spaced_cell, r"\1", text)), delimiter=delimiter, strict=True)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _column(heading: str) -> str | None:
    return HEADINGS.get(re.sub(r"[\s_.:*#\u200b\ufeff-]", "", heading).lower())


def _unescape_formula(column: str, cell: str) -> str:
    """Removes the `'` that an export puts before a formula-like cell. In a password, the `'` is part of the value."""
    is_escaped = column != "password" and cell.startswith("'") and cell[1:].startswith(FORMULA_START)
    return cell[1:] if is_escaped else cell
