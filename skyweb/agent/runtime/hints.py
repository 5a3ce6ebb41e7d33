"""Says what to do when a script has failed in a way that its sandbox may have caused."""

import os
import re
from collections.abc import Iterator

from skyweb.agent.runtime.base import RuntimeContext
from skyweb.agent.runtime.tools import job_tools
from skyweb.agent.sandbox import known_paths, policy, system_layer
from skyweb.agent.sandbox.policy import Access
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import JOB_FOLDER, TOOLS

_PATH = re.compile(r"(?<![\w.~/:-])(?:/[\w.@+-]+)+")
_SUDO = re.compile(r"^[^#\n]*\bsudo[ :]", re.MULTILINE)
_NOT_ROOT = re.compile(r"are you root\?|requires superuser privilege|Could not open lock file /var/lib/(apt|dpkg)")
_REFUSED = re.compile(r"Operation not permitted|mount: .* denied|not been booted with systemd|Read-only file system")
_PRETENDED = (
    "sudo makes a job root only over its own copy of the system folders. It cannot mount, load drivers, change the"
    " kernel's settings or use the machine's services"
)
_UNSEEN = "to install system packages from a file that `setup` and `run` do not name, add `sudo true` to `setup`"
_NO_SUDO = (
    "sudo does not work on this worker, since its sandbox cannot give a job its own copy of the system folders. Install"
    " packages with pip or conda, use an image, or ask an admin to allow namespaces as the worker's page says"
)
_DISK_LISTING = re.compile(r"\d% +/|^\S+ on /\S* type ")  # `df` and `mount` name hidden paths too.
_NO_TERMINAL = re.compile(r"out of pty devices|failed to create pseudo-terminal|openpty|create window failed")


def for_failure(context: RuntimeContext, output: str) -> Iterator[str]:
    """`output` is the end of the job's log."""
    settings, assignment, home = context.settings, context.assignment, context.home
    if "Invalid cross-device link" in output and home.has_mounts:
        yield (
            "a file cannot be renamed or hard-linked from one of the job's mounts to another, such as from /tmp,"
            " ~/.cache or a pool's home to the output. Use shutil.move, mv or cp"
        )
    if home.in_container or not (settings.sandbox.mounts or settings.sandbox.landlock):
        return
    scripts = f"{assignment.setup}\n{assignment.run}\n{output}"
    if hint := _for_sudo(context, scripts, output):
        yield hint
    if not settings.sandbox.mounts and _NO_TERMINAL.search(output):
        yield "this worker's sandbox may deny terminals. Its page says how an admin can allow a sandbox that has them"
    if hint := _for_paths(context, output):
        yield hint


def _for_sudo(context: RuntimeContext, scripts: str, output: str) -> str:
    settings, assignment = context.settings, context.assignment
    if not settings.user.uid or (policy.owns_machine(settings, assignment) and policy.has_sudo(settings)):
        return ""
    if system_layer.is_used(settings, assignment):
        return _PRETENDED if _REFUSED.search(output) else ""
    if settings.sandbox.system_layer:
        return _UNSEEN if _NOT_ROOT.search(output) else ""
    return _NO_SUDO if _SUDO.search(scripts) or _NOT_ROOT.search(output) else ""


def _for_paths(context: RuntimeContext, output: str) -> str:
    """Explains the last path in `output` that the job cannot reach by that name."""
    settings, assignment, home = context.settings, context.assignment, context.home
    opened = {
        home.path + path.removeprefix(settings.user.home): path
        for path, _ in policy.shared_paths(settings, assignment)
        if is_within(path, settings.user.home) and assignment.home != "user"
    }
    conda = job_tools.conda_in_sight(home)
    rules, errors = None, "\n".join(line for line in output.splitlines() if not _DISK_LISTING.search(line))
    for path in reversed([os.path.normpath(path.rstrip(".")) for path in _PATH.findall(errors)]):
        for mistaken, real in opened.items():
            if mistaken != home.path and is_within(path, mistaken):
                return f"~ is the job's own home. The shared path is at {real}"
        if is_within(path, JOB_FOLDER, TOOLS, "/usr", home.folder, home.inside(home.folder), *conda):
            continue
        if is_within(path, settings.jobs):
            if path.removeprefix(f"{settings.jobs}/").partition("/")[0].isdigit():
                return (
                    f"{path} is in the folder of another attempt or job. Store paths as $SKYWEB_OUTPUT gives them,"
                    " without resolving links"
                )
            continue
        rules = rules or policy.policy_for(settings, assignment)
        if rules.access(path) != Access.HIDDEN or any(is_within(path, m.destination) for m in assignment.mounts):
            continue
        if is_within(path, *known_paths.TEMPORARY):
            if not (settings.sandbox.mounts or is_within(path, *policy.shared_temporary(settings, rules.rules))):
                return f"jobs on this worker cannot use {path}. Use $TMPDIR"
        elif is_within(path, f"{settings.user.home}/.ssh") and not settings.sandbox.mounts:
            return "on this worker, ssh does not look in the job's ~/.ssh. Name its files with -i, -f or -F"
        elif not is_within(path, "/dev"):
            return (
                f"the job's sandbox hides {path}. Send files with `workdir` or `file_mounts`, save results in"
                " $SKYWEB_OUTPUT, or ask an admin to open the path with `skyweb pool paths`"
            )
    return ""
