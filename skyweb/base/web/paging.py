"""Numbered pages for the dashboard's lists, and cursors for the API's, as in `{"users": [...], "next": cursor}`."""

from collections.abc import Callable, Sequence
from typing import Any

from django.core import signing
from django.core.paginator import Page, Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from ninja import Field, Schema
from typing_extensions import TypedDict

from skyweb.base.errors import Refused

PAGE_SIZE = 100


def page_of(request: HttpRequest, rows: QuerySet[Any] | Sequence[Any], size: int | None = None) -> Page:
    """Returns the page that the request asks for. Show its links with partials/pages.html."""
    return Paginator(rows, size or PAGE_SIZE).get_page(request.GET.get("page"))


def list_of(key: str, item: Any) -> Any:
    """Builds the reply type for one page of a list, with the items under `key`."""
    fields = {key: list[item], "next": str | None}
    return TypedDict(f"{item.__name__.removesuffix('Out')}List", fields)  # type: ignore[operator]


class Paging(Schema):
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field("", max_length=4000, description="The `next` value of the previous page.")

    def page(self, key: str, rows: QuerySet[Any], serialize: Callable[[list[Any]], Any] = list) -> dict[str, Any]:
        """Returns one page of `rows`, converted by `serialize`. The ordering of `rows` must be unique.

        The cursor holds the last row's sort values, so it stays valid when rows are added or deleted between pages.
        """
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
        return {key: serialize(found), "next": cursor}


class ShortPaging(Schema):
    """Paging by offset, for a short list in memory that only admins add to. Without a limit, it returns every row."""

    limit: int | None = Field(None, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^[0-9]{0,9}$", description="The `next` value of the previous page.")

    def page(self, key: str, rows: list[Any]) -> dict[str, Any]:
        start = int(self.cursor or 0)
        end = start + (self.limit or len(rows))
        return {key: rows[start:end], "next": str(end) if end < len(rows) else None}


def _after(order: list[str], values: list[object]) -> Q:
    """Matches the rows that sort after `values` in the ordering `order`."""
    name = order[0].lstrip("-")
    beyond = Q((f"{name}__{'gt' if name == order[0] else 'lt'}", values[0]))
    return beyond | Q((name, values[0])) & _after(order[1:], values[1:]) if order[1:] else beyond
