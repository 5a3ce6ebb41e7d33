"""The forms for changing and resetting a password."""

from typing import Any

from django import forms

from users.passwords import actions
from users.web.action_forms import ActionForm

PASSWORD_HELP = "At least 8 characters, and not a common one."


def password_field(kind: str = "new-password", **options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": kind})
    return forms.CharField(max_length=actions.MAX_PASSWORD, strip=False, widget=widget, **options)


class ResetPassword(ActionForm):
    key, title, button = "password", "Reset password", "Set password"
    password = password_field(label="New password", help_text=PASSWORD_HELP)
    again = password_field(label="New password again")

    def clean_again(self) -> None:
        if self.cleaned_data["again"] != self.data.get("password"):
            raise forms.ValidationError("The two passwords differ.")

    def perform(self, **values: Any) -> str:
        actions.reset_password(self.request, self.subject.username, values["password"])
        return f"Set the password of {self.subject}, and signed them out of other browsers and command lines."


class ChangePassword(ResetPassword):
    title = "Password"
    old_password = password_field("current-password", label="Current password")
    field_order = ["old_password"]

    def prepare(self) -> None:
        if not self.caller.user.has_password:
            del self.fields["old_password"]

    def perform(self, **values: Any) -> str:
        actions.change_password(self.request, values.get("old_password", ""), values["password"])
        return "Set your password, and signed you out of other browsers and command lines."
