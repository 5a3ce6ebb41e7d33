"""Lists in the API: `{"users": [...], "next": cursor}`."""

from collections.abc import Callable
from typing import Any

from django.core import signing
from django.db.models import Q, QuerySet
from ninja import Field, Schema
from typing_extensions import TypedDict

from skyweb.base.errors import Refused


def list_of(key: str, item: Any) -> Any:
    """The type of a reply that holds one list."""
    fields = {key: list[item], "next": str | None}
    return TypedDict(f"{item.__name__.removesuffix('Out')}List", fields)  # type: ignore[operator]


class Paging(Schema):
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field("", max_length=4000, description="The `next` of the page before.")

    def page(self, key: str, rows: QuerySet[Any], shown: Callable[[list[Any]], Any] = list) -> dict[str, Any]:
        """The order of `rows` must leave no ties. A cursor is a place in it, so rows may come and go meanwhile."""
        order = [str(column) for column in rows.query.order_by]
        signer = signing.Signer(salt=f"cursor of {rows.model._meta.label} by {order}")
        if self.cursor:
            try:
                rows = rows.filter(_after(order, signer.unsign_object(self.cursor)))
            except signing.BadSignature:
                raise Refused("cursor: this is not a `next` that this list gave. Leave it out to start over.") from None
        found, cursor = list(rows[: self.limit + 1]), None
        if len(found) > self.limit:
            found.pop()
            cursor = signer.sign_object([getattr(found[-1], column.lstrip("-")) for column in order])
        return {key: shown(found), "next": cursor}


class ShortPaging(Schema):
    """For a list that only an admin adds to, and that is made whole. It comes whole too, unless a limit is given."""

    limit: int | None = Field(None, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^[0-9]{0,9}$", description="The `next` of the page before.")

    def page(self, key: str, rows: list[Any]) -> dict[str, Any]:
        start = int(self.cursor or 0)
        end = start + (self.limit or len(rows))
        return {key: rows[start:end], "next": str(end) if end < len(rows) else None}


def _after(order: list[str], values: list[object]) -> Q:
    name = order[0].lstrip("-")
    beyond = Q((f"{name}__{'gt' if name == order[0] else 'lt'}", values[0]))
    return beyond | Q((name, values[0])) & _after(order[1:], values[1:]) if order[1:] else beyond
