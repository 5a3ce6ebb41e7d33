"""The form for creating a token."""

from datetime import timedelta
from typing import Any

from django import forms

from users.tokens import actions
from users.web.action_forms import ActionForm, text_field


class NewToken(ActionForm):
    key, title, button = "token", "Make a token", "Make token"
    name = text_field(help_text="Where the token will be used.")
    user = text_field(required=False, help_text="A service account, or another user. Leave it empty for your own.")
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In a week"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        initial=90,
        coerce=int,
    )
    issued: actions.Issued

    def prepare(self) -> None:
        if not self.caller.is_admin:
            del self.fields["user"]

    def perform(self, **values: Any) -> str:
        lifetime = timedelta(days=values["days"]) or None
        self.issued = actions.create_token(self.caller, values["name"], values.get("user") or None, lifetime)
        return f"Made a token for {self.issued.token.user}."
