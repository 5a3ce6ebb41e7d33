"""Users in Django admin."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from skyweb.base.wording import listed
from users.access import caller_of, visible_users
from users.accounts import actions, forms, import_export
from users.accounts.questions import ask_to_deactivate, ask_to_remove
from users.models import User
from users.passwords import lockouts
from users.passwords.forms import ResetPassword
from users.web.action_admin import ActionAdmin, confirm_each


@admin.register(User)
class UserAdmin(ActionAdmin):
    list_display = ["username", "role", "email", "is_active", "is_service", "locked_out_from", "last_login"]
    list_filter = ["role", "is_active", "is_service", "workspaces"]
    search_fields = ["username", "email"]
    add_forms = [forms.NewUser, forms.ImportUsers]
    change_forms = [forms.EditUser, ResetPassword]
    actions = ["deactivate", "activate", "unlock", "remove", "export", "export_with_hashes"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return visible_users(caller_of(request))

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        page = super().get_changelist_instance(request)
        found = lockouts.lockouts_of(page.result_list)
        for user in page.result_list:
            user.lockouts = found[user.id]
        return page

    @admin.display(description="Locked out from")
    def locked_out_from(self, user: Any) -> str | None:
        return listed([one["address"] for one in user.lockouts]) if user.lockouts else None

    @admin.action(description="Lift lock-outs")
    def unlock(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        self.change_all_or_none(request, rows, "Unlocked", lambda row: lockouts.unlock_user(caller, row.username))

    @admin.action(description="Deactivate")
    def deactivate(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        confirm_each(request, rows, ask_to_deactivate)
        self.change_all_or_none(
            request, rows, "Deactivated", lambda row: actions.update_user(caller, row.username, is_active=False)
        )

    @admin.action(description="Activate")
    def activate(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        self.change_all_or_none(
            request, rows, "Activated", lambda row: actions.update_user(caller, row.username, is_active=True)
        )

    @admin.action(description="Remove")
    def remove(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        confirm_each(request, rows, ask_to_remove)
        self.change_all_or_none(request, rows, "Removed", lambda row: actions.remove_user(caller, row.username))

    @admin.action(description="Export as CSV")
    def export(self, request: HttpRequest, rows: QuerySet[User]) -> HttpResponse:
        return HttpResponse(import_export.export_users(caller_of(request), rows), headers=import_export.CSV_HEADERS)

    @admin.action(description="Export as CSV, with password hashes")
    def export_with_hashes(self, request: HttpRequest, rows: QuerySet[User]) -> HttpResponse:
        return HttpResponse(
            import_export.export_users(caller_of(request), rows, True), headers=import_export.CSV_HEADERS
        )
