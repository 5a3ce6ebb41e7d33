"""The forms that add and edit a destination."""

from typing import Any

from django import forms

from jobs.notifications import actions
from skyweb.base.web.confirmation import Question, confirm
from users.access import Caller, get_workspace, visible_workspaces
from users.hookspecs import schedules_using
from users.web.action_forms import ActionForm, EditForm, text_field

SECRET_INPUT = forms.PasswordInput({"autocomplete": "new-password"})


class AddDestination(ActionForm):
    key, title, button = "destination", "Add a destination", "Add"
    name = text_field()
    url = forms.CharField(
        label="URL", widget=SECRET_INPUT, help_text="A webhook or Apprise URL. It is never shown again."
    )
    secret = forms.CharField(
        label="Signing secret", required=False, widget=SECRET_INPUT, help_text="Only for a webhook."
    )

    def prepare(self) -> None:
        self.fields["workspace"] = _workspace_field(self.caller)

    def perform(self, **values: Any) -> str:
        values["workspace"] = values["workspace"] or None
        return f"Added the destination {actions.set_destination(self.caller, **values, only_if_new=True)}."


class EditDestination(EditForm):
    key, title, button = "destination", "Edit the destination", "Save"
    url = forms.CharField(label="New URL", required=False, widget=SECRET_INPUT, help_text="Leave it empty to keep it.")
    secret = forms.CharField(
        label="New signing secret",
        required=False,
        widget=SECRET_INPUT,
        help_text="Only for a webhook. Leave it empty to keep it.",
    )

    def prepare(self) -> None:
        self.fields["workspace"] = _workspace_field(self.caller)
        self.initial["workspace"] = str(self.subject.workspace or "")

    def perform(self, **values: Any) -> str:
        if "workspace" in self.edited_fields() and values["workspace"] != self.initial["workspace"]:
            confirm(self.request, self._ask_to_move(values["workspace"]))
        return super().perform(**values)

    def save(self, **edits: Any) -> str:
        if edits.get("workspace") == "":
            edits |= {"workspace": None, "all_workspaces": True}
        return f"Saved the destination {actions.set_destination(self.caller, self.subject.name, **edits)}."

    def _ask_to_move(self, workspace: str) -> Question:
        if not workspace:
            losses = [f"It is only for workspace {self.subject.workspace} now. Anyone's jobs could then send to it."]
            return Question(f"Open {self.subject} to every workspace?", "Save", losses)
        losses = [
            "Jobs of other workspaces no longer notify it, and their waiting notifications are dropped.",
            *schedules_using(
                self.caller, "destination", self.subject.name, get_workspace(self.caller, workspace), outside=True
            ),
        ]
        return Question(f"Limit {self.subject} to workspace {workspace}?", "Save", losses)


def _workspace_field(caller: Caller) -> forms.ChoiceField:
    names = visible_workspaces(caller).order_by("name").values_list("name", "name")
    return forms.ChoiceField(required=False, choices=[("", "Every workspace"), *names])
