"""Converts dataclasses to and from the values of JSON columns."""

from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from skyweb.base.db.json_dedup import unpack

Value = TypeVar("Value")


def to_json(value: Any) -> Any:
    # Warnings are off because pydantic would warn whenever a float field holds an int.
    return _adapter(value.__class__).dump_python(value, mode="json", warnings=False)


def from_json(kind: type[Value], data: Any) -> Value:
    """Builds a `kind` from JSON data, which may have been packed by `json_dedup`."""
    return _adapter(cast(Any, kind)).validate_python(unpack(data))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
