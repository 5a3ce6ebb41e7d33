"""Reads the variables that a login sets, since an agent that systemd, cron or ssh has started lacks them."""

import configparser
import contextlib
import logging
import os
import pwd
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from skyweb.agent.system.settings import JobUser

log = logging.getLogger(__name__)

TIMEOUT = 10  # Seconds.
_PAM_FILES = ("/etc/environment", "/etc/default/locale", "/etc/locale.conf")
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export +)?(\w+)=(["']?)(.*?)\2[ \t]*$""")
_NO_HOME = "/nonexistent/home"
_MARK = "skyweb-variables"
_PRINT = f"echo {_MARK}; exec /usr/bin/env -0"
_SHELLS = ("bash", "zsh", "fish", "ksh")  # Those that take -l together with -c.
_PIP_FILES = (".pip/pip.conf", ".config/pip/pip.conf", "Library/Application Support/pip/pip.conf")
_PIP_OPTIONS = ("index-url", "extra-index-url", "trusted-host", "cert", "proxy", "timeout", "retries")


def of_machine(user: JobUser, bash: str) -> dict[str, str]:
    """Returns what the machine's own files set for the job user, without anything that lies in a home."""
    found = {}
    command = [bash, "-c", f"[ -r /etc/profile ] && . /etc/profile; {_PRINT}"]
    for name, value in _variables_of(command, user, _NO_HOME, "/etc/profile").items():
        if parts := [part for part in value.split(":") if _NO_HOME not in part]:
            found[name] = ":".join(parts)
    return found


def of_account(user: JobUser, bash: str) -> dict[str, str]:
    """Returns the variables of the account's login shell, keys included, and its pip settings as variables.

    A separate job user's files are not read, since jobs may have written them and they would run outside any sandbox.
    """
    if user.separate:
        return {}
    home, shell = os.environ.get("HOME", user.home), bash
    with contextlib.suppress(KeyError):
        own = pwd.getpwuid(user.uid).pw_shell
        shell = own if os.path.basename(own) in _SHELLS else bash
    # A personal .bashrc usually returns early unless the shell is interactive.
    return _pip_settings(home) | _variables_of([shell, "-l", "-i", "-c", _PRINT], user, home, "the account's profile")


def _variables_of(command: list[str], user: JobUser, home: str, source: str) -> dict[str, str]:
    start = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
    for path in _PAM_FILES:
        with contextlib.suppress(OSError), user.impersonate():
            start |= {name: value for name, _, value in _ASSIGNMENT.findall(os.fsdecode(Path(path).read_bytes()))}
    environment = start | {"HOME": home, "USER": user.name, "LOGNAME": user.name, "SHELL": command[0], "TERM": "dumb"}
    try:
        output = _output_of(command, user, environment)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        output = ""
    _, is_complete, listed = output.partition(f"{_MARK}\n")
    if not is_complete:
        log.warning("Jobs get no variables from %s, which exited early or took over %s s.", source, TIMEOUT)
        return start
    return dict(entry.split("=", 1) for entry in listed.split("\0") if "=" in entry)


def _output_of(command: list[str], user: JobUser, environment: dict[str, str]) -> str:
    # Not a pipe, which a daemon that the profile starts would hold open.
    with tempfile.TemporaryFile() as output:
        options = user.popen_arguments()
        options.update(env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL)
        with subprocess.Popen(command, start_new_session=True, **options) as shell:
            try:
                shell.wait(TIMEOUT)
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        return os.fsdecode(output.read())


def _pip_settings(home: str) -> dict[str, str]:
    """Returns the options that say how to reach a package index."""
    files = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):
        files.read(f"{home}/{name}" for name in _PIP_FILES)
        return {
            f"PIP_{option.upper().replace('-', '_')}": " ".join(value.split())
            for section in filter(files.has_section, ("global", "install"))
            for option, value in files.items(section)
            if option.replace("_", "-") in _PIP_OPTIONS
        }
    return {}
