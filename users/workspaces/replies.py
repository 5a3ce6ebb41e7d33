"""How the API and the pages show workspaces."""

from collections.abc import Iterable

from django.db.models import Prefetch, prefetch_related_objects
from typing_extensions import TypedDict

from users.models import User, Workspace


class WorkspaceOut(TypedDict):
    name: str
    private: bool
    members: list[str]
    allowed_infra: list[str] | None


def workspaces_out(workspaces: Iterable[Workspace]) -> list[WorkspaceOut]:
    workspaces = list(workspaces)
    prefetch_related_objects(workspaces, Prefetch("members", User.objects.order_by("folded_name").only("username")))
    return [
        {
            "name": workspace.name,
            "private": workspace.private,
            "members": [user.username for user in workspace.members.all()],
            "allowed_infra": workspace.allowed_infra,
        }
        for workspace in workspaces
    ]


def workspace_out(workspace: Workspace) -> WorkspaceOut:
    return workspaces_out(Workspace.objects.filter(id=workspace.id))[0]
