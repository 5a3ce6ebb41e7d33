"""Puts a saved environment in place."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from skyweb.agent.runtime.environments import copying, packages
from skyweb.agent.runtime.environments.journal import Environment, Journal
from skyweb.agent.runtime.environments.plan import VIRTUALENV


def restore(journal: Journal, saved: Environment) -> bool:
    """Returns False if it must be built anew. Raises OSError if that leaves an existing environment half changed."""
    try:
        if not _put_files(journal, saved):
            return False
    except OSError:
        if not saved.is_whole:
            raise
        shutil.rmtree(journal.root_of(saved), ignore_errors=True)
        return False
    saved.is_restored = True
    journal.note(saved)
    return True


def _put_files(journal: Journal, saved: Environment) -> bool:
    root, tree = journal.root_of(saved), f"{journal.plan.saved}/{saved.tree}"
    is_mounted = saved.tree.partition("/")[0] in journal.plan.mounted
    if is_mounted and not saved.call:
        return True
    if saved.is_whole and os.path.lexists(root):
        return False
    if not (is_mounted and _has_moved(f"{journal.home}/{saved.tree}", root)):
        if root == f"{journal.home}/{VIRTUALENV}":
            subprocess.run(["python3", "-Sc", ""], check=True)  # Its first use makes the virtualenv.
        for metadata in saved.removed:
            _uninstall(root, metadata)
        relocate = None if journal.plan.has_fixed_paths else journal.relocated
        copying.copy(tree, root, list(packages.files_under(tree)), relocate)
    if saved.is_whole and os.path.islink(f"{root}/bin/python"):
        os.stat(f"{root}/bin/python")  # A Python that uv downloaded may have gone from the cache.
    if saved.is_whole and os.path.isdir(f"{root}/conda-meta"):
        Path(journal.home, ".conda").mkdir(exist_ok=True)
        with open(f"{journal.home}/.conda/environments.txt", "a") as listed:
            print(root, file=listed)
    return True


def _has_moved(source: str, target: str) -> bool:
    """Only an overlay that root has mounted can rename a folder of its lower layer."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with contextlib.suppress(OSError):
        os.rename(source, target)
        return True
    return False


def _uninstall(root: str, metadata: str) -> None:
    if not os.path.exists(f"{root}/{metadata}"):
        return
    paths = [f"{root}/{path}" for path in packages.recorded_files(root, metadata) if path != os.pardir]
    for path in paths:
        Path(path).unlink(missing_ok=True)
    # Python would import an emptied folder as a package.
    for folder in sorted(set(map(os.path.dirname, paths)), reverse=True):
        if "-packages/" in folder:
            shutil.rmtree(f"{folder}/__pycache__", ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
