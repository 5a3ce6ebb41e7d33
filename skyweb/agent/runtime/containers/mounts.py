"""The mounts that give a container the same surroundings as a job in a sandbox."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from skyweb.agent.runtime.home import Home
from skyweb.agent.sandbox.layout import Bind, in_mount_order
from skyweb.agent.sandbox.policy import Access, opened_by_admin, policy_for
from skyweb.agent.sandbox.system_layer import own_folder
from skyweb.agent.system.settings import TOOLS, WorkerSettings
from skyweb.protocol import Assignment


def all_binds(settings: WorkerSettings, assignment: Assignment, home: Home, binds: Sequence[Bind]) -> list[Bind]:
    """Adds to the job's own `binds`, which take precedence. Parents come before the mounts inside them."""
    found = [*_opened(settings, assignment, home), *_temporary(settings, assignment, home)]
    if os.path.isdir(settings.commands):
        found.append(Bind(settings.commands, f"{TOOLS}/bin", read_only=True))
    if settings.user.separate and settings.user.uid and not sets_user(assignment) and not owns_image(home):
        found.append(_passwd(settings, home))
    return in_mount_order([*found, *binds])


def sets_user(assignment: Assignment) -> bool:
    return any(option.startswith(("-u", "--user")) for option in assignment.run_options)


def may_call_sudo(home: Home) -> bool:
    """Whether the data process has found sudo or a package manager in the job's scripts."""
    return os.path.exists(own_folder(home.settings, home.assignment))


def owns_image(home: Home) -> bool:
    """Whether the job runs as the job user in an `images.owned_copy`."""
    return home.settings.user.separate and not sets_user(home.assignment) and may_call_sudo(home)


def _temporary(settings: WorkerSettings, assignment: Assignment, home: Home) -> list[Bind]:
    folder = f"{settings.jobs}/{home.layout.tmp}"
    os.chmod(folder, 0o1777)  # Package managers switch to users of their own.
    taken = {option.removeprefix("--tmpfs=").partition(":")[0] for option in assignment.run_options}
    return [Bind(folder, path) for path in ("/tmp", "/var/tmp") if path not in taken]


def _passwd(settings: WorkerSettings, home: Home) -> Bind:
    """A job that owns the image's /etc/passwd changes it from inside. Any other has no need of the image's users."""
    user, path = settings.user, Path(home.data, "passwd")
    path.parent.mkdir(exist_ok=True)
    entry = f"{user.name}:x:{user.uid}:{user.gid}::{home.path}:/bin/bash"
    path.write_text(f"root:x:0:0::/root:/bin/bash\n{entry}\n")
    return Bind(str(path), "/etc/passwd", read_only=True)


def _opened(settings: WorkerSettings, assignment: Assignment, home: Home) -> Iterator[Bind]:
    """Yields the machine's paths that the pool has opened, less what the policy hides or protects inside them."""
    names = opened_by_admin(settings, assignment)
    rules = policy_for(settings, assignment).rules if names else {}
    for name in names:
        top = Path(os.path.realpath(name))
        for number, (path, access) in enumerate(rules.items()):
            if not Path(path).is_relative_to(top):
                continue
            source = path
            if access == Access.HIDDEN:
                source = f"{home.data}/covers/{number}" if os.path.isdir(path) else os.devnull
                if source != os.devnull:
                    os.makedirs(source, exist_ok=True)
            yield Bind(source, str(Path(name, Path(path).relative_to(top))), access == Access.READ)
