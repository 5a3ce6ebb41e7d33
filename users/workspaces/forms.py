"""The forms for adding and editing a workspace."""

from collections.abc import Iterable
from typing import Any

from django import forms

from users.access import get_workspace
from users.models import fold
from users.web.action_forms import NO_AUTOCORRECT, ActionForm, EditForm, text_field
from users.workspaces import actions


def _merge_edit(shown: Iterable[str], typed: Iterable[str], stored: Iterable[str]) -> list[str]:
    """Applies the edit from `shown` to `typed` to the `stored` list, which may have changed since the page loaded."""
    before, after = set(shown), set(typed)
    return sorted(set(stored) - (before - after) | (after - before))


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


class WorkspaceFields(ActionForm):
    private = forms.BooleanField(required=False, help_text="Only its members and admins see its jobs and pools.")
    members = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3, **NO_AUTOCORRECT}),
        help_text="Usernames, with spaces or commas.",
    )
    allowed_infra = forms.CharField(
        initial="any", help_text="Where its jobs may run: any, none, or a list such as local, ssh/lab, aws."
    )

    def clean_members(self) -> list[str]:
        return _split_names(self.cleaned_data["members"])

    def clean_allowed_infra(self) -> list[str] | None:
        entries = _split_names(self.cleaned_data["allowed_infra"].lower())
        return None if entries == ["any"] else [] if entries == ["none"] else entries


class EditWorkspace(WorkspaceFields, EditForm):
    key, title, button = "edit", "Settings", "Save"
    merged_fields = ["members"]

    def prepare(self) -> None:
        workspace = self.subject
        infra = "any" if workspace.allowed_infra is None else ", ".join(workspace.allowed_infra) or "none"
        members = ", ".join(workspace.members.order_by("folded_name").values_list("username", flat=True))
        self.initial = {"private": workspace.private, "members": members, "allowed_infra": infra}

    def save(self, **edits: Any) -> str:
        workspace = get_workspace(self.caller, self.subject.name)
        if "members" in edits:
            stored = workspace.members.values_list("folded_name", flat=True)
            edits["members"] = _merge_edit(
                map(fold, _split_names(self.shown_value("members"))), map(fold, edits["members"]), stored
            )
        return f"Saved {actions.update_workspace(self.caller, workspace.name, **edits)}."


class NewWorkspace(WorkspaceFields):
    key, title, button = "workspace", "Add a workspace", "Add workspace"
    name = text_field()
    field_order = ["name"]

    def perform(self, **values: Any) -> str:
        return f"Added {actions.create_workspace(self.caller, **values)}."
