"""Secrets in Django admin."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from users.access import caller_of, visible_secrets
from users.models import Secret
from users.secrets import actions, forms, views
from users.web.action_admin import ActionAdmin, confirm_each


@admin.register(Secret)
class SecretAdmin(ActionAdmin):
    list_display = ["name", "scope", "workspace", "owner", "updated_at"]
    list_filter = ["scope", "workspace"]
    search_fields = ["name", "owner__username"]
    add_forms = change_forms = [forms.SetSecret]
    actions = ["delete"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Secret]:
        return visible_secrets(caller_of(request))

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, rows: QuerySet[Secret]) -> None:
        def delete_one(row: Secret) -> None:
            actions.delete_secret(caller_of(request), str(row), row.workspace.name if row.workspace else None)

        confirm_each(request, rows, views.ask_to_delete)
        self.change_all_or_none(request, rows, "Deleted", delete_one)
