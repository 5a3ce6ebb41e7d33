"""Decides which files a folder's `.skyignore` or `.gitignore` files leave out."""

import os
from collections.abc import Iterable
from pathlib import Path

from skyweb.client.errors import ClientError
from skyweb.client.files import git
from skyweb.client.files.patterns import Line, Matcher, Rule, read_gitignore, read_skyignore
from skyweb.snapshots.manifest import parents

SKYIGNORE, GITIGNORE = ".skyignore", ".gitignore"


class Rules:
    """The rules of one ignore file, for the folder that it is in."""

    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        self.used: set[Line] = set()  # The rules that have decided about some name.
        self._matchers = {"": Matcher().with_rules(rules)}

    def cause(self, name: str, is_folder: bool) -> Line | None:
        """Returns the line that leaves out `name`, if any. Its folder is taken to be kept."""
        rule = self.match(name, is_folder)
        return None if not rule or rule.negates else rule

    def match(self, name: str, is_folder: bool) -> Line | None:
        """Returns the last line that matches `name`, which may start with `!`."""
        folder, _, base = name.rpartition("/")
        if rule := (self._matchers.get(folder) or self.matcher(folder)).match(base, is_folder):
            self.used.add(rule)
        return rule

    def matcher(self, folder: str) -> Matcher:
        if folder not in self._matchers:
            parent, _, base = folder.rpartition("/")
            self._matchers[folder] = self._enter(folder, self.matcher(parent).enter(base))
        return self._matchers[folder]

    def _enter(self, folder: str, inherited: Matcher) -> Matcher:
        return inherited


class GitRules(Rules):
    """Applies `.gitignore` files. In a checkout or submodule it asks git; elsewhere it reads the files itself."""

    def __init__(self, root: Path) -> None:
        super().__init__([])
        self.checkouts: list[str] = []  # The folders that git was asked about.
        self._root = root
        self._ignored_by_git: dict[str, Line] = {}
        self._in_checkout = Matcher()  # It marks the folders in which git decides.
        self._matchers[""] = self._enter("", Matcher())

    def cause(self, name: str, is_folder: bool) -> Line | None:
        folder = name.rpartition("/")[0]
        matcher = self._matchers.get(folder) or self.matcher(folder)
        return super().cause(name, is_folder) if matcher.steps else self._ignored_by_git.get(name)

    def _enter(self, folder: str, inherited: Matcher) -> Matcher:
        path, prefix = self._root / folder, folder and folder + "/"
        if "/.git/" in f"/{prefix}":
            return self._in_checkout
        if (not folder or (path / ".git").exists()) and (answer := git.ignored(path)) is not None:
            self._ignored_by_git.update({prefix + name: line for name, line in answer.items()})
            self.checkouts.append(folder)
            return self._in_checkout
        if folder and self._matchers[folder.rpartition("/")[0]] is self._in_checkout:
            return self._in_checkout
        if not (path / GITIGNORE).is_file():
            return inherited
        self.rules += (rules := read_gitignore(path / GITIGNORE))
        return inherited.with_rules(rules)


def rules_for(root: Path) -> Rules:
    if not os.path.lexists(file := root / SKYIGNORE):
        return GitRules(root)
    if not file.is_file():
        raise ClientError(f"{file} is not a file, or is a link to nothing. Mend or delete it.")
    return Rules(read_skyignore(file))


def keeps_any_tracked(root: Path, names: Iterable[str]) -> bool:
    """Whether any of these files, which git tracks, would be uploaded from `root`."""
    rules = Rules(read_skyignore(root / SKYIGNORE) if (root / SKYIGNORE).is_file() else [])
    return any(
        not (rules.cause(name, (root / name).is_dir()) or any(rules.cause(one, True) for one in parents(name)))
        for name in names
    )
