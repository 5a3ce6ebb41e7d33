"""Base classes for forms that each call one action. The dashboard and Django admin show the same forms."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from skyweb.base.database import writing
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.web.forms import TracksEdits, add_refusal, describe_errors
from skyweb.spec import SpecError
from users.access import caller_of

NO_AUTOCORRECT = {"autocomplete": "off", "autocapitalize": "none", "spellcheck": "false"}


class ActionForm(forms.Form):
    """A form that calls an action. A page can have several, and only the one that was submitted is bound.

    `subject` is the existing row that the form changes, if any, such as a User.
    """

    key: str  # Tells a page's forms apart. The submit button sends it as the POST field `form`.
    title: str
    button: str

    def __init__(self, request: HttpRequest, subject: Any = None) -> None:
        sent = request.POST.get("form") == self.key
        data, files = (request.POST, request.FILES) if sent else (None, None)
        super().__init__(data, files, auto_id=f"{self.key}_%s", label_suffix="")
        self.request, self.caller, self.subject = request, caller_of(request), subject
        self.prepare()

    def prepare(self) -> None:
        """Override to adjust the fields to the caller and the subject."""

    def perform(self, **values: Any) -> str:
        """Calls the action with the cleaned values, and returns a success message."""
        raise NotImplementedError

    def submit(self) -> bool:
        """Performs the action if this form was sent and is valid, and returns whether the action succeeded."""
        try:
            if self.is_valid():
                messages.success(self.request, self.perform(**self.cleaned_data))
                return True
        except (Refused, SpecError) as refusal:
            add_refusal(self, refusal)
        return False

    def submit_or_refuse(self) -> None:
        """For a form with a route of its own, which has no page to show errors on."""
        if not self.submit():
            raise Refused(describe_errors(self) or "Nothing was changed: this page is out of date. Reload it.")


class EditForm(ActionForm, TracksEdits):
    """Saves only the fields that were edited. `prepare` must put the stored values in `initial`."""

    def __init__(self, request: HttpRequest, subject: Any = None) -> None:
        super().__init__(request, subject)
        self.track_edits()

    def save(self, **edits: Any) -> str:
        """Override to call the action with only the edited fields, and return a success message.

        This runs inside a `writing()` transaction, so the rows that it reads cannot change before it saves.
        """
        raise NotImplementedError

    def perform(self, **values: Any) -> str:
        if not (edits := self.edits(self.request)):
            return "Nothing was edited, so nothing was changed."
        with writing(wake=None):
            return self.save(**edits)


class WriteOnlyTextarea(forms.Textarea):
    """Never renders its value, so that a secret is not echoed when the form is shown again with errors."""

    def format_value(self, value: Any) -> None:
        return None


def text_field(**options: Any) -> forms.CharField:
    return forms.CharField(max_length=255, widget=forms.TextInput(NO_AUTOCORRECT), **options)


def render_forms_page(
    request: HttpRequest, name: str, page_forms: Sequence[ActionForm], **context: object
) -> HttpResponse:
    """Submits whichever form was sent and redirects, or else renders `users/NAME.html`."""
    if any(form.submit() for form in page_forms):
        return redirect(request.path)
    if request.method == "POST" and not any(form.is_bound for form in page_forms):
        raise Forbidden("Nothing was changed: this page has no such form for your role.")
    return render(request, f"users/{name}.html", {"forms": page_forms, **context})
