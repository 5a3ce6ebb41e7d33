"""The settings of Django admin, and base classes for its read-only pages."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.db.models import CharField, QuerySet
from django.http import HttpRequest
from django.urls import reverse_lazy

MAX_COUNTED_ROWS = 10_000
NEWEST_SEARCHED = 100_000

admin.site.site_header = admin.site.site_title = "skyweb admin"
admin.site.index_title = "All records"
admin.site.site_url = reverse_lazy("overview")  # type: ignore[assignment]
admin.site.enable_nav_sidebar = False  # It would push the last columns of a list out of sight.


class ReadOnly:
    """Turns off Django admin's own editing. Rows change only through the actions that the API also calls."""

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class TextFilter(admin.AllValuesFieldListFilter):
    """Names the empty value, for which Django's own filter shows a link with no text."""

    def choices(self, changelist: Any) -> Iterator[Any]:
        return ({**choice, "display": choice["display"] or "None"} for choice in super().choices(changelist))


admin.FieldListFilter.register(
    lambda field: isinstance(field, CharField) and not field.choices, TextFilter, take_priority=True
)


class CappedPaginator(Paginator):
    """Stops counting at MAX_COUNTED_ROWS, because a full count is slow. Filters and search still reach every row."""

    @cached_property
    def count(self) -> int:
        return self.object_list.order_by().values("pk")[:MAX_COUNTED_ROWS].count()  # type: ignore[attr-defined]


class RecordAdmin(ReadOnly, admin.ModelAdmin):
    paginator = CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER


class RecordInline(ReadOnly, admin.TabularInline):
    show_change_link = True
    ordering = ["id"]


def is_admin_page(request: HttpRequest) -> bool:
    return request.resolver_match is not None and request.resolver_match.app_name == "admin"


def newest_rows(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Limits `rows` to the newest NEWEST_SEARCHED rows of their table, to bound a search that cannot use an index."""
    # The cutoff is found by offset, not by subtracting from the largest id, because a restore leaves gaps in the ids.
    latest = rows.model.objects.order_by("-id").values_list("id", flat=True)
    return rows.filter(id__gt=next(iter(latest[NEWEST_SEARCHED : NEWEST_SEARCHED + 1]), 0))
