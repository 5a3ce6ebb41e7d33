"""Decides which of the machine's paths a job may not see, or may only read. Every kind of sandbox enforces this."""

import contextlib
import enum
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from skyweb.agent.sandbox import devices, known_paths
from skyweb.agent.sandbox.known_paths import SYSTEM, TEMPORARY, real_paths
from skyweb.agent.sandbox.names import Names
from skyweb.agent.system import linux
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment


class Access(enum.Enum):
    HIDDEN = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()  # As far as the job user may.


class Policy(NamedTuple):
    # By real path. The rule for the deepest path applies, and a path with none stays as it is.
    rules: dict[str, Access]
    # For each opened path that is known by another name: that name -> its real path.
    aliases: dict[str, str]

    def access(self, path: str) -> Access:
        while path not in self.rules and path != "/":
            path = os.path.dirname(path)
        return self.rules.get(path, Access.WRITE)


def inputs_of(assignment: Assignment) -> tuple[object, ...]:
    """Returns all that `policy_for` reads of an assignment. Jobs with equal inputs have the same policy."""
    return assignment.shared_paths, assignment.home, assignment.prepares_home, assignment.owns_machine, assignment.gpus


def policy_for(settings: WorkerSettings, assignment: Assignment) -> Policy:
    """Each step reads the rules of the steps before it, so their order matters."""
    policy, names = Policy({}, {}), Names()
    listed = known_paths.list_entries(settings)
    _hide(policy, names, known_paths.private(settings, listed))
    # Root could undo a read-only mount, and its jobs expect to install packages.
    may_change_system = owns_machine(settings, assignment) or (settings.user.uid == 0 and not settings.image)
    code = () if may_change_system else (*SYSTEM, *known_paths.code_of_account(settings, listed))
    _make_read_only(policy, names, ["/sys/fs/cgroup", *code])
    if is_shared_container(settings, assignment):
        _protect_image(policy)
    _reveal_needed(settings, policy, is_account=assignment.home == "user" and not settings.user.separate)
    _open(policy, names, _opened_paths(settings, assignment))
    # With the real home, jobs are the account anyway.
    if code and assignment.home != "user":
        _create_missing_code_folders(settings, policy)
        # Opening a hidden folder must not make the code in it writable.
        for path in real_paths(*code):
            if policy.access(path) == Access.WRITE:
                policy.rules.setdefault(path, Access.READ)
    policy.rules.update(dict.fromkeys(devices.hidden(settings, assignment), Access.HIDDEN))
    return policy


def owns_machine(settings: WorkerSettings, assignment: Assignment) -> bool:
    """Whether the scripts may change the system. A container is dedicated to its pool, however it joined."""
    return assignment.owns_machine or (bool(settings.image) and assignment.prepares_home)


def is_shared_container(settings: WorkerSettings, assignment: Assignment) -> bool:
    return bool(settings.image) and not owns_machine(settings, assignment)


def shared_temporary(settings: WorkerSettings, rules: dict[str, Access]) -> list[str]:
    """Returns the temporary folders that jobs without mounts may use: those that hold nothing to keep from them."""
    guarded = [path for path, access in rules.items() if access != Access.WRITE and not is_socket(path)]
    guarded += real_paths(*known_paths.code_of_account(settings, known_paths.list_entries(settings)))
    hidden = (folder for folder in real_paths(*TEMPORARY) if rules.get(folder) == Access.HIDDEN)
    homes = [] if settings.image else [home for home, _ in known_paths.homes(settings)]
    kept = real_paths(settings.folder, *settings.hidden_paths, *homes)
    return [top for top in hidden if top not in kept and not any(path.startswith(f"{top}/") for path in guarded)]


def is_socket(path: str) -> bool:
    with contextlib.suppress(OSError):
        return Path(path).is_socket()
    return False


def has_sudo(settings: WorkerSettings) -> bool:
    return bool(shutil.which("sudo", path=settings.environment["PATH"]))


def _hide(policy: Policy, names: Names, paths: Iterable[str]) -> None:
    for path in filter(known_paths.exists, map(os.path.realpath, paths)):
        if path != "/":
            # A system folder stays even if the machine keeps it in a hidden one.
            others = (name for name in names.others(path) if not is_within(name, *SYSTEM, "/dev"))
            policy.rules.update(dict.fromkeys((path, *others), Access.HIDDEN))


def _make_read_only(policy: Policy, names: Names, paths: Iterable[str]) -> None:
    for path in real_paths(*paths):
        for name in (path, *names.others(path)):
            if policy.access(name) == Access.WRITE:
                policy.rules[name] = Access.READ


def _reveal_needed(settings: WorkerSettings, policy: Policy, is_account: bool) -> None:
    """A job that `is_account` gets its home later, and may change the programs there, such as its conda."""
    with settings.user.impersonate():
        needed = [path for path in known_paths.needed(settings) if os.access(path, os.R_OK)]
    home = {os.path.realpath(settings.user.home): Access.WRITE} if is_account else {}
    with_home = Policy(policy.rules | home, {})
    kept = [path for path in settings.login_private if with_home.access(path) == Access.HIDDEN]
    policy.rules.update(dict.fromkeys(filter(known_paths.exists, kept), Access.HIDDEN))
    for path in needed:
        real = os.path.realpath(path)
        if policy.access(real) == with_home.access(real) == Access.HIDDEN:
            policy.rules.setdefault(real, Access.READ)
        if real != path:
            policy.aliases[path] = real


def _opened_paths(settings: WorkerSettings, assignment: Assignment) -> Iterator[tuple[str, Access]]:
    if assignment.home != "private" or assignment.prepares_home:
        # What a pool's setup installed may name these by their real paths.
        access = Access.WRITE if assignment.prepares_home or assignment.home == "user" else Access.READ
        yield from ((f"{settings.jobs}/home", access), (f"{settings.jobs}/tmp", access))
        yield f"{settings.jobs}/python", Access.READ
    if assignment.home == "user":
        yield settings.user.home, Access.WRITE
    if assignment.owns_machine:  # Elsewhere it would be root over other users' jobs.
        yield "/run/docker.sock", Access.WRITE
    yield from shared_paths(settings, assignment)


def _open(policy: Policy, names: Names, opened: Iterable[tuple[str, Access]]) -> None:
    for path, access in opened:
        for real in set(real_paths(path)) - {"/"}:
            policy.rules[real] = access
            # Only the name that was opened comes into sight, but what is read-only is so under every name.
            for name in names.others(real) if access == Access.READ else ():
                if policy.access(name) == Access.WRITE and name not in policy.rules:
                    policy.rules[name] = Access.READ
            policy.aliases[path] = real


def _protect_image(policy: Policy) -> None:
    """Makes all of a container's files read-only but its volumes, since one user could leave a program for the next."""
    volumes = {path for path in linux.mount_points() if os.path.isdir(path) and policy.access(path) == Access.WRITE}
    for top in (f"/{name}" for name in os.listdir("/")):
        if top not in volumes and not os.path.islink(top) and policy.access(top) == Access.WRITE:
            policy.rules[top] = Access.READ
    policy.rules.update({path: Access.WRITE for path in volumes if policy.access(path) == Access.READ})


def _create_missing_code_folders(settings: WorkerSettings, policy: Policy) -> None:
    """Only a folder that exists can be made read-only. A job could otherwise create one that is on the PATH."""
    with settings.user.impersonate():
        for path in known_paths.search_paths(settings):
            if policy.access(real := os.path.realpath(path)) == Access.WRITE and not os.path.lexists(real):
                with contextlib.suppress(OSError):
                    os.makedirs(real)


def opened_by_admin(settings: WorkerSettings, assignment: Assignment) -> list[str]:
    """Returns the full names of the shared paths, and the job user's home if the pool has `real_home`."""
    names = [path for path, _ in shared_paths(settings, assignment)]
    return [*names, settings.user.home] if assignment.home == "user" else names


def shared_paths(settings: WorkerSettings, assignment: Assignment) -> Iterator[tuple[str, Access]]:
    """Yields the full name of each path that an admin has opened."""
    for entry in assignment.shared_paths:
        path = entry.removesuffix(":ro")
        path = settings.user.home + path[1:] if path.startswith("~") else path
        yield path, Access.READ if entry.endswith(":ro") else Access.WRITE
