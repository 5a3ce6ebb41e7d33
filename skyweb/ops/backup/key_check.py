"""Checks that the home's encryption key decrypts every encrypted value in the database."""

from collections import Counter
from contextlib import suppress

from cryptography.fernet import InvalidToken
from django.conf import settings

from skyweb.base.wording import listed
from users import encryption


def find_problem() -> str:
    """Returns a message that says what cannot be decrypted and how to fix it, or "". It never creates a key."""
    path, lost = settings.ENCRYPTION_KEY_FILE, Counter[str]()
    try:
        cipher = encryption.cipher() if path.exists() else None
    except ValueError:
        return f"{path} is damaged: each line must be a key. Put back a copy of it."
    for rows, column in encryption.sealed_columns():
        for sealed in rows.values_list(column, flat=True).iterator():
            with suppress(InvalidToken):
                if cipher and cipher.decrypt(sealed):
                    continue
            lost[str(rows.model._meta.verbose_name_plural)] += 1
    if not lost:
        return ""
    return (
        f"No key in {path} decrypts the secret values of {listed(f'{kind} ({n})' for kind, n in lost.items())},"
        " so whatever needs them fails. Add the lines of the old server's encryption.key to that file, or enter the"
        " values again."
    )
