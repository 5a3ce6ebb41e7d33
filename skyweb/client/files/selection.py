"""Chooses the files of one upload, and says what is left out and what will not work in the job."""

import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.client.errors import ClientError
from skyweb.client.files import git_folders, ignore, ignore_warnings, links
from skyweb.client.files.ignore_warnings import summarize
from skyweb.client.files.patterns import Line
from skyweb.client.login import home
from skyweb.snapshots import tree
from skyweb.snapshots.tree import File

_MAX_WARNINGS = 20


@dataclass
class Selection:
    root: Path
    files: list[File] = field(default_factory=list)
    # Maps each cause, such as an ignore file's path, to the names that it excluded. A folder's name ends in `/`.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    elsewhere: git_folders.Sources = field(default_factory=dict)  # The files that are not at their name below `root`.

    def notices(self, written: str) -> Iterator[str]:
        """Yields the lines to show at launch."""
        lines = [f"Warning: {warning}" for warning in self.warnings[:_MAX_WARNINGS]]
        lines += [f"Warning: {written} has {len(self.warnings):,} such problems in all."] * (
            len(self.warnings) > len(lines)
        )
        lines += [
            f"Left out of {written} because of {cause}: {summarize(names)}" for cause, names in self.left_out.items()
        ]
        for line in lines:  # A file's name may hold control characters, or bytes that are not text.
            yield "".join(one if one.isprintable() else ascii(one)[1:-1] for one in line)

    def read_elsewhere(self, file: File, offset: int, length: int) -> bytes:
        """Reads from a file in `elsewhere`. Raises `tree.Changed`."""
        if isinstance(source := self.elsewhere[file.name], bytes):
            return source[offset : offset + length]
        descriptor = tree.open_file(source.parent, source.name, file)
        try:
            return tree.read_listed(descriptor, file, offset, length)
        finally:
            os.close(descriptor)


def select(source: Path, secret_files: Iterable[Path] = ()) -> Selection:
    root = source.resolve()
    if root == home().resolve():
        raise ClientError(f"{source} is SKYWEB_HOME, which holds your token and is never uploaded.")
    if not root.is_dir():
        return Selection(root, [File.of(".", root.stat())])
    selection, private = Selection(root), _private(root, secret_files)
    ignored: dict[str, Line] = {}
    kept: list[str] = []

    def keep(name: str, is_folder: bool) -> bool:
        if name in private:
            selection.left_out.setdefault(private[name], []).append(name + "/" * is_folder)
        elif line := rules.cause(name, is_folder):
            ignored[name + "/" * is_folder] = line
        else:
            kept.append(name)
            return True
        return False

    with ThreadPoolExecutor(1) as meanwhile:
        rules = ignore.rules_for(root)
        asks_git = isinstance(rules, ignore.GitRules) and "" in rules.checkouts
        about_tracked = meanwhile.submit(ignore_warnings.about_tracked_files, root) if asks_git else None
        files = selection.files = list(tree.scan(root, keep))
    by_file: dict[Path, list[str]] = {}
    for name, line in ignored.items():
        by_file.setdefault(line.file, []).append(name)
    selection.left_out |= {str(file).removeprefix(f"{root}/"): names for file, names in by_file.items()}
    if len(kept) > len(files) and (special := _special_files(root, kept, files)):
        selection.left_out["their type (socket, pipe or device)"] = special

    warnings = selection.warnings
    warnings += ignore_warnings.find(root, rules, files, ignored)
    warnings += about_tracked.result() if about_tracked else ()
    warnings += git_folders.mend(root, files, selection.elsewhere)
    warnings += [f"{root}: {text.format(summarize(names))}" for text, names in links.mend(root, files).items()]
    return selection


def has_other_files(root: Path, known: set[str]) -> bool:
    """Whether an upload of `root` has a file that is neither in `known` nor git's own."""
    rules, private = ignore.rules_for(root), _private(root, ())

    def keep(name: str, is_folder: bool) -> bool:
        is_known = (name in known and not is_folder) or name in private or name.rpartition("/")[2] == ".git"
        return not (is_known or rules.cause(name, is_folder))

    return any(not stat.S_ISDIR(file.mode) for file in tree.scan(root, keep))


def _private(root: Path, secret_files: Iterable[Path]) -> dict[str, str]:
    """Maps the names that are left out whatever the ignore files say to the reason."""
    causes = {file.resolve(): "secrets in plain text" for file in secret_files} | {home().resolve(): "SKYWEB_HOME"}
    return {str(path.relative_to(root)): cause for path, cause in causes.items() if path.is_relative_to(root)}


def _special_files(root: Path, kept: list[str], files: list[File]) -> list[str]:
    skipped = set(kept).difference(file.name for file in files)
    return [name for name in skipped if "/.git/" not in f"/{name}" and os.path.lexists(root / name)]
