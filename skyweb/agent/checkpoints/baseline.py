"""Compares an output with its last whole snapshot, to tell which files look incomplete and which can be left out."""

import functools
import stat
from collections.abc import Collection, Iterable, Set

from skyweb.agent.checkpoints import names
from skyweb.agent.checkpoints.folder import Files
from skyweb.snapshots import manifest
from skyweb.snapshots.tree import File

SIZE_SLACK = 4096  # Two checkpoints of one job differ in size by a few bytes, or by this many or a thousandth at most.
MAX_MISSING_SHARE = 0.1


class Comparison:
    """The output's present `files`, beside the `saved` files of its last whole snapshot."""

    def __init__(self, files: Files, saved: Files, foreign: Set[str] = frozenset()) -> None:
        """`foreign` names the saved files that other nodes wrote. This node's next checkpoint will not have them."""
        self.files, self.saved, self._foreign = files, saved, foreign
        # The files and links that the snapshot lacks, or has another version of.
        self.changed = [
            file
            for file in files.values()
            if not stat.S_ISDIR(file.mode) and not ((old := saved.get(file.name)) and old[2:4] == file[2:4])
        ]

    def usual_size(self, file: File) -> int | None:
        """Returns the size of the file's saved version, or else of the same file in the checkpoint before it."""
        if old := self.saved.get(file.name):
            return old.size
        own = names.numbers(file.name)
        earlier = [(key, size) for key, size in self._families.get(names.family(file.name), ()) if key < own]
        # Among a checkpoint's shards, the one with the same last number is the same shard.
        return max(earlier, key=lambda one: (one[0][1:] == own[1:], one[0]))[1] if earlier else None

    def is_short(self, file: File, share: float = 0.999) -> bool:
        """Whether the file is smaller than `share` of its usual size, or is empty although it usually is not."""
        usual = self.usual_size(file) or 0
        return file.size < min(usual * share, usual - SIZE_SLACK) or file.size == 0 < usual

    def has_usual_size(self, file: File) -> bool:
        return self.usual_size(file) is not None and not self.is_short(file)

    def incomplete_folders(self, recent: Iterable[File]) -> set[str]:
        """Returns the new checkpoint folders around `recent` that lack a file which the checkpoint before them has."""
        new = {folder for file in recent if (folder := names.checkpoint_folder(file.name))} - self.saved.keys()
        contents: dict[str, set[str]] = {}
        for name in {*self.saved, *self.files} - self._foreign if new else ():
            if (folder := names.checkpoint_folder(name)) and not names.is_temporary(name[len(folder) :]):
                contents.setdefault(folder, set()).add(names.family(name[len(folder) :]))

        def is_incomplete(folder: str) -> bool:
            siblings = [one for one in contents if names.family(one) == names.family(folder)]
            earlier = [one for one in siblings if names.numbers(one) < names.numbers(folder)]
            return bool(earlier) and contents.get(folder, set()) < contents[max(earlier, key=names.numbers)]

        # A folder that is named by a bare number may be a run or a sample, whose files need not match its sibling's.
        with_weights = {names.checkpoint_folder(name) for name in self.files if new and names.is_checkpoint(name)}
        return set(filter(is_incomplete, new & with_weights))

    def awaits_checkpoint(self) -> bool:
        """Whether the saved checkpoint has been deleted, and nothing of its size has been written in its place."""
        return self._lost_bytes(self.files) > 2 * sum(file.size for file in self.changed if not file.is_log)

    def without(self, unfinished: Collection[File], logs: Collection[str], scratch: Collection[str]) -> Files | None:
        """Returns the files less the `unfinished` ones and the rest of their checkpoints.

        Returns None if what remains might not be a state to start from: an unfinished file has replaced a saved one,
        the previous checkpoint is deleted already, or other files may refer to the unfinished one.
        """
        left_out: set[str] = set()
        for file in unfinished:
            folder = names.checkpoint_folder(file.name)
            if folder and folder not in self.saved and self._holds_weights(folder):
                left_out.add(folder)
            elif names.is_temporary(file.name):
                left_out.add(file.name)
            elif names.is_checkpoint(file.name) or self.usual_size(file) is not None:
                parts = [file.name, *self._rest_of_checkpoint(file, logs)]
                if not self.saved.keys().isdisjoint(parts):
                    return None
                left_out.update(parts)
            elif file.name in scratch:
                left_out.add(file.name)
            else:
                return None
        kept = {
            name: file
            for name, file in self.files.items()
            if name not in left_out and left_out.isdisjoint(manifest.parents(name))
        }
        return None if self._lost_bytes(kept, unfinished) else kept

    @functools.cached_property
    def _families(self) -> dict[str, list[tuple[list[int], int]]]:
        found: dict[str, list[tuple[list[int], int]]] = {}
        for file in (self.files | self.saved).values():
            if stat.S_ISREG(file.mode) and (key := names.numbers(file.name)):
                found.setdefault(names.family(file.name), []).append((key, file.size))
        return found

    def _holds_weights(self, folder: str) -> bool:
        """Whether a numbered folder is a checkpoint. If its name is only a number, its files must say so."""
        inside = (name for name in self.files if name.startswith(f"{folder}/"))
        return not folder.rpartition("/")[2][0].isdigit() or any(map(names.is_checkpoint, inside))

    def _rest_of_checkpoint(self, file: File, logs: Collection[str]) -> list[str]:
        """Returns the changed files that belong with `file`, as `model-20.pt` does with `optimizer-20.pt`."""
        folder, key = file.name.rpartition("/")[0], names.numbers(file.name)
        return [
            other.name
            for other in (self.changed if names.is_checkpoint(file.name) else ())
            if other.name.rpartition("/")[0] == folder and names.numbers(other.name) == key
            if names.is_checkpoint(other.name) and other.name not in logs
        ]

    def _lost_bytes(self, kept: Files, unfinished: Collection[File] = ()) -> int:
        """Returns the size of the saved files that are gone with none of their family left, if they matter."""
        if self.saved.keys() <= kept.keys():
            return 0
        present = set(map(names.family, kept))
        saved = [file for file in self.saved.values() if not (file.is_log or names.is_temporary(file.name))]
        saved = [file for file in saved if file.name not in self._foreign]
        gone = [file for file in saved if file.name not in kept and names.family(file.name) not in present]
        awaited, size = {names.family(file.name) for file in unfinished}, sum(file.size for file in gone)
        has_checkpoint = any(names.is_checkpoint(file.name) or names.family(file.name) in awaited for file in gone)
        return size if has_checkpoint or size > MAX_MISSING_SHARE * sum(file.size for file in saved) else 0
