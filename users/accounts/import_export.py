"""The actions that import users from a CSV file and export them to one."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused, TooLarge
from skyweb.base.wording import count, listed
from users import audit, password_hashes
from users.access import Caller, visible_users
from users.accounts import csv_format
from users.accounts.actions import build_user, save_new_users, taken_names
from users.models import Role, User

# Limits on the plain passwords in one import, and on the time to hash them. Hashing is slow by design, and clients and
# proxies time a request out after about a minute.
MAX_PASSWORDS = 100
HASHING_SECONDS = 40
MAX_PROBLEMS = 20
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
    """Creates every user in the file, or none if any row is invalid."""
    caller.require_admin("import users")
    sheet = csv_format.read(source, file)
    cells = {row.number: row.cells["password"] for row in sheet.rows if "password" in row.cells}
    # The `password` column may hold hashes, because that is where SkyPilot's export puts them.
    des_rows = [number for number, cell in cells.items() if password_hashes.may_be_des(cell)]
    passwords = {
        number: cell
        for number, cell in cells.items()
        if not (password_hashes.contains_hash(cell) or password_hashes.may_be_des(cell))
    }
    if len(passwords) > MAX_PASSWORDS:
        raise TooLarge(f"{file} has {len(passwords):,} passwords. Split it into files of at most {MAX_PASSWORDS}.")
    users, problems = {}, {}
    for row in sheet.rows:
        try:
            users[row.number] = _build_user(row, passwords.get(row.number))
        except Refused as error:
            problems[row.number] = str(error)
    # If the `password` column has plain passwords and no certain hash, a cell that looks like a DES hash may be a
    # password too. Refuse that row rather than guess.
    if passwords and len(passwords) + len(des_rows) == len(cells):
        problems |= dict.fromkeys(des_rows, DES_OR_PASSWORD)
    if problems := problems | _name_clashes(users):
        raise Refused(_error_text(file, problems))
    deadline = time.monotonic() + HASHING_SECONDS
    for number, user in users.items():
        if time.monotonic() > deadline:
            raise TooLarge(f"The server is too busy to hash so many passwords. Split {file}. Nothing was imported.")
        if not user.password:
            user.set_password(passwords.get(number))
    with writing(wake=None):
        if problems := _name_clashes(users):
            raise Conflict(_error_text(file, problems))
        save_new_users(caller, list(users.values()))
    warnings = [f"The column {heading[:50]!r} was ignored." for heading in sheet.ignored_columns[:MAX_PROBLEMS]]
    if des_rows:
        warnings.append(
            f"Row {listed(des_rows)}: the password cell was taken as a DES hash. If it is not one, reset the password."
        )
    if digest_rows := [number for number, password in passwords.items() if password_hashes.may_be_digest(password)]:
        warnings.append(
            f"Row {listed(digest_rows)}: the hex digits were taken as the password. If they are a hash, reset it."
        )
    if without_password := sum(not user.has_password and not user.is_service for user in users.values()):
        warnings.append(
            f"No password for {count(without_password, 'user')}: they need single sign-on, or a password reset."
        )
    return Imported([user.username for user in users.values()], warnings)


def export_users(caller: Caller, users: Iterable[User] | None = None, with_hashes: bool = False) -> bytes:
    caller.require_admin("export users")
    with writing(wake=None):
        audit.record(caller, "user.export", "with password hashes" * with_hashes)
    return csv_format.write(visible_users(caller) if users is None else users, with_hashes)


def _build_user(row: csv_format.Row, password: str | None) -> User:
    """Builds the user of one row. No error quotes a cell, because in a misaligned row any cell may be the password."""
    if row.overflows:
        raise Refused("it has more cells than the header. Put quotes around a value that holds the separator.")
    cells = row.cells
    user = build_user(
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
    """Returns a problem, by row number, for each name that is taken or repeated."""
    taken, problems = taken_names(list(users.values())), {}
    first_rows: dict[str, int] = {}
    for number, user in users.items():
        if user.folded_name in taken:
            problems[number] = f"the name {user} is taken. Remove the row, or choose another name."
        elif (first := first_rows.setdefault(user.folded_name, number)) != number:
            problems[number] = f"the name {user} is also in row {first}. Keep one."
    return problems


def _error_text(file: str, problems: dict[int, str]) -> str:
    lines = [f"{file}: row {number}: {problems[number]}" for number in sorted(problems)[:MAX_PROBLEMS]]
    return "\n".join([*lines, f"Nothing was imported: {count(len(problems), 'row')} to correct."])
