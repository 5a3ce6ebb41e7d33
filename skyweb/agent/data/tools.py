"""Fetches the tools that a job's scripts name before its container starts, since the image may have no Python."""

import contextlib
import os

from skyweb.agent.data.confined import Confined
from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.environments.plan import VIRTUALENV
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.tools import job_tools
from skyweb.agent.runtime.tools.installation import FOLDER

_PROGRAMS = {"uv": "uv", "conda": "micromamba"}


def prefetch(home: Home) -> None:
    """A failure is left for the job to report when it calls the tool, since the image may have its own."""
    settings, assignment = home.settings, home.assignment
    programs = [_PROGRAMS[need] for need in job_tools.needs(scripts.commands(home)) if need in _PROGRAMS]
    if not programs:
        return
    with contextlib.closing(Confined(settings, assignment, home, [], "tools")) as sandbox:
        variables = {**assignment.env, **assignment.secrets}
        # The task's other variables, such as PATH, are meant for the image.
        variables = {name: value for name, value in variables.items() if name.startswith(("PIP_", "UV_", "CONDA_"))}
        own = {"HOME": sandbox.home, "SKYWEB_VENV": f"{sandbox.own_home}/{VIRTUALENV}"}
        fetch = ["/usr/bin/env", "python3", "-I", f"{settings.tools}/bin/{FOLDER}/fetch.py", "--early"]
        cache = f"{os.path.realpath(sandbox.cache)}/{job_tools.CACHE}"
        for program in programs:
            sandbox.run([*fetch, program, cache], {**settings.environment, **variables, **own})
