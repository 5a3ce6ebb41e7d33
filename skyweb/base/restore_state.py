"""What the home records for a restore: that one is unfinished or done, and that no server has run since a backup."""

import fcntl
import os
import secrets
from functools import cache
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection


def mark_begun(with_files: bool) -> None:
    _unfinished().write_text(_database())
    if with_files:
        _files_placed().touch()
    os.sync()


def mark_finished() -> None:
    _files_placed().unlink(missing_ok=True)
    _unfinished().unlink(missing_ok=True)


def mark_restored(worker_folder: str) -> None:
    _restored().write_text(worker_folder)


def restored_at() -> float:
    """0 if it never was. It tells agents that saves which they have sent may be lost."""
    return _restored().stat().st_mtime if _restored().exists() else 0


def previous_worker_folder() -> Path | None:
    """In the home that was backed up, which may be on another machine."""
    return Path(text) if _restored().exists() and (text := _restored().read_text()) else None


def database_is_unfinished() -> bool:
    return _unfinished().exists() and _unfinished().read_text() == _database()


def files_are_unfinished() -> bool:
    return _files_placed().exists()


def require_finished() -> None:
    """Half a restore would give ids twice, and remove another server's machines."""
    if database_is_unfinished() or files_are_unfinished():
        raise ImproperlyConfigured(
            f"A restore into {settings.HOME} has not finished. Run `skyweb manage restore` again."
        )


@cache
def mark_serving() -> None:
    """For each web server and scheduler. It holds the lock for as long as it lives."""
    mark_finished()  # One into another database has been given up, and that database may now be put to other use.
    lock = os.open(_serving(), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.ftruncate(lock, 0)
    os.fsync(lock)


def downtime_id() -> str:
    """A random word that stays the same until a server starts on this home. Empty while one runs."""
    with os.fdopen(os.open(_serving(), os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return ""
        if not (word := file.read()):
            file.write(word := secrets.token_hex(16))
        return word


def _database() -> str:
    return " ".join(str(connection.settings_dict[part]) for part in ("HOST", "PORT", "NAME"))


def _unfinished() -> Path:
    return settings.HOME / "restoring"


def _files_placed() -> Path:
    return settings.HOME / "restoring-files"


def _restored() -> Path:
    return settings.HOME / "restored"


def _serving() -> Path:
    return settings.HOME / "serving.lock"
