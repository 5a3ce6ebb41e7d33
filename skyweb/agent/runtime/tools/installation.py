"""Copies `files` to where jobs see it, when the agent starts."""

import importlib.resources
from pathlib import Path
from typing import Any

from skyweb.agent.runtime import job_commands
from skyweb.agent.system.settings import WorkerSettings

FOLDER = "tools"  # In `WorkerSettings.commands`. Homes and saved environments store this path, so it cannot change.


def install(settings: WorkerSettings) -> None:
    _copy(importlib.resources.files(__package__) / "files", Path(settings.commands, FOLDER))


def _copy(source: Any, target: Path) -> None:
    """`source` may be in the zipapp."""
    if not source.is_dir():
        job_commands.install(target, source.read_bytes())
    elif source.name != "__pycache__":
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
