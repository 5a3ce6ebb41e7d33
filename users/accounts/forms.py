"""The forms for adding, importing and editing users."""

from typing import Any

from django import forms
from django.contrib import messages

from skyweb.base.web.confirmation import confirm
from skyweb.base.wording import count
from users.accounts import actions, csv_format, import_export
from users.accounts.questions import ask_to_deactivate
from users.models import Role
from users.passwords.forms import PASSWORD_HELP, password_field
from users.web.action_forms import ActionForm, EditForm, text_field

ROLE_HELP = "A viewer has read-only access. A user can also launch jobs and create pools. An admin may do everything."


class NewUser(ActionForm):
    key, title, button = "user", "Add a user", "Add user"
    username = text_field()
    password = password_field(
        required=False, empty_value=None, help_text=f"{PASSWORD_HELP} Leave it empty for single sign-on."
    )
    email = text_field(required=False)
    role = forms.ChoiceField(choices=Role.choices, initial=Role.USER, help_text=ROLE_HELP)
    is_service = forms.BooleanField(
        label="Service account", required=False, help_text="A service account has tokens and no password."
    )

    def perform(self, **values: Any) -> str:
        return f"Added {actions.create_user(self.caller, **values)}."


class ImportUsers(ActionForm):
    key, title, button = "import", "Import users", "Import"
    file = forms.FileField(
        label="CSV file",
        help_text="Columns: username, and any of password, password_hash, role, email, active and service_account."
        " SkyPilot's export works as it is. If a row is wrong, nobody is added.",
    )

    def perform(self, **values: Any) -> str:
        file = values["file"]
        imported = import_export.import_users(self.caller, file.read(csv_format.MAX_BYTES + 1), file.name)
        for warning in imported.warnings:
            messages.warning(self.request, warning)
        return f"Added {count(len(imported.created), 'user')}."


class EditUser(EditForm):
    key, title, button = "edit", "Profile", "Save"
    email = text_field(required=False)
    role = forms.ChoiceField(choices=Role.choices, help_text=ROLE_HELP)
    is_active = forms.BooleanField(
        label="Active", required=False, help_text="An inactive user cannot sign in or use a token."
    )

    def prepare(self) -> None:
        self.initial = {name: getattr(self.subject, name) for name in self.fields}

    def save(self, **edits: Any) -> str:
        if edits.get("is_active") is False:
            confirm(self.request, ask_to_deactivate(self.caller, self.subject))
        return f"Saved {actions.update_user(self.caller, self.subject.username, **edits)}."


class EditOwnEmail(EditUser):
    def prepare(self) -> None:
        self.fields = {"email": self.fields["email"]}
        super().prepare()
