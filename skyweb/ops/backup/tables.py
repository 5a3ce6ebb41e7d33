"""Reads and writes any table's rows as JSON lines that can be loaded into either SQLite or PostgreSQL.

This is plain SQL because a backup's tables may belong to an older release, or to a plugin that is not installed.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import OperationalError, connection
from psycopg2.extensions import INTERVAL
from psycopg2.extras import execute_values

BATCH = 200
MICROSECOND = timedelta(microseconds=1)
quote = connection.ops.quote_name
OTHER_SESSIONS = """SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL"""


@contextmanager
def snapshot() -> Iterator[None]:
    """Opens a read-only transaction that blocks no writer. Django's `atomic` would take SQLite's write lock."""
    run("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    try:
        yield
    finally:
        connection.connection.cursor().execute("ROLLBACK")


def run(statement: str, *values: Any) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else []


def names() -> set[str]:
    return set(connection.introspection.table_names()) - {"django_migrations"}


def columns(table: str) -> list[str]:
    return [column.name for column in _description(table)]


def has_rows(table: str) -> bool:
    return bool(run(f"SELECT 1 FROM {quote(table)} LIMIT 1"))


def has_other_connections() -> bool:
    """Returns whether others are connected. On SQLite, the test turns the write-ahead log off until a reconnect."""
    if connection.vendor == "postgresql":
        return bool(run(OTHER_SESSIONS))
    try:  # SQLite allows changing the journal mode only if no other connection is open.
        run("PRAGMA journal_mode=DELETE")
    except OperationalError:
        return True
    return False


def drop_all() -> None:
    for name in connection.introspection.table_names():
        run(connection.SchemaEditorClass.sql_delete_table % {"table": quote(name)})


def delete_rows(table: str) -> None:
    run(f"DELETE FROM {quote(table)}")


def select(table: str, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Streams all the table's rows in any order."""
    with connection.chunked_cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(map(quote, columns))} FROM {quote(table)}")
        while rows := cursor.fetchmany(BATCH):
            yield from rows


def encode_row(row: Sequence[Any]) -> bytes:
    return _encode(row).encode() + b"\n"


def insert(table: str, columns: Sequence[str], lines: Iterable[bytes]) -> None:
    statement = f"INSERT INTO {quote(table)} ({', '.join(map(quote, columns))}) VALUES "
    rows = (json.loads(line, object_hook=_from_json) for line in lines)
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            cursor.executemany(f"{statement}({', '.join(['%s'] * len(columns))})", list(rows))
            return
        intervals = {column.name for column in _description(table) if column.type_code in INTERVAL.values}
        placeholders = ", ".join("%s * INTERVAL '1 microsecond'" if name in intervals else "%s" for name in columns)
        execute_values(cursor.cursor, f"{statement}%s", rows, f"({placeholders})", BATCH)


def last_id(table: str) -> int:
    """Returns the highest id that the table ever assigned, even if that row is gone, or 0."""
    if connection.vendor == "sqlite":
        found = run("SELECT seq FROM sqlite_sequence WHERE name = %s", table)
    else:
        found = [row for name in _sequences(table) for row in run("SELECT pg_sequence_last_value(%s)", name)]
    return (found and found[0][0]) or 0


def skip_ids(table: str, up_to: int) -> None:
    """Makes the table's next id greater than `up_to`."""
    if up_to <= last_id(table):
        return
    if connection.vendor == "sqlite":
        run("DELETE FROM sqlite_sequence WHERE name = %s", table)
        run("INSERT INTO sqlite_sequence VALUES (%s, %s)", table, up_to)
    else:
        for name in _sequences(table):
            run("SELECT setval(%s, %s)", name, up_to)


def _description(table: str) -> Any:
    with connection.cursor() as cursor:
        return connection.introspection.get_table_description(cursor, table)


def _sequences(table: str) -> list[str]:
    with connection.cursor() as cursor:
        return [quote(found["name"]) for found in connection.introspection.get_sequences(cursor, table)]


def _to_json(value: object) -> object:
    """Converts a value to the form in which Django stores it in SQLite. PostgreSQL accepts that form too."""
    match value:
        case datetime():
            return str(value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value)
        case timedelta():
            return value // MICROSECOND
        case UUID():
            return value.hex
        case bytes() | memoryview():
            return {"base64": b64encode(value).decode()}
    return str(value)


def _from_json(value: dict[str, str]) -> bytes:
    return b64decode(value["base64"])


_encode = json.JSONEncoder(default=_to_json, separators=(",", ":")).encode
