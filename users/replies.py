"""The API's shapes, which the pages show too. None has a place for a password's hash or a secret's value."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Prefetch, prefetch_related_objects
from typing_extensions import TypedDict

from users.access import Caller, visible_workspaces
from users.models import Secret, Token, User, Workspace


class UserOut(TypedDict):
    username: str
    role: str
    email: str
    active: bool
    service_account: bool
    has_password: bool
    workspaces: list[str]
    created_at: datetime
    last_login: datetime | None


class WorkspaceOut(TypedDict):
    name: str
    private: bool
    members: list[str]
    allowed_infra: list[str] | None


class TokenOut(TypedDict):
    id: int
    name: str
    user: str
    status: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None
    parent_id: int | None


class NewTokenOut(TokenOut):
    token: str
    warnings: list[str]


class SecretOut(TypedDict):
    name: str
    scope: str
    workspace: str | None
    owner: str
    updated_at: datetime


def users_out(caller: Caller, users: Iterable[User]) -> list[UserOut]:
    users = list(users)
    prefetch_related_objects(users, Prefetch("workspaces", visible_workspaces(caller).order_by("name")))
    return [
        {
            "username": user.username,
            "role": user.role,
            "email": user.email,
            "active": user.is_active,
            "service_account": user.is_service,
            "has_password": user.has_password,
            "workspaces": [workspace.name for workspace in user.workspaces.all()],
            "created_at": user.created_at,
            "last_login": user.last_login,
        }
        for user in users
    ]


def user_out(caller: Caller, user: User) -> UserOut:
    return users_out(caller, User.objects.filter(id=user.id))[0]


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


def token_out(token: Token) -> TokenOut:
    return {
        "id": token.id,
        "name": token.name,
        "user": token.user.username,
        "status": token.status,
        "created_at": token.created_at,
        "expires_at": token.expires_at,
        "last_used_at": token.last_used_at,
        "parent_id": token.parent_id,
    }


def secret_out(secret: Secret) -> SecretOut:
    return {
        "name": secret.name,
        "scope": secret.scope,
        "workspace": secret.workspace.name if secret.workspace else None,
        "owner": secret.owner.username,
        "updated_at": secret.updated_at,
    }
