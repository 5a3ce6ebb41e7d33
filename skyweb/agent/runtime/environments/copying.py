"""Copies the files of an environment."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

CLONE = 0x40049409  # Linux's FICLONE.
_THREADS, _BLOCK = 4, 1 << 20
_NAMES_ROOT = re.compile(r"bin/[^/]+|pyvenv\.cfg")  # The files in which a virtualenv has its own path.


def copy(source: str, target: str, paths: Collection[str], relocate: Callable[[str], str] | None = None) -> None:
    """Copies files and links with their modes and times, in place of any that `target` has.

    `relocate` corrects the paths in links and scripts.
    """
    for folder in {os.path.dirname(path) for path in paths}:
        os.makedirs(f"{target}/{folder}", exist_ok=True)

    def copy_share(share: list[str]) -> None:
        for path in share:
            old, new = f"{source}/{path}", f"{target}/{path}"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(new)
            if stat.S_ISLNK((found := os.lstat(old)).st_mode):
                os.symlink((relocate or str)(os.readlink(old)), new)
            else:
                _copy_file(old, new, found, relocate if _NAMES_ROOT.fullmatch(path) else None)

    # Each thread gets whole folders, since the kernel locks a folder to add a file to it.
    ordered, size = sorted(paths), 256
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(copy_share, (ordered[start : start + size] for start in range(0, len(ordered), size))))


def _copy_file(old: str, new: str, found: os.stat_result, relocate: Callable[[str], str] | None) -> None:
    with open(old, "rb", buffering=0) as reader, open(new, "xb") as writer:
        if relocate and found.st_size < _BLOCK and b"\0" not in (data := reader.readall()):
            writer.write(os.fsencode(relocate(os.fsdecode(data))))
        elif not has_cloned(reader.fileno(), writer.fileno()):
            reader.seek(0)
            shutil.copyfileobj(reader, writer, min(found.st_size + 1, _BLOCK))
        writer.flush()
        os.fchmod(writer.fileno(), found.st_mode & 0o777)
        os.utime(writer.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))  # Python's bytecode depends on the time.


def has_cloned(old: int, new: int) -> bool:
    """Makes one file share the blocks of another, if their disk has reflinks."""
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and not fcntl.ioctl(new, CLONE, old)
    return False
