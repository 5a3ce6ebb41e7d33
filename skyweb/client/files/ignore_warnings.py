"""Finds the lines of ignore files that do other than they seem to, for the files that are there."""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from skyweb.client.errors import ClientError
from skyweb.client.files import git
from skyweb.client.files.ignore import GITIGNORE, SKYIGNORE, GitRules, Rules
from skyweb.client.files.patterns import Line, Matcher, read_gitignore, read_skyignore
from skyweb.snapshots.manifest import MAX_DEPTH
from skyweb.snapshots.tree import File

_NAMES_SHOWN = 8
_MAX_SEARCHED = 10_000  # How many names in left-out folders are searched for one that a `!` line asks for.
_GIT_FILE = re.compile(r"(^|/)\.git/(objects/|refs/|(HEAD|config|index|packed-refs)$)")
# Tools leave these in most projects. They are small and hold no secrets, so uploading them is not worth a warning.
_HARMLESS = re.compile(r"(^|/)(__pycache__|\.DS_Store|\.(pytest|ruff)_cache)$|\.(pyc|egg-info)$")
# Text that is taken literally, although its author meant something by it. It is searched for in a line without its `!`.
_MISTAKES = [
    (r"(?<!\\)\s#", "a comment must be on its own line"),
    (r"^(\.\.|~)/|^\$\{?\w+\}?/|^[A-Za-z]:[\\/]", "a pattern starts from the file's own folder"),
    (r"\\[\w.]|\\$", "separate folders with `/`"),
    (r"""^(["']).*\1/?$""", "quotes are part of the name"),
    (r"\{.*,.*\}|[,;] ?\*|[\w/] \*\.|[,;]$", "write one pattern on each line"),
    (r"^- ", "write the pattern alone on its line"),
]
_SKY_MISTAKES = [
    (r"\\[*?\[]", "separate folders with `/`, and put a literal wildcard in brackets"),
    (r"\[\^|\[:\w+:\]", "write ranges as `[a-z]` or `[!a-z]`"),
    (r"^\s", "remove the space after `!`"),
]
_GIT_MISTAKES = [(r"^\./", "write `/` for `./`"), (r"^\s|(?<!\\)\s$", "remove the space at its start or end")]


def find(root: Path, rules: Rules, files: list[File], left_out: Mapping[str, Line]) -> Iterator[str]:
    """Yields the warnings. `left_out` maps names to their lines, and a folder's name ends in `/`."""
    hidden = [file for file in files if "/." in (path := "/" + file.name) and "/.git/" not in path + "/"]
    for file in hidden:
        if file.name != SKYIGNORE and re.search(r"(^|/)\.sky_?ignore(\.txt)?$", file.name, re.IGNORECASE):
            yield from _about_unread_skyignore(root, file.name, files)
    if isinstance(rules, GitRules):
        yield from _about_gitignore(root, rules, hidden, left_out)
    else:
        yield from _about_skyignore(root, rules, hidden, left_out)
        yield from _about_unread_gitignore(root, rules, files, hidden)


def about_tracked_files(root: Path) -> list[str]:
    """Warns of files that are uploaded although `.gitignore` lists them."""
    return [
        f"{line} does not leave out {names}, which git tracks. Run `git rm --cached`, or keep them with a `!` line."
        for line, names in _by_line((line, name) for name, line in git.tracked_but_ignored(root).items())
    ]


def summarize(names: Iterable[str]) -> str:
    """Lists the first few paths. Top-level ones and folders come first, as a job is likeliest to need them."""
    names = sorted(names, key=lambda name: (name.rstrip("/").count("/"), not name.endswith("/"), name))
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _about_skyignore(root: Path, rules: Rules, hidden: list[File], left_out: Mapping[str, Line]) -> Iterator[str]:
    yield from _mistakes(root, [rule for rule in rules.rules if rule not in rules.used], _SKY_MISTAKES)
    blocked = _blocked_negations(root, rules, left_out)
    yield from blocked.values()
    if folders := summarize(name for name in left_out if name.endswith("/")):
        for rule in rules.rules:
            if rule.negates and rule not in rules.used and rule not in blocked and "/" not in rule.text.rstrip("/"):
                yield f"{rule} brings nothing back. `!` does not reach into what is left out: {folders}."
    # These lines would be anchored in git.
    paths = [
        rule.text.rstrip("/") for rule in rules.rules if re.match(r"[^/]+/[^/]", rule.text) and "**" not in rule.text
    ]
    depths = {path: path.removeprefix("./").count("/") for path in paths}
    deeper = [
        (line, name)
        for name, line in left_out.items()
        if depths.get(line.text.rstrip("/"), MAX_DEPTH) < name.rstrip("/").count("/")
    ]
    for line, names in _by_line(deeper):
        yield f"{line} also leaves out {names}. Start it with `/` for the top folder only, or with `**/` for any."
    in_git = [(line, name) for name, line in left_out.items() if ".git" not in line.text and _GIT_FILE.search(name)]
    for line, names in _by_line(in_git):
        yield f"{line} also leaves out {names}, which git needs. Start it with `/`, or list `.git` too."
    loose = Rules(read_skyignore(root / SKYIGNORE, stars_match_dots=True))
    missed = (file for file in hidden if not file.name.rpartition("/")[2].startswith((".git", SKYIGNORE)))
    for line, names in _by_line(_first_matches(loose, missed, rules)):
        yield f"{line} does not leave out {names}: a wildcard skips a leading dot. List it, with `!` to keep it."


def _about_unread_skyignore(root: Path, name: str, files: list[File]) -> Iterator[str]:
    """Warns only if the file lists something that is uploaded, as it may be there for a launch of its own folder."""
    prefix = name[: name.rfind("/") + 1]
    below = (file._replace(name=file.name[len(prefix) :]) for file in files if file.name.startswith(prefix))
    with contextlib.suppress(ClientError, OSError):  # A file that is not read cannot stop the launch.
        matches = _first_matches(Rules(read_skyignore(root / name)), below, Rules([]))
        if names := summarize(prefix + one for _, one in matches):
            yield f"{root / name} does not leave out {names}. Only {root / SKYIGNORE} is read, so put its lines there."


def _about_unread_gitignore(root: Path, rules: Rules, files: list[File], hidden: list[File]) -> Iterator[str]:
    has_file = any(file.name.rpartition("/")[2] == GITIGNORE for file in hidden)
    with contextlib.suppress(ClientError):  # A file that is not read cannot stop the launch.
        git_rules = GitRules(root)
        if has_file or git_rules.checkouts:
            by_file = defaultdict(list)
            for line, name in _first_matches(git_rules, files, rules):
                by_file[line.file].append((line.number, name))
            for file, found in by_file.items():
                yield (
                    f"{file}:{min(found)[0]}: {summarize(name for _, name in found)} would be left out, but "
                    f"{root / SKYIGNORE} replaces this file. List them there, with `!` if the job needs them."
                )


def _about_gitignore(root: Path, rules: GitRules, hidden: list[File], left_out: Mapping[str, Line]) -> Iterator[str]:
    used = {(line.file, line.number) for line in (*left_out.values(), *rules.used)}
    others = tuple(f"{folder}/" for folder in rules.checkouts if folder and "" in rules.checkouts)
    # A submodule's file is usually not the user's to mend.
    mine = (file.name for file in hidden if not file.name.startswith(others))
    for name in sorted(name for name in mine if name.rpartition("/")[2] == GITIGNORE):
        path, prefix = root / name, name.removesuffix(GITIGNORE)
        with contextlib.suppress(ClientError, OSError):  # git accepts any bytes.
            if all(rule.file != path for rule in rules.rules) and _is_misread_by_git(path):
                yield f"{path}:1: git cannot read this. Make it a plain file in UTF-8, with LF or CRLF line ends."
                continue
            own = Rules(read_gitignore(path))
            yield from _mistakes(root, [rule for rule in own.rules if (path, rule.number) not in used], _GIT_MISTAKES)
            if any(rule.negates for rule in own.rules):
                below = {one.removeprefix(prefix): line for one, line in left_out.items() if one.startswith(prefix)}
                yield from _blocked_negations(path.parent, own, below).values()


def _is_misread_by_git(file: Path) -> bool:
    # A CR in a file with LF line ends is part of a name, as in the `Icon` line that is common for macOS.
    data = file.read_bytes()
    return file.is_symlink() or b"\0" in data or (b"\r" in data.strip() and b"\n" not in data.strip())


def _mistakes(root: Path, unused: Iterable[Line], mistakes: list[tuple[str, str]]) -> Iterator[str]:
    mistakes = [(f"^{re.escape(str(root))}/", "a pattern starts from the file's own folder"), *_MISTAKES, *mistakes]
    for line in unused:
        if fix := next((fix for regex, fix in mistakes if re.search(regex, line.text.removeprefix("!"))), None):
            yield f"{line} matches nothing: {fix}."


def _blocked_negations(root: Path, rules: Rules, left_out: Mapping[str, Line]) -> dict[Line, str]:
    """Finds the `!` lines whose path leads through a folder that is left out, to something that exists."""
    found: dict[Line, str] = {}
    budget = _MAX_SEARCHED
    for name, line in left_out.items() if any(rule.negates for rule in rules.rules) else ():
        if not name.endswith("/"):
            continue
        parent, _, base = name[:-1].rpartition("/")
        steps = rules.matcher(parent).enter(base).steps
        asked = [(rule, at) for rule, at in steps if rule.negates and set(rule.parts[:at]) - {"**"}]
        waiting = [(name, Matcher(asked))] if asked else []
        while waiting and budget > 0:
            folder, matcher = waiting.pop()
            with contextlib.suppress(OSError), os.scandir(root / folder) as children:
                for child in children:
                    budget, is_folder = budget - 1, child.is_dir(follow_symlinks=False)
                    if rule := matcher.match(child.name, is_folder):
                        fix = f"Leave out `{name}*` instead of the folder, on line {line.number} of {line.file}."
                        found.setdefault(
                            rule, f"{rule} cannot bring back {folder}{child.name}, since {name} is left out. {fix}"
                        )
                    elif is_folder and (inner := matcher.enter(child.name)).steps:
                        waiting.append((f"{folder}{child.name}/", inner))
                    if budget <= 0:
                        break
    return found


def _first_matches(other: Rules, files: Iterable[File], rules: Rules) -> Iterator[tuple[Line, str]]:
    """Yields the outermost `files` that the `other` rules would leave out, unless a `!` in `rules` asks for them."""
    matched: set[str] = set()
    for file in reversed(list(files)):  # A scan lists each folder after its contents.
        name, is_folder = file.name, stat.S_ISDIR(file.mode)
        if name.rpartition("/")[0] in matched:
            matched.update([name] * is_folder)
        elif line := other.cause(name, is_folder):
            matched.add(name)
            if not (rules.match(name, is_folder) or _HARMLESS.search(name)):
                yield line, name + "/" * is_folder


def _by_line(found: Iterable[tuple[Line, str]]) -> list[tuple[Line, str]]:
    names = defaultdict(list)
    for line, name in found:
        names[line].append(name)
    return [(line, summarize(names[line])) for line in sorted(names, key=lambda line: (line.file, line.number))]
