"""Reads an upload that came as a gzipped tar, which is named by the SHA-256 of the tar before it was gzipped.

Names in the tar are relative to the uploaded folder. An upload of a single file has one entry, named `.`.
"""

import gzip
import hashlib
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from jobs.storage import conversion
from jobs.storage.chunks import Scope
from skyweb.snapshots.chunks import CHUNK_BYTES, SnapshotError
from skyweb.snapshots.manifest import MAX_ENTRIES, Entry, name_problem

MAX_HEADER_BYTES = 64 * 1024

_BLOCK = tarfile.BLOCKSIZE
_MAX_PADDING = 1 << 20
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSIONS = (*_LONG_FIELDS, tarfile.XHDTYPE, tarfile.XGLTYPE)


def check(packed: Path, max_unpacked: int) -> tuple[str, int]:
    """Validates a whole archive, and returns its digest and the size of the uncompressed tar. Raises SnapshotError."""
    with gzip.GzipFile(packed) as file:
        reader = _Reader(file, max_unpacked)
        for _ in reader.members():
            pass
    return reader.hasher.hexdigest(), reader.size


def to_snapshot(packed: Path, scope: Scope) -> str:
    """Stores an archive's files durably in the scope, and returns their snapshot's digest. Raises SnapshotError."""
    with gzip.GzipFile(packed) as file:
        reader = _Reader(file, sys.maxsize)
        members = ((parts, member) for parts, member in reader.members() if parts or not member.isdir())
        return conversion.to_snapshot(((_entry(*each), reader.content()) for each in members), scope)


def _entry(parts: tuple[str, ...], member: tarfile.TarInfo) -> Entry:
    kind = stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
    mtime_ns, link = round(member.mtime * 10**6) * 1000, member.linkname if member.issym() else ""
    return Entry("/".join(parts) or ".", kind | member.mode & 0o777, mtime_ns, member.size, link)


class _Reader:
    """Reads and validates a tar stream.

    It parses the blocks itself, because `tarfile` reads a header of any size into memory, and treats a truncated
    archive as complete.
    """

    def __init__(self, file: gzip.GzipFile, max_size: int) -> None:
        self.size = 0
        self.hasher = hashlib.sha256()
        self._file, self._max_size = file, max_size
        self._unread = 0
        # Maps each name seen so far to "folder", "leaf" (a file or link) or "parent" (a folder implied by a longer
        # name). The keys are hashes of the names, so that long names take no extra memory.
        self._kinds: dict[bytes, str] = {}

    def members(self) -> Iterator[tuple[tuple[str, ...], tarfile.TarInfo]]:
        while member := self._header():
            parts = self._validate(member)
            if self.size + member.size > self._max_size:
                raise self._too_large()
            self._unread = member.size
            yield parts, member
            for _ in self.content():
                pass
            self._read(-member.size % _BLOCK)
        padding = self._read(_MAX_PADDING, exactly=False)
        if any(padding) or len(padding) == _MAX_PADDING:
            raise SnapshotError("The archive has data after its end.")

    def content(self) -> Iterator[bytes]:
        while self._unread:
            chunk = self._read(min(self._unread, CHUNK_BYTES))
            self._unread -= len(chunk)
            yield chunk

    def _read(self, size: int, exactly: bool = True) -> bytes:
        try:
            data = self._file.read(size)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise SnapshotError(f"The archive is not a whole gzip file: {error}.") from None
        if exactly and len(data) < size:
            raise SnapshotError("The archive is cut short.")
        self.size += len(data)
        if self.size > self._max_size:
            raise self._too_large()
        self.hasher.update(data)
        return data

    def _too_large(self) -> SnapshotError:
        return SnapshotError(f"The archive unpacks to more than the limit of {self._max_size:,} bytes.")

    def _header(self) -> tarfile.TarInfo | None:
        fields: dict[str, str] = {}
        header_bytes_left = MAX_HEADER_BYTES
        while any(block := self._read(_BLOCK)):
            try:
                member = tarfile.TarInfo.frombuf(block, sys.getfilesystemencoding(), "surrogateescape")
                member.size = member.size if member.type in _EXTENSIONS else int(fields.get("size", member.size))
                mtime = float(fields.get("mtime", member.mtime))
                member.mtime = mtime if 0 < mtime < 1 << 33 else 0
            except (tarfile.TarError, ValueError) as error:
                raise SnapshotError(f"The archive has a damaged tar header: {error}.") from None
            if member.size < 0:
                raise SnapshotError("The archive has a damaged tar header: a negative size.")
            if member.type not in _EXTENSIONS:
                member.name = fields.get("path", member.name)
                member.linkname = fields.get("linkpath", member.linkname)
                if any(key.startswith("GNU.sparse") for key in fields):
                    member.type = tarfile.GNUTYPE_SPARSE
                return member
            header_bytes_left -= _BLOCK + member.size
            if header_bytes_left < 0:
                raise SnapshotError(f"The archive has a header of more than {MAX_HEADER_BYTES:,} bytes.")
            data = self._read(member.size + -member.size % _BLOCK)[: member.size]
            if member.type in _LONG_FIELDS:
                fields[_LONG_FIELDS[member.type]] = os.fsdecode(data.rstrip(b"\0"))
            elif member.type == tarfile.XHDTYPE:
                fields.update(_pax_fields(data))
        return None

    def _validate(self, member: tarfile.TarInfo) -> tuple[str, ...]:
        parts = tuple(part for part in member.name.split("/") if part not in ("", "."))
        if problem := _problem_with(member, parts) or self._record_name(parts, member.isdir()):
            raise SnapshotError(f"The archive's entry {member.name[:200]!r} {problem}.")
        if len(self._kinds) > MAX_ENTRIES + 1:  # The root is not counted.
            raise SnapshotError(f"The archive has more than {MAX_ENTRIES:,} entries.")
        return parts

    def _record_name(self, parts: tuple[str, ...], is_folder: bool) -> str | None:
        """Remembers an entry's name, and returns how it conflicts with earlier entries, or None."""
        key = b""
        for part in parts:
            if self._kinds.setdefault(key, "parent") == "leaf":
                return "lies beneath a link or a file"
            key = hashlib.sha256(key + b"/" + os.fsencode(part)).digest()
        before = self._kinds.get(key)
        self._kinds[key] = "folder" if is_folder else "leaf"
        if before == "parent":
            return None if is_folder else "is a link or a file with other entries beneath it"
        return "appears twice" if before else None


def _pax_fields(data: bytes) -> Iterator[tuple[str, str]]:
    """Yields the keys and values of a PAX extended header, whose records have the form `LENGTH KEY=VALUE\\n`."""
    while data:
        digits = data[:8].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 2 < int(digits) <= len(data):
            raise SnapshotError("The archive has a damaged extended header.")
        key, _, value = os.fsdecode(data[len(digits) + 1 : int(digits) - 1]).partition("=")
        yield key, value
        data = data[int(digits) :]


def _problem_with(member: tarfile.TarInfo, parts: tuple[str, ...]) -> str | None:
    if member.name.startswith("/") or ".." in parts:
        return "points outside the folder"
    if member.islnk():
        return "is a hard link; pack it with `tar --hard-dereference`"
    if member.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE):
        return "is not a plain file, a folder or a symbolic link"
    is_bad_link = member.issym() and not (member.linkname and parts)
    if is_bad_link or (member.size and not member.isreg()):
        return "is malformed"
    return name_problem("/".join(parts) or ".", member.linkname)
