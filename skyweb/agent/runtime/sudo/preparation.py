"""Decides whether a job may call sudo, and prepares its layer or its image if so."""

import os
import re
import shutil
from pathlib import Path

from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.containers import images, mounts
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.sudo import basics, calls, skeleton
from skyweb.agent.runtime.sudo.commands import PACKAGE_MANAGERS
from skyweb.agent.sandbox import policy, system_layer
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment, Bucket, Mount, Volume

_MENTION = re.compile(rf"(?<![\w.-])(?:sudo|{'|'.join(PACKAGE_MANAGERS)})(?![\w./-])")
# Scripts that were written for containers write there as root, without sudo.
_ROOTS_FOLDERS = re.compile(r"(?<![\w.~/}-])/(?:workspace|usr/local/bin)/")


class NoRoot(Exception):
    """The job needs sudo or apt, and this worker cannot give it that."""


def lacking(settings: WorkerSettings, assignment: Assignment) -> dict[str, str]:
    """Maps each of `sudo` and `apt` that the job cannot have outside a container to the reason and a remedy.

    With no sandbox on a shared machine, what the job user may do is the admin's choice, so nothing is said to lack.
    """
    support, owns_machine, reasons = settings.sandbox, policy.owns_machine(settings, assignment), {}
    if not (support.mounts or support.landlock or owns_machine):
        return {}
    if settings.user.uid and not support.system_layer and not (owns_machine and policy.has_sudo(settings)):
        reasons[calls.SUDO] = (
            "the user of this worker's image is not root and has no sudo that works. Choose another image_id"
            if settings.image
            else "this worker lacks namespaces or overlayfs, as its page explains. Set an image_id"
        )
    if not shutil.which("apt-get", path=settings.environment["PATH"]):
        reasons[calls.APT] = "this worker has no apt-get. Set the image_id of a Debian or Ubuntu image"
    elif not settings.user.uid and policy.is_shared_container(settings, assignment):
        reasons[calls.APT] = "jobs may not change a pool's pod. Install it in the pool's setup"
    return reasons


def needs_data_process(home: Home) -> bool:
    """A job with files to read has a data process anyway, so this reads only `setup` and `run`."""
    text = f"{home.assignment.setup}\n{home.assignment.run}"
    return _may_need_root(home, text) and (_can_have_layer(home) or bool(_refusal(home)))


def prepare(home: Home, image: str) -> str:
    """Returns the id of the image that the job must run in. Call it once the job's files are in place. It blocks."""
    settings, assignment = home.settings, home.assignment
    folder, pool = Path(system_layer.own_folder(settings, assignment)), Path(system_layer.pool_link(settings))
    is_setup = assignment.prepares_home and assignment.id > 0
    if refusal := _refusal(home):
        raise NoRoot(refusal)
    if is_setup:
        pool.unlink(missing_ok=True)
    if not ((home.in_container or _can_have_layer(home)) and _may_need_root(home, scripts.commands(home))):
        return image
    if home.in_container:
        folder.mkdir(parents=True)
        return images.owned_copy(settings, assignment.id, image, skeleton.COPIED) if mounts.owns_image(home) else image
    skeleton.link_all(settings, policy.policy_for(settings, assignment), folder / "skeleton")
    if is_setup:
        os.symlink(folder, pool)
    return image


def _may_need_root(home: Home, commands: str) -> bool:
    return bool(_MENTION.search(commands) or _ROOTS_FOLDERS.search(commands)) or basics.may_lack(home, commands)


def _refusal(home: Home) -> str:
    """The server keeps such a job off a shared worker, but cannot foresee a pod's image or check a pool's setup."""
    needed = calls.plainly_needed(home.assignment.setup) | calls.plainly_needed(home.assignment.run)
    for name, reason in lacking(home.settings, home.assignment).items() if needed and not home.in_container else ():
        if name in needed:
            return f"it needs {name}, but {reason}, use pip or conda, or add `|| true` if it can do without"
    return ""


def _can_have_layer(home: Home) -> bool:
    """On a machine that is its own, a job uses the real sudo, unless a mount in /etc makes the sandbox forbid that."""
    settings, assignment = home.settings, home.assignment
    if not settings.sandbox.system_layer or home.in_container:
        return False
    if not (assignment.owns_machine and policy.has_sudo(settings)):
        return True
    mounted: list[Mount | Bucket | Volume] = [*assignment.mounts, *assignment.buckets, *assignment.volumes]
    paths = (*(each.destination for each in mounted), *assignment.secret_files)
    return bool(home.hosts.own_etc_hosts) or any(path.startswith("/etc/") for path in paths)
