"""A base class and helpers for Django admin pages that change rows only by calling skyweb's `actions` modules."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.web.admin import ReadOnly
from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.wording import count
from skyweb.spec import SpecError
from users.access import Caller, caller_of
from users.web.action_forms import ActionForm

MAX_ASKED = 500  # The answer repeats each row's id, and Django refuses a form with over 1,000 fields.
Change = Callable[[Caller, Any], object]
Ask = Callable[[Caller, Any], Question]


def change_each(request: HttpRequest, rows: Iterable[Any], change: Change) -> None:
    """Calls `change` on each row, and shows a message for each.

    `change` may return a success message, or a list of warnings.
    """
    for row in rows:
        try:
            result = change(caller_of(request), row)
        except (Refused, SpecError) as refusal:
            messages.error(request, str(refusal))
            continue
        for warning in result if isinstance(result, list) else ():
            messages.warning(request, str(warning))
        messages.success(request, result if isinstance(result, str) else f"Done: {row}.")


def confirm_each(request: HttpRequest, rows: Iterable[Any], ask: Ask) -> None:
    """Asks the questions about all the rows on one page."""
    questions = [ask(caller_of(request), row) for row in islice(rows, MAX_ASKED + 1)]
    if len(questions) > MAX_ASKED:
        raise Refused(f"Select at most {MAX_ASKED:,} rows.")
    if len(questions) == 1:
        confirm(request, questions[0])
    elif questions:
        losses = [" ".join([one.title, *one.losses]) for one in questions]
        notes = list(dict.fromkeys(note for one in questions for note in one.notes))
        button = questions[0].button
        confirm(request, Question(f"{button} these {len(questions):,}?", button, losses, notes))


def row_action(name: str, change: Change, description: str | None = None, ask: Ask | None = None) -> Any:
    """Returns an entry for a ModelAdmin's `actions` that calls `change` on each selected row.

    If the change loses something, give `ask`, which returns the question about one row.
    """

    def run(model_admin: admin.ModelAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        selected = list(rows)
        if ask:
            confirm_each(request, selected, ask)
        change_each(request, selected, change)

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
        context = {"title": title, "opts": self.opts, "forms": page_forms}
        return render(request, "admin/forms.html", self.admin_site.each_context(request) | context)

    def form_succeeded(self, request: HttpRequest, form: Any) -> HttpResponse:
        return redirect(f"admin:{self.opts.app_label}_{self.opts.model_name}_changelist")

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
