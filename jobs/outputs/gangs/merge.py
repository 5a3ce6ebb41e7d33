"""Merges the entries of a gang's folders, and gives each node its own back. These are pure functions.

Every node starts an attempt with the merged folder, so it has stale copies of the others' files. The merge is therefore
against that start, called the base. A merged entry records the nodes that wrote it, so that two nodes' versions of a
file are both kept even if they were written in different attempts. A set of nodes is an integer, with a bit per rank.
"""

import itertools
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import SnapshotError
from skyweb.snapshots.manifest import Entry

FOLDER_PREFIX = "skyweb-node-"
_MOVED = ":moved"  # Ends the `writers` of an entry in a node's own folder.
_FOLDER = Entry("", stat.S_IFDIR | 0o755)


@dataclass(frozen=True)
class Gang:
    """Whose merge this is. What another stage or another number of nodes merged counts as ordinary files."""

    stage: int
    nodes: int

    @property
    def everyone(self) -> int:
        return (1 << self.nodes) - 1

    def mark(self, entry: Entry, writers: int) -> Entry:
        return entry._replace(writers=f"{self.stage}/{self.nodes}:{writers:x}" if writers else "")

    def writers_of(self, entry: Entry) -> int:
        return entry.writer_bits if entry.writers.startswith(f"{self.stage}/{self.nodes}:") else 0

    def is_moved(self, entry: Entry) -> bool:
        """Returns whether the entry is in a node's own folder, because another node's version has its name."""
        return entry.writers.endswith(_MOVED) and bool(self.writers_of(entry))


class Merged(NamedTuple):
    entries: list[Entry]  # Sorted.
    conflicts: list[str]  # The new name of each file or link that was moved to a node's own folder.


class _Version(NamedTuple):
    entry: Entry
    nodes: int


_Versions = dict[object, _Version]  # Of one name, by `_identity`.


def merge(
    gang: Gang,
    base: Iterable[Entry],
    held: Iterable[tuple[Entry, int]],
    is_taken: Callable[[str], bool] = lambda name: False,
) -> Merged:
    """Merges the nodes' folders. `held` has their entries, each with the nodes that have it.

    To merge only some names, include their parents, and let `is_taken` say which other names the result has.
    """
    started = _Base(gang, base)
    found: dict[str, _Versions] = defaultdict(dict)
    for entry, nodes in held:
        _add(found[entry.name], entry, nodes)
    kept = {name: left for name, versions in found.items() if (left := _survivors(started.given(name), versions))}
    claims = _with_parents(kept, found)
    entries: dict[str, Entry] = {}
    moved: dict[int, dict[str, Entry]] = defaultdict(dict)
    unavailable: set[str] = set()  # The names of the result that are not folders, and the names beneath them.
    for name in sorted(claims):
        ranked = sorted(claims[name].values(), key=lambda version: version.nodes & -version.nodes)  # By lowest rank.
        if name.rpartition("/")[0] in unavailable:
            unavailable.add(name)
        else:
            entry, nodes = ranked.pop(0)
            entries[name] = gang.mark(entry, 0 if stat.S_ISDIR(entry.mode) else nodes)
            if not stat.S_ISDIR(entry.mode):
                unavailable.add(name)
        for entry, nodes in ranked:
            for rank in ranks(nodes):
                moved[rank][name] = entry
    own_entries = [
        entry
        for rank, versions in moved.items()
        for entry in _move(gang, rank, versions, own_folder(rank, lambda name: name in entries or is_taken(name)))
    ]
    conflicts = sorted(entry.name for entry in own_entries if not stat.S_ISDIR(entry.mode))
    return Merged(sorted([*entries.values(), *own_entries]), conflicts)


def view(gang: Gang, merged: Iterable[Entry], rank: int) -> list[Entry]:
    """Returns the folder that a node starts with: its own versions under their names, and no other node's."""
    return sorted(entry for entry, _ in as_given(gang, merged, 1 << rank))


def as_given(gang: Gang, merged: Iterable[Entry], nodes: int) -> Iterator[tuple[Entry, int]]:
    """Yields the entries that these nodes start with, each with those of them that get it."""
    base = _Base(gang, merged if nodes else ())
    for name in base.shared.keys() | base.own.keys():
        yield from ((given.entry, given.nodes & nodes) for given in base.given(name) if given.nodes & nodes)


def own_folder(rank: int, is_taken: Callable[[str], bool]) -> str:
    """Names the folder for a node's versions. An earlier stage's output may have a folder with the usual name."""
    names = (f"{FOLDER_PREFIX}{rank}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not is_taken(name))


def ranks(nodes: int) -> Iterator[int]:
    while nodes:
        yield (nodes & -nodes).bit_length() - 1
        nodes &= nodes - 1


class _Given(NamedTuple):
    entry: Entry
    nodes: int  # Those that started with this version.
    writers: int


class _Base:
    """A merged folder, as its nodes get it at the start of an attempt."""

    def __init__(self, gang: Gang, entries: Iterable[Entry]) -> None:
        self._gang = gang
        self.shared: dict[str, Entry] = {}
        self.own: dict[str, dict[int, Entry]] = {}  # By name, and then by the node's bit.
        self._own_leaves: dict[str, int] = defaultdict(int)  # The nodes that have their own file or link, by name.
        for entry in entries:
            if not gang.is_moved(entry):
                self.shared[entry.name] = entry
            elif name := entry.name.partition("/")[2]:
                node = gang.writers_of(entry)
                self.own.setdefault(name, {})[node] = entry._replace(name=name, writers="")
                for parent in manifest.parents(name):
                    self.own.setdefault(parent, {}).setdefault(node, _FOLDER._replace(name=parent))
                if not stat.S_ISDIR(entry.mode):
                    self._own_leaves[name] |= node

    def given(self, name: str) -> list[_Given]:
        own = self.own.get(name, {})
        found = [_Given(entry, node, node) for node, entry in own.items()]
        if entry := self.shared.get(name):
            others = sum(own)
            for parent in manifest.parents(name) if self._own_leaves else ():
                others |= self._own_leaves.get(parent, 0)
            found.append(_Given(entry, self._gang.everyone & ~others, self._gang.writers_of(entry)))
        return found


def _survivors(given: list[_Given], held: _Versions) -> _Versions:
    """Returns the versions of one name that are kept, each with its writers. A folder or an inherited file has none.

    A node's new version is always kept. A version in the base is kept for each writer that still has it, unless a node
    that was given it has removed it.
    """
    holders = sum(version.nodes for version in held.values())
    kept: _Versions = {}
    for identity, (entry, nodes) in held.items():
        writers, is_inherited = nodes, False
        for old in given:
            if _identity(old.entry) == identity:
                is_removed = old.nodes & ~holders
                writers &= ~old.nodes | (0 if is_removed else old.writers)
                is_inherited |= not old.writers and not old.nodes & ~nodes
        if writers or is_inherited:
            kept[identity] = _Version(entry, writers)
    return kept


def _with_parents(kept: dict[str, _Versions], found: dict[str, _Versions]) -> dict[str, _Versions]:
    """Makes each node that keeps an entry claim its folders too, even those that another node has removed."""
    inside: dict[str, int] = defaultdict(int)
    for name, versions in kept.items():
        nodes = sum(version.nodes for version in versions.values())
        for parent in manifest.parents(name):
            inside[parent] |= nodes
    claims = dict(kept)
    for name, nodes in inside.items():
        folder = found.get(name, {}).get(_identity(_FOLDER))
        claims[name] = dict(kept.get(name, {}))
        _add(claims[name], folder.entry if folder else _FOLDER._replace(name=name), nodes)
    return claims


def _move(gang: Gang, rank: int, versions: dict[str, Entry], folder: str) -> Iterator[Entry]:
    parents = {parent: _FOLDER for name in versions for parent in manifest.parents(name)}
    named = {f"{folder}/{name}": entry for name, entry in (parents | versions).items()} | {folder: _FOLDER}
    writers = gang.mark(_FOLDER, 1 << rank).writers + _MOVED
    for name, entry in named.items():
        if problem := manifest.name_problem(name, entry.link):
            raise SnapshotError(f"Two nodes wrote one name, and the second copy, {name[:200]!r}, {problem}.")
        yield entry._replace(name=name, writers=writers)


def _add(versions: _Versions, entry: Entry, nodes: int) -> None:
    """Adds an entry to the versions of its name. Of equal entries, the one that was modified last is kept."""
    if same := versions.get(identity := _identity(entry)):
        entry, nodes = max(entry, same.entry, key=lambda one: (one.mtime_ns, one)), nodes | same.nodes
    versions[identity] = _Version(entry, nodes)


def _identity(entry: Entry) -> object:
    """Ignores times and most of the mode, which a restore does not keep exactly on every disk."""
    return entry.content, stat.S_ISREG(entry.mode) and entry.mode & stat.S_IXUSR
