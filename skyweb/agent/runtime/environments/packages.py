"""Tells the files that installers put in an environment from those that a script added or changed.

An installer writes its record last. So a file whose status changed after its record's was changed by something else.
"""

from __future__ import annotations

import contextlib
import csv
import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.agent.runtime.environments import declarations
from skyweb.agent.runtime.environments.plan import WAITING

_METADATA = ("lib/python*/*-packages/*-info", "local/lib/python*/*-packages/*-info")
_BYTECODE = re.compile(r"__pycache__/([^./]+)\.[^/]+$")
_NOT_CONDAS_OWN = ("state", "pinned")  # Files in conda-meta that a script sets.
_SEEDS = {"pip", "setuptools", "wheel"}  # A new virtualenv may come with these.


class NotReusable(Exception):
    """Says why a copy of an environment could give another result than building it anew."""


@dataclass
class Selection:
    """The files of an environment that a later `setup` may start from. Paths are relative to the environment."""

    files: set[str] = field(default_factory=set)
    # The files of packages that must be installed each time: those whose source may change under the same version,
    # and those that the script changed.
    omitted: set[str] = field(default_factory=set)
    omitted_since: float = float("inf")  # When the first of those packages was installed, in nanoseconds.


def metadata_folders(root: str) -> dict[str, bool]:
    """Maps the metadata folder of each Python package to whether it lists the package's files."""
    found = (path for pattern in _METADATA for path in glob.glob(f"{glob.escape(root)}/{pattern}"))
    real = {os.path.relpath(os.path.realpath(path), os.path.realpath(root)) for path in found}
    return {path: os.path.isfile(f"{root}/{path}/RECORD") for path in sorted(real)}


def recorded_files(root: str, metadata: str) -> list[str]:
    with open(f"{root}/{metadata}/RECORD", newline="", encoding="utf-8") as record:
        paths = [os.path.join(root, os.path.dirname(metadata), row[0]) for row in csv.reader(record) if row]
    return [os.path.normpath(path)[len(root) + 1 :] if _is_below(path, root) else os.pardir for path in paths]


def changeable_requirements(root: str) -> Iterator[str]:
    """Yields what each package from a folder, a file or a branch requires, which may change with its source."""
    for metadata in _not_condas(root, metadata_folders(root)):
        if _may_change(root, metadata):
            yield from _requirements(root, metadata)


def requested(root: str, files: Collection[str]) -> set[str]:
    """Returns the packages among `files` that were asked for by name. uv marks their dependencies so too."""
    folders, names = metadata_folders(root), set()
    for metadata in _not_condas(root, folders):
        if f"{metadata}/REQUESTED" in files and f"{metadata}/direct_url.json" not in files:
            names |= declarations.names_in(os.path.basename(metadata).partition("-")[0])
    required = (line for metadata in folders for line in _requirements(root, metadata))
    return names - _SEEDS - declarations.names_in(" ".join(required))


def select_packages(root: str, folders: Collection[str]) -> Selection:
    """Selects among the Python packages with these metadata folders."""
    records = {metadata: recorded_files(root, metadata) for metadata in _not_condas(root, folders)}
    installed = {metadata: _changed_at(f"{root}/{metadata}/RECORD") for metadata in records}
    # Several packages may have a file of the same name.
    latest = {
        path: installed[metadata]
        for metadata in sorted(records, key=installed.__getitem__)
        for path in records[metadata]
    }
    selection = Selection()
    for metadata, paths in records.items():
        changed = {path for path in paths if path == os.pardir or _changed_at(f"{root}/{path}") > latest[path]}
        if _may_change(root, metadata) or not all(path.endswith(".pyc") for path in changed):
            selection.omitted.update(paths)
            selection.omitted_since = min(selection.omitted_since, installed[metadata])
        else:
            selection.files.update(set(paths) - changed)
    return selection


def select_whole(root: str, created_at: int, created_files: Collection[str]) -> Selection:
    """Selects among all of an environment's files. `created_files` are some that the command that made it wrote."""
    selection = select_packages(root, metadata_folders(root))
    if selection.omitted_since <= created_at:
        raise NotReusable("the command that creates it installs a package that may have changed")
    finished_at, needed, bytecode = max(created_at, conda_changed_at(root)), {*created_files, *_condas_files(root)}, []
    for path in files_under(root):
        if path in selection.files or path in selection.omitted:
            continue
        if _changed_at(f"{root}/{path}") <= finished_at:
            selection.files.add(path)
        elif path.endswith(".pyc"):
            bytecode.append(path)
        elif path in needed:
            raise NotReusable(f"`setup` changed its file {path}")
    selection.files |= {path for path in bytecode if _BYTECODE.sub(r"\1.py", path) in selection.files}
    return selection


def conda_changed_at(root: str) -> float:
    """Returns when conda last changed an environment, in nanoseconds, or 0 if it is not one of conda's."""
    records = (path for path in Path(root).glob("conda-meta/*") if path.name not in _NOT_CONDAS_OWN)
    return max(map(_changed_at, map(str, records)), default=0)


def files_under(root: str) -> Iterator[str]:
    """Yields files and links, but not those of the environments and the package cache inside a conda."""
    folders = [""]
    for folder in folders:  # The list grows as it is walked.
        with os.scandir(f"{root}/{folder}") as entries:
            for entry in entries:
                if entry.is_symlink() or entry.is_file():
                    yield folder + entry.name
                elif entry.is_dir() and folder + entry.name not in ("envs", "pkgs", WAITING):
                    folders.append(f"{folder}{entry.name}/")


def _requirements(root: str, metadata: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        text = Path(root, metadata, "METADATA").read_text(encoding="utf-8", errors="replace")
        return re.findall(r"(?m)^Requires-Dist:(.*)", text.partition("\n\n")[0])
    return []


def _may_change(root: str, metadata: str) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        source = json.loads(Path(root, metadata, "direct_url.json").read_bytes())
        revision = source.get("vcs_info")
        is_branch = revision and revision.get("requested_revision") != revision.get("commit_id")
        return bool(is_branch or source["url"].startswith("file:"))
    return False


def _not_condas(root: str, folders: Collection[str]) -> Iterator[str]:
    """Yields the metadata folders that list their files, and that another installer than conda wrote."""
    of_conda = _condas_files(root) if folders else {}
    for metadata in folders:
        record = f"{metadata}/RECORD"
        if os.path.isfile(f"{root}/{record}") and os.path.getmtime(f"{root}/{record}") > of_conda.get(record, 0):
            yield metadata


def _condas_files(root: str) -> dict[str, float]:
    """Maps each file that conda installed to when that was, by a time that a copy keeps."""
    files: dict[str, float] = {}
    for record in Path(root).glob("conda-meta/*.json"):
        files.update(dict.fromkeys(json.loads(record.read_bytes()).get("files", ()), record.stat().st_mtime))
    return files


def _changed_at(path: str) -> float:
    """In nanoseconds. A file that is gone counts as changed last."""
    try:
        return os.lstat(path).st_ctime_ns
    except (FileNotFoundError, NotADirectoryError):
        return float("inf")


def _is_below(path: str, root: str) -> bool:
    return os.path.normpath(path).startswith(f"{root}/")
