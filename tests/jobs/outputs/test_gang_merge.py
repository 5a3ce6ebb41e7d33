"""Merging the folders of a task's nodes: examples, and seeded histories over several attempts."""

import hashlib
import random
import stat

import pytest

from jobs.outputs.gangs import manifests, merge
from jobs.outputs.gangs.merge import Gang
from jobs.storage.chunks import Scope
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import CHUNK_BYTES, SnapshotError
from skyweb.snapshots.manifest import Entry
from skyweb.snapshots.store import FolderStore

TEXTS = {}
TWO, THREE = Gang(0, 2), Gang(0, 3)


def entries(files):
    """Makes entries from a dict of each name's text, or None for a folder."""
    found = []
    folders = {parent: None for path in files for parent in manifest.parents(path)}
    for name, text in (folders | files).items():
        if text is None:
            found.append(Entry(name, stat.S_IFDIR | 0o755))
        else:
            TEXTS[digest := hashlib.sha256(text.encode()).hexdigest()] = text
            found.append(Entry(name, stat.S_IFREG | 0o644, size=len(text), sha256=digest, chunks=(digest,)))
    return sorted(found)


def contents(found):
    return {entry.name: TEXTS.get(entry.sha256) for entry in found}


def files(found):
    return {name: text for name, text in contents(found).items() if text}


def merged(gang, base, *folders):
    held = [(entry, 1 << rank) for rank, folder in enumerate(folders) for entry in entries(folder)]
    return merge.merge(gang, base, held).entries


def views(gang, snapshot):
    return [files(merge.view(gang, snapshot, rank)) for rank in range(gang.nodes)]


def test_stale_copies_of_another_nodes_shard_do_not_come_back():
    base = merged(TWO, [], {"1/a": "a1", "latest": "1"}, {"1/b": "b1"})
    result = merged(TWO, base, {"2/a": "a2", "1/b": "b1", "latest": "2"}, {"2/b": "b2", "1/a": "a1", "latest": "1"})
    assert files(result) == {"2/a": "a2", "2/b": "b2", "latest": "2"}


def test_a_change_beats_a_removal_and_keeps_its_folder():
    base = merged(TWO, [], {"d/a": "a"}, {"d/b": "b"})
    assert contents(merged(TWO, base, {}, {"d/a": "a", "d/b": "new"})) == {"d": None, "d/b": "new"}


def test_the_lowest_rank_keeps_a_name_and_each_node_gets_its_own_version_back():
    result = merged(THREE, [], {}, {"d/f": "one", "same": "x"}, {"d/f": "two", "same": "x"})
    assert files(result) == {"d/f": "one", "same": "x", "skyweb-node-2/d/f": "two"}
    assert [view["d/f"] for view in views(THREE, result)] == ["one", "one", "two"]
    assert all(view.keys() == {"d/f", "same"} for view in views(THREE, result))


def test_a_file_and_a_folder_of_one_name_are_both_kept():
    result = merged(THREE, [], {"a": "file", "b/x": "0"}, {"a/x": "1", "b": "file"}, {})
    assert files(result) == {"a": "file", "b/x": "0", "skyweb-node-1/a/x": "1", "skyweb-node-1/b": "file"}
    assert views(THREE, result)[:2] == [{"a": "file", "b/x": "0"}, {"a/x": "1", "b": "file"}]
    assert merged(THREE, result, *views(THREE, result)) == result


def test_a_result_is_not_replaced_by_another_nodes_result_from_a_later_attempt():
    base = merged(TWO, [], {"result": "first"}, {})
    result = merged(TWO, base, {"result": "first"}, {"result": "second"})
    assert files(result) == {"result": "first", "skyweb-node-1/result": "second"}


def test_any_node_may_replace_a_file_from_an_earlier_stage():
    base = merged(TWO, [], {"model": "old"}, {})
    assert files(merged(Gang(1, 2), base, {"model": "old"}, {"model": "new"})) == {"model": "new"}


@pytest.mark.parametrize("later", [Gang(1, 2), Gang(0, 3)])
def test_another_gang_gets_the_merged_folder_and_keeps_its_own_conflicts_apart(later):
    base = merged(TWO, [], {"log": "0"}, {"log": "1"})
    folders = views(later, base)
    assert folders == [{"log": "0", "skyweb-node-1/log": "1"}] * later.nodes
    folders[0]["log"], folders[1]["log"] = "2", "3"
    result = merged(later, base, *folders)
    assert files(result) == {"log": "2", "skyweb-node-1/log": "1", "skyweb-node-1-2/log": "3"}
    assert views(later, result)[1] == {"log": "3", "skyweb-node-1/log": "1"}


def test_a_second_copy_whose_name_would_be_too_deep_is_refused():
    name = "/".join("d" * manifest.MAX_DEPTH)
    with pytest.raises(SnapshotError, match="Two nodes wrote one name"):
        merged(TWO, [], {name: "0"}, {name: "1"})


def change(folder, name, text):
    """Writes or removes a name, as a job would after clearing the way. Returns the texts that it removed."""
    gone = [other for other in folder if other == name or other.startswith(f"{name}/")]
    gone += [parent for parent in manifest.parents(name) if text and folder.get(parent)]
    removed = {folder.pop(other) for other in gone if other != name or not text}
    if text:
        folder.update(dict.fromkeys(manifest.parents(name)) | {name: text})
    return removed


def random_name(rng, letters="abc"):
    return "/".join(rng.choices([*letters, *letters, "skyweb-node-1"], k=rng.randint(1, 3)))


@pytest.mark.parametrize("seed", range(8))
def test_what_a_node_wrote_is_kept_once_and_given_back_until_it_is_removed(seed):
    rng = random.Random(seed)
    for _ in range(25):
        gang, base, count = Gang(0, rng.randint(2, 5)), [], 0
        written = [{} for _ in range(gang.nodes)]
        for _attempt in range(5):
            folders = [contents(merge.view(gang, base, rank)) for rank in range(gang.nodes)]
            assert contents(merged(gang, base, *folders)) == contents(base)
            started, removed = [dict(folder) for folder in folders], set()
            for _ in range(rng.randint(0, 8)):
                rank, name, count = rng.randrange(gang.nodes), random_name(rng), count + 1
                text = f"text {count}" if rng.random() < 0.8 else None
                change(folders[rank], name, text)
                written[rank][name] = text
            for before, after in zip(started, folders, strict=True):
                removed |= {text for name, text in before.items() if name not in after}
            for own, folder in zip(written, folders, strict=True):
                for name in [name for name, text in own.items() if not text or folder.get(name) != text]:
                    del own[name]
            base = merged(gang, base, *folders)
            kept = list(files(base).values())
            assert len(kept) == len(set(kept))
            assert set(kept) <= {text for own in written for text in own.values()}
            for own, view in zip(written, views(gang, base), strict=True):
                for name in [name for name, text in own.items() if text in removed]:
                    del own[name]
                assert own.items() <= view.items()
            assert entries(contents(base)) == [entry._replace(writers="") for entry in base]


@pytest.fixture
def scope(tmp_path, monkeypatch, settings):
    settings.HOME = settings.OUTPUT_DIR = tmp_path
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return Scope.of_outputs(1)


def stored(scope, folder):
    return manifest.write(entries(folder), scope.store.add)


@pytest.mark.parametrize("seed", range(6))
def test_merging_only_the_changes_gives_the_same_snapshot_as_merging_everything(seed, scope, monkeypatch):
    monkeypatch.setattr(manifest, "_GROUP_ENTRIES", 4)
    rng, base = random.Random(seed), ""
    for attempt in range(4):
        gang, previous = Gang(attempt // 3, 3), None
        starts = [manifests.view_of(scope, gang, base, rank) if base else "" for rank in range(3)]
        folders = [contents(manifest.read(scope.store, start)) if start else {} for start in starts]
        for rank in range(3 if base else 0):
            assert folders[rank] == contents(merge.view(gang, manifest.read(scope.store, base), rank))
        parts = [""] * 3
        for number in range(15):
            for rank in rng.sample(range(3), rng.randint(1, 3)):
                name = random_name(rng) if rng.random() < 0.15 else f"{rng.choice('def')}/g/{rng.randrange(6)}"
                if rng.random() < 0.7:
                    change(folders[rank], name, rng.choice(["same", f"{attempt} {number} {rank}"]))
                else:
                    change(folders[rank], rng.choice([name, name[0]]), None)
                parts[rank] = stored(scope, folders[rank])
            previous = manifests.merge_parts(scope, gang, base, list(parts), previous)
            found = manifest.read(scope.store, previous.digest)
            expected = merged(gang, manifest.read(scope.store, base) if base else [], *folders)
            assert found == expected
            assert previous.digest == manifest.write(expected, scope.store.add)
        base = previous.digest


def test_a_small_change_on_one_of_many_nodes_reads_few_pages(scope, monkeypatch):
    gang = Gang(0, 64)
    folders = [{f"{rank:02}/{number}": "x" for number in range(150)} | {"log": f"{rank}"} for rank in range(64)]
    parts = [stored(scope, folder) for folder in folders]
    first = manifests.merge_parts(scope, gang, "", parts)
    assert len(first.conflicts) == 63
    parts = [*parts[:9], stored(scope, folders[9] | {"09/7": "new"}), *parts[10:]]
    manifests.merge_parts(scope, gang, "", parts, first)  # Fills the cache of the pages' names.
    read, get = [], FolderStore.get
    monkeypatch.setattr(FolderStore, "get", lambda store, digest: read.append(digest) or get(store, digest))
    second = manifests.merge_parts(scope, gang, "", parts, first)
    assert len(set(read) - set(parts)) < 25
    assert second.digest == manifests.merge_parts(scope, gang, "", parts).digest


def test_a_file_that_fills_several_pages_is_merged_whole(scope):
    chunks = tuple(f"{number:064x}" for number in range(20_000))
    large = Entry("model", stat.S_IFREG | 0o644, size=len(chunks) * CHUNK_BYTES, chunks=chunks)
    parts = [manifest.write([large], scope.store.add), stored(scope, {"n": "1"})]
    first = manifests.merge_parts(scope, TWO, "", parts)
    second = manifests.merge_parts(scope, TWO, "", [parts[0], stored(scope, {"n": "2"})], first)
    assert [len(entry.chunks) for entry in manifest.read(scope.store, second.digest)] == [20_000, 1]
