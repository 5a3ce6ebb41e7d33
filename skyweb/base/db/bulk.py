"""Writes many model rows at once. The ORM's bulk methods cost ten to forty times as much CPU per row."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from django.db import connection
from django.db.models import DateTimeField, JSONField, Model

from skyweb.base.db import sql

Row = TypeVar("Row", bound=Model)
MAX_PARAMETERS = 30_000  # SQLite allows 32,766 in one statement.


def insert(rows: Sequence[Model]) -> None:
    """Inserts rows of one model, and sets their ids. The rows that they refer to must already be saved."""
    if rows:
        columns = _columns(type(rows[0]))
        values = [[prepare(row.__dict__[name]) for name, prepare in columns.items()] for row in rows]
        for row, row_id in zip(rows, _insert(rows[0], columns, "VALUES {}", [], values), strict=True):
            row.pk, row._state.adding = row_id, False


def insert_copies(template: Model, **varying: Iterable[int | None]) -> list[int]:
    """Inserts copies of `template`, and returns their ids. `varying` gives integer columns, with a value per copy."""
    columns = _columns(type(template))
    common = {name: prepare(template.__dict__[name]) for name, prepare in columns.items() if name not in varying}
    # The shared values are sent only once, to hold the write lock for less time.
    # Both databases call the columns of VALUES `column1`, `column2` and so on.
    selected = ["%s"] * len(common) + [f"CAST(column{index + 1} AS bigint)" for index in range(len(varying))]
    source = f"SELECT {', '.join(selected)} FROM (VALUES {{}}) AS copies"
    copies = list(zip(*varying.values(), strict=True))
    return _insert(template, [*common, *varying], source, list(common.values()), copies)


class Changes:
    """Remembers the values that rows were loaded with, and later saves only the columns that have changed.

    To change a JSON value, assign a new one. A change in place is not detected.
    """

    def __init__(self) -> None:
        self._loaded: list[tuple[Model, dict[str, Any]]] = []

    def track(self, row: Row) -> Row:
        self._loaded.append((row, dict(row.__dict__)))
        return row

    def save(self) -> bool:
        """Writes the changed columns, and returns whether there were any."""
        updates = defaultdict(list)
        for row, before in self._loaded:
            if (after := row.__dict__) == before:
                continue
            columns = _columns(type(row))
            if names := tuple([name for name, old in before.items() if after[name] != old and name in columns]):
                updates[type(row), names].append([*[columns[name](after[name]) for name in names], row.pk])
                before.update(after)
        for (model, names), values in updates.items():
            _update(model, names, values)
        return bool(updates)


def _update(model: type[Model], names: Sequence[str], values: list[list[Any]]) -> None:
    """Updates the named columns. Each item of `values` holds one row's new values, followed by its id."""
    table = model._meta.db_table
    if connection.vendor == "sqlite":
        assignments = ", ".join(f'"{name}" = %s' for name in names)
        sql.run(f'UPDATE "{table}" SET {assignments} WHERE id = %s', values, many=True)
        return
    # Use one statement for all rows: PostgreSQL plans each statement, which costs as much as updating a row.
    casts = [_cast_of(model, name) for name in names]
    assignments = ", ".join(f'"{name}" = column{index + 1}::{casts[index]}' for index, name in enumerate(names))
    placeholders = ", ".join([f"({', '.join(['%s'] * (len(names) + 1))})"] * len(values))
    statement = (
        f'UPDATE "{table}" SET {assignments} FROM (VALUES {placeholders}) AS new WHERE id = column{len(names) + 1}'
    )
    sql.run(statement, list(chain.from_iterable(values)))


@cache
def _cast_of(model: type[Model], name: str) -> str:
    """Returns the column's SQL type without its length, since a cast to `varchar(N)` silently truncates text."""
    field: Any = model._meta.get_field(name)
    return field.db_type(connection).partition("(")[0]


def _insert(
    template: Model, names: Iterable[str], source: str, common: list[Any], values: Sequence[Sequence[Any]]
) -> list[int]:
    """Inserts the rows in chunks, and returns their new ids.

    `source` is the SQL after the column list. It has a `%s` for each item of `common`, then `{}` for a chunk of
    `values`.
    """
    column_list, width = ", ".join(f'"{name}"' for name in names), len(values[0])
    statement = f'INSERT INTO "{template._meta.db_table}" ({column_list}) {source} RETURNING id'
    placeholders, step = f"({', '.join(['%s'] * width)})", MAX_PARAMETERS // width
    ids: list[int] = []
    for start in range(0, len(values), step):
        chunk = values[start : start + step]
        inserted = sql.run(
            statement.format(", ".join([placeholders] * len(chunk))), [*common, *chain.from_iterable(chunk)]
        )
        ids += sorted(row_id for (row_id,) in inserted)  # Ids ascend in row order, but RETURNING is unordered.
    return ids


@cache
def _columns(model: type[Model]) -> dict[str, Callable[[Any], Any]]:
    """Maps each column except the id to a function that converts its value for the database driver."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, Enum) else value

    def preparer(field: object) -> Callable[[Any], Any]:
        if isinstance(field, DateTimeField):
            return sql.adapt_datetime
        return json.dumps if isinstance(field, JSONField) else plain

    return {field.attname: preparer(field) for field in model._meta.concrete_fields if not field.primary_key}
