"""Creates, updates and deletes workspaces, and sets their members."""

import re
from collections.abc import Sequence
from typing import Literal

from skyweb.base import plugins
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, NotFound, Refused
from skyweb.base.wording import count, listed
from users import audit, hookspecs
from users.access import Caller, get_user, get_workspace, visible_users
from users.models import DEFAULT_WORKSPACE, User, Workspace, fold

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
INFRA_NAME = "[a-z0-9][a-z0-9._-]{0,95}"
MAX_INFRA = 100
MAX_MEMBERS = 10_000  # The most usernames that one request may list as a workspace's members.

AllowedInfra = Sequence[str] | None  # None allows any infra.


def create_workspace(
    caller: Caller, name: str, private: bool = False, members: Sequence[str] = (), allowed_infra: AllowedInfra = None
) -> Workspace:
    caller.require_admin("make workspaces")
    if not NAME.fullmatch(name := name.strip()):
        raise Refused("name: use 1 to 63 letters, digits, `-` and `_`, with a letter or digit first.")
    with writing(wake=None):
        if Workspace.objects.filter(name__iexact=name).exists():
            raise Conflict(f"The name {name} is taken. Names that differ only in case are the same.")
        workspace = Workspace.objects.create(name=name, private=private, allowed_infra=_clean_infra(allowed_infra))
        workspace.members.set(_users_named(caller, members))
        audit.record(
            caller, "workspace.create", f"{workspace}: {_describe_privacy(workspace)}, {_describe_infra(workspace)}"
        )
        _record_members(caller, workspace, "workspace.join", list(workspace.members.all()))
    return workspace


def update_workspace(
    caller: Caller,
    name: str,
    private: bool | None = None,
    members: Sequence[str] | None = None,
    allowed_infra: AllowedInfra | Literal["unchanged"] = "unchanged",
) -> Workspace:
    """`members`, if given, replaces the whole list of members."""
    caller.require_admin("change workspaces")
    with writing(wake=None):
        workspace, changes = get_workspace(caller, name), []
        if private is not None and private != workspace.private:
            workspace.private = private
            changes.append(_describe_privacy(workspace))
        if allowed_infra != "unchanged" and (allowed := _clean_infra(allowed_infra)) != workspace.allowed_infra:
            workspace.allowed_infra = allowed
            pools = hookspecs.infra_by_pool(workspace)
            if disallowed := [pool for pool, infra in pools.items() if not workspace.allows_infra(infra)]:
                raise Conflict(
                    f"Pool {listed(disallowed)} runs on infra that this would not allow. Bring it down first."
                )
            changes.append(_describe_infra(workspace))
        if changes:
            workspace.save()
            audit.record(caller, "workspace.update", f"{workspace}: {', '.join(changes)}")
        if members is not None:
            _set_members(caller, workspace, set(_users_named(caller, members)))
        hookspecs.revoke_unentitled_join_tokens()
    return workspace


def set_membership(caller: Caller, name: str, username: str, is_member: bool) -> Workspace:
    caller.require_admin("change a workspace's members")
    with writing(wake=None):
        workspace, user = get_workspace(caller, name), get_user(caller, username)
        members = set(workspace.members.all())
        _set_members(caller, workspace, members | {user} if is_member else members - {user})
        hookspecs.revoke_unentitled_join_tokens()
    return workspace


def delete_workspace(caller: Caller, name: str) -> None:
    """Deletes the workspace and its secrets. Refused while it has jobs, pools, volumes or schedules."""
    caller.require_admin("delete workspaces")
    with writing(wake=None):
        workspace = get_workspace(caller, name)
        require_deletable(workspace)
        # Move the rows of removed pools to the default workspace, or they would block the deletion. No user sees them.
        hookspecs.move_pools(workspace, Workspace.objects.get(name=DEFAULT_WORKSPACE))
        audit.record(caller, "workspace.delete", f"{workspace}, with {count(workspace.secrets.count(), 'secret')}")
        workspace.delete()


def require_deletable(workspace: Workspace) -> None:
    if workspace.name == DEFAULT_WORKSPACE:
        raise Conflict("The workspace `default` cannot be deleted.")
    if jobs := hookspecs.count_jobs(workspace):
        raise Conflict(
            f"Workspace {workspace} holds the history of {count(jobs, 'job')}, so it cannot be deleted."
            " To close it, make it private and remove its members."
        )
    if pools := list(hookspecs.infra_by_pool(workspace)):
        raise Conflict(f"Workspace {workspace} has pool {listed(pools)}. Bring it down first.")
    if volumes := hookspecs.volume_names(workspace):
        raise Conflict(f"Workspace {workspace} has volume {listed(volumes)}. Delete it first.")
    if schedules := hookspecs.schedule_labels(workspace):
        raise Conflict(f"Workspace {workspace} has {listed(schedules)}. Delete it first.")


def _set_members(caller: Caller, workspace: Workspace, members: set[User]) -> None:
    before = set(workspace.members.all())
    workspace.members.set(members)
    _record_members(caller, workspace, "workspace.join", list(members - before))
    _record_members(caller, workspace, "workspace.leave", list(before - members))


def _record_members(caller: Caller, workspace: Workspace, action: str, users: list[User]) -> None:
    if users:
        audit.record(caller, action, f"{workspace}: {', '.join(sorted(user.username for user in users))}")


def _users_named(caller: Caller, names: Sequence[str]) -> list[User]:
    if len(names) > MAX_MEMBERS:
        raise Refused(f"members: name at most {MAX_MEMBERS:,} at once.")
    users = {user.folded_name: user for user in visible_users(caller).filter(folded_name__in=list(map(fold, names)))}
    if unknown := [repr(name) for name in names if fold(name) not in users]:
        raise NotFound(f"members: there is no user named {listed(unknown)}. `skyweb users` lists them.")
    return list(users.values())


def _clean_infra(allowed_infra: AllowedInfra) -> list[str] | None:
    if allowed_infra is None:
        return None
    entries = sorted({entry.strip().lower() for entry in allowed_infra})
    kinds = sorted(plugins.discover("provider").keys() - {"local"})
    valid = re.compile(f"local|({'|'.join(map(re.escape, kinds))})(/{INFRA_NAME})?")
    if wrong := [repr(entry[:100]) for entry in entries if not valid.fullmatch(entry)]:
        raise Refused(f"allowed_infra: {listed(wrong)} is not `local`, KIND or KIND/NAME, for {', '.join(kinds)}.")
    if len(entries) > MAX_INFRA:
        raise Refused(f"allowed_infra: name at most {MAX_INFRA}. `ssh` stands for every `ssh/NAME`.")
    return entries


def _describe_privacy(workspace: Workspace) -> str:
    return "private" if workspace.private else "open"


def _describe_infra(workspace: Workspace) -> str:
    return "any infra" if workspace.allowed_infra is None else f"infra {', '.join(workspace.allowed_infra) or 'none'}"
