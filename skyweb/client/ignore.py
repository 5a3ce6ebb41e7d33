"""Chooses which files of a folder to upload, by `.skyignore` or `.gitignore`, and records why others are left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from skyweb.client import git
from skyweb.client.errors import ClientError
from skyweb.client.login import home
from skyweb.snapshots.tree import File, scan
from skyweb.spec.text import decode_text
from skyweb.spec.values import SpecError

MAX_IGNORE_FILE_BYTES = 1024 * 1024


@dataclass
class Selection:
    entries: list[File] = field(default_factory=list)  # In no order. A single file is named `.`.
    # Maps each cause, such as an ignore file's path, to the names that it excluded. A folder's name ends in `/`.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def select(source: Path, secret_files: Iterable[Path] = ()) -> Selection:
    root, own_state = source.resolve(), home().resolve()
    if root == own_state:
        raise ClientError(f"{source} is SKYWEB_HOME, which holds your token and is never uploaded.")
    if not root.is_dir():
        return Selection([File.of(".", root.stat())])
    selection = Selection()
    skyignore = root / ".skyignore"
    rules = _SkyignoreRules(skyignore, selection.warnings) if skyignore.is_file() else _GitignoreRules(root)
    private = {file.resolve(): "secrets in plain text" for file in secret_files} | {own_state: "SKYWEB_HOME"}
    causes = {str(path.relative_to(root)): cause for path, cause in private.items() if path.is_relative_to(root)}

    def keep(name: str, is_folder: bool) -> bool:
        cause = causes.get(name) or rules.cause(name, is_folder)
        if cause:
            selection.left_out.setdefault(cause.removeprefix(f"{root}/"), []).append(name + "/" * is_folder)
        return not cause

    selection.entries = list(scan(root, keep))
    return selection


class _SkyignoreRules:
    """`.skyignore` holds shell globs. Unlike in `.gitignore`, `!` negates nothing and `*` skips dotfiles."""

    def __init__(self, file: Path, warnings: list[str]) -> None:
        self._file = str(file)
        self._patterns: list[tuple[re.Pattern[str], bool]] = []
        for number, line in enumerate(map(str.strip, _lines(file)), 1):
            if line.startswith("!"):
                warnings.append(f"{file}:{number}: `!` negates nothing in .skyignore. Narrow the other patterns.")
            if line and not line.startswith("#"):
                try:
                    self._patterns.append((_compile_glob(line), line.endswith("/")))
                except re.error as error:
                    raise ClientError(f"{file}:{number}: {line!r} is not a valid pattern: {error.msg}.") from None

    def cause(self, name: str, is_folder: bool) -> str | None:
        path = f"/{_as_unicode(name)}/"
        matches = any(pattern.search(path) for pattern, folders_only in self._patterns if is_folder or not folders_only)
        return self._file if matches else None


class _GitignoreRules:
    """Applies `.gitignore` rules. In a checkout or submodule it asks git; elsewhere it parses the files itself."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._ignored_by_git: dict[str, str] = {}
        # Maps each folder to the `.gitignore` files that apply in it, nearest first, as (their folder, their rules).
        # The value is None for a folder in a checkout, where git is asked instead.
        self._specs: dict[str, list[tuple[str, GitIgnoreSpec]] | None] = {}
        self._enter("", [])

    def cause(self, name: str, is_folder: bool) -> str | None:
        specs = self._specs[name[: name.rfind("/") + 1]]
        cause = self._ignored_by_git.get(name)
        for prefix, spec in specs or []:
            is_ignored = spec.check_file(_as_unicode(name.removeprefix(prefix)) + "/" * is_folder).include
            if is_ignored is not None:
                cause = str(self._root / prefix / ".gitignore") if is_ignored else None
                break
        if is_folder and not cause:
            self._enter(name + "/", specs)
        return cause

    def _enter(self, prefix: str, specs: list[tuple[str, GitIgnoreSpec]] | None) -> None:
        folder = self._root / prefix
        if (not prefix or (folder / ".git").exists()) and (answer := git.ignored(folder)) is not None:
            self._ignored_by_git.update({prefix + name: cause for name, cause in answer.items()})
            specs = None
        elif specs is not None and (folder / ".gitignore").is_file():
            specs = [(prefix, _gitignore(folder / ".gitignore")), *specs]
        self._specs[prefix] = specs


def _gitignore(file: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(_lines(file))
    except (ValueError, re.error) as error:
        raise ClientError(f"{file} has a line that is not a valid pattern: {error}.") from None


def _lines(file: Path) -> list[str]:
    if file.stat().st_size > MAX_IGNORE_FILE_BYTES:
        raise ClientError(f"{file} is larger than the limit of {MAX_IGNORE_FILE_BYTES:,} bytes.")
    try:
        return decode_text(file.read_bytes(), str(file)).split("\n")
    except SpecError as error:
        raise ClientError(str(error)) from None


def _as_unicode(name: str) -> str:
    """Decodes a file's name as UTF-8. In the ASCII locale, Python escapes non-ASCII bytes, so no pattern matches."""
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _compile_glob(line: str) -> re.Pattern[str]:
    """Translates one `.skyignore` line into a regex, to search for in a relative path with a `/` at each end."""
    pieces = ["^/" if line.startswith("/") else "/"]
    for part in line.split("/"):
        if part == "**":
            pieces.append("(?:[^/]+/)*")
        elif part not in ("", "."):
            skips_dot = "" if part.startswith(".") else r"(?!\.)"
            pieces.append(skips_dot + re.sub(r"\*+|\[!?\]?[^\]]*\]|.", _translate_wildcard, part) + "/")
    return re.compile("".join(pieces) + r"\Z")


def _translate_wildcard(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("*"):
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if len(token) <= 2:
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token[1] == "!" else f"[{members}]"
