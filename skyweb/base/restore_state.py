"""Marker files in the home that record whether a restore is unfinished or done, and whether a server has run since."""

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
    """Records that a restore may have lost recent changes. `worker_folder` is the backed-up server's local one."""
    _restored_marker().write_text(worker_folder)


def local_worker_folder() -> Path:
    """Returns the worker folder of the agent that `skyweb up` starts."""
    return settings.HOME / "worker"


def previous_worker_folder() -> Path | None:
    """Returns the backed-up server's `local_worker_folder`, which may be on another machine. None if not restored."""
    return Path(text) if _restored_marker().exists() and (text := _restored_marker().read_text()) else None


def database_is_unfinished() -> bool:
    return _restoring_marker().exists() and _restoring_marker().read_text() == _database_id()


def files_are_unfinished() -> bool:
    return _restoring_files_marker().exists()


def require_finished() -> None:
    """Raises if a restore is unfinished. A server that ran now could reuse ids and delete another server's machines."""
    if database_is_unfinished() or files_are_unfinished():
        raise ImproperlyConfigured(
            f"A restore into {settings.HOME} has not finished. Run `skyweb manage restore` again."
        )


@cache
def mark_serving() -> None:
    """Records that a server has started on this home, by clearing `downtime_id` and locking its file until exit.

    Web processes and schedulers call this, and so does a restore as its last step.
    """
    # Any "restoring" marker that is left is from an abandoned restore into another database. Delete it, or it would
    # apply to that database if the server is pointed at it later.
    mark_finished()
    lock = os.open(_serving_lock(), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.ftruncate(lock, 0)
    os.fsync(lock)


def downtime_id() -> str:
    """Returns a random id for the current period in which no server runs on this home, or "" if one is running.

    A backup records this id. If the id is the same at the restore, no server has run since the backup.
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
