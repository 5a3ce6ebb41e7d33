"""Finds the files that declare packages, such as requirements.txt."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterator

_DECLARATION = re.compile(
    r"(?i).*/(pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?|(uv|poetry|pdm|pixi)\.(lock|toml)|pylock[^/]*\.toml"
    r"|\.python-version|pip\.conf|\.condarc|[^/]*(env|conda)[^/]*\.ya?ml"
    r"|[^/]*(req|constraint|deps|packages)[^/]*(/[^/]+)?\.(txt|in))"
)
_SKIPPED = {".git", ".cache", "node_modules", "site-packages", "__pycache__"}


def under(top: str, mounts: Collection[str] = (), with_archives: bool = False) -> Iterator[str]:
    """Yields paths. It follows no link, and enters no environment and no mount other than `mounts`."""
    for folder, folders, files in os.walk(top):
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
            continue
        paths = {name: f"{folder}/{name}" for name in sorted(folders) if name not in _SKIPPED}
        folders[:] = [name for name, path in paths.items() if path in mounts or not os.path.ismount(path)]
        parent = "" if folder == top else os.path.basename(folder)
        for name in sorted(files):
            if _DECLARATION.fullmatch(f"/{parent}/{name}") or (with_archives and name.endswith(".whl")):
                yield f"{folder}/{name}"


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
