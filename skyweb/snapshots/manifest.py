"""A snapshot's manifest. Its root chunk is a JSON list of pages, and each page is a chunk with a JSON list of entries.

Entries are sorted by name, and names are relative to the snapshot's folder. A snapshot of a single file has one entry,
named `.`. Stored snapshots have this format, so an entry may only gain fields that have defaults.
"""

import json
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from skyweb.snapshots import chunks
from skyweb.snapshots.chunks import CHUNK_BYTES, DIGEST, Bytes, OnChunk, SnapshotError, Source

MAX_ENTRIES = 250_000
MAX_DEPTH = 100
MAX_NAME_BYTES, MAX_PART_BYTES = 4095, 255
MAX_PACKED_BYTES = 1 << 16  # A file up to this size shares a chunk, called a pack, with its neighbours.
MAX_ROW_CHUNKS = 1024  # A file with more chunks takes several rows of a page, so that no page outgrows a chunk.
_GROUP_ENTRIES = 128  # The average number of entries in a page.
_PAGES_AT_ONCE = 256
_WRITERS = re.compile(r"\d+/\d+:([0-9a-f]+)")
_LOG_NAME = re.compile(r"\.(log|out|err|wandb)$|\.tfevents\.[^/]*$|(^|/)std(out|err)(\.txt)?$")


class Entry(NamedTuple):
    """A file, folder or symbolic link."""

    name: str
    mode: int
    mtime_ns: int = 0
    size: int = 0
    link: str = ""
    sha256: str = ""  # Of a file's bytes. An upload leaves it out for a file of several chunks.
    chunks: tuple[str, ...] = ()
    offset: int = 0  # Where a packed file starts in its chunk.
    is_log: bool = False  # The job has been seen to append to this file.
    first_chunk: int = 0  # In a page: how many of the file's chunks are in earlier rows.
    # In a gang's output, the nodes that wrote it: `STAGE/NODES:RANKS`, with a bit for each rank, in hexadecimal.
    writers: str = ""

    @property
    def content(self) -> tuple[object, ...]:
        """Equal for entries of the same type and bytes, whatever their times and packs."""
        return stat.S_IFMT(self.mode), self.link, self.chunks if len(self.chunks) > 1 else self.sha256

    @property
    def writer_bits(self) -> int:
        found = _WRITERS.match(self.writers)
        return int(found[1], 16) if found else 0

    def pieces(self) -> Iterator[tuple[str, int, int]]:
        """Yields each chunk's digest, the position in the file of the bytes that it holds, and their length."""
        for number, digest in enumerate(self.chunks):
            yield digest, number * CHUNK_BYTES, min(CHUNK_BYTES, self.size - number * CHUNK_BYTES)


class _Sized(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...


Sized = TypeVar("Sized", bound=_Sized)


def has_log_name(name: str) -> bool:
    return bool(_LOG_NAME.search(name))


def groups(entries: Iterable[Sized]) -> Iterator[list[Sized]]:
    """Cuts sorted entries into the groups that share a page and a pack.

    The cuts depend on the names, so adding or changing a file leaves all other groups as they were.
    """
    group: list[Sized] = []
    packed = 0
    for entry in entries:
        group.append(entry)
        if entry.size <= MAX_PACKED_BYTES:
            packed += entry.size
        if is_cut(entry.name) or packed > CHUNK_BYTES - MAX_PACKED_BYTES:
            yield group
            group, packed = [], 0
    if group:
        yield group


def is_cut(name: str) -> bool:
    """Returns whether an entry with this name ends its group in every snapshot."""
    return not zlib.crc32(name.encode("utf-8", "surrogatepass")) % _GROUP_ENTRIES


def write_pages(group: list[Entry], add: OnChunk) -> list[str]:
    """Passes one group's pages to `add`, and returns their digests."""
    rows = [
        entry._replace(chunks=entry.chunks[first : first + MAX_ROW_CHUNKS], first_chunk=first)
        if first or more
        else entry
        for entry in group
        for more in [len(entry.chunks) > MAX_ROW_CHUNKS]
        for first in range(0, len(entry.chunks) or 1, MAX_ROW_CHUNKS)
    ]
    return _write_rows(rows, add)


def write_root(pages: list[str], add: OnChunk) -> str:
    return _write(_encode(pages), add)


def write(entries: Iterable[Entry], add: OnChunk) -> str:
    """Writes the manifest of entries whose chunks exist already, and returns the snapshot's digest."""
    return write_root([page for group in groups(sorted(entries)) for page in write_pages(group, add)], add)


def read(source: Source, digest: str) -> list[Entry]:
    """Returns a snapshot's entries, after checking that they can be extracted safely and whole."""
    return read_pages(source, read_root(source, digest))


def read_pages(source: Source, pages: Sequence[str]) -> list[Entry]:
    """Like `read`, for the pages of one or more whole groups."""
    entries: list[Entry] = []
    leaves: set[str] = set()
    for row in _read_rows(source, pages):
        last = entries[-1] if entries else None
        if (
            last
            and row.first_chunk
            and (last.name, last.size, len(last.chunks)) == (row.name, row.size, row.first_chunk)
        ):
            entries[-1] = last._replace(chunks=last.chunks + row.chunks)
            continue
        if row.first_chunk or (last and (last.name >= row.name or "." in (last.name, row.name))):
            raise SnapshotError(f"The snapshot's entry {row.name[:200]!r} is out of order, or appears twice.")
        if not leaves.isdisjoint(parents(row.name)):
            raise SnapshotError(f"The snapshot's entry {row.name[:200]!r} lies beneath a link or a file.")
        if not stat.S_ISDIR(row.mode):
            leaves.add(row.name)
        entries.append(row)
        if len(entries) > MAX_ENTRIES:
            raise SnapshotError(f"The snapshot has more than {MAX_ENTRIES:,} entries.")
    if any(len(entry.chunks) * CHUNK_BYTES < entry.size for entry in entries):
        raise SnapshotError("The snapshot lacks the end of a file.")
    return entries


def read_root(source: Source, digest: str) -> list[str]:
    """Returns the digests of a snapshot's pages."""
    pages = _decode(chunks.fetch_all(source, [digest], 1 << 16)[digest])
    if not all(isinstance(page, str) and DIGEST.fullmatch(page) for page in pages):
        raise SnapshotError("The snapshot's root is malformed.")
    return pages


def read_page(data: Bytes) -> list[Entry]:
    """Returns a page's rows, after checking each by itself."""
    rows = []
    for fields in _decode(data):
        try:
            fields[6] = tuple(fields[6])
            row = Entry(*fields)
            problem = _problem_with(row)
        except (TypeError, LookupError, UnicodeError):
            raise SnapshotError("A page of the snapshot is malformed.") from None
        if problem:
            raise SnapshotError(f"The snapshot's entry {str(row.name)[:200]!r} {problem}.")
        rows.append(row)
    return rows


def read_accepted_page(data: Bytes) -> list[Entry]:
    """Returns the rows of a page that `read_page` has accepted before. It is several times faster."""
    return [Entry(*fields[:6], tuple(fields[6]), *fields[7:]) for fields in _decode(data)]  # type: ignore[call-arg]


def name_range(data: Bytes) -> tuple[str, str]:
    """Returns the first and the last name in a page that `read_page` has accepted before."""
    if not (rows := _decode(data)):
        raise SnapshotError("A page of the snapshot is empty.")
    return rows[0][0], rows[-1][0]


def parents(name: str) -> Iterator[str]:
    """Yields the folders that contain `name`, innermost first."""
    while name := name.rpartition("/")[0]:
        yield name


def name_problem(name: str, link: str = "") -> str | None:
    """Returns why a file with this name, and a link's target, cannot be in a snapshot, or None."""
    path, target = os.fsencode(name), os.fsencode(link)
    parts = path.split(b"/")
    if b".." in parts or path.startswith(b"/"):
        return "points outside the folder"
    if b"" in parts or (b"." in parts and name != ".") or b"\0" in path + target:
        return "is malformed"
    if len(parts) > MAX_DEPTH:
        return f"is more than {MAX_DEPTH} folders deep"
    if max(len(path), len(target)) > MAX_NAME_BYTES or max(map(len, parts)) > MAX_PART_BYTES:
        return "has too long a name"
    return None


_FIELD_TYPES = [type(value) for value in Entry("", 0)]


def _problem_with(row: Entry) -> str | None:
    if list(map(type, row)) != _FIELD_TYPES or not (0 <= row.mode < 1 << 16 and abs(row.mtime_ns) < 1 << 63):
        return "is malformed"
    if stat.S_ISREG(row.mode):
        count = min(MAX_ROW_CHUNKS, -(-row.size // CHUNK_BYTES) - row.first_chunk)
        is_placed = row.offset == 0 or 0 < row.offset <= CHUNK_BYTES - row.size
        digests = (*row.chunks, row.sha256) if row.sha256 or row.size <= CHUNK_BYTES else row.chunks
        is_valid = min(row.size, row.first_chunk) >= 0 and len(row.chunks) == count and is_placed and not row.link
        is_valid = is_valid and all(map(DIGEST.fullmatch, digests))
    else:
        is_valid = stat.S_ISLNK(row.mode) if row.link else stat.S_ISDIR(row.mode)
        is_valid = is_valid and not (row.size or row.chunks or row.first_chunk or row.name == ".")
    return name_problem(row.name, row.link) if is_valid else "is malformed"


def _read_rows(source: Source, pages: Sequence[str]) -> Iterator[Entry]:
    for start in range(0, len(pages), _PAGES_AT_ONCE):
        batch = pages[start : start + _PAGES_AT_ONCE]
        found = chunks.fetch_all(source, batch, 1 << 15)
        for page in batch:
            yield from read_page(found[page])


def _write_rows(rows: list[Entry], add: OnChunk) -> list[str]:
    if len(page := _encode(rows)) <= CHUNK_BYTES // 4:
        return [_write(page, add)]
    return _write_rows(rows[: len(rows) // 2], add) + _write_rows(rows[len(rows) // 2 :], add)


def _write(data: bytes, add: OnChunk) -> str:
    add(digest := chunks.digest_of(data), data)
    return digest


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _decode(data: Bytes) -> list[Any]:
    try:
        value = json.loads(bytes(data))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise SnapshotError("The snapshot's manifest is malformed.")
    return value
