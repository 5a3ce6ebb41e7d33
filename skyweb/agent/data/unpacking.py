"""Unpacks an upload into a job's home, or into a folder that jobs share."""

import contextlib
import fcntl
import os
from pathlib import Path

from skyweb.agent.data import workdirs
from skyweb.agent.runtime.home import WORKDIR, Home
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system.upload_cache import CachedUpload
from skyweb.protocol import Mount


def unpack(home: Home, mount: Mount) -> list[Bind]:
    """Unpacks a cached upload at its destination, as the job user. Returns the mount that a large workdir may need."""
    destination = home.locate(mount.destination)
    homes = map(Path, (home.private_home, home.job_home))
    within = next((path for path in homes if destination.is_relative_to(path)), destination.parent)
    cache = Path(home.settings.folder, "uploads")
    # The pool's setup may have built something from its own copy of the files. If the job's kept their times,
    # `make` would take that for up to date.
    is_over_pools = _pool_has_files_at(home, mount.destination)
    is_own_workdir = destination == Path(home.private_home, WORKDIR) and not is_over_pools
    with CachedUpload(cache, mount.digest) as upload:
        if is_own_workdir and (binds := workdirs.place(home, upload, mount.digest)) is not None:
            return binds
        with home.settings.user.impersonate():
            if within == Path(home.private_home):
                upload.unpack(destination, within, home.settings.jobs, dated_now=is_over_pools)
            elif home.assignment.prepares_home:  # No job runs meanwhile, but an earlier setup may have.
                upload.unpack(destination, within, home.settings.jobs, dated_now=destination.exists())
            else:
                _unpack_shared(home, mount, upload, destination, within)
    return []


def _pool_has_files_at(home: Home, destination: str) -> bool:
    if "home" not in home.layers or not destination.startswith("~/"):
        return False
    path = Path(home.settings.jobs, "home", destination[2:])
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        return any(entries)
    return path.exists()


def _unpack_shared(home: Home, mount: Mount, upload: CachedUpload, destination: Path, within: Path) -> None:
    """Unpacks an upload into a folder that jobs share, such as the real home, under a lock.

    `.skyweb-mounts` records the digest last unpacked at each destination, so that unchanged files are not rewritten
    while a job is using them.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW  # A pool's setup can put a link there.
    with open(os.open(f"{home.settings.jobs}/home/.skyweb-mounts", flags, 0o666), "a+", encoding="utf-8") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        journal.seek(0)
        lines = [line for line in journal.read().splitlines() if line.endswith(f" {destination}")]
        if lines[-1:] != [f"{mount.digest} {destination}"] or not destination.exists():
            print(f"unfinished {destination}", file=journal, flush=True)
            # An earlier job may have built something here after the user's last edit. If the new files kept their
            # times, `make` would take that for up to date.
            upload.unpack(destination, within, home.settings.jobs, dated_now=destination.exists())
            print(f"{mount.digest} {destination}", file=journal)
