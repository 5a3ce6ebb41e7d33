"""The environments that one job's `setup` has, as noted by the steps and commands that see them appear."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.agent.runtime.environments.plan import VIRTUALENV, Plan

_PLACEHOLDERS = ["{0}", "{1}"]


@dataclass
class Environment:
    root: str  # This and `call` are as from `Journal.general`.
    # The folder and the command that made it appear. Empty for one that is there before `setup`.
    call: list[str] = field(default_factory=list)
    appeared_at: int = 0  # In nanoseconds, by the clock of its disk.
    is_whole: bool = False  # All its files are saved, and not only the packages that `setup` added.
    # Just after it appeared: if it is whole, the files at its top and in its `bin`, and otherwise its packages, as from
    # `packages.metadata_folders`.
    before: dict[str, bool] = field(default_factory=dict)
    is_restored: bool = False
    tree: str = ""  # Where its files are in the saved folder.
    removed: list[str] = field(default_factory=list)  # The metadata folders of the packages that `setup` removed.


class Journal:
    """`folder` is the one that `plan` describes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, os.path.realpath(os.environ["HOME"])
        self.plan = Plan(**json.loads((folder / "plan.json").read_bytes()))
        self.index = json.loads(Path(self.plan.saved, "index.json").read_bytes()) if self.plan.saved else {}
        self.saved = [Environment(**fields) for fields in self.index.get("environments", ())]
        self._path = folder / "journal"

    def note(self, environment: Environment) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(vars(environment)) + "\n")

    def read(self) -> list[Environment]:
        self._path.touch()
        return [Environment(**json.loads(line)) for line in self._path.read_text().splitlines()]

    def now(self) -> int:
        self._path.touch()
        return self._path.stat().st_ctime_ns

    def general(self, text: str) -> str:
        """Puts placeholders for the paths of the job's folder, which another job may know by other paths."""
        return _replaced(text, self.plan.job_folders, _PLACEHOLDERS)

    def actual(self, text: str) -> str:
        """Undoes `general`."""
        return _replaced(text, _PLACEHOLDERS, self.plan.job_folders)

    def root_of(self, environment: Environment) -> str:
        return self.actual(environment.root)

    def relocated(self, text: str) -> str:
        """Replaces the paths of the job that saved the environments with this one's."""
        return self.actual(_replaced(text, self.index["job_folders"], _PLACEHOLDERS))

    def shown(self, *environments: Environment) -> str:
        roots = (root.replace(self.home, "~", 1) for root in map(self.root_of, environments))
        return " and ".join("the default virtualenv" if root.endswith(VIRTUALENV) else root for root in roots)


def _replaced(text: str, olds: list[str], news: list[str]) -> str:
    for number, old in enumerate(olds):
        text = text.replace(f"{old}/", f"{news[number]}/")
    return text
