"""Keeps what the last upload of each path read, in the client's home, so that the next one reads only what changed.

An index only saves time. One that is missing, damaged or cannot be written is ignored.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from skyweb.client.login import home
from skyweb.snapshots.builder import Index

MAX_INDEXES = 100


def path_for(account: str, root: Path) -> Path:
    return home() / "upload-indexes" / hashlib.sha256(os.fsencode(f"{account} {root}")).hexdigest()[:32]


def load(path: Path) -> Index:
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return Index(**json.loads(stored[32:]))
    return Index()


def save(path: Path, index: Index) -> None:
    """Replaces the file in one step, since two launches may run at once, and deletes the least recently used ones."""
    text, draft = json.dumps(vars(index)).encode(), path.with_suffix(f".{os.urandom(4).hex()}")
    with contextlib.suppress(OSError):
        for folder in (home(), path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.touch(0o600)
            draft.write_bytes(hashlib.sha256(text).digest() + text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for old in sorted(path.parent.iterdir(), key=lambda one: one.stat().st_mtime_ns)[:-MAX_INDEXES]:
            old.unlink()
