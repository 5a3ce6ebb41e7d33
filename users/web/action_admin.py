"""Base class and helpers for Django admin pages that change rows only through actions."""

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
            messages.warning(request, str(warning))
        messages.success(request, said if isinstance(said, str) else f"Done: {row}.")
    return done


def row_action(name: str, change: Callable[[Caller, Any], object], description: str | None = None) -> Any:
    """An entry for a ModelAdmin's `actions`."""

    def run(console: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        change_each(request, rows, change)

    run.__name__ = name
    return admin.action(run, description=description)


class ActionAdmin(ReadOnly, admin.ModelAdmin):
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

    def show_forms(self, request: HttpRequest, title: str, offered: list[ActionForm]) -> HttpResponse:
        if done := next((form for form in offered if form.submit()), None):
            return self.form_succeeded(request, done)
        return self.show(request, title, forms=offered)

    def form_succeeded(self, request: HttpRequest, form: Any) -> HttpResponse:
        return redirect(f"admin:{self.opts.app_label}_{self.opts.model_name}_changelist")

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
