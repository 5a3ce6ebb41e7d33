"""Lets this machine's worker continue after a restore into a new home, while its jobs still run in the old home."""

from contextlib import suppress
from pathlib import Path

from pools.providers.host import list_agents
from skyweb.base import restore_state

URL_FILE = "server-url"


def record_url(url: str) -> None:
    """Records the server's URL in the worker folder, for `link_previous_folder` to compare after a restore."""
    with suppress(OSError):  # There may be no worker.
        (restore_state.local_worker_folder() / URL_FILE).write_text(url)


def link_previous_folder(url: str) -> None:
    """Links the old home's worker folder into this home, if this server has taken over the old server's URL.

    A restored copy at another URL must not take the worker from the old server.
    """
    folder, previous = restore_state.local_worker_folder(), restore_state.previous_worker_folder()
    if not previous:
        return
    if folder.is_symlink() and folder.readlink() == previous and not previous.exists():
        folder.unlink()
    with suppress(OSError):
        if not folder.exists() and (previous / URL_FILE).read_text() == url and not _has_agent(previous):
            folder.symlink_to(previous)  # Running jobs use the folder's path, so it cannot be moved.
            print(f"This machine's worker continues in {previous}. Keep that folder.", flush=True)


def _has_agent(folder: Path) -> bool:
    return list_agents(folder.parent, folder.name)[folder.name][0]
