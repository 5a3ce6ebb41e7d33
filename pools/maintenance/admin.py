"""Drains in Django admin."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from pools.maintenance import actions
from pools.maintenance.forms import ChangeDrain, NewDrain, drain_form
from pools.models import Drain
from users.web.action_admin import ActionAdmin, row_action


@admin.register(Drain)
class DrainAdmin(ActionAdmin):
    list_display = ["subject", "pool", "starts_at", "in_force", "evict", "reason", "actor"]
    list_select_related = ["pool", "worker"]
    list_filter = ["in_force"]
    search_fields = ["pool__name", "worker__name", "reason"]
    add_forms, change_forms = [NewDrain], [ChangeDrain]
    actions = [row_action("lift", lambda caller, row: actions.undrain(caller, row.worker or row.pool), "Undrain")]

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **options: Any) -> HttpResponse:
        if not (drain := self.get_object(request, object_id)):
            return super().change_view(request, object_id, *args, **options)
        return self.show_forms(request, f"Drain of {drain.subject}", [drain_form(request, drain.worker or drain.pool)])
