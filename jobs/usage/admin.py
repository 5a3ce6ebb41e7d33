"""Prices and hourly usage in Django admin. Both are read-only here: prices are set on the usage page."""

from django.contrib import admin

from jobs.models import Price, Usage
from skyweb.base.web.admin import RecordAdmin


@admin.register(Price)
class PriceAdmin(RecordAdmin):
    list_display = ["__str__", "hourly", "per_gpu", "since"]
    list_select_related = ["pool", "worker__pool"]


@admin.register(Usage)
class UsageAdmin(RecordAdmin):
    list_display = ["hour", "workspace", "user", "pool", "labels", "idle", "gpu_hours", "cpu_hours", "cost"]
    list_select_related = ["workspace", "user"]
    sortable_by = ()
