"""Django's lists, search and filters, over the same forms and actions as the dashboard. Nothing saves a row itself."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import django.contrib.auth.admin  # noqa: F401  It registers Group, which is taken out below.
from django.contrib import admin, messages
from django.contrib.auth.models import Group
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.web.admin import ReadOnly, RecordAdmin
from skyweb.base.wording import count, listed
from skyweb.spec import SpecError
from users import forms
from users.access import Caller, caller_of, visible_secrets, visible_tokens, visible_users
from users.actions import secrets, tokens, transfer, users, workspaces
from users.models import AuditEntry, Secret, Token, User, Workspace

admin.site.unregister(Group)  # The role is the only permission.


def change_each(request: HttpRequest, rows: Iterable[Any], change: Callable[[Caller, Any], object]) -> bool:
    """Returns whether none was refused. `change` may return a sentence that says what it did, or a list of warnings."""
    done = True
    for row in rows:
        try:
            said = change(caller_of(request), row)
        except (Refused, SpecError) as refusal:
            messages.error(request, str(refusal))
            done = False
            continue
        for warning in said if isinstance(said, list) else ():
            messages.warning(request, warning)
        messages.success(request, said if isinstance(said, str) else f"Done: {row}.")
    return done


def row_action(name: str, change: Callable[[Caller, Any], object], description: str | None = None) -> Any:
    """An entry for a ModelAdmin's `actions`."""

    def run(console: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        change_each(request, rows, change)

    run.__name__ = name
    return admin.action(run, description=description)


class ActionAdmin(ReadOnly, admin.ModelAdmin):
    add_forms: Sequence[type[forms.ActionForm]] = ()
    change_forms: Sequence[type[forms.ActionForm]] = ()

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(self.add_forms)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(self.change_forms)

    def add_view(self, request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        if not self.add_forms:
            return super().add_view(request, *args, **options)
        return self.show_forms(request, f"Add {self.opts.verbose_name}", [form(request) for form in self.add_forms])

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **options: Any) -> HttpResponse:
        if not self.change_forms or not (subject := self.get_object(request, object_id)):
            return super().change_view(request, object_id, *args, **options)
        return self.show_forms(request, str(subject), [form(request, subject) for form in self.change_forms])

    def show_forms(self, request: HttpRequest, title: str, offered: list[forms.ActionForm]) -> HttpResponse:
        if done := next((form for form in offered if form.succeeds()), None):
            if isinstance(done, forms.NewToken):
                return self.show(request, "New token", issued=[done.issued])
            return redirect(f"admin:{self.opts.app_label}_{self.opts.model_name}_changelist")
        return self.show(request, title, forms=offered)

    def show(self, request: HttpRequest, title: str, **context: object) -> HttpResponse:
        context |= self.admin_site.each_context(request) | {"title": title, "opts": self.opts}
        return render(request, "users/admin.html", context)

    def for_each(self, request: HttpRequest, rows: QuerySet[Any], done: str, action: Callable[[Any], Any]) -> list[Any]:
        """For all of the rows, or for none."""
        try:
            with writing(wake=None):
                results = [action(row) for row in rows]
        except Refused as refusal:
            messages.error(request, f"{refusal} Nothing was changed.")
            return []
        messages.success(request, f"{done} {count(len(results), str(self.opts.verbose_name))}.")
        return results

    def question(self, request: HttpRequest, rows: QuerySet[Any], warning: str) -> HttpResponse | None:
        """A page that asks, until it has been answered."""
        if "confirmed" in request.POST:
            return None
        return self.show(request, "Are you sure?", question=f"{listed(rows, 50)}: {warning}")


@admin.register(User)
class UserAdmin(ActionAdmin):
    list_display = ["username", "role", "email", "is_active", "is_service", "last_login"]
    list_filter = ["role", "is_active", "is_service", "workspaces"]
    search_fields = ["username", "email"]
    add_forms = [forms.NewUser, forms.ImportUsers]
    change_forms = [forms.EditUser, forms.ResetPassword]
    actions = ["deactivate", "activate", "remove", "export", "export_with_hashes"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return visible_users(caller_of(request))

    @admin.action(description="Deactivate")
    def deactivate(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        self.for_each(
            request, rows, "Deactivated", lambda row: users.update_user(caller, row.username, is_active=False)
        )

    @admin.action(description="Activate")
    def activate(self, request: HttpRequest, rows: QuerySet[User]) -> None:
        caller = caller_of(request)
        self.for_each(request, rows, "Activated", lambda row: users.update_user(caller, row.username, is_active=True))

    @admin.action(description="Remove")
    def remove(self, request: HttpRequest, rows: QuerySet[User]) -> HttpResponse | None:
        if page := self.question(request, rows, "their tokens and personal secrets go too. Their jobs stay."):
            return page
        left = self.for_each(request, rows, "Removed", lambda row: users.remove_user(caller_of(request), row.username))
        if jobs := [job for own in left for job in own]:
            messages.warning(
                request, f"Of their unfinished jobs, only those that are running carry on: {listed(jobs)}."
            )
        return None

    @admin.action(description="Export as CSV")
    def export(self, request: HttpRequest, rows: QuerySet[User]) -> HttpResponse:
        return HttpResponse(transfer.export_users(caller_of(request), rows), headers=transfer.CSV_HEADERS)

    @admin.action(description="Export as CSV, with password hashes")
    def export_with_hashes(self, request: HttpRequest, rows: QuerySet[User]) -> HttpResponse:
        return HttpResponse(transfer.export_users(caller_of(request), rows, True), headers=transfer.CSV_HEADERS)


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
    def delete(self, request: HttpRequest, rows: QuerySet[Workspace]) -> HttpResponse | None:
        if page := self.question(request, rows, "their secrets go too."):
            return page
        self.for_each(request, rows, "Deleted", lambda row: workspaces.delete_workspace(caller_of(request), row.name))
        return None


@admin.register(Token)
class TokenAdmin(ActionAdmin):
    list_display = ["name", "user", "status", "created_at", "expires_at", "last_used_at"]
    list_filter = [("revoked_at", admin.EmptyFieldListFilter), "user__is_service"]
    search_fields = ["name", "user__username"]
    add_forms = [forms.NewToken]
    actions = ["revoke", "rotate"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Token]:
        return visible_tokens(caller_of(request))

    @admin.action(description="Revoke")
    def revoke(self, request: HttpRequest, rows: QuerySet[Token]) -> None:
        self.for_each(request, rows, "Revoked", lambda row: tokens.revoke_token(caller_of(request), row.id))

    @admin.action(description="Rotate")
    def rotate(self, request: HttpRequest, rows: QuerySet[Token]) -> HttpResponse | None:
        issued = self.for_each(request, rows, "Rotated", lambda row: tokens.rotate_token(caller_of(request), row.id))
        return self.show(request, "New tokens", issued=issued) if issued else None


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
    def delete(self, request: HttpRequest, rows: QuerySet[Secret]) -> HttpResponse | None:
        def delete_one(row: Secret) -> None:
            secrets.delete_secret(caller_of(request), str(row), row.workspace.name if row.workspace else None)

        if page := self.question(request, rows, "new jobs that refer to them will be refused."):
            return page
        self.for_each(request, rows, "Deleted", delete_one)
        return None


@admin.register(AuditEntry)
class AuditEntryAdmin(RecordAdmin):
    list_display = ["at", "actor", "action", "detail"]
    list_filter = ["at", "action"]
    search_fields = ["=actor", "^action", "detail"]
    ordering = ["-id"]
    sortable_by = ()
