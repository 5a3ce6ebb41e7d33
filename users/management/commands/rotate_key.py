"""Rotates the encryption key.

The new key is on disk before anything is encrypted with it, and old keys are deleted only on request. So the key file
can decrypt every value at every moment, even after a crash, or while a running server is writing.
"""

import fcntl
import os
import tempfile
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.db.models import QuerySet

from skyweb.base.database import writing
from skyweb.base.wording import count
from users.encryption import current_keys, new_key, sealed_columns
from users.models import OPERATOR, AuditEntry

BATCH = 100  # Rows re-encrypted in each transaction. Few, because each transaction blocks the server's writes.


class Command(BaseCommand):
    help = "Makes a new encryption key, and encrypts every stored secret with it. Safe while the server runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--forget-old",
            action="store_true",
            help="Finish the last rotation and delete the old keys, without making a new one. Older backups need them.",
        )

    def handle(self, *args: Any, forget_old: bool, **options: Any) -> None:
        path = settings.ENCRYPTION_KEY_FILE
        with path.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CommandError("Another rotate_key is running.") from None
            keys = _checked_keys(path)
            if not forget_old:
                keys = [new_key(), *keys]
                _save_keys(path, keys, "key.rotate")
            outcomes = Counter(outcome for rows, column in sealed_columns() for outcome in _reseal(rows, column, keys))
            self.stdout.write(f"Encrypted {count(outcomes['resealed'], 'value')} with the new key.")
            if outcomes["unreadable"]:
                raise CommandError(
                    f"No key in {path} fits {count(outcomes['unreadable'], 'value')}, left unchanged."
                    " Add the key from a backup as the file's last line, and run this again."
                )
            if forget_old:
                _save_keys(path, keys[:1], "key.forget")
                self.stdout.write(f"Dropped {count(len(keys) - 1, 'old key')}.")
            else:
                self.stdout.write(f"Back up {path}. It keeps the old keys until you run `rotate_key --forget-old`.")


def _checked_keys(path: Path) -> list[str]:
    try:
        if not path.exists() and any(rows.exists() for rows, _ in sealed_columns()):
            raise CommandError(f"{path} is missing. Restore it from a backup, or set SKYWEB_HOME to the server's.")
        keys = current_keys()
        MultiFernet([Fernet(key) for key in keys])
    except ValueError:
        raise CommandError(f"{path} is damaged. Restore it from a backup.") from None
    return keys


def _save_keys(path: Path, keys: list[str], action: str) -> None:
    """Replaces the key file atomically and durably, and records `action` in the audit log."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=path.name, delete=False) as draft:
        # Keep the file's owner. Root may be running this, and the server's own user must still be able to read it.
        os.fchown(draft.fileno(), path.stat().st_uid, -1)
        draft.write("".join(f"{key}\n" for key in keys))
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
    with writing(wake=None):
        AuditEntry.objects.create(actor=OPERATOR, action=action)


def _reseal(rows: QuerySet[Any], column: str, keys: list[str]) -> Iterator[str]:
    """Re-encrypts a column with the newest key. Yields "resealed" or "unreadable" for each value that needed it."""
    newest, all_keys = Fernet(keys[0]), MultiFernet([Fernet(key) for key in keys])
    remaining = rows
    while batch := list(remaining.values_list("pk", column)[:BATCH]):
        remaining, changes = rows.filter(pk__gt=batch[-1][0]), []
        for pk, sealed in batch:
            with suppress(InvalidToken):
                newest.decrypt(sealed)
                continue
            try:
                changes.append((pk, sealed, all_keys.rotate(sealed).decode()))
            except InvalidToken:
                yield "unreadable"
        with writing(wake=None):
            # Update only values that are unchanged since they were read, so that a concurrent write is not undone.
            done = sum(rows.filter(pk=pk, **{column: old}).update(**{column: new}) for pk, old, new in changes)
        yield from ["resealed"] * done
