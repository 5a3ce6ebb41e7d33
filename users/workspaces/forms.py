"""The forms for adding and editing a workspace."""

from collections.abc import Iterable
from typing import Any

from django import forms

from users.access import get_workspace
from users.models import fold
from users.web.action_forms import NO_AUTOCORRECT, ActionForm, EditForm, text_field
from users.workspaces import actions


def merged(shown: Iterable[str], typed: Iterable[str], stored: Iterable[str]) -> list[str]:
    """For an EditForm's list: what is stored now, with what the user added and without what they removed."""
    before, after = set(shown), set(typed)
    return sorted(set(stored) - (before - after) | (after - before))


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _infra(text: str) -> list[str] | None:
    entries = _names(text.lower())
    return None if entries == ["any"] else [] if entries == ["none"] else entries


class WorkspaceFields(ActionForm):
    private = forms.BooleanField(required=False, help_text="Only its members and admins see its jobs and pools.")
    members = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3, **NO_AUTOCORRECT}),
        help_text="Usernames, with spaces or commas.",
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
        return f"Saved {actions.update_workspace(self.caller, workspace.name, **edits)}."


class NewWorkspace(WorkspaceFields):
    key, title, button = "workspace", "Add a workspace", "Add workspace"
    name = text_field()
    field_order = ["name"]

    def perform(self, **values: Any) -> str:
        return f"Added {actions.create_workspace(self.caller, **values)}."
