"""Reads a job's folder from outside its overlays, to tell which files the job saw through them."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.sandbox.layout import overlay_attribute
from skyweb.snapshots import tree


def beneath(job: Path, top: str, lower: str, path: str) -> str:
    """Returns the path in `lower` that shows through at `path`, or "" if the job has replaced a folder on the way.

    The overlay is mounted at `top`. All these paths are relative to the job's folder.
    """
    parts, found = path.split("/"), lower
    for depth in range(top.count("/") + 2, len(parts) + 1):
        source = parts[depth - 1]
        # A renamed folder names the folder that it came from, and a replaced one is opaque.
        with contextlib.suppress(FileNotFoundError), tree.opened_folder(job, parts[:depth]) as upper:
            source = ".." if _mark(upper, "opaque") == "y" else _mark(upper, "redirect") or source
        if ".." in source.split("/"):
            found = ""
        elif found or source.startswith("/"):
            found = lower + source if source.startswith("/") else posixpath.join(found, source)
    return found


def entries_beneath(job: Path, top: str, lower: str, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the entries that show through a folder of the job. The arguments are those of `beneath`."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if found := beneath(job, top, lower, folder):
            with (
                tree.opened_folder(job, found.split("/")) as below,
                tree.opened_folder(job, folder.split("/")) as upper,
            ):
                # What the job has deleted is in its own folder too, as a device file.
                for name in set(os.listdir(below)).difference(os.listdir(upper)):
                    yield f"{found}/{name}", os.lstat(name, dir_fd=below)


def _mark(folder: int, name: str) -> str:
    try:
        return os.fsdecode(os.getxattr(folder, overlay_attribute(name)))
    except OSError:
        return ""
