"""How the API and the pages show a user. The password hash is never included."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Prefetch, prefetch_related_objects
from typing_extensions import TypedDict

from users.access import Caller, visible_workspaces
from users.models import User
from users.passwords.lockouts import Lockout, lockouts_of


class UserOut(TypedDict):
    username: str
    role: str
    email: str
    active: bool
    service_account: bool
    has_password: bool
    lockouts: list[Lockout]
    workspaces: list[str]
    created_at: datetime
    last_login: datetime | None


def users_out(caller: Caller, users: Iterable[User]) -> list[UserOut]:
    users = list(users)
    prefetch_related_objects(users, Prefetch("workspaces", visible_workspaces(caller).order_by("name")))
    lockouts = lockouts_of(users)
    return [
        {
            "username": user.username,
            "role": user.role,
            "email": user.email,
            "active": user.is_active,
            "service_account": user.is_service,
            "has_password": user.has_password,
            "lockouts": lockouts[user.id],
            "workspaces": [workspace.name for workspace in user.workspaces.all()],
            "created_at": user.created_at,
            "last_login": user.last_login,
        }
        for user in users
    ]


def user_out(caller: Caller, user: User) -> UserOut:
    return users_out(caller, User.objects.filter(id=user.id))[0]
