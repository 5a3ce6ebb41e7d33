"""Importing and exporting users."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused, TooLarge
from skyweb.base.wording import count, listed
from users import audit, password_hashes
from users.access import Caller, visible_users
from users.accounts import csv_format
from users.accounts.actions import draft_user, save_new_users, taken_names
from users.models import Role, User

# Argon2 is slow on purpose, and clients and proxies give a request about a minute.
MAX_PASSWORDS = 100
HASHING_SECONDS = 40
MOST_PROBLEMS = 20
CSV_HEADERS = {
    "Content-Type": "text/csv; charset=utf-8",
    "Content-Disposition": 'attachment; filename="users.csv"',
    "Cache-Control": "no-store",
}
DES_OR_PASSWORD = (
    "password: these 13 characters could be a DES hash. Move a hash to a column password_hash, or lengthen a password."
)
FLAGS = dict.fromkeys(["yes", "y", "true", "1"], True) | dict.fromkeys(["no", "n", "false", "0"], False)


@dataclass(frozen=True)
class Imported:
    created: list[str]
    warnings: list[str]


def import_users(caller: Caller, source: bytes, file: str = "users.csv") -> Imported:
    """Makes all of the file's users, or none."""
    caller.require_admin("import users")
    sheet = csv_format.read(source, file)
    cells = {row.number: row.cells["password"] for row in sheet.rows if "password" in row.cells}
    # SkyPilot's export has hashes in this column.
    des = [number for number, cell in cells.items() if password_hashes.may_be_des(cell)]
    passwords = {
        number: cell
        for number, cell in cells.items()
        if not (password_hashes.holds_hash(cell) or password_hashes.may_be_des(cell))
    }
    if len(passwords) > MAX_PASSWORDS:
        raise TooLarge(f"{file} has {len(passwords):,} passwords. Split it into files of at most {MAX_PASSWORDS}.")
    users, problems = {}, {}
    for row in sheet.rows:
        try:
            users[row.number] = _draft(row, passwords.get(row.number))
        except Refused as error:
            problems[row.number] = str(error)
    if passwords and len(passwords) + len(des) == len(cells):  # Nothing else in the file suggests a hash.
        problems |= dict.fromkeys(des, DES_OR_PASSWORD)
    if problems := problems | _name_clashes(users):
        raise Refused(_report(file, problems))
    deadline = time.monotonic() + HASHING_SECONDS
    for number, user in users.items():
        if time.monotonic() > deadline:
            raise TooLarge(f"The server is too busy to hash so many passwords. Split {file}. Nothing was imported.")
        if not user.password:
            user.set_password(passwords.get(number))
    with writing(wake=None):
        if problems := _name_clashes(users):
            raise Conflict(_report(file, problems))
        save_new_users(caller, list(users.values()))
    warnings = [f"The column {heading[:50]!r} was ignored." for heading in sheet.ignored_columns[:MOST_PROBLEMS]]
    if des:
        warnings.append(
            f"Row {listed(des)}: the password cell was taken as a DES hash. If it is none, reset the password."
        )
    if digests := [number for number, password in passwords.items() if password_hashes.may_be_digest(password)]:
        warnings.append(
            f"Row {listed(digests)}: the hex digits were taken as the password. If they are a hash, reset it."
        )
    if without := sum(not user.has_password and not user.is_service for user in users.values()):
        warnings.append(f"No password for {count(without, 'user')}: they need single sign-on, or a password reset.")
    return Imported([user.username for user in users.values()], warnings)


def export_users(caller: Caller, users: Iterable[User] | None = None, with_hashes: bool = False) -> bytes:
    caller.require_admin("export users")
    with writing(wake=None):
        audit.record(caller, "user.export", "with password hashes" * with_hashes)
    return csv_format.write(visible_users(caller) if users is None else users, with_hashes)


def _draft(row: csv_format.Row, password: str | None) -> User:
    """No message quotes a cell: in a row that has slipped, any of them may be the password."""
    if row.overflows:
        raise Refused("it has more cells than the header. Put quotes around a value that holds the separator.")
    cells = row.cells
    user = draft_user(
        cells.get("username", ""),
        password,
        cells.get("role", Role.USER).lower(),
        cells.get("email", ""),
        _flag(row, "service_account", "no"),
    )
    user.is_active = _flag(row, "active", "yes")
    given = [column for column in ("password", "password_hash") if column in cells]
    if len(given) > 1:
        raise Refused("it has both a password and a password_hash. Keep one.")
    if given and password is None:
        if user.is_service:
            raise Refused(f"{given[0]}: a service account has none. Give it a token.")
        user.password = password_hashes.to_stored(cells[given[0]], given[0])
    return user


def _flag(row: csv_format.Row, column: str, default: str) -> bool:
    if (flag := FLAGS.get(row.cells.get(column, default).lower())) is None:
        raise Refused(f"{column}: write yes or no.")
    return flag


def _name_clashes(users: dict[int, User]) -> dict[int, str]:
    taken, problems = taken_names(list(users.values())), {}
    first_rows: dict[str, int] = {}
    for number, user in users.items():
        if user.folded_name in taken:
            problems[number] = f"the name {user} is taken. Remove the row, or choose another name."
        elif (first := first_rows.setdefault(user.folded_name, number)) != number:
            problems[number] = f"the name {user} is also in row {first}. Keep one."
    return problems


def _report(file: str, problems: dict[int, str]) -> str:
    lines = [f"{file}: row {number}: {problems[number]}" for number in sorted(problems)[:MOST_PROBLEMS]]
    return "\n".join([*lines, f"Nothing was imported: {count(len(problems), 'row')} to correct."])
