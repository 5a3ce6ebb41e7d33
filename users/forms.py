"""Forms that each call one action. The dashboard and the admin show the same ones."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import count
from skyweb.spec.text import trim_secret
from users import spreadsheet
from users.access import caller_of, get_workspace, visible_workspaces
from users.actions import passwords, secrets, tokens, transfer, users, workspaces
from users.models import Role, fold

ROLE_HELP = "A viewer only looks. A user also launches jobs and makes pools. An admin may do everything."
PASSWORD_HELP = "At least 8 characters, and not a common one."
PLAIN = {"autocomplete": "off", "autocapitalize": "none", "spellcheck": "false"}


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

    def succeeds(self) -> bool:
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


def merged(shown: Iterable[str], typed: Iterable[str], stored: Iterable[str]) -> list[str]:
    """For an EditForm's list: what is stored now, with what the user added and without what they removed."""
    before, after = set(shown), set(typed)
    return sorted(set(stored) - (before - after) | (after - before))


class WriteOnlyTextarea(forms.Textarea):
    def format_value(self, value: Any) -> None:
        return None


def _text(**options: Any) -> forms.CharField:
    return forms.CharField(max_length=255, widget=forms.TextInput(PLAIN), **options)


def _password(kind: str = "new-password", **options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": kind})
    return forms.CharField(max_length=passwords.MAX_PASSWORD, strip=False, widget=widget, **options)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _infra(text: str) -> list[str] | None:
    entries = _names(text.lower())
    return None if entries == ["any"] else [] if entries == ["none"] else entries


class NewUser(ActionForm):
    key, title, button = "user", "Add a user", "Add user"
    username = _text()
    password = _password(
        required=False, empty_value=None, help_text=f"{PASSWORD_HELP} Leave it empty for single sign-on."
    )
    email = _text(required=False)
    role = forms.ChoiceField(choices=Role.choices, initial=Role.USER, help_text=ROLE_HELP)
    is_service = forms.BooleanField(
        label="Service account", required=False, help_text="It has tokens, and no password."
    )

    def perform(self, **values: Any) -> str:
        return f"Added {users.create_user(self.caller, **values)}."


class ImportUsers(ActionForm):
    key, title, button = "import", "Import users", "Import"
    file = forms.FileField(
        label="CSV file",
        help_text="Columns: username, and any of password, password_hash, role, email, active and service_account."
        " SkyPilot's export works as it is. If a row is wrong, nobody is added.",
    )

    def perform(self, **values: Any) -> str:
        file = values["file"]
        imported = transfer.import_users(self.caller, file.read(spreadsheet.MAX_BYTES + 1), file.name)
        for warning in imported.warnings:
            messages.warning(self.request, warning)
        return f"Added {count(len(imported.created), 'user')}."


class EditUser(EditForm):
    key, title, button = "edit", "Profile", "Save"
    email = _text(required=False)
    role = forms.ChoiceField(choices=Role.choices, help_text=ROLE_HELP)
    is_active = forms.BooleanField(label="Active", required=False, help_text="If not, no sign-in or token works.")

    def prepare(self) -> None:
        self.initial = {name: getattr(self.subject, name) for name in self.fields}

    def save(self, **edits: Any) -> str:
        return f"Saved {users.update_user(self.caller, self.subject.username, **edits)}."


class EditOwnEmail(EditUser):
    def prepare(self) -> None:
        self.fields = {"email": self.fields["email"]}
        super().prepare()


class ResetPassword(ActionForm):
    key, title, button = "password", "Reset password", "Set password"
    password = _password(label="New password", help_text=PASSWORD_HELP)
    again = _password(label="New password again")

    def clean_again(self) -> None:
        if self.cleaned_data["again"] != self.data.get("password"):
            raise forms.ValidationError("The two passwords differ.")

    def perform(self, **values: Any) -> str:
        passwords.reset_password(self.request, self.subject.username, values["password"])
        return f"Set the password of {self.subject}, and signed them out of other browsers and command lines."


class ChangePassword(ResetPassword):
    title = "Password"
    old_password = _password("current-password", label="Current password")
    field_order = ["old_password"]

    def prepare(self) -> None:
        if not self.caller.user.has_password:
            del self.fields["old_password"]

    def perform(self, **values: Any) -> str:
        passwords.change_password(self.request, values.get("old_password", ""), values["password"])
        return "Set your password, and signed you out of other browsers and command lines."


class WorkspaceFields(ActionForm):
    private = forms.BooleanField(required=False, help_text="Only its members and admins see its jobs and pools.")
    members = forms.CharField(
        required=False, widget=forms.Textarea({"rows": 3, **PLAIN}), help_text="Usernames, with spaces or commas."
    )
    allowed_infra = forms.CharField(
        initial="any", help_text="Where its work may run: any, none, or a list such as local, ssh/lab, aws."
    )

    def clean_members(self) -> list[str]:
        return _names(self.cleaned_data["members"])

    def clean_allowed_infra(self) -> list[str] | None:
        return _infra(self.cleaned_data["allowed_infra"])


class EditWorkspace(WorkspaceFields, EditForm):
    key, title, button = "edit", "Settings", "Save"

    def prepare(self) -> None:
        workspace = self.subject
        infra = "any" if workspace.allowed_infra is None else ", ".join(workspace.allowed_infra) or "none"
        members = ", ".join(workspace.members.order_by("folded_name").values_list("username", flat=True))
        self.initial = {"private": workspace.private, "members": members, "allowed_infra": infra}

    def save(self, **edits: Any) -> str:
        workspace = get_workspace(self.caller, self.subject.name)
        if "members" in edits:
            stored = workspace.members.values_list("folded_name", flat=True)
            edits["members"] = merged(map(fold, _names(self.shown("members"))), map(fold, edits["members"]), stored)
        shown, typed = _infra(self.shown("allowed_infra")), edits.get("allowed_infra")
        if typed and shown and workspace.allowed_infra is not None:  # `any` and `none` are no lists to edit.
            edits["allowed_infra"] = merged(shown, typed, workspace.allowed_infra)
        return f"Saved {workspaces.update_workspace(self.caller, workspace.name, **edits)}."


class NewWorkspace(WorkspaceFields):
    key, title, button = "workspace", "Add a workspace", "Add workspace"
    name = _text()
    field_order = ["name"]

    def perform(self, **values: Any) -> str:
        return f"Added {workspaces.create_workspace(self.caller, **values)}."


class NewToken(ActionForm):
    key, title, button = "token", "Make a token", "Make token"
    name = _text(help_text="Where it will be used.")
    user = _text(required=False, help_text="A service account, or another user. Leave it empty for your own.")
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In a week"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        initial=90,
        coerce=int,
    )
    issued: tokens.Issued | None = None

    def prepare(self) -> None:
        if not self.caller.is_admin:
            del self.fields["user"]

    def perform(self, **values: Any) -> str:
        lifetime = timedelta(days=values["days"]) or None
        self.issued = tokens.create_token(self.caller, values["name"], values.get("user") or None, lifetime)
        return f"Made a token for {self.issued.token.user}."


class SetSecret(ActionForm):
    key, title, button = "secret", "Store a secret", "Store"
    name = _text(help_text="The variable that jobs get, such as HF_TOKEN. Storing a name again replaces its value.")
    place = forms.ChoiceField(label="For")
    value = forms.CharField(
        strip=False, widget=WriteOnlyTextarea({"rows": 3, **PLAIN}), help_text="It is never shown again."
    )

    def prepare(self) -> None:
        homes = visible_workspaces(self.caller) if self.caller.is_admin else self.caller.user.workspaces.all()
        names = homes.order_by("name").values_list("name", flat=True)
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
        secret = secrets.set_secret(self.caller, f"{scope}.{values['name']}", values["value"], workspace or None)
        return f"Stored the {secret.scope} secret {secret.name}."
