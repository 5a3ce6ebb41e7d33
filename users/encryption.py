"""Encrypts secret values for the database. The key is a file in $SKYWEB_HOME, so a database dump reveals no secret.

The file has one key on each line. The first key encrypts, and all are tried to decrypt. The file is read on every use,
so a running server picks up a rotation. Start the name of an encrypted column with `sealed_`, or `rotate_key` will miss
it.
"""

import json
from collections.abc import Iterator
from typing import Any

from cryptography.fernet import Fernet, MultiFernet
from django.apps import apps
from django.conf import settings
from django.db.models import QuerySet

from skyweb.base.config.environment import key_file
from skyweb.base.db.json_dedup import pack, unpack


def seal(value: Any) -> str:
    """Encrypts any JSON value."""
    return cipher().encrypt(json.dumps(pack(value)).encode()).decode()


def unseal(sealed: str) -> Any:
    """Decrypts a sealed value. Raises cryptography.fernet.InvalidToken if no key in the file decrypts it."""
    return unpack(json.loads(cipher().decrypt(sealed)))


def new_key() -> str:
    return Fernet.generate_key().decode()


def current_keys() -> list[str]:
    """Returns the keys, newest first. Creates the key file if it is missing."""
    return key_file(settings.ENCRYPTION_KEY_FILE, new_key).split()


def cipher() -> MultiFernet:
    return MultiFernet([Fernet(key) for key in current_keys()])


def sealed_columns() -> Iterator[tuple[QuerySet[Any], str]]:
    """Yields (the rows that have a value, the column's name) for every `sealed_` column of every app."""
    for model in apps.get_models():
        for field in model._meta.concrete_fields:
            if field.name.startswith("sealed_"):
                yield model._base_manager.filter(**{f"{field.name}__gt": ""}).order_by("pk"), field.name
