"""Finds the files that declare packages, such as requirements.txt."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterator

_DECLARATION = re.compile(
    r"(?i).*/(pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?|(uv|poetry|pdm|pixi)\.(lock|toml)|pylock[^/]*\.toml"
    r"|\.python-version|pip\.conf|\.condarc"
    r"|[^/]*(req|constraint|deps|packages)[^/]*(/[^/]+)?\.(txt|in))"
)
_OF_CONDA = re.compile(r"(?i).*(env|conda).*\.ya?ml")  # Many of these configure an experiment instead.
# These hold the lists of other programs, or the records of earlier experiments.
_SKIPPED = {".git", ".cache", ".cargo", "node_modules", "site-packages", "__pycache__", "wandb", "mlruns"}
_INCLUDE = re.compile(r"(?m)^[ -]*(?:-[rc]|--requirement|--constraint)[ =]*([\w./@+-]+)")
_MAX_TEXT = 1 << 22


def under(top: str, mounts: Collection[str] = (), with_archives: bool = False) -> Iterator[str]:
    """Yields paths. It follows no link, and enters no environment and no mount other than `mounts`."""
    points = _mount_points()
    for folder, folders, files in os.walk(top):
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
            continue
        paths = {name: f"{folder}/{name}" for name in sorted(folders) if name not in _SKIPPED}
        folders[:] = [
            name for name, path in paths.items() if path in mounts or not (path in points or os.path.ismount(path))
        ]
        parent = "" if folder == top else os.path.basename(folder)
        for name in sorted(files):
            if (
                _DECLARATION.fullmatch(f"/{parent}/{name}")
                or (with_archives and name.endswith(".whl"))
                or (_OF_CONDA.fullmatch(name) and _has_dependencies(f"{folder}/{name}"))
            ):
                yield f"{folder}/{name}"


def with_included(paths: list[str]) -> list[str]:
    """Returns those that can be read, and the lists that they include."""
    found, waiting = [], paths.copy()
    while waiting:
        path = os.path.realpath(waiting.pop())
        if path not in found and os.path.isfile(path) and os.access(path, os.R_OK):
            found.append(path)
            waiting += (os.path.join(os.path.dirname(path), name) for name in _INCLUDE.findall(text_of(path)))
    return found


def names_in(text: str) -> set[str]:
    """Returns every word, spelled as a package's name is in that of its metadata folder."""
    return {word.strip("_") for word in re.findall(r"\w+", re.sub(r"[-_.]+", "_", text.lower()))}


def text_of(path: str) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_TEXT)


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _has_dependencies(path: str) -> bool:
    with contextlib.suppress(OSError):
        return not stat.S_ISREG(os.lstat(path).st_mode) or "dependencies" in text_of(path)
    return False


def _mount_points() -> set[str]:
    """`os.path.ismount` misses a bind mount from the same disk, such as a volume."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as file:
        return {line.split()[4] for line in file}
    return set()
