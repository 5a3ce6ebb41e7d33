"""Makes an upload's symbolic links work in a job, where the folder has another path, and finds those that cannot."""

import functools
import os
from collections import defaultdict
from pathlib import Path

from skyweb.snapshots.manifest import parents
from skyweb.snapshots.tree import File

_OUTSIDE = "Links point outside the folder, at files that are not uploaded: {}. Use `file_mounts` for those."
_LEFT_OUT = "Links point at something that is left out, so they lead nowhere in the job: {}."
_MISSING = "Links lead nowhere, here and in the job: {}."


def mend(root: Path, files: list[File]) -> dict[str, list[str]]:
    """Rewrites the links that reach into `root` from outside. Returns the links that lead nowhere, by a message."""
    links = [(index, file) for index, file in enumerate(files) if file.link]
    names = {"", *(file.name for file in files)} if links else set()
    top, real_folder = f"{root}/", functools.cache(os.path.realpath)
    problems = defaultdict(list)
    for index, file in links:
        folder = file.name.rpartition("/")[0]
        parent, _, base = (file.link if file.link[0] == "/" else f"{top}{folder}/{file.link}").rpartition("/")
        # The last component is not resolved, so that a link to a link stays one.
        target = os.path.normpath(f"{real_folder(parent + '/')}/{base}")
        if not f"{target}/".startswith(top):
            target = os.path.realpath(target)
        name, shown = target[len(top) :], f"{file.name} -> {file.link}"
        if not f"{target}/".startswith(top):
            problems[_OUTSIDE].append(shown)
            continue
        if name not in names:
            problems[_LEFT_OUT if os.path.lexists(target) else _MISSING].append(shown)
        if not _stays_inside(folder, file.link, name, names):
            files[index] = file._replace(link=os.path.relpath(target, top + folder))
    return problems


def _stays_inside(folder: str, link: str, target: str, names: set[str]) -> bool:
    """Whether a link reaches `target` through uploaded folders only."""
    path = os.path.normpath(Path(folder, link))
    return path.split("/")[0] not in ("", "..") and (path == target or names.issuperset(parents(path)))
