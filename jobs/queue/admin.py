"""The admin pages for limits."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from jobs.models import Limit
from jobs.queue.access import visible_limits
from jobs.queue.views import LimitForm
from jobs.routing.limits import RANGES
from users.access import caller_of
from users.web.action_admin import ActionAdmin


@admin.register(Limit)
class LimitAdmin(ActionAdmin):
    list_display = ["__str__", *RANGES]
    search_fields = ["user__username", "workspace__name"]
    add_forms = change_forms = [LimitForm]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Limit]:
        return visible_limits(caller_of(request))
