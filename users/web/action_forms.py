"""Forms that each call one action. The dashboard and the admin show the same ones."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden, Refused
from users.access import caller_of

NO_AUTOCORRECT = {"autocomplete": "off", "autocapitalize": "none", "spellcheck": "false"}


class ActionForm(forms.Form):
    """A page may have several: the button, named `form`, says which one was sent. `subject` is what it changes."""

    key: str
    title: str
    button: str

    def __init__(self, request: HttpRequest, subject: Any = None, blank: bool = False) -> None:
        sent = not blank and request.POST.get("form") == self.key
        data, files = (request.POST, request.FILES) if sent else (None, None)
        super().__init__(data, files, auto_id=f"{self.key}_%s", label_suffix="")
        self.request, self.caller, self.subject = request, caller_of(request), subject
        self.prepare()

    def prepare(self) -> None:
        """Fits the fields to the caller and the subject."""

    def perform(self, **values: Any) -> str:
        """Calls the action, and says what was done."""
        raise NotImplementedError

    def submit(self) -> bool:
        try:
            if self.is_valid():
                messages.success(self.request, self.perform(**self.cleaned_data))
                return True
        except Refused as refusal:
            name, _, problem = str(refusal).partition(": ")
            if name in self.fields:
                self.add_error(name, problem[:1].upper() + problem[1:])
            else:
                self.add_error(None, str(refusal))
        if self.errors:  # The form may be out of sight, below a long list.
            messages.error(self.request, f"Nothing was changed. See “{self.title}” below.")
        return False


class EditForm(ActionForm):
    """Saves only what was edited, so that a form that stood open undoes nobody's change.

    The page sends back what each field first showed. `prepare` puts the subject's values in `initial`.
    """

    def __init__(self, request: HttpRequest, subject: Any = None, blank: bool = False) -> None:
        super().__init__(request, subject, blank)
        for name, field in self.fields.items():
            field.show_hidden_initial = True
            if self.is_bound and self.add_initial_prefix(name) not in self.data:
                raise Conflict("Nothing was changed: this page is out of date. Reload it, and edit it again.")

    def save(self, **edits: Any) -> str:
        """Like `perform`, with only the edited fields. What it reads stays true until it has written."""
        raise NotImplementedError

    def perform(self, **values: Any) -> str:
        with writing(wake=None):
            return self.save(**{name: values[name] for name in self.changed_data})

    def shown(self, name: str) -> str:
        return self.data[self.add_initial_prefix(name)]


def text_field(**options: Any) -> forms.CharField:
    return forms.CharField(max_length=255, widget=forms.TextInput(NO_AUTOCORRECT), **options)


def render_forms_page(
    request: HttpRequest, name: str, offered: Sequence[ActionForm], **context: object
) -> HttpResponse:
    if any(form.submit() for form in offered):
        return redirect(request.path)
    if request.method == "POST" and not any(form.is_bound for form in offered):
        raise Forbidden("Nothing was changed: this page has no such form for your role.")
    return render(request, f"users/{name}.html", {"forms": offered, **context})
