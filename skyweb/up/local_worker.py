"""Keeps this machine's worker through a restore into a new home. Its jobs are still running in the old home."""

from contextlib import suppress
from pathlib import Path

from django.conf import settings

from pools.providers.host import list_agents
from skyweb.base import restore_state

URL_FILE = "server-url"


def note_url(url: str) -> None:
    with suppress(OSError):  # There may be no worker.
        (_folder() / URL_FILE).write_text(url)


def link_earlier_folder(url: str) -> None:
    """Only for a server that has taken the old one's URL. A copy beside it must leave its worker alone."""
    folder, earlier = _folder(), restore_state.previous_worker_folder()
    if not earlier:
        return
    if folder.is_symlink() and folder.readlink() == earlier and not earlier.exists():
        folder.unlink()
    with suppress(OSError):
        if not folder.exists() and (earlier / URL_FILE).read_text() == url and not _has_agent(earlier):
            folder.symlink_to(earlier)  # Running jobs hold its path, so it cannot be moved.
            print(f"This machine's worker goes on in {earlier}. Keep that folder.", flush=True)


def _has_agent(folder: Path) -> bool:
    return list_agents(folder.parent, folder.name)[folder.name][0]


def _folder() -> Path:
    return settings.HOME / "worker"
