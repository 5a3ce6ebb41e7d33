"""Asks git about a folder. If git is missing or the folder is not in a checkout, results are None or empty."""

import os
import subprocess
from pathlib import Path

_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def commit(folder: Path) -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    return found.stdout.decode().strip() if found.returncode == 0 else None


def checkout_root(folder: Path) -> Path | None:
    found = _git(folder, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(found.stdout.removesuffix(b"\n"))) if found.returncode == 0 else None


def tracked(folder: Path) -> set[str]:
    """The files under `folder` that git tracks, including those in submodules."""
    return set(_names(folder, "ls-files", "-z", "--recurse-submodules") or ())


def changed(folder: Path) -> set[str] | None:
    """The tracked paths under `folder` that were modified or deleted since the last commit."""
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", "--ignore-submodules=untracked")
    status, listed = _names(folder, "status", *options, "."), _names(folder, "ls-files", "-z", "-v", "--stage")
    if status is None or listed is None:
        return None
    prefix = os.fsdecode(_git(folder, "rev-parse", "--show-prefix").stdout.removesuffix(b"\n"))
    names = {line[3:].removeprefix(prefix) for line in status}
    # `git status` skips files that are marked assume-unchanged or skip-worktree, so compare their hashes here.
    unwatched = {}
    for facts, name in (line.split("\t", 1) for line in listed if not line.startswith("H")):
        if (folder / name).is_file() and not (folder / name).is_symlink():
            unwatched[name] = facts.split()[2]
    if unwatched:
        paths = os.fsencode("".join(f"{prefix}{name}\n" for name in unwatched))
        digests = _git(folder, "hash-object", "--stdin-paths", stdin=paths).stdout.decode().split()
        names |= {name for name, _ in unwatched.items() - zip(unwatched, digests, strict=False)}
    return names


def ignored(folder: Path) -> dict[str, str] | None:
    """Maps each untracked, ignored path under `folder` to the ignore file that matched it.

    Returns None if `folder` itself is ignored, because a user who names that folder wants its contents uploaded.
    """
    if _git(folder, "check-ignore", "--quiet", ".").returncode != 1:
        return None
    listed = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if listed.returncode != 0:
        return None
    # Without the `./`, git would read a name that starts with a colon as pathspec magic.
    names = b"".join(b"./" + name.rstrip(b"/") + b"\0" for name in listed.stdout.split(b"\0") if name)
    matched = _git(folder, "check-ignore", "-z", "--verbose", "--no-index", "--stdin", stdin=names)
    top = checkout_root(folder) or folder
    fields = os.fsdecode(matched.stdout).split("\0")[:-1]
    return {
        name.removeprefix("./"): str(Path(top, source))
        for source, pattern, name in zip(fields[0::4], fields[2::4], fields[3::4], strict=True)
        if not pattern.startswith("!")
    }


def _names(folder: Path, *arguments: str) -> list[str] | None:
    found = _git(folder, *arguments)
    return os.fsdecode(found.stdout).split("\0")[:-1] if found.returncode == 0 else None


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # Inside a git hook, GIT_DIR and the like are set, and would make git use the hook's repository, not `folder`.
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # Otherwise `git status` rewrites .git/index, which changes the upload's digest.
    try:
        return subprocess.run(["git", *arguments], cwd=folder, env=env, input=stdin, capture_output=True)
    except OSError:
        return subprocess.CompletedProcess(arguments, 127, b"", b"")
