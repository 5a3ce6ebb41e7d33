"""Workspaces in Django admin."""

from typing import Any

from django.contrib import admin
from django.db.models import Count, QuerySet
from django.http import HttpRequest

from users.access import caller_of
from users.models import Workspace
from users.web.action_admin import ActionAdmin, confirm_each
from users.workspaces import actions, forms, views


@admin.register(Workspace)
class WorkspaceAdmin(ActionAdmin):
    list_display = ["name", "private", "allowed_infra", "member_count"]
    list_filter = ["private"]
    search_fields = ["name"]
    add_forms = [forms.NewWorkspace]
    change_forms = [forms.EditWorkspace]
    actions = ["delete"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Workspace]:
        return Workspace.objects.annotate(size=Count("members")).order_by("name")

    @admin.display(description="Members", ordering="size")
    def member_count(self, row: Any) -> int:
        return row.size

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, rows: QuerySet[Workspace]) -> None:
        confirm_each(request, rows, views.ask_to_delete)
        self.change_all_or_none(
            request, rows, "Deleted", lambda row: actions.delete_workspace(caller_of(request), row.name)
        )
