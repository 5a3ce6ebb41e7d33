"""Asks git about a folder. If git is missing or the folder is not in a checkout, results are None or empty."""

import itertools
import os
import subprocess
from pathlib import Path

from skyweb.client.files.patterns import Line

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
    if (status := _names(folder, "status", *options, ".")) is None:
        return None
    prefix = _prefix(folder) if status else ""
    return {line[3:].removeprefix(prefix) for line in status}


def changed_unwatched(folder: Path) -> set[str]:
    """The modified files that `git status` skips, because they are marked assume-unchanged or skip-worktree."""
    listed = _names(folder, "ls-files", "-z", "-v", "--stage") or []
    unwatched = {}
    for facts, name in (line.split("\t", 1) for line in listed if not line.startswith("H")):
        if (folder / name).is_file() and not (folder / name).is_symlink():
            unwatched[name] = facts.split()[2]
    if not unwatched:
        return set()
    prefix = _prefix(folder)
    paths = os.fsencode("".join(f"{prefix}{name}\n" for name in unwatched))
    digests = _git(folder, "hash-object", "--stdin-paths", stdin=paths).stdout.decode().split()
    return {name for name, _ in unwatched.items() - zip(unwatched, digests, strict=False)}


def first_parents(folder: Path) -> list[str]:
    """HEAD's commit and its first parents, newest first."""
    return _words(folder, "rev-list", "--first-parent", "HEAD", "--")


def staged_objects(folder: Path) -> list[str]:
    """The ids of the file contents that are staged and not yet committed."""
    changes = _names(folder, "diff", "--cached", "--raw", "-z", "--no-abbrev", "--no-renames") or []
    return [new for _, mode, _, new, _ in map(str.split, changes[::2]) if mode not in ("000000", "160000")]


def head(folder: Path) -> tuple[str, dict[str, str]]:
    """The text of HEAD, and the id of the object that its branch and each tag in its history names."""
    branch, now = _words(folder, "symbolic-ref", "HEAD"), commit(folder)
    tags = _words(folder, "for-each-ref", "--merged=HEAD", "--format=%(refname) %(objectname)", "refs/tags")
    refs = dict.fromkeys(branch, now) if now else {}
    return f"ref: {branch[0]}\n" if branch else f"{now}\n", refs | dict(zip(tags[::2], tags[1::2], strict=True))


def stored_bytes(folder: Path) -> int:
    """The size of all the repository's objects."""
    words = _words(folder, "count-objects", "-v")
    return sum(int(size) << 10 for name, size in itertools.pairwise(words) if name in ("size:", "size-pack:"))


def pack(folder: Path, revisions: bytes, destination: Path) -> None:
    """Writes a pack and its index, of the objects that these lines of revisions reach. Raises OSError."""
    # Given a path instead of `--stdout`, git writes in the repository first, and fails if that is on another disk.
    with (file := destination / "new.pack").open("wb") as output:
        options = ("--revs", "--stdout", "--delta-base-offset", "--quiet")
        done = _git(folder, "pack-objects", *options, stdin=revisions, stdout=output.fileno())
    done = done if done.returncode else _git(folder, "index-pack", str(file))
    if done.returncode:
        raise OSError(0, done.stderr.decode(errors="replace").strip())
    for made in list(destination.iterdir()):
        made.rename(destination / f"pack-{done.stdout.decode().strip()}{made.suffix}")


def repository(folder: Path) -> tuple[Path, Path] | None:
    """The folder with a checkout's HEAD and index, and the one with its objects and refs. A worktree has two."""
    found = _git(folder, "rev-parse", "--git-dir", "--git-common-dir")
    paths = [(folder / line).resolve() for line in os.fsdecode(found.stdout).split("\n")[:-1]]
    return (paths[0], paths[1]) if found.returncode == 0 and len(paths) == 2 else None


def settings(folder: Path) -> dict[str, str]:
    """The repository's own configuration, with names in lower case."""
    return dict(line.partition("\n")[::2] for line in _names(folder, "config", "-z", "--local", "--list") or ())


def ignored(folder: Path) -> dict[str, Line] | None:
    """Maps each untracked, ignored path under `folder` to the line that matched it.

    Returns None if `folder` itself is ignored, because a user who names that folder wants its contents uploaded.
    """
    if _git(folder, "check-ignore", "--quiet", ".").returncode != 1:
        return None
    listed = _names(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return None if listed is None else _matching_lines(folder, listed)


def tracked_but_ignored(folder: Path) -> dict[str, Line]:
    """Maps each tracked file under `folder` that an ignore file lists to the line that matched it."""
    return _matching_lines(
        folder, _names(folder, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard") or []
    )


def _matching_lines(folder: Path, names: list[str]) -> dict[str, Line]:
    if not names:
        return {}
    # Without the `./`, git would read a name that starts with a colon as pathspec magic.
    paths = os.fsencode("".join(f"./{name.rstrip('/')}\0" for name in names))
    matched = _git(folder, "check-ignore", "-z", "--verbose", "--no-index", "--stdin", stdin=paths)
    top, fields = checkout_root(folder) or folder, os.fsdecode(matched.stdout).split("\0")[:-1]
    rows = list(zip(*(fields[column::4] for column in range(4)), strict=True))
    lines = {one: Line(Path(top, one[0]), int(one[1]), one[2]) for one in {row[:3] for row in rows}}
    return {row[3].removeprefix("./"): lines[row[:3]] for row in rows if not row[2].startswith("!")}


def _prefix(folder: Path) -> str:
    return os.fsdecode(_git(folder, "rev-parse", "--show-prefix").stdout.removesuffix(b"\n"))


def _names(folder: Path, *arguments: str) -> list[str] | None:
    found = _git(folder, *arguments)
    return os.fsdecode(found.stdout).split("\0")[:-1] if found.returncode == 0 else None


def _words(folder: Path, *arguments: str) -> list[str]:
    found = _git(folder, *arguments)
    return list(map(os.fsdecode, found.stdout.split())) if found.returncode == 0 else []


def _git(
    folder: Path, *arguments: str, stdin: bytes = b"", stdout: int = subprocess.PIPE
) -> subprocess.CompletedProcess[bytes]:
    # Inside a git hook, GIT_DIR and the like are set, and would make git use the hook's repository, not `folder`.
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # Otherwise `git status` rewrites .git/index, which changes the upload's digest.
    try:
        return subprocess.run(
            ["git", *arguments], cwd=folder, env=env, input=stdin, stdout=stdout, stderr=subprocess.PIPE
        )
    except OSError:
        return subprocess.CompletedProcess(arguments, 127, b"", b"")
