"""What all forms share: saving only what was edited, and refusals that name fields by their labels."""

import re
from collections.abc import Collection
from typing import Any

from django import forms
from django.http import HttpRequest

from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import Question, confirm
from skyweb.spec import SpecError

MAX_QUOTED = 200
FIELDS_BY_FLAG = {"--env": "envs", "--secret": "secrets"}
FLAG = r"(?<![\w./-])(`?)(?P<flag>--[a-z][a-z-]*|[a-z]+(_[a-z]+)+)\b( (?P<value>\w+=\w+))?\1"
FLAG_OR_QUOTE = re.compile(FLAG + r"|`[^`]*`|(?<!\w)'[^']*'")


class TracksEdits(forms.Form):
    """A form that changes something stored. Its page sends back the values that it showed, in hidden inputs."""

    merged_fields: Collection[str] = ()  # Fields whose edits the subclass merges, and which so cannot conflict.

    def track_edits(self) -> None:
        """Call this once the fields are final, and `initial` has the values that are stored now."""
        for name, field in self.fields.items():
            field.show_hidden_initial = not field.disabled
            is_list = isinstance(field, forms.MultipleChoiceField)  # An empty list has no hidden input.
            if self.is_bound and not (field.disabled or is_list or self.add_initial_prefix(name) in self.data):
                raise Conflict("Nothing was changed: this page is out of date. Reload it, and edit it again.")

    def shown_value(self, name: str) -> Any:
        """Returns the value that a field had when the page was loaded."""
        widget = self.fields[name].hidden_widget()
        return widget.value_from_datadict(self.data, self.files, self.add_initial_prefix(name))

    def edited_fields(self) -> list[str]:
        tracked = (name for name, field in self.fields.items() if field.show_hidden_initial)
        return [name for name in tracked if self._differ(name, self.shown_value(name), self[name].data)]

    def edits(self, request: HttpRequest) -> dict[str, Any]:
        """Returns the cleaned values of the edited fields. It asks before an edit replaces a newer change."""
        edited = self.edited_fields()
        if conflicts := [self._describe_conflict(name) for name in edited if self._conflicts(name)]:
            confirm(request, Question("This has changed since you opened the page. Save anyway?", "Save", conflicts))
        return {name: self.cleaned_data[name] for name in edited}

    def _conflicts(self, name: str) -> bool:
        stored = self[name].initial
        others = (self.shown_value(name), self[name].data)
        return name not in self.merged_fields and all(self._differ(name, stored, other) for other in others)

    def _describe_conflict(self, name: str) -> str:
        label, stored = self[name].label, self[name].initial
        choices = {str(value): text for value, text in getattr(self.fields[name], "choices", ())}
        text = ("on" if stored else "off") if isinstance(stored, bool) else choices.get(str(stored), stored)
        if len(text := "" if text is None else str(text).strip()) > MAX_QUOTED or "\n" in text:
            return f"Your edit of “{label}” replaces a newer one. To see that, open this page in another tab."
        return f"“{label}” is now {f'“{text}”' if text else 'empty'}. Your edit replaces that."

    def _differ(self, name: str, *values: Any) -> bool:
        try:
            first, second = (self.fields[name].to_python(value) for value in values)
        except forms.ValidationError:
            return True
        if isinstance(first, str) and isinstance(second, str):  # Browsers may send line breaks as CRLF.
            return first.replace("\r\n", "\n") != second.replace("\r\n", "\n")
        return sorted(first) != sorted(second or ()) if isinstance(first, list) else first != second


def clean_or_refuse(form: forms.Form) -> dict[str, Any]:
    """Returns `cleaned_data`, or raises Refused. For input whose errors no form can show, such as a query string."""
    if not form.is_valid():
        raise Refused(describe_errors(form))
    return form.cleaned_data


def describe_errors(form: forms.Form) -> str:
    return " ".join(
        f"{form[name].label}: {errors[0]}" if name in form.fields else str(errors[0])
        for name, errors in form.errors.items()
    )


def add_refusal(form: forms.Form, refusal: Exception) -> None:
    """Shows an action's refusal on the form. One that reads "FIELD: problem" goes beside that field."""
    for message in map(str, refusal.problems if isinstance(refusal, SpecError) else [refusal]):
        start, _, problem = message.partition(": ")
        if name := field_named(form, start):
            form.add_error(name, with_labels(form, problem[:1].upper() + problem[1:]))
        else:
            form.add_error(None, with_labels(form, message))


def field_named(form: forms.Form, word: str) -> str | None:
    """Returns the visible field for an argument or a flag, such as `num_jobs` or `--num-jobs`."""
    name = (FIELDS_BY_FLAG | getattr(form, "fields_by_flag", {})).get(word, word.removeprefix("--").replace("-", "_"))
    return name if name in form.fields and not form[name].is_hidden else None


def with_labels(form: forms.Form, message: str) -> str:
    """Replaces each flag or snake_case argument that the form has a field for with its label. Quotes are left alone."""

    def label(found: re.Match[str]) -> str:
        name = field_named(form, found["flag"]) if found["flag"] else None
        if not name:
            return found[0]
        return f"`{found['value']}` under “{form[name].label}”" if found["value"] else f"“{form[name].label}”"

    return FLAG_OR_QUOTE.sub(label, message)
