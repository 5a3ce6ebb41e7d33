"""A base class and helpers for Django admin pages that change rows only by calling skyweb's `actions` modules."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.web.admin import ReadOnly
from skyweb.base.wording import count, listed
from skyweb.spec import SpecError
from users.access import Caller, caller_of
from users.web.action_forms import ActionForm


def change_each(request: HttpRequest, rows: Iterable[Any], change: Callable[[Caller, Any], object]) -> bool:
    """Calls `change` on each row, and shows a message for each. Returns True if no row was refused.

    `change` may return a success message, or a list of warnings.
    """
    all_done = True
    for row in rows:
        try:
            result = change(caller_of(request), row)
        except (Refused, SpecError) as refusal:
            messages.error(request, str(refusal))
            all_done = False
            continue
        for warning in result if isinstance(result, list) else ():
            messages.warning(request, str(warning))
        messages.success(request, result if isinstance(result, str) else f"Done: {row}.")
    return all_done


def row_action(name: str, change: Callable[[Caller, Any], object], description: str | None = None) -> Any:
    """Returns an entry for a ModelAdmin's `actions` that calls `change` on each selected row."""

    def run(model_admin: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        change_each(request, rows, change)

    run.__name__ = name
    return admin.action(run, description=description)


class ActionAdmin(ReadOnly, admin.ModelAdmin):
    """A ModelAdmin whose add and change pages show ActionForms, so that it cannot bypass the actions' checks."""

    add_forms: Sequence[type[ActionForm]] = ()
    change_forms: Sequence[type[ActionForm]] = ()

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

    def show_forms(self, request: HttpRequest, title: str, page_forms: list[ActionForm]) -> HttpResponse:
        if submitted := next((form for form in page_forms if form.submit()), None):
            return self.form_succeeded(request, submitted)
        return self.render_page(request, title, forms=page_forms)

    def form_succeeded(self, request: HttpRequest, form: Any) -> HttpResponse:
        return redirect(f"admin:{self.opts.app_label}_{self.opts.model_name}_changelist")

    def render_page(self, request: HttpRequest, title: str, **context: object) -> HttpResponse:
        context |= self.admin_site.each_context(request) | {"title": title, "opts": self.opts}
        return render(request, "users/admin.html", context)

    def change_all_or_none(
        self, request: HttpRequest, rows: QuerySet[Any], verb: str, action: Callable[[Any], Any]
    ) -> list[Any]:
        """Calls `action` on every row in one transaction, and returns the results. One refusal rolls back all."""
        try:
            with writing(wake=None):
                results = [action(row) for row in rows]
        except Refused as refusal:
            messages.error(request, f"{refusal} Nothing was changed.")
            return []
        messages.success(request, f"{verb} {count(len(results), str(self.opts.verbose_name))}.")
        return results

    def confirmation_page(self, request: HttpRequest, rows: QuerySet[Any], warning: str) -> HttpResponse | None:
        """Returns a page that asks for confirmation, or None once the user has confirmed."""
        if "confirmed" in request.POST:
            return None
        return self.render_page(request, "Are you sure?", question=f"{listed(rows, 50)}: {warning}")
