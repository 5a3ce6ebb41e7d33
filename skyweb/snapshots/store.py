"""Stores of chunks. `FolderStore` keeps them on a disk, and another back end needs only the abstract methods."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from skyweb.snapshots import chunks
from skyweb.snapshots.chunks import Bytes, MissingChunk, OnChunk


class Stored(NamedTuple):
    name: str  # A digest, or the name of a write that has not finished.
    size: int
    used_at: float  # When the chunk was last written or `touch`ed, as Unix time.


class Store(ABC):
    verifies_reads = True

    @abstractmethod
    def put(self, digest: str, encoded: Bytes) -> None:
        """Stores a chunk that the caller has verified. It is never seen in part, and is durable after `sync`."""

    @abstractmethod
    def sync(self) -> None: ...

    @abstractmethod
    def get(self, digest: str) -> bytes:
        """Returns an encoded chunk, or raises MissingChunk."""

    @abstractmethod
    def size_of(self, digest: str) -> int | None:
        """Returns a chunk's encoded size, or None if the store lacks it."""

    @abstractmethod
    def touch(self, digest: str) -> bool:
        """Marks a chunk as just used, so that a sweep spares it. Returns False if the store lacks it."""

    @abstractmethod
    def listing(self) -> Iterator[Stored]: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    def add(self, digest: str, data: Bytes) -> None:
        """Stores a plain chunk, unless the store has it."""
        if not self.touch(digest):
            self.put(digest, chunks.encode(data))

    def receive(self, digest: str, encoded: Bytes) -> None:
        """Stores a chunk from another machine, after checking it against its name."""
        chunks.decode(digest, encoded)
        self.put(digest, encoded)

    def read(self, digest: str) -> Bytes:
        return chunks.decode(digest, self.get(digest), self.verifies_reads)

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        for digest in wanted:
            on_chunk(digest, self.read(digest))


class FolderStore(Store):
    """A folder with a file for each chunk. The folder is created by the first `put`."""

    file_mode = 0o600

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, digest: str, encoded: Bytes) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        draft = self.folder / f"{digest}.{os.urandom(4).hex()}"
        try:
            with draft.open("xb") as file:
                os.fchmod(file.fileno(), self.file_mode)
                file.write(encoded)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.folder / digest)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def sync(self) -> None:
        for path in (self.folder, self.folder.parent):
            folder = os.open(path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def get(self, digest: str) -> bytes:
        try:
            return (self.folder / digest).read_bytes()
        except FileNotFoundError:
            raise MissingChunk(digest) from None

    def size_of(self, digest: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return os.lstat(f"{self.folder}/{digest}").st_size
        return None

    def touch(self, digest: str) -> bool:
        try:
            os.utime(f"{self.folder}/{digest}")
        except FileNotFoundError:
            return False
        return True

    def listing(self) -> Iterator[Stored]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as children:
            for child in children:
                with contextlib.suppress(FileNotFoundError):
                    yield Stored(child.name, child.stat().st_size, child.stat().st_mtime)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It fails unless the folder is empty.
            self.folder.rmdir()
