"""Keeps sweeps from deleting the snapshots that a running backup has yet to copy. No save waits for a backup.

The backup lists its snapshots in files, each for a share of the scopes, so that a sweep reads only a short list. The
lists count only while the backup holds a lock, so a killed backup pins nothing.
"""

import contextlib
import fcntl
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from django.conf import settings

_LISTS = 128


class Pins:
    def record(self, snapshots: Iterable[tuple[str, str]]) -> None:
        """Narrows the pins from every chunk to these snapshots, each given as its scope's name and its digest."""
        with contextlib.ExitStack() as stack:
            lists = {}
            for scope, digest in snapshots:
                if (path := _list_of(scope)) not in lists:
                    lists[path] = stack.enter_context(path.open("w"))
                lists[path].write(f"{scope} {digest}\n")
        (_folder() / "recorded").touch()

    def take(self) -> Iterator[tuple[str, set[str]]]:
        """Yields each scope's name and snapshots. They stay pinned at least until the next scope is asked for."""
        for path in sorted(_folder().glob("*.list")):
            yield from _read(path).items()
            path.unlink()


@contextlib.contextmanager
def everything() -> Iterator[Pins]:
    """Pins every chunk. Enter it before reading the rows of the snapshots, and in one process at a time."""
    shutil.rmtree(folder := _folder(), ignore_errors=True)
    folder.mkdir()
    try:
        with (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Pins()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def of(scope: str) -> set[str] | None:
    """Returns the pinned snapshots of the scope with this name, or None if all of its chunks are pinned."""
    with contextlib.suppress(FileNotFoundError), (_folder() / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _read(_list_of(scope))[scope] if (_folder() / "recorded").exists() else None
    return set()


def _read(path: Path) -> defaultdict[str, set[str]]:
    found = defaultdict(set)
    for scope, digest in map(str.split, path.read_text().splitlines()):
        found[scope].add(digest)
    return found


def _list_of(scope: str) -> Path:
    return _folder() / f"{zlib.crc32(scope.encode()) % _LISTS}.list"


def _folder() -> Path:
    return settings.HOME / "backup-pins"
