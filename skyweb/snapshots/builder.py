"""Turns listed files into a snapshot, and reads only those that changed since the last one."""

import hashlib
import marshal
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from skyweb.snapshots import chunks, manifest, threads
from skyweb.snapshots.chunks import CHUNK_BYTES, OnChunk
from skyweb.snapshots.manifest import MAX_PACKED_BYTES, Entry
from skyweb.snapshots.tree import File

Read = Callable[[File, int, int], bytes]  # Given a file, an offset and a length. It may raise `tree.Changed`.


@dataclass
class Index:
    """What an earlier snapshot made of the files that it read. The keys are hashes of `File`s. It can be kept as JSON.

    It is valid only while the receiver has that snapshot's chunks. If the receiver says that some are missing, build
    again with an empty index.
    """

    pages: dict[str, list[str]] = field(default_factory=dict)  # A group of files -> the digests of its pages.
    files: dict[str, list[str]] = field(default_factory=dict)  # A large file -> its SHA-256, and then its chunks.

    def remember(self, file: File, entry: Entry) -> None:
        if file.size > MAX_PACKED_BYTES:
            self.files[_file_key(file)] = [entry.sha256, *entry.chunks]


class Builder:
    """Builds one snapshot of `files`.

    `is_stable` says whether a file cannot change without its times changing; only those enter the new index.
    `with_sha256` hashes each large file as a whole too, which outputs list for users.
    """

    def __init__(
        self, files: Iterable[File], known: Index, is_stable: Callable[[File], bool], with_sha256: bool = False
    ) -> None:
        self.index = Index()  # Complete once `build` has returned.
        self._known, self._is_stable, self._with_sha256 = known, is_stable, with_sha256
        self._groups = [(_key(list(zip(*group, strict=True))), group) for group in manifest.groups(sorted(files))]
        # The files that `build` will read.
        self.unread = [
            file
            for key, group in self._groups
            if key not in known.pages
            for file in group
            if file.size and (file.size <= MAX_PACKED_BYTES or _file_key(file) not in known.files)
        ]

    def build(self, read: Read, add: OnChunk) -> str:
        """Passes every chunk that the index does not know to `add`, and returns the snapshot's digest."""
        pages: list[str] = []
        for key, group in self._groups:
            if key in self._known.pages:
                pages += self.index.pages.setdefault(key, self._known.pages[key])
                large = (_file_key(file) for file in group if file.size > MAX_PACKED_BYTES)
                self.index.files.update({one: self._known.files[one] for one in large})
                continue
            written = manifest.write_pages(self._entries(group, read, add), add)
            pages += written
            if all(map(self._is_stable, group)):
                self.index.pages[key] = written
        return manifest.write_root(pages, add)

    def _entries(self, group: list[File], read: Read, add: OnChunk) -> list[Entry]:
        small = {file.name: read(file, 0, file.size) for file in group if 0 < file.size <= MAX_PACKED_BYTES}
        pack = b"".join(small.values())
        pack_digest, offset, entries = chunks.digest_of(pack), 0, []
        if pack:
            add(pack_digest, pack)
        for file in group:
            mode = stat.S_IFMT(file.mode) | (file.mode & 0o777)
            entry = Entry(file.name, mode, file.mtime_ns, file.size, file.link, is_log=file.is_log)
            if file.size > MAX_PACKED_BYTES:
                sha256, *digests = self._known.files.get(_file_key(file)) or self._split(file, read, add)
                entry = entry._replace(sha256=sha256, chunks=tuple(digests))
                if self._is_stable(file):
                    self.index.remember(file, entry)
            elif file.size:
                entry = entry._replace(sha256=chunks.digest_of(small[file.name]), chunks=(pack_digest,), offset=offset)
                offset += file.size
            elif stat.S_ISREG(mode):
                entry = entry._replace(sha256=chunks.digest_of(b""))
            entries.append(entry)
        return entries

    def _split(self, file: File, read: Read, add: OnChunk) -> list[str]:
        """Returns a large file's SHA-256 (or "", if it is not wanted), and then the digests of its chunks."""
        whole, digests = hashlib.sha256(), []
        needs_own_hash = self._with_sha256 and file.size > CHUNK_BYTES
        with threads.Pool(1) as hashing:
            for offset in range(0, file.size, CHUNK_BYTES):
                data = read(file, offset, min(CHUNK_BYTES, file.size - offset))
                if needs_own_hash:
                    hashing.start(whole.update, data)
                digests.append(chunks.digest_of(data))
                add(digests[-1], data)
        return [whole.hexdigest() if needs_own_hash else digests[0] if len(digests) == 1 else "", *digests]


def _file_key(file: File) -> str:
    return _key(file[:6])


def _key(value: list[Any] | tuple[Any, ...]) -> str:
    # `marshal` takes half the time of JSON. Its version 2 gives equal values the same bytes.
    return hashlib.sha256(marshal.dumps(value, 2)).hexdigest()[:32]
