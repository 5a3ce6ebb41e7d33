"""What the apps' pages in Django admin share."""

from functools import cached_property
from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

MOST_COUNTED = 10_000
NEWEST_SEARCHED = 100_000


class ReadOnly:
    """State changes only through actions, which are the functions that the API calls."""

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class CappedPaginator(Paginator):
    """Counting a million rows takes longer than showing a page. Filters and search reach the rest."""

    @cached_property
    def count(self) -> int:
        return self.object_list.order_by().values("pk")[:MOST_COUNTED].count()  # type: ignore[attr-defined]


class RecordAdmin(ReadOnly, admin.ModelAdmin):
    paginator = CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER


class RecordInline(ReadOnly, admin.TabularInline):
    show_change_link = True
    ordering = ["id"]


def newest(rows: QuerySet[Any]) -> QuerySet[Any]:
    """For a search that no index serves."""
    latest = rows.model.objects.order_by("-id").values_list("id", flat=True)  # Counted, since a restore skips ids.
    return rows.filter(id__gt=next(iter(latest[NEWEST_SEARCHED : NEWEST_SEARCHED + 1]), 0))
