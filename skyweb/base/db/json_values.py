"""Dataclasses in JSON columns."""

from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from skyweb.base.db.json_dedup import unpack

Value = TypeVar("Value")


def to_json(value: Any) -> Any:
    # It would warn of an int for a float.
    return _adapter(value.__class__).dump_python(value, mode="json", warnings=False)


def from_json(kind: type[Value], data: Any) -> Value:
    """The data may be packed."""
    return _adapter(cast(Any, kind)).validate_python(unpack(data))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
