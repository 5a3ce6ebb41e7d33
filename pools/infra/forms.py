"""The forms that add and edit an infra, and that map clouds and GPU names to a pool."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml
from django import forms
from django.http import HttpRequest

from pools.infra import actions
from pools.infra.actions import Option
from pools.models import Infra
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import ANSWER
from skyweb.spec import Problem, SpecError
from users.web.action_forms import ActionForm, EditForm, WriteOnlyTextarea, text_field

RESERVED = ("key", "title", "button", "form", ANSWER)
ACRONYMS = {word.lower(): word for word in ("CPUs", "GPU", "GPUs", "HTTP", "ID", "SSH", "TLS", "URL", "CA")}


class OptionsForm(ActionForm):
    """Has a field for each option that the provider of `kind` declares."""

    button = "Save"

    def add_options(self, kind: str, stored: dict[str, Any] | None) -> None:
        self.caller.require_admin("set up infra")
        self.kind = kind
        self.options = sorted(actions.options_of(kind), key=lambda option: not option.required)
        # Django's templates would take a field named `key` for the form's own attribute.
        self.fields_by_flag = {one.name: f"{one.name}_option" for one in self.options if one.name in RESERVED}
        for option in self.options:
            name = self.fields_by_flag.get(option.name, option.name)
            self.fields[name] = _field_for(option, is_stored=stored is not None)
            self.initial[name] = _shown(option, (stored or {}).get(option.name))

    def save_options(self, name: str, stored: dict[str, Any], typed: dict[str, Any]) -> str:
        """An emptied field goes back to its default. An empty secret is kept by `save_infra`."""
        options = dict(stored)
        for option in self.options:
            value = typed.get(self.fields_by_flag.get(option.name, option.name))
            if value == "":
                options.pop(option.name, None)
            elif value is not None:
                is_list = option.type == "array"
                options[option.name] = (
                    [_list_item(one) for one in value.splitlines() if one.strip()] if is_list else value
                )
        try:
            saved = actions.save_infra(self.caller, self.kind, name, options)
        except Refused as refusal:
            raise SpecError(*_by_option(str(refusal))) from None
        return f"Saved {saved}. Check it before a job depends on it."


class NewInfra(OptionsForm):
    """Its subject is the kind."""

    name = text_field()

    def __init__(self, request: HttpRequest, subject: str) -> None:
        self.key, self.title = f"add-{subject}", f"Add {subject} infra"
        super().__init__(request, subject)

    def prepare(self) -> None:
        self.add_options(self.subject, None)

    def perform(self, **values: Any) -> str:
        name = values.pop("name")
        if Infra.objects.filter(kind=self.kind, name=name).exists():
            raise Conflict(f"name: there is an infra {self.kind}/{name} already. Edit it, or choose another name.")
        return self.save_options(name, {}, values)


class EditInfra(OptionsForm, EditForm):
    key = "options"

    def prepare(self) -> None:
        self.title = f"Edit {self.subject}"
        self.add_options(self.subject.kind, self.subject.options)

    def save(self, **edits: Any) -> str:
        return self.save_options(self.subject.name, actions.get_infra(self.subject.name).options, edits)


class MapNames(EditForm):
    """Its subject is a pool."""

    key, title, button = "map", "What it stands for", "Save"
    names = forms.CharField(
        label="Clouds and GPU names",
        required=False,
        max_length=5000,
        widget=forms.TextInput({"placeholder": "gcp, A100"}),
    )

    def prepare(self) -> None:
        self.caller.require_admin("map clouds and GPU names to a pool")
        self.auto_id = f"map_{self.subject.id}_%s"  # The infra page has one of these forms for each pool.
        self.initial["names"] = ", ".join(self.subject.stands_for)

    def save(self, **edits: Any) -> str:
        actions.map_pool(self.caller, self.subject, edits["names"].replace(",", " ").split())
        return f"Saved what pool {self.subject} stands for."


def _field_for(option: Option, is_stored: bool) -> forms.Field:
    secret_help = " It is stored encrypted and never shown." + " Leave this empty to keep it." * is_stored
    format_help = {"array": " One per line.", "object": " As YAML."}.get(option.type, secret_help * option.secret)
    label = " ".join(ACRONYMS.get(word, word) for word in option.name.split("_"))
    common: dict[str, Any] = {"label": label[0].upper() + label[1:], "help_text": (option.help + format_help).strip()}
    if option.type == "boolean":
        return forms.BooleanField(required=False, **common)
    if option.file or option.type in ("array", "object"):
        widget: forms.Widget = (WriteOnlyTextarea if option.secret else forms.Textarea)({"rows": 4})
    else:
        widget = (forms.PasswordInput if option.secret else forms.TextInput)({"placeholder": option.default or ""})
    return forms.CharField(required=False, widget=widget, **common)


def _shown(option: Option, value: Any) -> Any:
    """A list has one item on each line. An item that is a mapping, such as an SSH host, is shown as JSON."""
    if option.type == "boolean":
        return bool(option.default if value is None else value)
    if option.type == "array":
        return "\n".join(item if isinstance(item, str) else json.dumps(item) for item in value or ())
    if option.type == "object":
        return yaml.safe_dump(value) if value else ""
    return value


def _list_item(line: str) -> Any:
    with suppress(ValueError, RecursionError):
        if line.lstrip().startswith("{"):
            return json.loads(line)
    return line.strip()


def _by_option(refusal: str) -> list[Problem]:
    """Splits the refusal of `validate_options`, so that each part can be shown beside its field."""
    parts = re.split(r"(?<=\.) (?=[a-z_]+(?:\.[\w.]+)?: )", refusal)
    numbered = re.compile(r"^([a-z_]+)\.(\d+)[\w.]*: ")
    return [Problem(numbered.sub(lambda found: f"{found[1]}: entry {int(found[2]) + 1}: ", part)) for part in parts]
