"""Finds the worker's own conda when the agent starts."""

import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.runtime.login import private_files
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import WorkerSettings

log = logging.getLogger(__name__)

_INIT_BLOCK = re.compile(r"""(?m)^[ \t]*__conda_setup="\$\('([^']+)'""")


def find(settings: WorkerSettings) -> list[str]:
    """Returns the conda's root and then its other folders of environments, or nothing. An image's is left to PATH.

    A folder that holds a key is also taken off the jobs' PATH, where a login may have put it.
    """
    for program in () if settings.image else _candidates(settings):
        if not (folders := _ask(settings, program)):
            continue
        # Jobs can read all of a conda that is on the agent's own PATH anyway.
        agents_path = settings.agent_environment.get("PATH", "").split(":")
        is_open = any(Path(entry).resolve().parent == Path(folders[0]) for entry in agents_path if entry)
        for folder in folders[is_open:]:
            if file := _file_with_key(settings, Path(folder)):
                log.warning("Jobs do not get %s, because %s holds a key. Move the key elsewhere.", folder, file)
                path = settings.environment["PATH"].split(":")
                kept = (one for one in path if one in agents_path or not is_within(os.path.realpath(one), folder))
                settings.environment["PATH"] = ":".join(kept)
                if folder == folders[0]:
                    return []
                folders.remove(folder)
        log.info("Jobs use the conda in %s.", folders[0])
        return folders
    return []


def _candidates(settings: WorkerSettings) -> Iterator[str]:
    on_path = shutil.which("conda", path=settings.environment["PATH"])
    yield from filter(None, (on_path, settings.agent_environment.get("CONDA_EXE")))
    for name in (".bashrc", ".bash_profile", ".zshrc"):
        yield from _INIT_BLOCK.findall(_text_of(settings, Path(_home(settings), name)))


def _home(settings: WorkerSettings) -> str:
    return settings.user.home if settings.user.separate else settings.agent_environment.get("HOME", settings.user.home)


def _ask(settings: WorkerSettings, program: str) -> list[str]:
    """Runs the program as the job user, since a conda that this user cannot run is of no use to jobs."""
    arguments = settings.user.popen_arguments()
    arguments["env"]["HOME"] = _home(settings)
    try:
        command = [program, "config", "--show", "root_prefix", "envs_dirs", "--json"]
        shown = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60, **arguments).stdout)
        root, others = os.path.realpath(shown["root_prefix"]), map(os.path.realpath, shown["envs_dirs"])
    except (OSError, ValueError, KeyError, TypeError, subprocess.SubprocessError):
        return []
    # A folder that holds more than environments, such as the home, must stay hidden.
    return [root, *(path for path in others if os.path.dirname(path) != root and _holds_only_environments(path))]


def _holds_only_environments(folder: str) -> bool:
    with contextlib.suppress(OSError):
        names = set(os.listdir(folder)) - {".conda_envs_dir_test"}
        return all(os.path.isdir(f"{folder}/{name}/conda-meta") for name in names)
    return False


def _file_with_key(settings: WorkerSettings, folder: Path) -> Path | None:
    with settings.user.impersonate():
        return next(private_files.settings_with_key(folder), None)


def _text_of(settings: WorkerSettings, path: Path) -> str:
    with contextlib.suppress(OSError), settings.user.impersonate():
        return path.read_text(errors="replace")
    return ""
