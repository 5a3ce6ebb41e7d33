"""Plain SQL, for the queries that run on every pass and every report.

Building a query costs the ORM about a millisecond, twenty times what running it does. Everything else uses the ORM.
A list, set or dict among the parameters stands for its members, as in `id IN %s`.
"""

import json
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, TypeVar
from uuid import UUID

from django.db import connections
from django.db.models import BooleanField, DateTimeField, JSONField, Model, UUIDField
from django.db.models.base import ModelState

Row = TypeVar("Row", bound=Model)
MAX_PLACEHOLDERS = 10_000  # SQLite takes 32,766 parameters, so a longer list, which is of ids, is written out.


def select(model: type[Row], condition: str, *parameters: object, defer: tuple[str, ...] = ()) -> list[Row]:
    """Model rows. `condition` is all that follows WHERE. A deferred column is read if it is ever used."""
    head, names, conversions = _reading(model, defer)
    found = []
    for record in values(f"{head} WHERE {condition}", *parameters):
        row = model.__new__(model)
        row.__dict__ = columns = dict(zip(names, record, strict=True))
        for name, convert in conversions:
            if columns[name] is not None:
                columns[name] = convert(columns[name])
        row._state = state = ModelState()
        state.adding, state.db = False, "default"
        found.append(row)
    return found


def by_id(model: type[Row], ids: Collection[int | None], defer: tuple[str, ...] = ()) -> dict[Any, Row]:
    wanted = {one for one in ids if one is not None}
    return {row.pk: row for row in select(model, "id IN %s ORDER BY id", wanted, defer=defer)} if wanted else {}


def attach(rows: Sequence[Model], relation: str, defer: tuple[str, ...] = ()) -> None:
    """Reads what a foreign key of these rows points to, in one query."""
    if rows:
        key: Any = rows[0]._meta.get_field(relation)
        ids = [row.__dict__[key.attname] for row in rows]
        found = by_id(key.related_model, ids, defer)
        for row, related_id in zip(rows, ids, strict=True):
            key.set_cached_value(row, found.get(related_id))


def values(statement: str, *parameters: object) -> list[tuple[Any, ...]]:
    """Runs any statement, and gives its rows as the driver does: JSON is still text."""
    marks: list[str] = []
    flat: list[Any] = []
    for parameter in parameters:
        if isinstance(parameter, (list, tuple, set, dict)) and len(parameter) > MAX_PLACEHOLDERS:
            marks.append(f"({', '.join(f'{one:d}' for one in parameter)})")
        elif isinstance(parameter, (list, tuple, set, dict)):
            marks.append(f"({', '.join(['%s'] * len(parameter)) or 'NULL'})")
            flat += parameter
        else:
            marks.append("%s")
            flat.append(adapt_datetime(parameter) if isinstance(parameter, datetime) else parameter)
    return run(statement % tuple(marks), flat)


def run(statement: str, parameters: Sequence[Any], many: bool = False) -> list[tuple[Any, ...]]:
    """The parameters must be fit for the driver. With `many` they are a list for each run, and no rows come back."""
    database = connections["default"]
    is_sqlite = database.vendor == "sqlite"
    # Django's cursor costs more than most of these queries, so it serves only to connect, or if someone is watching.
    if database.connection is None or database.queries_logged or database.execute_wrappers:
        cursor = database.cursor()
    else:
        cursor, statement = None, statement % (("?",) * statement.count("%s")) if is_sqlite else statement
    with database.wrap_database_errors:
        cursor = cursor or database.connection.cursor()
        (cursor.executemany if many else cursor.execute)(statement, parameters)
        return cursor.fetchall() if cursor.description else []


@lru_cache(maxsize=64)  # A pass has one `now`.
def adapt_datetime(value: datetime | None) -> Any:
    return connections["default"].ops.adapt_datetimefield_value(value)


def unix_time_of(column: str) -> str:
    """The expression for a moment as a Unix time."""
    is_sqlite = connections["default"].vendor == "sqlite"
    return f"((julianday({column}) - 2440587.5) * 86400)" if is_sqlite else f"date_part('epoch', {column})"


def decode_json(text: str) -> Any:
    """A JSON column's value. Most are empty."""
    return [] if text == "[]" else {} if text == "{}" else json.loads(text)


@cache
def _reading(model: type[Model], defer: tuple[str, ...]) -> tuple[str, list[str], list[tuple[str, Any]]]:
    converters: dict[type, Callable[[Any], Any]] = {JSONField: decode_json}
    if connections["default"].vendor == "sqlite":
        converters |= {BooleanField: bool, UUIDField: UUID, DateTimeField: lambda naive: naive.replace(tzinfo=UTC)}
    fields: list[Any] = [field for field in model._meta.concrete_fields if field.name not in defer]
    conversions = [(field.attname, converters[type(field)]) for field in fields if type(field) in converters]
    listed = ", ".join(f'"{field.column}"' for field in fields)
    return f'SELECT {listed} FROM "{model._meta.db_table}"', [field.attname for field in fields], conversions
