"""Gives a job's home the files that an account's home starts with, if its scripts may use them.

The job's own shell writes them, so that they follow no link outside its sandbox. Other jobs are spared the cost.
"""

import re
import shlex
import socket
from collections.abc import Iterator

from skyweb.agent.runtime.home import Home

_PROFILE = """\
# /etc/profile may have replaced the job's PATH.
case $PATH in *"${SKYWEB_PATH-}"*) ;; *) PATH=$SKYWEB_PATH:$PATH ;; esac
if [ -n "${BASH-}" ] && [ -z "${_in_profile-}" ] && [ -f ~/.bashrc ]; then
    _in_profile=1; . ~/.bashrc; unset _in_profile
fi
"""
# The installers that curl and wget fetch add their folder to ~/.bashrc only if it exists.
_USES_PROFILE = re.compile(r"\.bashrc|\.profile|\b(?:curl|wget) |sh +(?:--login|-[a-z]*l)")
_NAMES_SSH_FOLDER = re.compile(r"\.ssh/?(?![\w/.*$-])")
_COMMITS = re.compile(r"\bgit\b[^\n]{0,200}? (?:commit|merge|pull|rebase|cherry-pick|revert|am|stash|tag)\b")


def commands(home: Home, scripts: str) -> Iterator[str]:
    """Yields shell commands. `scripts` is the text of the job's scripts. No file that exists is changed."""
    assignment = home.assignment
    if home.kind == "user":
        return
    if _USES_PROFILE.search(scripts):
        yield _create(".bashrc", "")
        yield _create(".profile", _PROFILE)
    # A script that names the folder itself may create it, with a command that fails if it exists.
    if ".ssh/" in scripts and not _NAMES_SSH_FOLDER.search(scripts):
        yield "[ -e ~/.ssh ] || mkdir -m 700 ~/.ssh"
    files = (*(mount.destination for mount in assignment.mounts), *assignment.secret_files)
    # ssh cannot ask about an unknown host, and would fail. A job that brings known_hosts means to check.
    uses_ssh = ".ssh/" in scripts or any(path.startswith("~/.ssh") for path in files)
    if uses_ssh and "StrictHostKeyChecking" not in scripts and "known_hosts" not in scripts:
        config = _create(".ssh/config", "StrictHostKeyChecking accept-new\n")
        yield f"[ -e ~/.ssh/known_hosts ] || [ ! -d ~/.ssh ] || {config}"
    if git_config := "".join(_git_config(home, scripts)):
        yield f"[ -e ~/.config/git/config ] || {_create('.gitconfig', git_config)}"


def _git_config(home: Home, scripts: str) -> Iterator[str]:
    assignment = home.assignment
    user = re.sub(r'["\x00-\x1f]', "", assignment.env.get("SKYPILOT_USER", "")).replace("\\", "\\\\")
    if user and _COMMITS.search(scripts):
        email = user if "@" in user else f"{user}@{socket.gethostname()}"
        yield f'[user]\nname = "{user}"\nemail = "{email}"\n'
    # Under Docker, root finds that the job's own files belong to the agent's account, and git then refuses them.
    if home.in_container and (assignment.mounts or assignment.git):
        yield "[safe]\ndirectory = *\n"


def _create(name: str, text: str) -> str:
    return f"[ -e ~/{name} -o -L ~/{name} ] || printf %s {shlex.quote(text)} >~/{name}"
