"""Tells whether a merged folder has every node's share of its newest checkpoint. These are pure functions.

A node can tell only that its own files are whole. Another node may not have begun its shard, or may have been killed
while writing it. That shows in the merged folder, by comparison with the gang's last whole snapshot.
"""

import stat
from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple

from jobs.outputs.gangs.merge import Gang, ranks
from skyweb.agent.checkpoints import names
from skyweb.snapshots import manifest
from skyweb.snapshots.manifest import Entry

ONE_CHECKPOINT = 60  # Seconds within which the nodes write their shards of one checkpoint.


class _File(NamedTuple):
    name: str  # As its writers know it.
    folder: str  # The checkpoint's, such as `step-20`, if it is in one.
    writers: int
    mtime_ns: int
    content: object


def whole_entries(
    gang: Gang, before: list[Entry], merged: list[Entry], cut: Set[str] = frozenset(), max_gap: float | None = None
) -> list[Entry] | None:
    """Returns the entries to start from: all, or all but an incomplete new checkpoint. None means that there are none.

    `before` is the last whole snapshot, and `cut` names what some node must do without. With `max_gap`, files that have
    no step in their names belong together only if they were written within so many seconds.
    """
    old, new = _files(gang, before), _files(gang, merged)
    old_steps, new_steps = _steps(old), _steps(new)
    left_out, shared = set(cut) | _other_shares(cut, old, new), set()
    for family, steps in new_steps.items():
        earlier = old_steps.get(family, {})
        if everyone := _sharers([*earlier.values(), *steps.values()]):
            shared.add(family)
        rest = [folder for folder in steps if folder not in cut]
        # Nodes that were at different steps in the last snapshot too do not keep in step.
        if earlier and _writers([*earlier.values()][-1]) & everyone != everyone:
            everyone = 0
        if rest and _lacks_shards(steps[rest[-1]], everyone, earlier | steps):
            left_out.add(rest.pop())
        if len(rest) < len(steps) and (_writers(steps[rest[-1]]) & everyone != everyone if rest else earlier):
            return None

    def is_kept(name: str) -> bool:
        return not left_out or (name not in left_out and left_out.isdisjoint(manifest.parents(name)))

    def loose(files: list[_File]) -> list[_File]:
        return [file for file in files if names.family(file.folder) not in shared]

    kept = loose([file for file in new if is_kept(file.name)])
    old_families, new_families = _families(loose(old)), _families(kept)
    is_cut = not all(names.checkpoint_folder(f"{name}/") for name in cut)
    if any(_is_out_of_step(old_families[family], files, is_cut, max_gap) for family, files in new_families.items()):
        return None
    if not left_out:
        return merged
    # A file that was written after the checkpoint, such as `latest`, may name it.
    times = [file.mtime_ns for file in new if file.name not in cut and not is_kept(file.name)]
    if times and max((file.mtime_ns for file in set(kept) - set(old)), default=0) >= min(times):
        return None
    return [entry for entry in merged if is_kept(_own_name(gang, entry))]


def _other_shares(cut: Set[str], old: list[_File], new: list[_File]) -> set[str]:
    """Returns the new shards that belong with a cut one, as `model-rank1.pt` does with `model-rank0.pt`."""

    def checkpoint_of(name: str) -> tuple[object, ...] | None:
        key = names.place_in_series(name)[1]
        is_shard = names.is_checkpoint(name) and key != names.numbers(name)
        return (name.rpartition("/")[0], *key) if is_shard else None

    spoilt, known = set(filter(None, map(checkpoint_of, cut))), {file.name for file in old}
    return {file.name for file in new if spoilt and file.name not in known and checkpoint_of(file.name) in spoilt}


def _lacks_shards(files: list[_File], everyone: int, steps: dict[str, list[_File]]) -> bool:
    """A folder with another kind of file, such as a model that one node has gathered, is not a sharded checkpoint."""
    if _writers(files) & everyone == everyone:
        return False
    usual = {names.family(file.name) for other in steps.values() if other is not files for file in other}
    return all(names.family(file.name) in usual for file in files)


def _is_out_of_step(old: list[_File], new: list[_File], is_cut: bool, max_gap: float | None) -> bool:
    """Whether some nodes' files of one family, such as `shard-#.pt`, may be of an earlier step than the others'."""
    nodes, changed = _writers(old + new), set(new) - set(old)
    if all(file.writers == nodes for file in new) or not changed or _is_one_step(new, nodes):
        return False
    is_behind = _writers(changed) != nodes
    if names.is_checkpoint(new[0].name):
        was_together = _writers(old) == nodes and _gap(old) < ONE_CHECKPOINT
        if is_cut or _is_one_step(old, nodes) or (is_behind and was_together):
            return True
    return max_gap is not None and (is_behind or _gap(new) > max_gap)


def _is_one_step(files: list[_File], nodes: int) -> bool:
    """Whether the newest file of each node has the same step in its name, as `ckpt-20-rank1.pt` has."""
    steps = [(names.place_in_series(file.name)[1], file) for file in files]
    newest = max((step for step, _ in steps), default=[])
    return bool(newest) and _writers(file for step, file in steps if step == newest) == nodes


def _gap(files: list[_File]) -> float:
    """Returns the seconds between the nodes' last writes."""
    last = {rank: file.mtime_ns for file in sorted(files, key=lambda one: one.mtime_ns) for rank in ranks(file.writers)}
    return (max(last.values()) - min(last.values())) / 1e9


def _sharers(folders: list[list[_File]]) -> int:
    """Returns the nodes that have written in one of these checkpoints along with another node."""
    return _writers(file for files in folders if _writers(files).bit_count() > 1 for file in files)


def _writers(files: Iterable[_File]) -> int:
    nodes = 0
    for file in files:
        nodes |= file.writers
    return nodes


def _steps(files: list[_File]) -> dict[str, dict[str, list[_File]]]:
    """Returns each series of checkpoint folders, oldest first. Folders of numbered samples or runs are not one."""
    folders = defaultdict(list)
    for file in files:
        folders[file.folder].append(file)
    found: dict[str, dict[str, list[_File]]] = defaultdict(dict)
    for folder in sorted(filter(None, folders), key=names.numbers):
        if not folder.rpartition("/")[2][0].isdigit() or any(names.is_checkpoint(one.name) for one in folders[folder]):
            found[names.family(folder)][folder] = folders[folder]
    return found


def _families(files: list[_File]) -> dict[str, list[_File]]:
    found = defaultdict(list)
    for file in files:
        found[names.family(file.name)].append(file)
    return found


def _files(gang: Gang, entries: list[Entry]) -> list[_File]:
    return [
        _File(name, names.checkpoint_folder(name), gang.writers_of(entry), entry.mtime_ns, entry.content)
        for entry in entries
        if not (stat.S_ISDIR(entry.mode) or entry.is_log or names.is_temporary(name := _own_name(gang, entry)))
    ]


def _own_name(gang: Gang, entry: Entry) -> str:
    return entry.name.partition("/")[2] if gang.is_moved(entry) else entry.name
