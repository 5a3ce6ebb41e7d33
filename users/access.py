"""The Caller, and what a caller may see and change among users, workspaces, tokens and secrets.

Fetch these rows through `visible_*` and `get_*`, so that no route can leak one. Plugins import this module.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from django.contrib.auth import SESSION_KEY
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from skyweb.base.errors import Forbidden, NotFound, Refused
from skyweb.base.hooks import Hook
from skyweb.spec.values import Spec
from users.models import Role, Secret, Token, User, Workspace, fold

# The key, in a browser session's data, of the id of the token that created the session.
PARENT_TOKEN_KEY = "parent_token_id"


@dataclass(frozen=True)
class Caller:
    """Whoever makes a request: a user, by session or token, or a job, by its token.

    Each `require_*` method raises Forbidden. Its argument completes the message, as in "Only an admin may add users."
    """

    user: User
    # Set when the caller is a job's token. Any code in the job can read that token, so it is limited to the job's
    # workspace and never has an admin's rights.
    job_workspace_id: int | None = None
    job_id: int | None = None
    # The id of the token that becomes the parent of any token or session that this caller creates. Those end with their
    # parent, so a stolen token cannot be exchanged for one that outlives it. None for a personal sign-in.
    parent_token_id: int | None = field(default=None, compare=False)

    @property
    def is_admin(self) -> bool:
        return self.user.role == Role.ADMIN and self.job_workspace_id is None

    def may_change(self, owner_id: int | None) -> bool:
        """Admins may change anything, viewers nothing, and other users only what they own."""
        return self.is_admin or (self.user.role != Role.VIEWER and owner_id == self.user.id)

    def require_admin(self, to: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"Only an admin may {to}.")

    def require_member(self, to: str) -> None:
        """Refuses viewers, who are read-only. This checks the role, not membership of a workspace."""
        if self.user.role == Role.VIEWER:
            raise Forbidden(f"A viewer may not {to}. Ask an admin for the role `user`.")

    def require_own_credentials(self, to: str) -> None:
        """Refuses a job's token. Any code in the job can read it, so it must not give control of the account."""
        if self.job_workspace_id is not None:
            raise Forbidden(f"A job's token may not {to}.")


def caller_of(request: HttpRequest) -> Caller:
    """Returns the caller of a request that the API or the login middleware has already authenticated."""
    if isinstance(caller := getattr(request, "auth", None), Caller):
        return caller
    assert isinstance(request.user, User)
    session = getattr(request, "session", {})
    # Ignore the session's parent token if a trusted proxy's header has named a user other than the session's.
    is_own_session = session.get(SESSION_KEY) == str(request.user.id)
    return Caller(request.user, parent_token_id=session.get(PARENT_TOKEN_KEY) if is_own_session else None)


def visible_workspaces(caller: Caller) -> QuerySet[Workspace]:
    """A private workspace is visible only to its members and to admins. A job's token sees at most its job's."""
    workspaces = Workspace.objects.all()
    if caller.job_workspace_id is not None:
        workspaces = workspaces.filter(id=caller.job_workspace_id)
    if caller.user.role != Role.ADMIN:
        workspaces = workspaces.filter(Q(private=False) | Q(id__in=caller.user.workspaces.all()))
    return workspaces


def get_workspace(caller: Caller, name: str) -> Workspace:
    """Raises the same NotFound for a hidden workspace as for a missing one, so that private names do not leak."""
    if "\0" not in name and (workspace := visible_workspaces(caller).filter(name=name).first()):
        return workspace
    raise NotFound(f"There is no workspace named {name!r}. `skyweb workspaces` lists yours.")


def visible_users(caller: Caller) -> QuerySet[User]:
    """Admins see every user who has not been removed. Others see only themselves."""
    users = User.objects.filter(removed_at=None).order_by("folded_name")
    return users if caller.is_admin else users.filter(id=caller.user.id)


def get_user(caller: Caller, name: str) -> User:
    """A non-admin gets Forbidden for any other name, whether or not it exists, so that usernames do not leak."""
    if user := visible_users(caller).filter(folded_name=fold(name)).first():
        return user
    caller.require_admin("name another user")
    raise NotFound(f"There is no user named {name!r}. `skyweb users` lists them.")


def visible_tokens(caller: Caller) -> QuerySet[Token]:
    """Admins see all API tokens, and others their own. Sign-in links are not included."""
    caller.require_own_credentials("manage tokens")
    tokens = Token.objects.filter(purpose=Token.Purpose.API).select_related("user").order_by("-id")
    return tokens if caller.is_admin else tokens.filter(user=caller.user)


def get_token(caller: Caller, token_id: int) -> Token:
    if token := visible_tokens(caller).filter(id=token_id).first():
        return token
    raise NotFound(f"There is no token {token_id}. `skyweb tokens` lists yours.")


def visible_secrets(caller: Caller) -> QuerySet[Secret]:
    """Returns the secrets that the caller's jobs may use.

    A personal secret is visible only to its owner, not to admins. It is hidden from job tokens too, or code in one job
    could launch another job that prints the secret.
    """
    usable = Q(scope=Secret.Scope.GLOBAL) | Q(workspace__in=visible_workspaces(caller))
    if caller.job_workspace_id is None:
        usable |= Q(scope=Secret.Scope.PERSONAL, owner=caller.user)
    return Secret.objects.filter(usable).select_related("owner", "workspace").order_by("name", "id")


def may_change_secret(caller: Caller, secret: Secret) -> bool:
    if secret.scope == Secret.Scope.GLOBAL:
        return caller.is_admin
    # A user who has been demoted to viewer can still delete their personal secrets.
    is_own_personal = secret.scope == Secret.Scope.PERSONAL and secret.owner_id == caller.user.id
    return is_own_personal or caller.may_change(secret.owner_id)


# jobs/hooks.py implements this. It is not in hookspecs.py, which imports this module.
@Hook
def uploaded_digests(owner: User | None, digests: Collection[str]) -> set[str]:
    """Those of `digests` that are on the server, and that `owner` has uploaded, or with None, anyone."""
    raise NotImplementedError


def owned_uploads(
    caller: Caller, spec: Spec, claimed: Mapping[str, str], inherited: Collection[str] = ()
) -> dict[str, str]:
    """Returns the upload digest for each path in `spec` that is on the client's machine, as `claimed` maps them.

    Refuses a digest that the caller has not uploaded, so that knowing one gives no access to another user's files. The
    paths are never opened on the server, so that a task file cannot read the server's disk.

    `inherited` are the uploads of what the caller is editing, which may be another user's.
    """
    digests = {path: claimed.get(path, "") for task in spec.tasks for path in task.local_paths}
    owned = uploaded_digests(caller.user, digests.values()) if digests else set()
    if kept := set(digests.values()).intersection(inherited) - owned:
        owned |= uploaded_digests(None, kept)
    for path, digest in digests.items():
        if digest not in owned:
            raise Refused(
                f"The file names the local path {path!r}, which has not been uploaded, or has expired."
                " Send it with the `skyweb` command, which uploads local files."
            )
    return digests
