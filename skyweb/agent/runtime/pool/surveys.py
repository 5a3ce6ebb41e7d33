"""What a pool's setup left in its home and temporary folder. They are walked once, and later jobs read the result."""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import NamedTuple

from skyweb.agent.sandbox.layout import POOL_FOLDERS
from skyweb.agent.system import kernel_tables
from skyweb.agent.system.settings import WorkerSettings

# A private copy links to a file of this size, and to a folder that would cost more than either of the other limits.
LARGE_FILE = 16 << 20
MAX_COPIED_FILES, MAX_COPIED_BYTES = 20_000, 1 << 30
_FILE = "pool-survey.json"


class Survey(NamedTuple):
    """Paths are relative to the jobs folder."""

    sockets: list[str]  # Named pipes are listed with them.
    heavy_folders: list[str]  # Too costly to copy for each job.
    bound: list[str]  # The inode numbers of the machine's sockets that had been bound before the walk.


def read(settings: WorkerSettings) -> Survey | None:
    try:
        return Survey(*json.loads(Path(settings.jobs, _FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def exists(settings: WorkerSettings) -> bool:
    return os.access(f"{settings.jobs}/{_FILE}", os.F_OK)


def made_at(settings: WorkerSettings) -> int:
    """Returns a time that changes whenever the pool's setup has run again."""
    if not exists(settings):
        make(settings)
    return os.stat(f"{settings.jobs}/{_FILE}").st_mtime_ns


def discard(settings: WorkerSettings) -> None:
    Path(settings.jobs, _FILE).unlink(missing_ok=True)


def make(settings: WorkerSettings) -> Survey:
    """Walks the pool's folders, which may take long, and stores the result."""
    survey = Survey([], [], list(bound_sockets()))
    with settings.user.impersonate():
        for folder in POOL_FOLDERS:
            _walk(settings.jobs, folder, survey)
    draft = Path(settings.jobs, f"{_FILE}.{os.getpid()}")
    draft.write_text(json.dumps(survey))
    draft.replace(draft.with_name(_FILE))
    return survey


def bound_sockets() -> dict[str, str]:
    """Maps the inode number of each Unix socket that waits for clients to its path, as its server gave it to `bind`."""
    sockets = kernel_tables.unix_sockets()
    return {sock.inode: sock.name for sock in sockets if sock.is_waiting and not sock.name.startswith("@")}


def is_socket_or_pipe(mode: int) -> bool:
    return stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)


def _walk(jobs: str, top: str, survey: Survey) -> None:
    folders, files, sizes = [top], {top: 0}, {top: 0}
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(f"{jobs}/{folder}") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    found, path = entry.stat(follow_symlinks=False), f"{folder}/{entry.name}"
                    files[folder] += 1
                    if stat.S_ISDIR(found.st_mode):
                        folders.append(path)
                        files[path] = sizes[path] = 0
                    elif is_socket_or_pipe(found.st_mode):
                        survey.sockets.append(path)
                    elif found.st_size < LARGE_FILE:
                        sizes[folder] += found.st_size
    # Python environments are always copied, so that a job can install and remove packages.
    with_packages: set[str] = set()
    for folder in reversed(folders):
        parent = os.path.dirname(folder)
        if folder in with_packages or "/site-packages/" in f"{folder}/":
            with_packages.add(parent)
        elif files[folder] > MAX_COPIED_FILES or sizes[folder] > MAX_COPIED_BYTES:
            survey.heavy_folders.append(folder)
        elif parent:
            files[parent] += files[folder]
            sizes[parent] += sizes[folder]
