"""Reads the files of an upload, which other programs may be writing."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator

from skyweb.client.files.selection import Selection
from skyweb.snapshots.tree import Changed, File, read_listed

RECENT_NS = 10 * 10**9
MAX_WATCHED = 1000
_SAMPLE_BYTES = 4096


class Reader:
    """Reads the selected files as they were listed, or raises Changed.

    A file that has only been appended to, such as a log, is read up to its listed size. One that was rewritten may be
    larger too. To tell them apart, both ends of each file that was written shortly before `began_ns` or since are
    sampled at once, and compared when it is read.
    """

    def __init__(self, selection: Selection, began_ns: int) -> None:
        files = self.files = list(selection.files)
        self._selection, self._root = selection, str(selection.root)
        self._samples: dict[str, bytes] = {}
        since = began_ns - RECENT_NS
        recent = [(file.ctime_ns, at) for at, file in enumerate(files) if file.ctime_ns > since and file.size]
        for _, at in sorted(recent)[-MAX_WATCHED:]:
            if files[at].name in selection.elsewhere:
                continue
            with contextlib.suppress(Changed), self._opened(files[at]) as descriptor:
                file = files[at] = File.of(files[at].name, os.fstat(descriptor))
                self._samples[file.name] = _sample(descriptor, file.size)

    def read(self, file: File, offset: int, length: int) -> bytes:
        if file.name in self._selection.elsewhere:
            return self._selection.read_elsewhere(file, offset, length)
        with self._opened(file) as descriptor:
            try:
                return read_listed(descriptor, file, offset, length)
            except Changed:
                data = read_listed(descriptor, file, offset, length, may_grow=True)
                if self._samples.get(file.name) != _sample(descriptor, file.size):
                    raise
                return data

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[int]:
        path = self._root if file.name == "." else f"{self._root}/{file.name}"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ESPIPE):
                raise Changed(file.name) from None
            error.filename = path
            raise


def _sample(descriptor: int, size: int) -> bytes:
    length = min(size, _SAMPLE_BYTES)
    return hashlib.sha256(os.pread(descriptor, length, 0) + os.pread(descriptor, length, size - length)).digest()
