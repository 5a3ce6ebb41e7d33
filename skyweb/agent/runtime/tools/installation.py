"""Copies `files` to where jobs see it, when the agent starts."""

import importlib.resources
import os
from pathlib import Path
from typing import Any

from skyweb.agent.system.settings import WorkerSettings

FOLDER = "tools"  # In `WorkerSettings.commands`. Homes and saved environments store this path, so it cannot change.


def install(settings: WorkerSettings) -> None:
    _copy(importlib.resources.files(__package__) / "files", Path(settings.commands, FOLDER))


def _copy(source: Any, target: Path) -> None:
    """`source` may be in the zipapp. A running script keeps its own file, since the new one is renamed into place."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for entry in source.iterdir():
            if entry.name != "__pycache__":
                _copy(entry, target / entry.name)
        return
    content = source.read_bytes()
    if not target.exists() or target.read_bytes() != content:
        draft = target.with_name(f".{target.name}.new")
        draft.write_bytes(content)
        draft.chmod(0o755 if content.startswith(b"#!") else 0o644)
        os.replace(draft, target)
