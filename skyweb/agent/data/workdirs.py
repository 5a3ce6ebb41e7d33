"""Gives a job a large workdir without copying it, where the worker has overlays or reflinks.

The upload is unpacked once, into a saved folder. That shares its unchanged files with its owner's earlier ones by hard
links, so an edit costs only the edited files.
"""

import contextlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from skyweb.agent.runtime import saved_folders, scripts
from skyweb.agent.runtime.environments import copying
from skyweb.agent.runtime.home import WORKDIR_LINK, Home
from skyweb.agent.runtime.saved_folders import SavedFolders
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system import commands
from skyweb.agent.system.space import SpaceCheck
from skyweb.agent.system.upload_cache import CachedUpload
from skyweb.snapshots.extract import extract
from skyweb.snapshots.manifest import Entry

LARGE_BYTES, LARGE_FILES = 100 << 20, 5000
MAX_EARLIER = 5  # How many of the owner's saved workdirs are searched for unchanged files.
# Through an overlay, these fail from the workdir to the output, and for a folder that was uploaded.
_RENAMES = re.compile(r"\bos\.(?:renames?|replace|link)\(|\.rename\((?!columns)|\bln +(?!-\w*s)")
# These refuse to replace a file that has several hard links.
_COMPRESSORS = re.compile(r"(?<![./])\b(?:gzip|gunzip|bzip2|bunzip2|(?:un)?xz|(?:un)?pigz) +(?!-\w*c)[^\s|>#]")


def place(home: Home, upload: CachedUpload, digest: str) -> list[Bind] | None:
    """Returns the mount that the job needs, if any. Returns None if the upload must be unpacked as usual."""
    settings, assignment = home.settings, home.assignment
    if assignment.no_cache or assignment.owns_machine or os.path.lexists(home.workdir):
        return None
    store, key = SavedFolders(settings.jobs), saved_folders.key_for("workdir", assignment.owner, digest)
    can_layer = bool(settings.sandbox.overlay_options) and not home.in_container
    if not (store.has(key) or _is_large(upload.entries)) or not (can_layer or _has_reflinks(settings.jobs)):
        return None
    claim = store.claim(key, wait=True)
    try:
        folder = store.use(key, home.data) or _save(home, store, key, upload)
    finally:
        os.close(claim or -1)
    home.workdir_layer = layer = os.path.realpath(folder / "files")
    texts = scripts.with_named_files(home, f"{assignment.setup}\n{assignment.run}").values()
    if can_layer and not any(_RENAMES.search(text) or _COMPRESSORS.search(text) for text in texts):
        os.mkdir(home.workdir)
        settings.user.chown(home.workdir)
        os.symlink(layer, f"{home.data}/{WORKDIR_LINK}")
        return [Bind(layer, home.workdir, upper=os.path.realpath(home.workdir))]
    home.workdir_layer = ""
    if has_reflinks := _has_reflinks(settings.jobs):
        commands.run(["cp", "-a", "--reflink=always", "--", layer, home.workdir], "cannot copy the workdir")
    store.release(folder, home.data)
    return [] if has_reflinks else None


def _is_large(entries: Sequence[Entry]) -> bool:
    return len(entries) >= LARGE_FILES or sum(entry.size for entry in entries) >= LARGE_BYTES


def _has_reflinks(folder: str) -> bool:
    with tempfile.TemporaryFile(dir=folder) as old, tempfile.TemporaryFile(dir=folder) as new:
        return copying.has_cloned(old.fileno(), new.fileno())


def _save(home: Home, store: SavedFolders, key: str, upload: CachedUpload) -> Path:
    settings, draft = home.settings, store.draft(key, home.data)
    files = [entry for entry in upload.entries if stat.S_ISREG(entry.mode)]
    versions = {file.name: repr((file.content, file.mode, file.mtime_ns)) for file in files}
    (draft / "versions.json").write_text(json.dumps(versions))
    (draft / "files").mkdir()
    settings.user.chown(str(draft / "files"))
    linked: set[str] = set()
    for earlier in islice(store.keys(key.rpartition("-")[0] + "-"), MAX_EARLIER):
        if folder := store.use(earlier, home.data, is_touched=False):
            unchanged = json.loads((folder / "versions.json").read_bytes()).items() & versions.items()
            with settings.user.impersonate():
                linked |= _link(folder / "files", draft / "files", {name for name, _ in unchanged} - linked)
            store.release(folder, home.data)
    rest = [entry for entry in upload.entries if entry.name not in linked]
    with settings.user.impersonate():
        extract(upload, rest, draft / "files", draft / "files", SpaceCheck(settings.jobs))
    store.publish(key, draft)
    return draft


def _link(source: Path, target: Path, names: set[str]) -> set[str]:
    """Returns those that it could link."""
    for folder in set(map(os.path.dirname, names)):
        os.makedirs(f"{target}/{folder}", exist_ok=True)
    linked = set()
    for name in names:
        with contextlib.suppress(OSError):
            os.link(f"{source}/{name}", f"{target}/{name}")
            linked.add(name)
    return linked
