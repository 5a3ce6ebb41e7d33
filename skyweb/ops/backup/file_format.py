"""The format of a backup: a tar.gz that holds a header, then plain files in a few folders, then an end marker."""

import fcntl
import gzip
import io
import os
import re
import shutil
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from skyweb import __version__
from skyweb.base.db import schema
from skyweb.base.errors import Refused

FORMAT = 1
HEADER, END = "skyweb-backup.json", "end"
MEMBER = re.compile(r"(tables|keys|logs|uploads|outputs)(/(?!\.\.?(/|$))[^/]+)+")
MAX_HEADER_BYTES = 16 << 20
BLOCK = 1 << 20
CORRUPTION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, ValueError)


class Table(BaseModel):
    columns: list[str]
    last_id: int  # The highest id that the table ever assigned, or 0.


class Header(BaseModel):
    """Backups of every release must stay readable, so a new field needs a default."""

    format: int
    version: str
    made_at: float
    migrations: set[schema.Migration]
    tables: dict[str, Table]
    database_only: bool
    downtime: str = ""  # `restore_state.downtime_id()` at the time of the backup. Empty if a server was running.
    worker_folder: str = ""  # The folder of the worker that `skyweb up` starts.


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.stream = gzip.GzipFile("", "wb", 1, file)

    def stop_compressing(self) -> None:
        """Starts a second gzip stream with no compression, for files that are compressed already.

        gzip readers treat consecutive streams as one.
        """
        self.stream.close()
        self.stream = gzip.GzipFile("", "wb", 0, self._file)

    def add(self, name: str, data: bytes) -> None:
        self._add(name, io.BytesIO(data), len(data), time.time())

    def add_file(self, name: str, path: Path) -> bool:
        """Adds the file up to its current size, though it may be growing. Returns False if the file is gone."""
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            stat = os.fstat(file.fileno())
            self._add(name, file, stat.st_size, stat.st_mtime)
        return True

    def _add(self, name: str, content: IO[bytes], size: int, mtime: float) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mtime, member.mode = size, int(mtime), 0o600
        self.stream.write(member.tobuf())
        tarfile.copyfileobj(content, self.stream, size, bufsize=BLOCK)  # type: ignore[attr-defined]
        self.stream.write(bytes(-size % tarfile.BLOCKSIZE))


@contextmanager
def create(path: Path, header: Header) -> Iterator[Writer]:
    """Writes to a temporary file, which replaces any earlier backup at `path` only once it is complete and synced."""
    if path.exists() and not _is_backup(path):
        raise Refused(f"{path} exists, and is not a skyweb backup. Name another file.")
    if not path.parent.is_dir():
        raise Refused(f"There is no folder {path.parent}.")
    _remove_abandoned(path)
    descriptor, draft = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            writer = Writer(file)
            try:
                writer.add(HEADER, header.model_dump_json().encode())
                writer.stream.flush()  # With the header on disk, `_remove_abandoned` can recognize this file.
                yield writer
                writer.add(END, b"")
                writer.stream.write(bytes(2 * tarfile.BLOCKSIZE))
            finally:
                writer.stream.close()
            file.flush()
            os.fsync(descriptor)
            Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def unpack(path: Path, into: Path) -> Header:
    """Extracts a backup. Raises Refused unless its checksum is right and this release can restore it."""
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            header = _parse_header(path, _read_header(path, tar))
            while (member := tar.next()) and member.isfile() and MEMBER.fullmatch(member.name):
                (target := into / member.name).parent.mkdir(parents=True, exist_ok=True)
                with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file, BLOCK)
                os.utime(target, (member.mtime, member.mtime))
                tar.members.clear()  # type: ignore[attr-defined]  # Otherwise tarfile keeps every member in memory.
            while stream.read(BLOCK):  # Read to the end, where gzip verifies its checksum.
                pass
            if member and member.name == END:
                return header
    except CORRUPTION_ERRORS:
        pass
    raise Refused(f"{path} is truncated, damaged, or not a skyweb backup.")


def _remove_abandoned(path: Path) -> None:
    """Deletes the `.partial` files that killed backups left in `path`'s folder, even those of other backup names.

    The file of a backup that is still running is locked, and is skipped.
    """
    for draft in path.parent.glob("*.????????.partial"):
        with suppress(OSError):
            if draft.is_file() and (draft.name.rsplit(".", 2)[0] == path.name or _is_backup(draft)):
                with draft.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


def _is_backup(path: Path) -> bool:
    with suppress(Refused, *CORRUPTION_ERRORS):
        if path.is_file():
            with path.open("rb") as file:  # `gzip.open` reads ahead, and would fail on a truncated draft.
                start = zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(file.read(BLOCK), BLOCK)
            with tarfile.open(fileobj=io.BytesIO(start), mode="r:") as tar:
                return bool((first := tar.next()) and first.name == HEADER)
    return False


def _read_header(path: Path, tar: tarfile.TarFile) -> bytes:
    first = tar.next()
    if not (first and first.name == HEADER and first.isfile() and (content := tar.extractfile(first))):
        raise Refused(f"{path} is not a skyweb backup.")
    return content.read(MAX_HEADER_BYTES)


class _Origin(BaseModel):
    """The fields that the header has in every format, including future ones."""

    format: int
    version: str


def _parse_header(path: Path, text: bytes) -> Header:
    origin = _Origin.model_validate_json(text)
    if origin.format <= FORMAT and _release(origin.version) <= _release(__version__):
        header = Header.model_validate_json(text)
        if not schema.compare(header.migrations)[1]:
            return header
    raise Refused(
        f"{path} is from a newer release (skyweb {origin.version[:50]}) than this one ({__version__}), or from newer"
        " plugins. Upgrade, and then restore it."
    )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]
