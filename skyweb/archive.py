"""Packs, checks and unpacks uploads. An upload is a folder or file as a gzipped tar, named by the tar's SHA-256.

Names in the tar are relative to the uploaded folder. An upload of a single file has one entry, named `.`. The server
sends a job's output in the same format, but with modification times and without compression. The agent imports this
module, so it keeps to Python 3.10 and the standard library.
"""

import contextlib
import gzip
import hashlib
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

MAX_ENTRIES = 250_000
MAX_DEPTH = 100
MAX_NAME_BYTES = 4095
MAX_HEADER_BYTES = 64 * 1024

_MAX_PART_BYTES = 255
_BLOCK = tarfile.BLOCKSIZE
_CHUNK = 1024 * 1024
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSIONS = (*_LONG_FIELDS, tarfile.XHDTYPE, tarfile.XGLTYPE)

OnRead = Callable[[int], None]  # Called with the size of each piece of the tar. It may raise to stop the reading.


class ArchiveError(ValueError):
    """The archive is damaged, too large or unsafe."""


class Entry(NamedTuple):
    """A file, folder or symlink to pack. `name` is its name in the archive, and `path` is where it is on disk."""

    name: str
    path: str
    mode: int
    size: int
    mtime: float = 0  # Unix time. It is 0 in an upload, so that equal content has an equal digest.
    link: str = ""


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def scan(source: Path, keep: Callable[[str, bool], bool] = lambda name, is_folder: True) -> list[Entry]:
    """Lists the entries to pack, sorted by name. Where `keep` returns False, it skips the entry and all below it."""
    found = source.stat()
    if stat.S_ISREG(found.st_mode):
        return [Entry(".", str(source), found.st_mode, found.st_size)]
    entries = []
    folders = [("", str(source))]
    while folders:
        prefix, folder = folders.pop()
        with os.scandir(folder) as children:
            for child in children:
                name, is_folder = prefix + child.name, child.is_dir(follow_symlinks=False)
                is_file = child.is_file(follow_symlinks=False)
                if not (is_folder or is_file or child.is_symlink()) or not keep(name, is_folder):
                    continue
                found = child.stat(follow_symlinks=False)
                link = os.readlink(child) if child.is_symlink() else ""  # noqa: PTH115 (Path would normalize it)
                entries.append(Entry(name, child.path, found.st_mode, found.st_size if is_file else 0, link=link))
                if is_folder:
                    folders.append((name + "/", child.path))
    return sorted(entries, key=lambda entry: os.fsencode(entry.name))


def digest(entries: Iterable[Entry]) -> str:
    """Returns the same digest as `pack`, without compressing or writing anything."""
    hasher = hashlib.sha256()
    for chunk in tar(entries):
        hasher.update(chunk)
    return hasher.hexdigest()


def pack(entries: Iterable[Entry], packed: Path) -> str:
    """Writes the archive and returns its digest."""
    hasher = hashlib.sha256()
    with packed.open("wb") as file, gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as out:
        for chunk in tar(entries):
            hasher.update(chunk)
            out.write(chunk)
    return hasher.hexdigest()


def check(packed: Path, max_unpacked: int) -> tuple[str, int]:
    """Validates a whole archive, and returns its digest and the size of the uncompressed tar."""
    with gzip.GzipFile(packed) as file:
        reader = _Reader(file, max_unpacked, lambda size: None)
        for _ in reader.members():
            pass
    return reader.hasher.hexdigest(), reader.size


def unpack(packed: Path, destination: Path, within: Path, on_read: OnRead = lambda data: None) -> None:
    with gzip.GzipFile(packed) as file:
        extract(file, destination, within, on_read)


def extract(stream: Readable, destination: Path, within: Path, on_read: OnRead = lambda data: None) -> None:
    """Unpacks an uncompressed tar at `destination`, replacing files of the same names.

    `destination` must be in the folder `within`. No symlink below `within` is followed, so nothing is written outside.
    """
    if not destination.is_relative_to(within) or ".." in destination.relative_to(within).parts:
        raise ArchiveError(f"{destination} is outside {within}.")
    base = destination.relative_to(within).parts
    within.mkdir(parents=True, exist_ok=True)
    reader, folders = _Reader(stream, sys.maxsize, on_read), []
    for parts, member in reader.members():
        if member.isdir():
            os.close(open_folder(within, base + parts))
            folders += [(base + parts, member.mtime)] if member.mtime else []
        else:
            _create(within, base + parts, member, reader.content())
    if reader.is_folder:
        os.close(open_folder(within, base))
    for parts, mtime in folders:  # Set last, because creating files in a folder changes its mtime.
        folder = open_folder(within, parts)
        os.utime(folder, (mtime, mtime))
        os.close(folder)


def tar(entries: Iterable[Entry]) -> Iterator[bytes]:
    for entry in entries:
        member = _member(entry)
        if member.isreg():
            yield from _tar_file(member, Path(entry.path))
        else:
            yield member.tobuf(tarfile.PAX_FORMAT)
    yield bytes(2 * _BLOCK)


def entry_problem(entry: Entry) -> str | None:
    """Returns why the entry could not be unpacked with its name unchanged, such as "is malformed", or None."""
    parts = tuple(entry.name.split("/"))
    try:
        return "is malformed" if {"", "."} & set(parts) else _problem_with(_member(entry), parts)
    except UnicodeError:
        return "is malformed"


def _member(entry: Entry) -> tarfile.TarInfo:
    member = tarfile.TarInfo(entry.name)
    member.mode = 0o755 if entry.mode & stat.S_IXUSR or not stat.S_ISREG(entry.mode) else 0o644
    member.mtime = entry.mtime
    if stat.S_ISDIR(entry.mode):
        member.type = tarfile.DIRTYPE
    elif not stat.S_ISREG(entry.mode):
        member.type, member.linkname = tarfile.SYMTYPE, entry.link
    return member


def _tar_file(member: tarfile.TarInfo, path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        left = member.size = os.fstat(file.fileno()).st_size
        yield member.tobuf(tarfile.PAX_FORMAT)
        while left:
            chunk = file.read(min(left, _CHUNK))
            if not chunk:
                raise ArchiveError(f"{path} shrank while it was being read. Try again.")
            left -= len(chunk)
            yield chunk
    yield bytes(-member.size % _BLOCK)


class _Reader:
    """Reads and validates a tar stream.

    It parses the blocks itself, because `tarfile` reads a header of any size into memory, and treats a truncated
    archive as complete.
    """

    def __init__(self, file: Readable, max_size: int, on_read: OnRead) -> None:
        self.size = 0
        self.is_folder, self.hasher = True, hashlib.sha256()
        self._file, self._max_size, self._on_read = file, max_size, on_read
        self._unread = 0
        # Maps each name seen so far to "folder", "leaf" (a file or link) or "parent" (a folder implied by a longer
        # name). The keys are hashes of the names, so that long names take no extra memory.
        self._kinds: dict[bytes, str] = {}

    def members(self) -> Iterator[tuple[tuple[str, ...], tarfile.TarInfo]]:
        while member := self._header():
            parts = self._validate(member)
            self._unread = member.size
            yield parts, member
            for _ in self.content():
                pass
            self._read(-member.size % _BLOCK)
        padding = self._read(_CHUNK, exactly=False)
        if any(padding) or len(padding) == _CHUNK:
            raise ArchiveError("The archive has data after its end.")

    def content(self) -> Iterator[bytes]:
        while self._unread:
            chunk = self._read(min(self._unread, _CHUNK))
            self._unread -= len(chunk)
            yield chunk

    def _read(self, size: int, exactly: bool = True) -> bytes:
        try:
            data = self._file.read(size)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise ArchiveError(f"The archive is not a whole gzip file: {error}.") from None
        if exactly and len(data) < size:
            raise ArchiveError("The archive is cut short.")
        self.size += len(data)
        if self.size > self._max_size:
            raise ArchiveError(f"The archive unpacks to more than the limit of {self._max_size:,} bytes.")
        self._on_read(len(data))
        self.hasher.update(data)
        return data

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
                raise ArchiveError(f"The archive has a damaged tar header: {error}.") from None
            if member.size < 0:
                raise ArchiveError("The archive has a damaged tar header: a negative size.")
            if member.type not in _EXTENSIONS:
                member.name = fields.get("path", member.name)
                member.linkname = fields.get("linkpath", member.linkname)
                if any(key.startswith("GNU.sparse") for key in fields):
                    member.type = tarfile.GNUTYPE_SPARSE
                return member
            header_bytes_left -= _BLOCK + member.size
            if header_bytes_left < 0:
                raise ArchiveError(f"The archive has a header of more than {MAX_HEADER_BYTES:,} bytes.")
            data = self._read(member.size + -member.size % _BLOCK)[: member.size]
            if member.type in _LONG_FIELDS:
                fields[_LONG_FIELDS[member.type]] = os.fsdecode(data.rstrip(b"\0"))
            elif member.type == tarfile.XHDTYPE:
                fields.update(_pax_fields(data))
        return None

    def _validate(self, member: tarfile.TarInfo) -> tuple[str, ...]:
        parts = tuple(part for part in member.name.split("/") if part not in ("", "."))
        if problem := _problem_with(member, parts) or self._record_name(parts, member.isdir()):
            raise ArchiveError(f"The archive's entry {member.name[:200]!r} {problem}.")
        if len(self._kinds) > MAX_ENTRIES + 1:  # The root is not counted.
            raise ArchiveError(f"The archive has more than {MAX_ENTRIES:,} entries.")
        if not parts:
            self.is_folder = member.isdir()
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
            raise ArchiveError("The archive has a damaged extended header.")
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
    if len(parts) > MAX_DEPTH:
        return f"is more than {MAX_DEPTH} folders deep"
    longest = max(len(os.fsencode(member.name)), len(os.fsencode(member.linkname)))
    if longest > MAX_NAME_BYTES or any(len(os.fsencode(part)) > _MAX_PART_BYTES for part in parts):
        return "has too long a name"
    is_bad_link = member.issym() and not (member.linkname and parts)
    if is_bad_link or "\0" in member.name + member.linkname or (member.size and not member.isreg()):
        return "is malformed"
    return None


def open_folder(within: Path, parts: Sequence[str], create: bool = True) -> int:
    """Opens the folder whose path components below `within` are `parts`, and returns its file descriptor.

    Each component is opened relative to its parent's descriptor, so swapping in a symlink cannot redirect the path.
    """
    folder = os.open(within, os.O_RDONLY | os.O_DIRECTORY)
    for depth, part in enumerate(parts, 1):
        parent = folder
        try:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(part, dir_fd=parent)
            if not stat.S_ISDIR(os.lstat(part, dir_fd=parent).st_mode):
                raise ArchiveError(f"{'/'.join(parts[:depth])} is a link or a file, so nothing can be unpacked in it.")
            folder = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return folder


def _create(within: Path, parts: Sequence[str], member: tarfile.TarInfo, content: Iterable[bytes]) -> None:
    if not parts:
        raise ArchiveError(f"{within} is a folder, so a file cannot take its place.")
    name, folder = parts[-1], open_folder(within, parts[:-1])
    try:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                raise ArchiveError(f"{'/'.join(parts)} is a folder, so a file cannot take its place.")
            os.unlink(name, dir_fd=folder)
        if member.issym():
            os.symlink(member.linkname, name, dir_fd=folder)
            return
        mode = 0o777 if member.mode & stat.S_IXUSR else 0o666
        with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            try:
                file.writelines(content)
                file.flush()
            except BaseException:
                os.unlink(name, dir_fd=folder)  # A partial file would look like a complete one.
                raise
            if member.mtime:
                os.utime(file.fileno(), (member.mtime, member.mtime))
    finally:
        os.close(folder)
