"""Lists of users as CSV, the way that spreadsheets save and open it."""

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
HEADER_WITHIN = 30  # Lines. A title and notes may come before it.
DELIMITERS = ",;\t|"
COLUMNS = ("username", "password", "password_hash", "role", "email", "active", "service_account")
# Headings are compared in lower case, and by their letters alone. `user` cannot be one: it is also a role.
HEADINGS = {column.replace("_", ""): column for column in COLUMNS} | {"emailaddress": "email"}


@dataclass(frozen=True)
class Row:
    number: int  # As a spreadsheet shows it.
    cells: dict[str, str]  # By column, without the empty ones.
    overflows: bool


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    ignored_columns: list[str]


def read(source: bytes, file: str) -> Sheet:
    if len(source) > MAX_BYTES:
        raise TooLarge(f"{file} is over {MAX_BYTES:,} bytes. Split it.")
    if source.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Refused(f"{file} is a workbook. Save it as CSV UTF-8.")
    try:
        lines = io.StringIO(decode_text(source, file)).readlines()
    except SpecError as error:
        raise Refused(str(error)) from None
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
            if any(cells) and [_column(cell) for cell in cells] != columns:  # Joined files repeat the header.
                known = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
                overflows = any(cell for place, cell in enumerate(cells) if not any(headings[place:]))
                rows.append(Row(number, {name: _unguarded(name, cell) for name, cell in known.items()}, overflows))
    except csv.Error:
        raise Refused(f'{file}: row {number + 1} has a stray or unclosed ". Inside quotes, write it as "".') from None
    if not 1 <= len(rows) <= MAX_ROWS:
        raise Refused(f"{file} has {len(rows):,} users. A file may have from 1 to {MAX_ROWS:,}.")
    return Sheet(rows, [heading for heading, column in zip(headings, columns, strict=True) if heading and not column])


def write(users: Iterable[User], with_hashes: bool) -> bytes:
    """Hashes get a column of their own, so that no program takes them for passwords."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["username", "role", "email", "active", "service_account", *["password_hash"] * with_hashes])
    for user in users:
        flags = ["yes" if flag else "no" for flag in (user.is_active, user.is_service)]
        hashed = [password_hashes.from_stored(user.password)] * with_hashes
        writer.writerow([escape_formula(user.username), user.role, escape_formula(user.email), *flags, *hashed])
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel does not take it for UTF-8.


def _find_header(lines: list[str], file: str) -> tuple[int, str]:
    """The line and the delimiter that give the most known headings, `username` among them."""
    scores = {}
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            columns = [_column(heading) for heading in _split(line, delimiter)]
            if "username" in columns:
                scores[index, delimiter] = len(set(columns) - {None})
    if not scores:
        raise Refused(f"{file} has no header row. Start it with a line such as: username,password,role")
    return max(scores, key=lambda place: scores[place])


def _records(text: str, delimiter: str) -> Iterator[list[str]]:
    """Strict, since a stray quote would change a password or swallow rows. Only spaces around quotes are let by."""
    spaced_cell = rf'(?m)(?:^|(?<=[{delimiter}]))[ \xa0]*+("(?:[^"]|"")*+")[ \xa0]*'
    return csv.reader(io.StringIO(re.sub(spaced_cell, r"\1", text)), delimiter=delimiter, strict=True)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _column(heading: str) -> str | None:
    return HEADINGS.get(re.sub(r"[\s_.:*#\u200b\ufeff-]", "", heading).lower())


def _unguarded(column: str, cell: str) -> str:
    guarded = column != "password" and cell.startswith("'") and cell[1:].startswith(FORMULA_START)
    return cell[1:] if guarded else cell
