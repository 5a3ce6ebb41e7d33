"""Who is asking, and what they may see and change."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from django.contrib.auth import SESSION_KEY
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from skyweb.base.errors import Forbidden, NotFound, Refused
from skyweb.spec.values import Spec
from users import usage
from users.models import Role, Secret, Token, User, Workspace, fold

PARENT_TOKEN_KEY = "parent_token_id"  # In a browser's session.


@dataclass(frozen=True)
class Caller:
    user: User
    # A job's own token reaches this workspace alone, and never has an admin's powers.
    job_workspace_id: int | None = None
    job_id: int | None = None
    # The token with which the tokens and sessions that this caller makes will end. None for a person's own sign-in.
    parent_token_id: int | None = field(default=None, compare=False)

    @property
    def is_admin(self) -> bool:
        return self.user.role == Role.ADMIN and self.job_workspace_id is None

    def may_change(self, owner_id: int | None) -> bool:
        return self.is_admin or (self.user.role != Role.VIEWER and owner_id == self.user.id)

    def require_admin(self, to: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"Only an admin may {to}.")

    def require_member(self, to: str) -> None:
        if self.user.role == Role.VIEWER:
            raise Forbidden(f"A viewer may not {to}. Ask an admin for the role `user`.")

    def require_own_credentials(self, to: str) -> None:
        """Whatever runs in a job can read the job's token, so that token gives no hold on the account."""
        if self.job_workspace_id is not None:
            raise Forbidden(f"A job's token may not {to}.")


def caller_of(request: HttpRequest) -> Caller:
    """The caller of a request that the API or the login middleware has let in."""
    if isinstance(caller := getattr(request, "auth", None), Caller):
        return caller
    assert isinstance(request.user, User)
    session = getattr(request, "session", {})
    is_theirs = session.get(SESSION_KEY) == str(request.user.id)  # A proxy may have named someone else.
    return Caller(request.user, parent_token_id=session.get(PARENT_TOKEN_KEY) if is_theirs else None)


def visible_workspaces(caller: Caller) -> QuerySet[Workspace]:
    workspaces = Workspace.objects.all()
    if caller.job_workspace_id is not None:
        workspaces = workspaces.filter(id=caller.job_workspace_id)
    if caller.user.role != Role.ADMIN:
        workspaces = workspaces.filter(Q(private=False) | Q(id__in=caller.user.workspaces.all()))
    return workspaces


def get_workspace(caller: Caller, name: str) -> Workspace:
    if "\0" not in name and (workspace := visible_workspaces(caller).filter(name=name).first()):
        return workspace
    raise NotFound(f"There is no workspace named {name!r}. `skyweb workspaces` lists yours.")


def visible_users(caller: Caller) -> QuerySet[User]:
    users = User.objects.filter(removed_at=None).order_by("folded_name")
    return users if caller.is_admin else users.filter(id=caller.user.id)


def get_user(caller: Caller, name: str) -> User:
    if user := visible_users(caller).filter(folded_name=fold(name)).first():
        return user
    caller.require_admin("name another user")
    raise NotFound(f"There is no user named {name!r}. `skyweb users` lists them.")


def visible_tokens(caller: Caller) -> QuerySet[Token]:
    caller.require_own_credentials("manage tokens")
    tokens = Token.objects.filter(purpose=Token.Purpose.API).select_related("user").order_by("-id")
    return tokens if caller.is_admin else tokens.filter(user=caller.user)


def get_token(caller: Caller, token_id: int) -> Token:
    if token := visible_tokens(caller).filter(id=token_id).first():
        return token
    raise NotFound(f"There is no token {token_id}. `skyweb tokens` lists yours.")


def visible_secrets(caller: Caller) -> QuerySet[Secret]:
    """Those that the caller's jobs may use. Personal ones are hidden from admins too, and from a job's token."""
    usable = Q(scope=Secret.Scope.GLOBAL) | Q(workspace__in=visible_workspaces(caller))
    if caller.job_workspace_id is None:
        usable |= Q(scope=Secret.Scope.PERSONAL, owner=caller.user)
    return Secret.objects.filter(usable).select_related("owner", "workspace").order_by("name", "id")


def may_change_secret(caller: Caller, secret: Secret) -> bool:
    if secret.scope == Secret.Scope.GLOBAL:
        return caller.is_admin
    # Whoever has become a viewer can still take their own values back.
    own = secret.scope == Secret.Scope.PERSONAL and secret.owner_id == caller.user.id
    return own or caller.may_change(secret.owner_id)


def owned_uploads(caller: Caller, spec: Spec, offered: Mapping[str, str]) -> dict[str, str]:
    """The digest of the caller's own upload for each local path in a file. The server's disk is never looked at."""
    digests = {path: offered.get(path, "") for task in spec.tasks for path in task.local_paths}
    owned = digests and usage.uploaded_digests(caller.user, digests.values())
    for path, digest in digests.items():
        if digest not in owned:
            raise Refused(
                f"The file names the local path {path!r}, which has not been uploaded, or is no longer kept."
                " Send it with the `skyweb` command, which uploads local files."
            )
    return digests
