"""Copies the files of an environment."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Sequence

_CLONE = 0x40049409  # Linux's FICLONE.
_MAX_PROCESSES, _BATCH, _BLOCK = 8, 256, 1 << 20
_NAMES_ROOT = re.compile(r"bin/[^/]+|pyvenv\.cfg")  # The files in which a virtualenv has its own path.


def copy(source: str, target: str, paths: Collection[str], relocate: Callable[[str], str] | None = None) -> None:
    """Copies files and links with their modes and times, in place of any that `target` has. Raises OSError.

    `relocate` corrects the paths in links and scripts. Threads would mostly wait for each other, so it forks.
    """
    # Each process gets whole folders, since the kernel locks a folder to add a file to it.
    ordered = sorted(paths)
    batches = [ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH)]
    count, children = min(len(batches), os.cpu_count() or 1, _MAX_PROCESSES), []
    for number in range(count):
        if not (child := os.fork()):
            code = errno.EIO
            try:
                for batch in batches[number::count]:
                    _copy_batch(source, target, batch, relocate)
                code = 0
            except OSError as error:
                code = error.errno or code
            finally:
                os._exit(code)
        children.append(child)
    for status in filter(None, [os.waitpid(child, 0)[1] for child in children]):
        code = os.WEXITSTATUS(status) or errno.EINTR
        raise OSError(code, os.strerror(code))


def has_cloned(old: int, new: int) -> bool:
    """Makes one file share the blocks of another, if their disk has reflinks."""
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and not fcntl.ioctl(new, _CLONE, old)
    return False


def _copy_batch(source: str, target: str, paths: Sequence[str], relocate: Callable[[str], str] | None) -> None:
    for folder in set(map(os.path.dirname, paths)):
        os.makedirs(f"{target}/{folder}", exist_ok=True)
    for path in paths:
        old, new = f"{source}/{path}", f"{target}/{path}"
        if os.access(new, os.F_OK, follow_symlinks=False):
            os.unlink(new)
        if stat.S_ISLNK((found := os.lstat(old)).st_mode):
            os.symlink((relocate or str)(os.readlink(old)), new)
        else:
            _copy_file(old, new, found, relocate if relocate and _NAMES_ROOT.fullmatch(path) else None)


def _copy_file(old: str, new: str, found: os.stat_result, relocate: Callable[[str], str] | None) -> None:
    """Leaves its descriptors open after an error, at which the process exits."""
    reader, writer = os.open(old, os.O_RDONLY), os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    if relocate or not has_cloned(reader, writer):
        while data := os.read(reader, min(found.st_size, _BLOCK)):
            if relocate and found.st_size < _BLOCK and b"\0" not in data:
                data = os.fsencode(relocate(os.fsdecode(data)))
            while data:
                data = data[os.write(writer, data) :]
    os.fchmod(writer, found.st_mode & 0o777)
    os.utime(writer, ns=(found.st_atime_ns, found.st_mtime_ns))  # Python's bytecode depends on the time.
    os.close(reader)
    os.close(writer)
