"""Base classes for forms that each call one action. The dashboard and Django admin show the same forms."""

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
    """A form that calls an action. A page can have several, and only the one that was submitted is bound.

    `subject` is the existing row that the form changes, if any, such as a User.
    """

    key: str  # Tells a page's forms apart. The submit button sends it as the POST field `form`.
    title: str
    button: str

    def __init__(self, request: HttpRequest, subject: Any = None, blank: bool = False) -> None:
        sent = not blank and request.POST.get("form") == self.key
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
        except Refused as refusal:
            # An action reports a bad argument as "FIELD: problem". Show such an error beside its field.
            name, _, problem = str(refusal).partition(": ")
            if name in self.fields:
                self.add_error(name, problem[:1].upper() + problem[1:])
            else:
                self.add_error(None, str(refusal))
        # Also report the failure at the top of the page, because the form may be out of sight below a long list.
        if self.errors:
            messages.error(self.request, f"Nothing was changed. See “{self.title}” below.")
        return False


class EditForm(ActionForm):
    """Saves only the fields that were edited, so that a stale page does not undo someone else's change.

    `prepare` must put the row's current values in `initial`. The page sends those back in hidden inputs, to show which
    fields were edited.
    """

    def __init__(self, request: HttpRequest, subject: Any = None, blank: bool = False) -> None:
        super().__init__(request, subject, blank)
        for name, field in self.fields.items():
            field.show_hidden_initial = True
            if self.is_bound and self.add_initial_prefix(name) not in self.data:
                raise Conflict("Nothing was changed: this page is out of date. Reload it, and edit it again.")

    def save(self, **edits: Any) -> str:
        """Override to call the action with only the edited fields, and return a success message.

        This runs inside a `writing()` transaction, so the rows that it reads cannot change before it saves.
        """
        raise NotImplementedError

    def perform(self, **values: Any) -> str:
        with writing(wake=None):
            return self.save(**{name: values[name] for name in self.changed_data})

    def shown_value(self, name: str) -> str:
        """Returns the value that a field had when the page was loaded."""
        return self.data[self.add_initial_prefix(name)]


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
