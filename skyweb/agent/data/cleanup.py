"""Deletes cached uploads, pulled images and unsaved data from the worker, by age and by free space."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from skyweb.agent.runtime import images
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import background
from skyweb.agent.system.folder import remove

INTERVAL = 600
MAX_AGE = 7 * 86400
# A disk is short of space when both the free fraction is below LOW_SHARE and the free bytes are below LOW_BYTES.
LOW_SHARE, LOW_BYTES = 0.05, 10 << 30


class Cache(Protocol):
    def evict(self) -> None: ...


async def run_periodically(settings: WorkerSettings, uploads: Cache) -> None:
    """Prunes cached uploads and pulled images before unsaved data, since only they can be fetched again."""
    while True:
        with contextlib.suppress(OSError):
            await background.in_thread(uploads.evict)
            await background.in_thread(prune, Path(settings.jobs, images.PULLED_FOLDER).glob("*"), images.remove_image)
            await background.in_thread(prune, Path(settings.jobs).glob("unsaved/*"), lambda path: remove([str(path)]))
        await asyncio.sleep(INTERVAL)


def prune(paths: Iterable[Path], delete: Callable[[Path], object]) -> None:
    """Deletes the paths older than MAX_AGE, and then the oldest for as long as their disk is short of space."""
    for changed_at, path in sorted((path.lstat().st_mtime, path) for path in paths):
        disk = shutil.disk_usage(path.parent)
        if time.time() - changed_at < MAX_AGE and disk.free >= min(disk.total * LOW_SHARE, LOW_BYTES):
            return
        delete(path)
