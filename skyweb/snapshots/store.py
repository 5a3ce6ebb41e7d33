"""Stores of chunks. `FolderStore` keeps them on a disk, and another back end needs only the abstract methods."""

import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from skyweb.snapshots import chunks, threads
from skyweb.snapshots.chunks import CHUNK_BYTES, Bytes, Encoded, MissingChunk, OnChunk, SnapshotError

_SYNCED_TOGETHER = 32  # Each takes a file descriptor.


class Stored(NamedTuple):
    name: str  # A digest, or the name of a write that has not finished.
    size: int
    used_at: float  # When the chunk was last written or `touch`ed, as Unix time.


class Store(ABC):
    @abstractmethod
    def put_all(self, batch: Sequence[Encoded]) -> None:
        """Stores chunks that the caller has verified. None is ever seen in part, and they are durable after `sync`."""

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

    def put(self, digest: str, encoded: Bytes) -> None:
        self.put_all([(digest, encoded)])

    def open(self, digest: str) -> BinaryIO:
        """Like `get`. A back end that can should return a file that does not hold the whole chunk in memory."""
        return io.BytesIO(self.get(digest))

    def add(self, digest: str, data: Bytes) -> None:
        """Stores a plain chunk, unless the store has it."""
        if not self.touch(digest):
            self.put(digest, chunks.encode(data))

    def receive(self, batch: Sequence[Encoded]) -> None:
        """Stores chunks from another machine, after checking them against their names."""
        for digest, encoded in batch:
            chunks.decode(digest, encoded)
        self.put_all(batch)

    def read(self, digest: str) -> Bytes:
        return chunks.decode(digest, self.get(digest))

    def discard_damaged(self, digests: Iterable[str]) -> bool:
        """Deletes those of the chunks that do not match their names, so that they are sent again. Says if any did."""
        found = False
        for digest in digests:
            try:
                self.read(digest)
            except MissingChunk:
                continue
            except SnapshotError:
                self.delete([digest])
                found = True
        return found

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        with threads.Pool(1) as writing:
            for digest, size in wanted.items():
                if size < CHUNK_BYTES:
                    on_chunk(digest, self.read(digest))
                else:  # The next chunk is read and checked meanwhile.
                    writing.start(on_chunk, digest, self.read(digest))


class FolderStore(Store):
    """A folder with a file for each chunk. The folder is created by the first `put`."""

    file_mode = 0o600

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put_all(self, batch: Sequence[Encoded]) -> None:
        for start in range(0, len(batch), _SYNCED_TOGETHER):
            self._put_together(batch[start : start + _SYNCED_TOGETHER])

    def sync(self) -> None:
        for path in (self.folder, self.folder.parent):
            folder = os.open(path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def get(self, digest: str) -> bytes:
        with self.open(digest) as file:
            return file.read()

    def open(self, digest: str) -> BinaryIO:
        try:
            return (self.folder / digest).open("rb", buffering=0)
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

    def _put_together(self, batch: Sequence[Encoded]) -> None:
        """Starts to write every chunk before it waits for the first, so that small ones share the disk's delay."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        drafts = [self.folder / f"{digest}.{os.urandom(4).hex()}" for digest, _ in batch]
        try:
            with contextlib.ExitStack() as stack:
                files = [stack.enter_context(draft.open("xb")) for draft in drafts]
                for file, (_, encoded) in zip(files, batch, strict=True):
                    os.fchmod(file.fileno(), self.file_mode)
                    file.write(encoded)
                    file.flush()
                    if len(batch) > 1:
                        start_writing_out(file.fileno())
                for file in files:
                    os.fsync(file.fileno())
            for draft, (digest, _) in zip(drafts, batch, strict=True):
                draft.replace(self.folder / digest)
        except BaseException:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            raise


def start_writing_out(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Has Linux begin to write what was just written to the disk, without waiting. Unwritten pages stay cached."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
