"""Lets a machine show that it still has a volume's files, when it joins again after its worker was removed.

A volume that skyweb created is the folder `volumes/KEY` in the worker folder. For a volume at another path,
`volumes/KEY` is a note that identifies the folder.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from skyweb.agent.system import background
from skyweb.agent.system.folder import Folder
from skyweb.protocol import HeldVolume

log = logging.getLogger(__name__)
SEARCH_TIMEOUT = 3  # Seconds. A network file system that hangs must not keep the worker from connecting.


def remember(folder: Folder, volumes: Iterable[HeldVolume]) -> None:
    for volume in volumes:
        entry = folder.path / "volumes" / volume.key
        try:
            entry.parent.mkdir(mode=0o711, exist_ok=True)
            if Path(volume.path).is_absolute():
                _write_note(entry, volume)
            elif not volume.is_used:
                entry.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            log.warning("The volume in %s will not come back if this machine joins again: %s", volume.path, error)
        if entry.exists():
            log.info("A volume stays in %s. To get it back, join with the same --dir.", folder.path / volume.path)


async def find(folder: Folder) -> list[str]:
    """Returns the keys of the volumes whose files this machine has."""
    keys: list[str] = []
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        if entries := sorted((folder.path / "volumes").iterdir(), key=Path.is_file):  # Notes come last.
            await asyncio.wait_for(background.in_thread(_search, entries, keys), SEARCH_TIMEOUT)
    return keys[:]


def _search(entries: list[Path], keys: list[str]) -> None:
    for entry in entries:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if entry.is_dir() or (note := json.loads(entry.read_bytes())) == _describe(note["path"]):
                keys.append(entry.name)


def _write_note(entry: Path, volume: HeldVolume) -> None:
    entry.unlink(missing_ok=True)
    note = _describe(volume.path)
    if note["has_files"] or not volume.is_used:  # An empty folder may be the mount point of a disk that is missing.
        entry.write_text(json.dumps(note))


def _describe(path: str) -> dict[str, object]:
    with os.scandir(path) as children:
        return {"path": path, "inode": Path(path).stat().st_ino, "has_files": any(children)}
