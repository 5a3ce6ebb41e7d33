"""Uploads that come as tars."""

import gzip
import hashlib
import os
import random
import subprocess
import tarfile
import tracemalloc

import pytest

from jobs.storage import tars
from jobs.storage.chunks import Scope
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import SnapshotError
from skyweb.snapshots.extract import extract

ROOMY = 10**9


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "src" / ("long" * 40)).mkdir(parents=True)
    (root / "empty").mkdir()
    (root / "src" / ("long" * 40) / "données 数据.txt").write_text("deep")
    (root / os.fsdecode(b"latin-\xe9")).write_bytes(bytes(range(256)) * 5)
    (root / "run.sh").write_text("echo hi")
    (root / "run.sh").chmod(0o700)
    (root / "near").symlink_to("./src/")
    (root / "far").symlink_to("/nowhere" + "/x" * 100)
    return root


def contents(root):
    return {
        str(path.relative_to(root)): os.readlink(path)  # noqa: PTH115
        if path.is_symlink()
        else path.is_dir() or (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in root.rglob("*")
    }


def member(name, kind=tarfile.REGTYPE, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def link(name, target):
    return member(name, tarfile.SYMTYPE, linkname=str(target))


def saved(tmp_path, *members, end=bytes(1024)):
    packed = tmp_path / "made.tar.gz"
    packed.write_bytes(gzip.compress(b"".join(members) + end))
    return packed


def unpacked(packed, name="job"):
    scope, destination = Scope(packed.parent / "chunks/1"), packed.parent / name
    extract(scope.store, manifest.read(scope.store, tars.to_snapshot(packed, scope)), destination, packed.parent)
    return destination


@pytest.mark.parametrize("dialect", ["gnu", "pax"])
def test_an_archive_from_the_tar_program_arrives_with_its_modes_and_times(project, tmp_path, dialect):
    packed = tmp_path / "packed"
    (project / "large").write_bytes(bytes(range(251)) * 20_000)
    os.utime(project / "run.sh", (0, 1_600_000_000))
    subprocess.run(["tar", f"--format={dialect}", "-czf", packed, "."], cwd=project, check=True)
    tar = gzip.decompress(packed.read_bytes())
    assert tars.check(packed, ROOMY) == (hashlib.sha256(tar).hexdigest(), len(tar))
    assert contents(job := unpacked(packed)) == contents(project)
    assert ((job / "run.sh").stat().st_mode & 0o777, (job / "run.sh").stat().st_mtime) == (0o700, 1_600_000_000)


def test_a_single_file_and_an_empty_folder_become_the_destination(tmp_path):
    assert unpacked(saved(tmp_path, member(".", data=b"alone")), "file").read_text() == "alone"
    assert list(unpacked(saved(tmp_path, member(".", tarfile.DIRTYPE)), "empty").iterdir()) == []


REFUSED = {
    "absolute": ([member("/abs")], "outside"),
    "parent": ([member("a/../../b")], "outside"),
    "parent in a long name": ([member("a" * 150 + "/../../b")], "outside"),
    "beneath a link": ([link("a", ".."), member("a/b")], "beneath"),
    "link over a folder": ([member("a/b"), link("a", "..")], "beneath"),
    "beside a single file": ([member("."), member("b")], "beneath"),
    "root as a link": ([link(".", "..")], "malformed"),
    "duplicate": ([member("a"), member("./a")], "twice"),
    "hard link": ([member("a"), member("b", tarfile.LNKTYPE, linkname="a")], "hard link"),
    "device": ([member("a", tarfile.CHRTYPE)], "not a plain file"),
    "pipe": ([member("a", tarfile.FIFOTYPE)], "not a plain file"),
    "sparse": ([member("a", tarfile.GNUTYPE_SPARSE)], "not a plain file"),
    "sparse by header": ([member("a", pax_headers={"GNU.sparse.size": "99999999999"})], "not a plain file"),
    "huge header": ([member("a", pax_headers={"comment": "x" * 70_000})], "header of more than"),
    "endless headers": ([member("x", tarfile.XHDTYPE)] * 200, "header of more than"),
    "bad header": ([member("x", tarfile.XHDTYPE, b"0 a=b\n"), member("a")], "damaged"),
    "negative size": ([member("a", pax_headers={"size": "-512"})], "negative"),
    "zero byte in a name": ([member("a", pax_headers={"path": "a\0b"})], "malformed"),
    "long name": ([member("a" * 256)], "too long"),
    "deep": ([member("a/" * 101 + "b")], "deep"),
    "not a tar": ([b"x" * 512], "damaged"),
    "hidden tail": ([member("a"), bytes(1024), member("b")], "after its end"),
}


@pytest.mark.parametrize(("members", "reason"), REFUSED.values(), ids=REFUSED)
def test_an_unsafe_archive_is_refused(tmp_path, members, reason):
    with pytest.raises(SnapshotError, match=reason):
        tars.check(saved(tmp_path, *members), ROOMY)


def test_a_cut_anywhere_is_noticed(tmp_path):
    tar = member("a", data=b"x" * 600) + member("b")
    for length in (0, 100, 512, 700, 1536, len(tar)):
        with pytest.raises(SnapshotError, match="cut short"):
            tars.check(saved(tmp_path, tar[:length], end=b""), ROOMY)
    packed = saved(tmp_path, tar)
    whole = packed.read_bytes()
    for length in range(len(whole)):
        packed.write_bytes(whole[:length])
        with pytest.raises(SnapshotError):
            tars.check(packed, ROOMY)


def test_random_damage_is_refused_or_harmless(project, tmp_path):
    packed = tmp_path / "packed"
    subprocess.run(["tar", "-czf", packed, "."], cwd=project, check=True)
    digest = tars.check(packed, ROOMY)[0]
    whole, dice = packed.read_bytes(), random.Random(1)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[dice.randrange(len(whole))] = dice.randrange(256)
        packed.write_bytes(damaged)
        try:
            assert tars.check(packed, ROOMY)[0] == digest
        except SnapshotError as error:
            assert str(error).startswith("The archive")


@pytest.mark.slow
def test_size_and_entry_limits_hold_in_flat_memory(tmp_path, monkeypatch):
    packed = saved(tmp_path, member("zeros", data=bytes(60_000_000)), member("a/b/c"))
    tracemalloc.start()
    try:
        size = tars.check(packed, ROOMY)[1]
        tars.to_snapshot(packed, Scope(tmp_path / "chunks/1"))
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
    with pytest.raises(SnapshotError, match="limit"):
        tars.check(packed, size - 1)
    monkeypatch.setattr(tars, "MAX_ENTRIES", 3)
    with pytest.raises(SnapshotError, match="more than 3 entries"):
        tars.check(packed, size)
