"""Merges the manifests of a gang's parts in the store.

A page that several nodes have is read once. Given the previous merge, only the names that have changed since are merged
again, and only the pages with those names are read and written.
"""

import bisect
import contextlib
import functools
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobs.outputs.gangs import merge
from jobs.outputs.gangs.merge import Gang
from jobs.storage.chunks import Scope
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import MissingChunk, SnapshotError
from skyweb.snapshots.manifest import Entry

_MAX_READ_ENTRIES = 4 * manifest.MAX_ENTRIES  # Bounds the memory of a merge.
_MAX_LOOKUPS = 200_000  # Beyond this many names, it is faster to merge everything.


class Result(NamedTuple):
    digest: str
    parts: Sequence[str]  # The digest of each node's folder, by rank. It is empty for a folder that is as it started.
    conflicts: Sequence[str] = ()  # As in `Merged`. Those that the previous merge had may be left out.


class _Block(NamedTuple):
    """Pages up to a name at which every manifest is cut, so they can be read and replaced by themselves."""

    first: str
    last: str
    pages: tuple[str, ...]


def merge_parts(scope: Scope, gang: Gang, base: str, parts: Sequence[str], previous: Result | None = None) -> Result:
    """Writes the merged manifest. `base` is empty if the attempt started with nothing. Raises SnapshotError."""
    if previous and list(previous.parts) == list(parts):
        return previous
    merger = _Merger(scope, gang, base, parts)
    with contextlib.suppress(MissingChunk):  # The previous parts may have been swept.
        if previous and (result := merger.update(previous)):
            return result
    try:
        merged = merger.merge_names(None)
    except SnapshotError:
        if not base or not all(parts):
            raise
        # A base that the disk has lost must not stop all saves. Without it, stale copies are kept too.
        merged = _Merger(scope, gang, "", parts).merge_names(None)
    return Result(manifest.write(merged.entries, scope.store.add), parts, merged.conflicts)


def view_of(scope: Scope, gang: Gang, digest: str, rank: int) -> str:
    """Returns the digest of the folder that a node gets when its gang starts from a snapshot."""
    return _Merger(scope, gang, digest, ()).view(rank)


def names_missing(scope: Scope, digest: str, other: str) -> set[str]:
    """Returns the names in one snapshot that another lacks. It reads only the pages in which they differ."""
    first, second = (set(manifest.read_root(scope.store, one)) for one in (digest, other))
    found, known = (
        {row.name for page in pages for row in manifest.read_page(scope.store.read(page))}
        for pages in (first - second, second - first)
    )
    return found - known


class _Merger:
    def __init__(self, scope: Scope, gang: Gang, base: str, parts: Sequence[str]) -> None:
        self._scope, self._gang, self._base, self._parts = scope, gang, base, parts
        self._blocks = functools.cache(self._read_blocks)
        self._read: dict[_Block, list[Entry]] = {}
        self._count = 0
        self._types: dict[str, set[bool]] = defaultdict(set)  # Whether each name has been seen as a folder, or not.

    def merge_names(self, names: set[str] | None, taken: Iterable[str] = ()) -> merge.Merged:
        """Merges these names, or all."""
        wanted = None if names is None else _also_in(self.own_folders(self._base)[0], names)
        base = [entry for entry, _ in self._select({self._base: 0}, wanted)]
        holders: dict[str, int] = defaultdict(int)
        for rank, part in enumerate(self._parts):
            holders[part] |= 1 << rank
        unchanged = merge.as_given(self._gang, base, holders.pop("", 0))
        return merge.merge(self._gang, base, [*unchanged, *self._select(holders, names)], set(taken).__contains__)

    def update(self, previous: Result) -> Result | None:
        """Applies the nodes' changes to the previous merge. Returns None if they may affect other names."""
        names = self._changed_names(previous.parts)
        folders, taken = self.own_folders(previous.digest)
        lookups = len(names or ()) * (1 + max(len(folders), len(self.own_folders(self._base)[0])))
        if names is None or lookups > _MAX_LOOKUPS or any(name.startswith(merge.FOLDER_PREFIX) for name in names):
            return None
        merged = self.merge_names(names, taken)
        old = {entry.name: entry for entry, _ in self._select({previous.digest: 0}, _also_in(folders, names))}
        if any(len(types) > 1 for types in self._types.values()):
            return None  # A file and a folder have one name, which decides where all in the folder goes.
        edits: dict[str, Entry | None] = dict.fromkeys(old) | {entry.name: entry for entry in merged.entries}
        for name, entry in old.items():
            if not edits[name] and any(inner.name not in edits for inner in self._inside(previous.digest, name)):
                edits[name] = entry
        return Result(self._edit(previous.digest, edits), self._parts, merged.conflicts)

    def view(self, rank: int) -> str:
        if not (folders := self.own_folders(self._base)[0]):
            return self._base
        moved = [entry for folder in folders for entry in self._inside(self._base, folder)]
        own = merge.view(self._gang, moved, rank)
        hidden = [one for leaf in own if not stat.S_ISDIR(leaf.mode) for one in self._inside(self._base, leaf.name)]
        gone: dict[str, Entry | None] = dict.fromkeys([*folders, *(entry.name for entry in (*moved, *hidden))])
        return self._edit(self._base, gone | {entry.name: entry for entry in own})

    def own_folders(self, digest: str) -> tuple[set[str], set[str]]:
        """Returns a snapshot's folders of nodes' own versions, and the other entries that are named like them."""
        folders: set[str] = set()
        taken: set[str] = set()
        names = {merge.own_folder(rank, taken.__contains__) for rank in range(1, self._gang.nodes)}
        while found := [entry for entry, _ in self._select({digest: 0}, names - folders - taken)]:
            for entry in found:
                (folders if self._gang.is_moved(entry) else taken).add(entry.name)
            names = {merge.own_folder(rank, taken.__contains__) for rank in range(1, self._gang.nodes)}
        return folders, taken

    def _changed_names(self, earlier: Sequence[str]) -> set[str] | None:
        """Returns the names that differ between any node's two parts, with their parents."""
        names: set[str] = set()
        for pair in set(zip(earlier, self._parts, strict=True)):
            if pair[0] != pair[1]:
                if not all(pair) and self._base:
                    return None
                old, new = (set(self._blocks(part)) for part in pair)
                before, after = (
                    {entry for block in blocks for entry in self._entries(block)} for blocks in (old - new, new - old)
                )
                names.update(entry.name for entry in before ^ after)
        return names | {parent for name in names for parent in manifest.parents(name)}

    def _inside(self, digest: str, folder: str) -> Iterator[Entry]:
        blocks, bounds = self._blocks(digest), (f"{folder}/", f"{folder}0")  # "0" is the character after "/".
        first, last = (bisect.bisect_left(blocks, bound, key=lambda block: block.last) for bound in bounds)
        for entries in map(self._entries, blocks[first : last + 1]):
            start, end = (bisect.bisect_left(entries, bound, key=lambda entry: entry.name) for bound in bounds)
            yield from entries[start:end]

    def _edit(self, digest: str, edits: dict[str, Entry | None]) -> str:
        """Writes a copy of a manifest in which entries are replaced, added, or removed where the edit is None."""
        blocks, add = self._blocks(digest) or [_Block("", "", ())], self._scope.store.add
        names, done = sorted(edits), 0
        pages: list[str] = []
        pending: list[Entry] = []
        for block in blocks:
            is_final = block is blocks[-1]
            end = len(names) if is_final else bisect.bisect_right(names, block.last)
            if end == done and not pending:
                pages += block.pages
                continue
            added = [entry for name in names[done:end] if (entry := edits[name])]
            pending += sorted([*added, *(entry for entry in self._entries(block) if entry.name not in edits)])
            done = end
            if is_final or (pending and manifest.is_cut(pending[-1].name)):
                pages += [page for group in manifest.groups(pending) for page in manifest.write_pages(group, add)]
                pending = []
        return manifest.write_root(pages, add)

    def _select(self, holders: dict[str, int], names: set[str] | None) -> Iterator[tuple[Entry, int]]:
        """Yields the snapshots' entries with these names, or all, each with the nodes whose snapshots have it."""
        blocks: dict[_Block, int] = defaultdict(int)
        for digest, nodes in holders.items():
            for block in self._blocks(digest):
                blocks[block] |= nodes
        wanted = sorted(names or ())
        for block, nodes in blocks.items():
            if names is None:
                yield from ((entry, nodes) for entry in self._entries(block))
            elif bisect.bisect_left(wanted, block.first) < bisect.bisect_right(wanted, block.last):
                for entry in self._entries(block):
                    if entry.name in names:
                        name = entry.name.partition("/")[2] if self._gang.is_moved(entry) else entry.name
                        self._types[name].add(stat.S_ISDIR(entry.mode))
                        yield entry, nodes

    def _entries(self, block: _Block) -> list[Entry]:
        if block not in self._read:
            self._read[block] = entries = manifest.read_pages(self._scope.store, block.pages)
            self._count += len(entries)
            if self._count > _MAX_READ_ENTRIES:
                raise SnapshotError(f"The nodes' folders have more than {_MAX_READ_ENTRIES:,} different entries.")
            if entries and entries[0].name == ".":
                raise SnapshotError("A node's part must be a folder, not a file.")
        return self._read[block]

    def _read_blocks(self, digest: str) -> list[_Block]:
        blocks: list[_Block] = []
        for page in manifest.read_root(self._scope.store, digest) if digest else ():
            first, last = _name_range(self._scope, page)
            if blocks and (first == blocks[-1].last or not manifest.is_cut(blocks[-1].last)):
                blocks[-1] = _Block(blocks[-1].first, last, (*blocks[-1].pages, page))
            else:
                blocks.append(_Block(first, last, (page,)))
        return blocks


def _also_in(folders: set[str], names: set[str]) -> set[str]:
    return names | folders | {f"{folder}/{name}" for folder in folders for name in names}


@functools.lru_cache(16_384)
def _name_range(scope: Scope, page: str) -> tuple[str, str]:
    return manifest.name_range(scope.store.read(page))
