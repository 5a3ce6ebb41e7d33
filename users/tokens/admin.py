"""Tokens in Django admin."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from users.access import caller_of, visible_tokens
from users.models import Token
from users.tokens import actions, forms, views
from users.web.action_admin import ActionAdmin, confirm_each


@admin.register(Token)
class TokenAdmin(ActionAdmin):
    list_display = ["name", "user", "status", "created_at", "expires_at", "last_used_at"]
    list_filter = [("revoked_at", admin.EmptyFieldListFilter), "user__is_service"]
    search_fields = ["name", "user__username"]
    add_forms = [forms.NewToken]
    actions = ["revoke", "rotate"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Token]:
        return visible_tokens(caller_of(request))

    def form_succeeded(self, request: HttpRequest, form: forms.NewToken) -> HttpResponse:
        return views.show_issued(request, [form.issued])

    @admin.action(description="Revoke")
    def revoke(self, request: HttpRequest, rows: QuerySet[Token]) -> None:
        confirm_each(request, rows, views.ask_to_revoke)
        self.change_all_or_none(request, rows, "Revoked", lambda row: actions.revoke_token(caller_of(request), row.id))

    @admin.action(description="Rotate")
    def rotate(self, request: HttpRequest, rows: QuerySet[Token]) -> HttpResponse | None:
        confirm_each(request, rows, views.ask_to_rotate)
        issued = self.change_all_or_none(
            request, rows, "Rotated", lambda row: actions.rotate_token(caller_of(request), row.id)
        )
        return views.show_issued(request, issued) if issued else None
