"""Puts `in_job` where jobs can run it."""

import hashlib
import importlib.resources
import shlex
from pathlib import Path

from skyweb.agent.runtime import job_commands
from skyweb.agent.runtime.environments.plan import CREATE
from skyweb.agent.system.settings import WorkerSettings

_MODULES = ("in_job", "plan", "journal", "restoring", "saving", "packages", "copying", "declarations")
_SOURCES = {f"{name}.py": (importlib.resources.files(__package__) / f"{name}.py").read_bytes() for name in _MODULES}
VERSION = hashlib.sha256(b"".join(_SOURCES.values())).hexdigest()[:12]
_FOLDER = f"environments/{VERSION}"  # In `WorkerSettings.commands`. Running jobs may use an older version's.
_MAIN = (
    f"import sys; sys.path.insert(0, sys.argv[1]); from {__package__}.in_job import main; sys.exit(main(*sys.argv[2:]))"
)
# An image may have no Python, or an old one.
_SCRIPT = """#!/bin/sh
case $1 in begin | join | save | check) ;; *) set -- create "$@" ;; esac
{test} && exec {python} -ISc {arguments} "$@"
[ "$1" = create ] && shift && unset {create} && exec "$@"
exit 0
"""


def install(settings: WorkerSettings) -> None:
    folder = Path(settings.commands, _FOLDER, *__package__.split("."))
    for name, source in _SOURCES.items():
        job_commands.install(folder / name, source)


def script(tools: str, python: str, folder: str) -> str:
    """Returns a script that runs `in_job` for the job with that `folder`. All paths are as the job sees them."""
    test = ":" if python else "python3 -ISc 'import sys; sys.exit(sys.hexversion < 0x3080000)' 2>/dev/null"
    arguments = shlex.join([_MAIN, f"{tools}/bin/{_FOLDER}", folder])
    return _SCRIPT.format(create=CREATE, test=test, python=shlex.quote(python or "python3"), arguments=arguments)
