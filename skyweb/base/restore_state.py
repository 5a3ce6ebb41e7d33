"""Marker files in the home. They record an unfinished restore, a finished one, and whether a server has run since."""

import fcntl
import os
import secrets
from functools import cache
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection


def mark_begun(with_files: bool) -> None:
    """Records that a restore is about to change the database and, if `with_files`, the home's data folders."""
    _restoring_marker().write_text(_database_id())
    if with_files:
        _restoring_files_marker().touch()
    os.sync()


def mark_finished() -> None:
    _restoring_files_marker().unlink(missing_ok=True)
    _restoring_marker().unlink(missing_ok=True)


def mark_restored(worker_folder: str) -> None:
    """Records a restore that may have lost recent changes, and the worker folder of the home that was backed up."""
    _restored_marker().write_text(worker_folder)


def restored_at() -> float:
    """Returns the Unix time of the last restore, or 0. It tells agents that outputs saved before then may be lost."""
    return _restored_marker().stat().st_mtime if _restored_marker().exists() else 0


def local_worker_folder() -> Path:
    """Returns the worker folder of the agent that `skyweb up` starts."""
    return settings.HOME / "worker"


def previous_worker_folder() -> Path | None:
    """Returns the worker folder of the home that was backed up, which may be on another machine."""
    return Path(text) if _restored_marker().exists() and (text := _restored_marker().read_text()) else None


def database_is_unfinished() -> bool:
    return _restoring_marker().exists() and _restoring_marker().read_text() == _database_id()


def files_are_unfinished() -> bool:
    return _restoring_files_marker().exists()


def require_finished() -> None:
    """Raises if a restore is unfinished, since the server would reuse ids and delete another server's machines."""
    if database_is_unfinished() or files_are_unfinished():
        raise ImproperlyConfigured(
            f"A restore into {settings.HOME} has not finished. Run `skyweb manage restore` again."
        )


@cache
def mark_serving() -> None:
    """Clears the downtime id, and holds a shared lock until the process ends. Web servers and schedulers call this."""
    # A marker that is still here belongs to an abandoned restore into another database, which may be reused later.
    mark_finished()
    lock = os.open(_serving_lock(), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.ftruncate(lock, 0)
    os.fsync(lock)


def downtime_id() -> str:
    """Returns a random id that stays the same until a server starts on this home, or "" while one runs.

    If a restore finds the id that its backup recorded, nothing has happened since the backup.
    """
    with os.fdopen(os.open(_serving_lock(), os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return ""
        if not (token := file.read()):
            file.write(token := secrets.token_hex(16))
        return token


def _database_id() -> str:
    return " ".join(str(connection.settings_dict[part]) for part in ("HOST", "PORT", "NAME"))


def _restoring_marker() -> Path:
    return settings.HOME / "restoring"


def _restoring_files_marker() -> Path:
    return settings.HOME / "restoring-files"


def _restored_marker() -> Path:
    return settings.HOME / "restored"


def _serving_lock() -> Path:
    return settings.HOME / "serving.lock"
