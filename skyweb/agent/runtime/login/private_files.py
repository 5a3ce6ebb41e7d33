"""Finds what must stay hidden in the folders that come into jobs' sight only because a login names them."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.sandbox import known_paths
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import WorkerSettings

log = logging.getLogger(__name__)

_KEY = re.compile(
    rb"""://[^/\s]+@|/t/[\w-]+/|(TOKEN|_KEY|PASSWORD|SECRET)["']?\s*[:=]\s*["']?[^\s$"']|Bearer \w|PRIVATE KEY-"""
)
_MAX_BYTES = 1 << 20
# The settings of a conda or an environment, and the variables that its activation sets.
_SETTINGS = (
    *(".condarc", "condarc", "condarc.d/*", "pip.conf", "bin/activate", "bin/postactivate"),
    *("conda-meta/state", "etc/conda/activate.d/*", "etc/conda/env_vars.d/*"),
)
_SOFTWARE = re.compile(r"bin|etc|include|lib(32|64|exec)?|pkgconfig|share|pyvenv\.cfg")
_LIBRARY = re.compile(r".+\.(so[.\d]*|dylib|a|jar|h|hpp|cuh|pc|whl|crt)|[0-9a-f]{8}\.\d")


def find(settings: WorkerSettings, agents_own: dict[str, str]) -> list[str]:
    """`agents_own` has the variables that jobs would get without a login. Whoever started the agent chose those."""
    shown = set(known_paths.real_paths(*known_paths.needed(settings)))
    chosen = known_paths.real_paths(*known_paths.needed(dataclasses.replace(settings, environment=agents_own)))
    hidden, found = known_paths.real_paths(*known_paths.private(settings, [])), list[str]()
    for folder in sorted(shown):
        if is_within(folder, *hidden) and not is_within(folder, *chosen):
            with contextlib.suppress(NotADirectoryError, PermissionError), settings.user.impersonate():
                found += (path for path in map(str, _private_in(Path(folder))) if path not in shown)
    if found := sorted(set(found)):
        log.info("Jobs do not see these, which hold a key or are no program: %s", ", ".join(found))
    return found


def settings_with_key(installation: Path) -> Iterator[Path]:
    patterns = (f"{start}{name}" for start in ("", "*/", "envs/*/") for name in _SETTINGS)
    return (file for pattern in patterns for file in installation.glob(pattern) if _holds_key(file))


def _private_in(folder: Path) -> Iterator[Path]:
    # A link shows only what is in sight anyway.
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.is_symlink()]
    if (folder / "pyvenv.cfg").exists():  # It may have been made in a project's own folder.
        yield from (entry for entry in entries if not _SOFTWARE.fullmatch(entry.name))
    elif not ((folder / "conda-meta").exists() or (folder / "shims").exists()):
        is_installation = (folder / "bin").is_dir() and any(folder.glob("lib*"))  # As CUDA_HOME and JAVA_HOME are.
        shows_all = is_installation or (folder.name != "bin" and _SOFTWARE.fullmatch(folder.name))
        for entry in entries:
            is_program = entry.is_file() and (os.access(entry, os.X_OK) or _LIBRARY.fullmatch(entry.name))
            if entry.name.startswith(".") or not (shows_all or is_program) or _holds_key(entry):
                yield entry
        return
    yield from (file.resolve() for file in settings_with_key(folder) if folder in file.resolve().parents)


def _holds_key(path: Path) -> bool:
    """Compiled programs are not searched."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(1024)
                return b"\0" not in start and bool(_KEY.search(start + file.read(_MAX_BYTES)))
    return False
