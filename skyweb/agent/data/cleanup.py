"""Deletes cached uploads and pulled images from the worker by age and free space, and unsent writes only by age."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from skyweb.agent.runtime.containers import images
from skyweb.agent.system import background
from skyweb.agent.system.folder import Folder, is_overdue, remove, unsaved_since
from skyweb.agent.system.settings import WorkerSettings

INTERVAL = 600
MAX_AGE = 7 * 86400
# A disk is short of space when both the free fraction is below LOW_SHARE and the free bytes are below LOW_BYTES.
LOW_SHARE, LOW_BYTES = 0.05, 10 << 30


def wanted_free(total: int) -> float:
    """Returns the bytes below which a disk of this size is short of space."""
    return min(total * LOW_SHARE, LOW_BYTES)


async def run_periodically(settings: WorkerSettings, *evictions: Callable[[], None]) -> None:
    while True:
        with contextlib.suppress(OSError):
            for evict in evictions:
                await background.in_thread(evict)
            await background.in_thread(prune, Path(settings.jobs, images.PULLED_FOLDER).glob("*"), images.remove_image)
            await background.in_thread(remove_overdue_writes, settings)
        await asyncio.sleep(INTERVAL)


def remove_overdue_writes(settings: WorkerSettings) -> None:
    """Deletes unsent bucket writes at their deadline. They are the only copy, so a full disk is no reason to."""
    keep, found = Folder(Path(settings.folder)).keep(), unsaved_since(settings.jobs)
    remove([str(path) for path, since in found.items() if "-bucket-" in path.name and is_overdue(since, keep)])


def prune(paths: Iterable[Path], delete: Callable[[Path], object]) -> None:
    """Deletes the paths older than MAX_AGE, and then the oldest for as long as their disk is short of space."""
    for changed_at, path in sorted((path.lstat().st_mtime, path) for path in paths):
        disk = shutil.disk_usage(path.parent)
        if time.time() - changed_at < MAX_AGE and disk.free >= wanted_free(disk.total):
            return
        delete(path)
