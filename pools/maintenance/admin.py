"""Drains in Django admin."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse

from pools.maintenance import actions
from pools.maintenance.views import DrainForm
from pools.models import Drain
from skyweb.base.web.admin import RecordAdmin
from users.web.action_admin import change_each, row_action


class AdminDrainForm(DrainForm):
    zone = None  # type: ignore[assignment]  # Django admin shows times in UTC.


@admin.register(Drain)
class DrainAdmin(RecordAdmin):
    list_display = ["subject", "pool", "starts_at", "in_force", "evict", "reason", "actor"]
    list_select_related = ["pool", "worker"]
    list_filter = ["in_force"]
    search_fields = ["pool__name", "worker__name", "reason"]
    actions = [row_action("lift", lambda caller, row: actions.undrain(caller, row.worker or row.pool), "Undrain")]

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        form = AdminDrainForm(request.POST or None)
        if form.is_valid() and change_each(
            request, [None], lambda caller, scope: actions.drain(caller, scope, **form.cleaned_data)
        ):
            return redirect("admin:pools_drain_changelist")
        context = self.admin_site.each_context(request) | {"title": "Drain every pool", "form": form}
        return TemplateResponse(request, "admin/pools/action_form.html", context)
