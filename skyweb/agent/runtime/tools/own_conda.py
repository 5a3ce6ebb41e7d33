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

from skyweb.agent.system.settings import WorkerSettings

log = logging.getLogger(__name__)

_INIT_BLOCK = re.compile(r"""(?m)^[ \t]*__conda_setup="\$\('([^']+)'""")
_SETTINGS_FILES = (".condarc", "condarc", "condarc.d/*")
# In an environment, these hold the variables that its activation sets.
_VARIABLE_FILES = ("conda-meta/state", "etc/conda/activate.d/*", "etc/conda/env_vars.d/*")
_KEY = re.compile(r"""://[^/\s]+@|/t/[\w-]+/|_(TOKEN|KEY|PASSWORD|SECRET)["']?\s*[:=]\s*["']?[^\s$"']""")


def find(settings: WorkerSettings) -> list[str]:
    """Returns the conda's root and then its other folders of environments, or nothing. An image's is left to PATH."""
    for program in () if settings.image else _candidates(settings):
        if not (folders := _ask(settings, program)):
            continue
        # Jobs can read all of a conda that is on the PATH anyway.
        is_open = any(Path(entry).parent == Path(folders[0]) for entry in settings.environment["PATH"].split(":"))
        for folder in folders[is_open:]:
            if file := _file_with_key(settings, Path(folder)):
                log.warning("Jobs do not get %s, because %s holds a key. Move the key elsewhere.", folder, file)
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
    patterns = (f"{start}{name}" for start in ("", "*/", "envs/*/") for name in (*_SETTINGS_FILES, *_VARIABLE_FILES))
    files = (file for pattern in patterns for file in folder.glob(pattern))
    return next((file for file in files if _KEY.search(_text_of(settings, file))), None)


def _text_of(settings: WorkerSettings, path: Path) -> str:
    with contextlib.suppress(OSError), settings.user.impersonate():
        return path.read_text(errors="replace")
    return ""
