"""Copies the environments that `setup` built to the folder that the supervisor will save."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.runtime.environments import copying, packages
from skyweb.agent.runtime.environments.journal import Environment, Journal
from skyweb.agent.runtime.environments.packages import NotReusable
from skyweb.agent.runtime.environments.plan import CONDA, VIRTUALENV, WAITING

_MIN_FREE_SHARE, _MAX_MIN_FREE = 0.2, 20 << 30  # What saving must leave free on the disk.
_COMPLETE = "conda-meta/skyweb-complete"  # The last file that `tools` writes when it installs conda's base.


def save(journal: Journal, environments: list[Environment], declared: list[str], names: set[str]) -> str:
    """Returns what the job's page should say.

    `declared` is stored for later jobs to compare. `names` are the packages whose removal those would notice.
    """
    selected, reasons = [], []
    for environment in _candidates(journal, environments):
        try:
            if files := _select(journal, environment, names):
                selected.append((environment, files))
        except NotReusable as error:
            reasons.append(f"for {journal.shown(environment)}, {error}")
    try:
        if selected:
            _copy(journal, selected, declared)
    except (NotReusable, OSError) as error:
        shutil.rmtree(journal.folder / "new", ignore_errors=True)
        selected, reasons = [], [str(getattr(error, "strerror", error))]
    if not selected:
        return f"Built, and not saved: {reasons[-1]}." if reasons else ""
    report = f"Built {journal.shown(*(environment for environment, _ in selected))}, and saved for the next launch."
    return f"{report} Not all was saved: {reasons[-1]}." if reasons else report


def _candidates(journal: Journal, environments: list[Environment]) -> Iterator[Environment]:
    """Leaves out each environment that appeared twice, or is gone, or is outside the job's folder and may be shared."""
    base = journal.general(f"{journal.home}/{CONDA}")
    complete = Path(journal.home, CONDA, _COMPLETE)
    # Only a base that is as skyweb installed it can be there from the start, since `conda install` changes `python`.
    if complete.exists() and packages.conda_changed_at(f"{journal.home}/{CONDA}") <= complete.stat().st_ctime_ns:
        yield Environment(base, is_whole=True, before={".condarc": True})
    roots, calls = Counter(one.root for one in environments), Counter(tuple(one.call) for one in environments)
    for one in environments:
        is_once = roots[one.root] == 1 and (not one.call or calls[tuple(one.call)] == 1)
        if is_once and os.path.isdir(journal.root_of(one)) and not (one.is_whole and one.root.startswith("/")):
            yield one


def _select(journal: Journal, environment: Environment, names: set[str]) -> set[str]:
    root, before, environment.before = journal.root_of(environment), environment.before, {}
    if os.path.isdir(f"{root}/conda-meta") and environment.root.startswith("{") and not journal.plan.has_fixed_paths:
        raise NotReusable("conda's files name their own paths, which on this worker differ for each job")
    if environment.is_whole:
        files = packages.select_whole(root, environment.appeared_at, before).files
    elif packages.conda_changed_at(root) > environment.appeared_at:
        raise NotReusable("`conda install` would overwrite what pip installed after it")
    else:
        now = packages.metadata_folders(root)
        environment.removed = sorted(before.keys() - now.keys())
        if not all(before[metadata] for metadata in environment.removed):
            raise NotReusable("`setup` replaced a package that has no list of its files")
        files = packages.select_packages(root, now.keys() - before.keys()).files
    programs = {os.path.basename(path) for path in files if path.startswith(("bin/", "local/bin/"))}
    if noticed := programs.intersection(journal.plan.tested_words):
        raise NotReusable(f"`setup` tests for {min(noticed)}, and might act differently if it were there already")
    if unlisted := packages.requested(root, files) - names:
        raise NotReusable(f"{min(unlisted)} comes from a list or a script that skyweb cannot check for changes")
    return files


def _copy(journal: Journal, selected: list[tuple[Environment, set[str]]], declared: list[str]) -> None:
    size = sum(os.lstat(f"{journal.root_of(one)}/{path}").st_size for one, files in selected for path in files)
    disk, new = shutil.disk_usage(journal.folder), journal.folder / "new"
    if disk.free - size < min(disk.total * _MIN_FREE_SHARE, _MAX_MIN_FREE):
        raise NotReusable("the worker's disk has too little room")
    for number, (environment, files) in enumerate(selected):
        environment.tree = _tree_for(journal, environment, number)
        copying.copy(journal.root_of(environment), f"{new}/{environment.tree}", files)
    index = {
        "environments": [one for one, _ in selected],
        "declared": declared,
        "job_folders": journal.plan.job_folders,
    }
    (new / "index.json").write_text(json.dumps(index, default=vars))
    # An agent that is not root could neither move nor delete the files of a container's root.
    if (owner := journal.folder.stat()).st_uid != os.geteuid():
        for path in (new, *new.rglob("*")):
            os.lchown(path, owner.st_uid, owner.st_gid)


def _tree_for(journal: Journal, environment: Environment, number: int) -> str:
    """Returns where its files go in the saved folder. That is in a folder that may be mounted, if possible."""
    path, base = os.path.relpath(journal.root_of(environment), journal.home), Path(journal.home, CONDA)
    if path in (VIRTUALENV, CONDA) and not environment.call:
        return path
    # A script that installs a conda of its own there needs the path to be free.
    is_skywebs = (base / _COMPLETE).exists() or not (base / "conda-meta/history").exists()
    return f"{CONDA}/{WAITING}/{number}" if is_skywebs and path.startswith(f"{CONDA}/envs/") else str(number)
