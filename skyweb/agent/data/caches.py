"""Deletes saved folders and the users' download caches, least recently used first, when they take too much room."""

import asyncio
import contextlib
import math
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from skyweb.agent.data import cleanup
from skyweb.agent.runtime import saved_folders
from skyweb.agent.runtime.saved_folders import SavedFolders
from skyweb.agent.system import background
from skyweb.agent.system.folder import Folder, remove
from skyweb.agent.system.settings import WorkerSettings
from skyweb.agent.system.space import Space, walk
from skyweb.protocol import Phase
from skyweb.snapshots import tree

MAX_SHARE = 0.5  # Of the disk, for all of them together.
MAX_SAVED = 100
CHECK_INTERVAL = 0.5
# Each of these folders of a user's cache holds things that can go one by one. Any other goes whole.
_DIVISIBLE = ("huggingface", "huggingface/hub", "huggingface/datasets")
_evicting = threading.Lock()


class _Download(NamedTuple):
    used_at: float
    owner: str
    path: str  # Relative to the owner's cache.


def evict(settings: WorkerSettings, measures: bool = True) -> None:
    """It blocks, so call it in a thread. Nothing is deleted that a running job may be using.

    `measures` also holds them to MAX_SHARE, which may take a walk of all their files.
    """
    with _evicting:
        store = SavedFolders(settings.jobs)
        for rank, (key, used_at) in enumerate(store.keys().items()):
            if rank >= MAX_SAVED or used_at < time.time() - cleanup.MAX_AGE or not saved_folders.is_current(key):
                store.withdraw(key)
        remove(store.garbage())
        space = Space.of(settings.jobs)
        wanted_free = max(_wanted_free(space), space.free + (measures and _excess(settings, space)))
        # A saved folder can be made again from the downloads, so those go last.
        for key in reversed(store.keys()):
            if Space.of(settings.jobs).free < wanted_free and not store.is_in_use(key):
                store.withdraw(key)
                remove(store.garbage())
        for download in sorted(_downloads(settings)) if Space.of(settings.jobs).free < wanted_free else ():
            if Space.of(settings.jobs).free < wanted_free and download.owner not in _busy_owners(settings):
                _delete(settings, download)
                remove(store.garbage())


async def give_way(settings: WorkerSettings, busy: asyncio.Event) -> None:
    """Evicts as soon as running jobs make the disk short of space, which is well before one is stopped for that."""
    lowest_free = math.inf  # Since the disk became short.
    while await busy.wait():
        with contextlib.suppress(OSError):
            space = Space.of(settings.jobs)
            if space.free >= _wanted_free(space):
                lowest_free = math.inf
            elif space.free < 0.9 * lowest_free:
                await background.in_thread(evict, settings, False)
                lowest_free = Space.of(settings.jobs).free
        await asyncio.sleep(CHECK_INTERVAL)


def _wanted_free(space: Space) -> float:
    """On a small disk, the mark at which a job is stopped is above the usual share."""
    return max(cleanup.wanted_free(space.total), 2 * space.low_mark)


def _excess(settings: WorkerSettings, space: Space) -> float:
    limit = MAX_SHARE * space.total
    disk = shutil.disk_usage(settings.jobs)
    if disk.used <= limit:  # This spares the walk.
        return 0
    device, tops = (
        os.stat(settings.jobs).st_dev,
        (f"{settings.jobs}/{name}" for name in ("caches", saved_folders.FOLDER)),
    )
    sizes = {file.st_ino: file.st_blocks * 512 for top in tops for _, file in walk(top, device)}
    return max(0, sum(sizes.values()) - limit)


def _busy_owners(settings: WorkerSettings) -> set[str]:
    folder = Folder(Path(settings.folder))
    records = filter(None, map(folder.read, folder.claimed()))
    return {record.owner or "pool" for record in records if record.observation.phase != Phase.ENDED}


def _downloads(settings: WorkerSettings) -> Iterator[_Download]:
    device = os.stat(settings.jobs).st_dev
    for owner in set(os.listdir(f"{settings.jobs}/caches")) - _busy_owners(settings):
        cache = Path(settings.jobs, "caches", owner)
        for parent in ("", *_DIVISIBLE):
            with contextlib.suppress(OSError), tree.opened_folder(cache, Path(parent).parts) as folder:
                for path in {os.path.join(parent, name) for name in os.listdir(folder)}.difference(_DIVISIBLE):
                    # Listing a folder changes its time of access, so only files count.
                    files = (file for _, file in walk(f"{cache}/{path}", device) if stat.S_ISREG(file.st_mode))
                    yield _Download(max((max(one.st_atime, one.st_mtime) for one in files), default=0), owner, path)


def _delete(settings: WorkerSettings, download: _Download) -> None:
    """Moves it among the garbage first, so that a job that starts meanwhile finds all of it or nothing."""
    *parents, name = download.path.split("/")
    garbage = Path(settings.jobs, saved_folders.FOLDER, f"download.{time.time_ns()}")
    with (
        contextlib.suppress(OSError),
        tree.opened_folder(Path(settings.jobs, "caches", download.owner), parents) as folder,
    ):
        os.rename(name, garbage, src_dir_fd=folder)
