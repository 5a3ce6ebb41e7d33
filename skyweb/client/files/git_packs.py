"""Packs the git objects that one checkout needs, so that its repository's other branches and stashes are not uploaded.

Packs are kept in the client's home, so that most launches need not make them, read them or send them again.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from skyweb.client.files import git
from skyweb.client.login import home

MAX_KEPT_BYTES = 1 << 30
# Older history has a pack of its own, which is made again only once in this many commits.
RECENT_COMMITS = 64


def folders_for(checkout: Path, tips: Iterable[str], shallow: bytes) -> list[Path]:
    """Returns folders with packs of the checkout's history, its staged files and the objects `tips`. Raises OSError.

    `shallow` is the repository's list of commits whose parents it lacks.
    """
    history = git.first_parents(checkout)
    older = history[len(history) % RECENT_COMMITS :][:1]
    recent = [*history[:1], *tips, *git.staged_objects(checkout), *(f"^{commit}" for commit in older)]
    return [_packed(checkout, revisions, shallow) for revisions in (older, recent) if revisions]


def _packed(checkout: Path, revisions: list[str], shallow: bytes) -> Path:
    lines, cache = "".join(f"{revision}\n" for revision in revisions).encode(), home() / "git-packs"
    folder = cache / hashlib.sha256(lines + b"\0" + shallow).hexdigest()[:32]
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)
        if any(folder.iterdir()):
            return folder
    for path in (home(), cache):
        path.mkdir(0o700, parents=True, exist_ok=True)
    _evict(cache)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        (draft := Path(scratch, "packs")).mkdir()
        git.pack(checkout, lines, draft)
        with contextlib.suppress(OSError):  # Another launch has made it meanwhile.
            draft.rename(folder)
    return folder


def _evict(cache: Path) -> None:
    """Deletes the least recently used packs that are over the limit."""
    size = 0
    with contextlib.suppress(OSError):  # Another launch is changing the folder.
        for folder in sorted(cache.iterdir(), key=lambda one: -one.stat().st_mtime_ns):
            # Each counts as at least 4 MiB, which bounds their number.
            size += max(4 << 20, sum(file.stat().st_size for file in folder.iterdir()))
            if size > MAX_KEPT_BYTES:
                shutil.rmtree(folder)
