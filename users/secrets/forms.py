"""The form for storing a secret."""

from contextlib import suppress
from typing import Any

from django import forms

from skyweb.base.errors import NotFound
from skyweb.base.web.confirmation import Question, confirm
from skyweb.spec.text import trim_secret
from users.access import visible_workspaces
from users.secrets import actions
from users.web.action_forms import NO_AUTOCORRECT, ActionForm, WriteOnlyTextarea, text_field


class SetSecret(ActionForm):
    key, title, button = "secret", "Store a secret", "Store"
    name = text_field(
        help_text="The variable that jobs get, such as HF_TOKEN. Storing a name again replaces its value."
    )
    place = forms.ChoiceField(label="For")
    value = forms.CharField(
        strip=False,
        widget=WriteOnlyTextarea({"rows": 3, **NO_AUTOCORRECT}),
        help_text="The value is never shown again.",
    )

    def prepare(self) -> None:
        workspaces = visible_workspaces(self.caller) if self.caller.is_admin else self.caller.user.workspaces.all()
        names = workspaces.order_by("name").values_list("name", flat=True)
        choices = [("personal", "Only me"), *((f"workspace/{name}", f"Workspace {name}") for name in names)]
        self.fields["place"] = forms.ChoiceField(
            label="For", choices=choices + [("global", "Everyone")] * self.caller.is_admin
        )
        if stored := self.subject:
            place = f"workspace/{stored.workspace}" if stored.workspace else stored.scope
            self.initial = {"name": stored.name, "place": place}
            self.fields["name"].disabled = self.fields["place"].disabled = True

    def clean_value(self) -> str:
        return trim_secret(self.cleaned_data["value"].replace("\r\n", "\n"))  # Browsers send every line break as CRLF.

    def perform(self, **values: Any) -> str:
        scope, _, workspace = values["place"].partition("/")
        reference = f"{scope}.{values['name']}"
        with suppress(NotFound):
            if not self.subject:
                stored = actions.describe(actions.secret_to_change(self.caller, reference, workspace or None))
                confirm(self.request, Question(f"Replace the secret {stored}?", "Replace", ["Its old value is lost."]))
        secret = actions.set_secret(self.caller, reference, values["value"], workspace or None)
        return f"Stored the {secret.scope} secret {secret.name}."
