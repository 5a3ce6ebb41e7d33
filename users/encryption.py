"""Secret values at rest. The key is a file in the home, so a copy of the database alone reveals nothing.

The file has one key a line. The first encrypts and any decrypts. It is read for each use, so a running server
follows a rotation. Name a column `sealed_...`, and `rotate_key` finds it.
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
    return cipher().encrypt(json.dumps(pack(value)).encode()).decode()


def unseal(sealed: str) -> Any:
    """Raises cryptography.fernet.InvalidToken when no key in the file fits."""
    return unpack(json.loads(cipher().decrypt(sealed)))


def new_key() -> str:
    return Fernet.generate_key().decode()


def current_keys() -> list[str]:
    return key_file(settings.ENCRYPTION_KEY_FILE, new_key).split()


def cipher() -> MultiFernet:
    return MultiFernet([Fernet(key) for key in current_keys()])


def sealed_columns() -> Iterator[tuple[QuerySet[Any], str]]:
    for model in apps.get_models():
        for field in model._meta.concrete_fields:
            if field.name.startswith("sealed_"):
                yield model._base_manager.filter(**{f"{field.name}__gt": ""}).order_by("pk"), field.name
