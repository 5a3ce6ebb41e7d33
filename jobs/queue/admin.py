"""The admin pages for limits."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from jobs.models import Limit
from jobs.queue.access import visible_limits
from jobs.queue.limit_views import ChooseWhom, LimitForm, limit_for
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

    def add_view(self, request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        caller = caller_of(request)
        if whom := request.GET.get("for"):
            return self.show_forms(request, "Set limits", [LimitForm(request, limit_for(caller, whom))])
        context = {"title": "Set limits", "opts": self.opts, "chooser": ChooseWhom(caller)}
        return render(request, "admin/jobs/choose_limit.html", self.admin_site.each_context(request) | context)
