"""Creates, updates and removes users."""

from collections.abc import Sequence

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db.models import F
from django.utils import timezone

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused
from users import audit, hookspecs, usernames
from users.access import Caller, get_user
from users.models import DEFAULT_WORKSPACE, Role, Secret, Token, User, Workspace, fold
from users.passwords.actions import check_new_password
from users.tokens.revoke import revoke_tokens

MAX_EMAIL = 254


def create_user(
    caller: Caller,
    username: str,
    password: str | None = None,
    role: str = Role.USER,
    email: str = "",
    is_service: bool = False,
) -> User:
    """A user created without a password needs single sign-on, or an admin to set a password."""
    caller.require_admin("add users")
    user = build_user(username, password, role, email, is_service)
    user.set_password(password)
    with writing(wake=None):
        if taken_names([user]):
            raise Conflict(f"The name {user.username} is taken. Names that differ only in case are the same.")
        save_new_users(caller, [user])
    return user


def update_user(
    caller: Caller, username: str, role: str | None = None, email: str | None = None, is_active: bool | None = None
) -> User:
    """An argument of None leaves that field unchanged. Users who are not admins may change only their own email."""
    caller.require_own_credentials("change accounts")
    if role is not None or is_active is not None:
        caller.require_admin("change a role, or activate or deactivate a user")
    requested = {
        "role": role if role is None else _clean_role(role),
        "email": email and _clean_email(email),
        "is_active": is_active,
    }
    with writing(wake=None):
        user = get_user(caller, username)
        changes = {name: value for name, value in requested.items() if value not in (None, getattr(user, name))}
        if "role" in changes or "is_active" in changes:
            require_another_admin(user)
        if changes:
            User.objects.filter(id=user.id).update(**changes)
            if changes.get("is_active") is False:
                _end_access(user)
            hookspecs.revoke_unentitled_join_tokens()
            described = ", ".join(f"{name} from {getattr(user, name)!r} to {new!r}" for name, new in changes.items())
            audit.record(caller, "user.update", f"{user}: {described}")
            user.refresh_from_db()
    return user


def remove_user(caller: Caller, username: str) -> list[int]:
    """Deactivates the user for good: revokes their tokens, and deletes their password and personal secrets.

    Returns the ids of their unfinished jobs. Running jobs continue, but none of the jobs starts a new attempt.
    """
    caller.require_admin("remove users")
    with writing(wake=None):
        user, now = get_user(caller, username), timezone.now()
        require_another_admin(user)
        user.is_active, user.removed_at, user.email = False, now, ""
        user.set_unusable_password()
        user.save()
        user.workspaces.clear()
        revoke_tokens(user.tokens.values_list("id", flat=True))
        user.secrets.filter(scope=Secret.Scope.PERSONAL).delete()
        hookspecs.revoke_unentitled_join_tokens()
        audit.record(caller, "user.remove", user.username)
        return hookspecs.unfinished_job_ids(user)


def build_user(username: str, password: str | None, role: str, email: str, is_service: bool) -> User:
    """Validates a new user, and returns it unsaved. The password is checked but not set, since hashing is slow."""
    name = User.normalize_username(username.strip())
    if not usernames.is_valid(name):
        raise Refused(usernames.RULE)
    user = User(
        username=name, folded_name=fold(name), role=_clean_role(role), email=_clean_email(email), is_service=is_service
    )
    if password is not None:
        check_new_password(user, password)
    return user


def taken_names(users: Sequence[User]) -> set[str]:
    """Returns the `folded_name` of each of these unsaved users whose name is taken. Removed users do not count."""
    existing = User.objects.filter(removed_at=None, folded_name__in=[user.folded_name for user in users])
    return set(existing.values_list("folded_name", flat=True))


def save_new_users(caller: Caller, users: Sequence[User]) -> None:
    """Saves the users, and adds them to the default workspace.

    Check `taken_names` first, in the same `writing()` transaction, so that nobody can take a name in between.
    """
    for removed in User.objects.filter(folded_name__in=[user.folded_name for user in users]).exclude(removed_at=None):
        # Free the name that a removed user still has, so that the new user does not appear to own their jobs. In a
        # valid name, only a digest follows a `~`, so `NAME~ID` cannot clash.
        removed.username = f"{removed.username[:130]}~{removed.id}"
        removed.save()
    User.objects.bulk_create(users)
    Workspace.objects.get(name=DEFAULT_WORKSPACE).members.add(*users)
    for user in users:
        audit.record(caller, "user.create", f"{user} ({user.role}{', service account' * user.is_service})")


def _end_access(user: User) -> None:
    """Ends a deactivated user's sessions and sign-in links, and other users' tokens whose parent is one of theirs.

    Reactivation does not restore any of these. The user's own API tokens are not revoked, and work again then.
    """
    User.objects.filter(id=user.id).update(deactivations=F("deactivations") + 1)
    user.tokens.filter(purpose=Token.Purpose.SIGN_IN_LINK).delete()
    revoke_tokens(Token.objects.filter(parent__user=user).exclude(user=user).values_list("id", flat=True))


def require_another_admin(user: User) -> None:
    """Refuses to leave the server without an active admin. Service accounts do not count: they cannot sign in."""
    admins = User.objects.filter(role=Role.ADMIN, is_active=True, is_service=False)
    if list(admins[:2]) == [user]:
        raise Conflict(f"{user} is the last active admin. Make someone else an admin first.")


def _clean_role(role: str) -> str:
    if role not in Role.values:
        raise Refused("role: choose admin, user or viewer.")
    return str(role)


def _clean_email(email: str) -> str:
    if not (email := email.strip()):
        return ""
    try:
        validate_email(email)
    except ValidationError:
        raise Refused("email: this is not an email address. Correct it, or leave it empty.") from None
    if len(email) > MAX_EMAIL or not email.isprintable():
        raise Refused(f"email: use at most {MAX_EMAIL} printable characters.")
    return email


def create_sso_user(username: str, email: str = "") -> User:
    """Creates a user whom the OIDC provider or a trusted proxy has identified.

    Check first that the name is free, in the same `writing()` transaction, so that nobody can take it in between.
    """
    user = build_user(username, None, settings.SSO_ROLE, email, is_service=False)
    user.set_unusable_password()
    save_new_users(Caller(user), [user])
    return user
