"""Snapshots from one folder to another, through a store and the requests that move chunks."""

import hashlib
import json
import os
import random
import stat

import pytest

from skyweb.snapshots import chunks, manifest, tree
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.chunks import CHUNK_BYTES, SnapshotError
from skyweb.snapshots.extract import extract
from skyweb.snapshots.manifest import Entry
from skyweb.snapshots.store import FolderStore
from skyweb.snapshots.transfer import Remote

FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


class Link:
    """A sender and a receiver, which counts what is read from the folder and what crosses between them."""

    def __init__(self, tmp_path):
        self.source, self.target = tmp_path / "source", tmp_path / "target"
        self.source.mkdir()
        self.store, self.index, self.remote = FolderStore(tmp_path / "store"), Index(), Remote(self.request, True)
        self.bytes_read = self.bytes_moved = 0

    def request(self, method, route, body):
        if route == "chunks/missing":
            reply = chunks.pack_digests(one for one in chunks.unpack_digests(body) if not self.store.touch(one))
        elif route == "chunks/read":
            found = {one: self.store.get(one) for one in chunks.unpack_digests(body)[:3]}
            reply = b"".join(chunks.frame_header(one, len(data)) + data for one, data in found.items())
        else:
            reply = b""
            self.store.receive(list(chunks.frames(body)))
        self.bytes_moved += len(body) + len(reply)
        return reply

    def read(self, file, offset, length):
        self.bytes_read += length
        descriptor = tree.open_file(self.source, file.name, file)
        try:
            return tree.read_listed(descriptor, file, offset, length)
        finally:
            os.close(descriptor)

    def send(self, is_stable=lambda file: True):
        self.bytes_read = self.bytes_moved = 0
        builder = Builder(tree.scan(self.source), self.index, is_stable, with_sha256=True)
        with self.remote.sending() as add:
            digest = builder.build(self.read, add)
        assert self.bytes_read == sum(file.size for file in builder.unread)
        self.index = builder.index
        return digest

    def receive(self, digest, on_write=lambda size: None):
        self.bytes_moved = 0
        extract(self.remote, manifest.read(self.remote, digest), self.target, self.target, on_write)


@pytest.fixture
def link(tmp_path):
    return Link(tmp_path)


def described(folder):
    return {
        file.name: (file.mode, file.mtime_ns, file.link, file.size and (folder / file.name).read_bytes())
        for file in tree.scan(folder)
    }


def stored(link, *rows):
    return manifest.write_root(manifest.write_pages(list(rows), link.store.add), link.store.add)


def test_a_folder_arrives_with_its_bytes_modes_times_and_links(link):
    sizes = [0, 1, 1 << 16, (1 << 16) + 1, CHUNK_BYTES, CHUNK_BYTES + 1]
    (link.source / "a/empty").mkdir(parents=True)
    for size in sizes:
        (link.source / f"a/{size}").write_bytes(random.Random(size).randbytes(size))
    for name, mode in {"key": 0o600, "run.sh": 0o755, "a-b": 0o444, os.fsdecode(b"\xff\n"): 0o640}.items():
        (link.source / name).write_bytes(b"text " * 1000)
        (link.source / name).chmod(mode)
    (link.source / f"a/{CHUNK_BYTES + 1}").chmod(0o400)
    (link.source / "out").symlink_to("/etc")
    os.utime(link.source / "key", ns=(1, 1_234_567_890_123_456_789))
    link.receive(digest := link.send())
    assert described(link.target) == described(link.source)
    for entry in manifest.read(link.store, digest):
        if stat.S_ISREG(entry.mode):
            assert entry.sha256 == hashlib.sha256((link.source / entry.name).read_bytes()).hexdigest()


@pytest.mark.slow
def test_an_edit_reads_and_moves_only_its_neighbours(link):
    generator = random.Random(0)
    for number in range(4000):
        (link.source / f"{number}.txt").write_bytes(generator.randbytes(300))
    (link.source / "weights").write_bytes(generator.randbytes(3 * CHUNK_BYTES))
    link.receive(first := link.send())
    assert (link.send(), link.bytes_read) == (first, 0)
    (link.source / "17.txt").write_text("edited")
    digest = link.send()
    assert max(link.bytes_read, link.bytes_moved) < 120_000
    link.receive(digest)
    assert described(link.target) == described(link.source)
    assert link.bytes_moved < 500_000  # The whole manifest, and one pack.


def test_a_file_that_is_not_stable_is_read_again(link):
    (link.source / "model").write_bytes(bytes(1 << 17))
    link.send(is_stable=lambda file: False)
    link.send()
    assert link.bytes_read == 1 << 17


def test_an_extraction_goes_on_after_a_break_and_shows_no_partial_file(link):
    data = random.Random(0).randbytes(3 * CHUNK_BYTES)
    (link.source / "model").write_bytes(data)
    digest, writes = link.send(), []

    def fail_at_the_third(size):
        writes.append(size)
        if len(writes) == 3:
            raise OSError("cut off")

    with pytest.raises(OSError, match="cut off"):
        link.receive(digest, fail_at_the_third)
    assert not (link.target / "model").exists()
    link.receive(digest)
    assert link.bytes_moved < 1.1 * CHUNK_BYTES
    assert described(link.target) == described(link.source)
    (link.source / "model").write_bytes(data + b"more")
    link.receive(link.send())
    assert link.bytes_moved < 10_000
    assert described(link.target) == described(link.source)


def test_a_file_of_a_terabyte_fits_in_a_manifest(link):
    digests = tuple(f"{number:064x}" for number in range(1 << 18))
    entries = [Entry("huge", FILE, 1, len(digests) * CHUNK_BYTES, chunks=digests), Entry("z", FOLDER)]
    assert manifest.read(link.store, manifest.write(entries, link.store.add)) == entries


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([Entry("../x", FOLDER)], "points outside"),
        ([Entry("/x", FOLDER)], "points outside"),
        ([Entry("a//b", FOLDER)], "malformed"),
        ([Entry("a", LINK, link="/etc"), Entry("a/b", FOLDER)], "beneath a link"),
        ([Entry("a", FOLDER), Entry("a", FOLDER)], "appears twice"),
        ([Entry("a", stat.S_IFIFO)], "malformed"),
        ([Entry("a", FILE, size=1, sha256="0" * 64, chunks=("../../key",))], "malformed"),
        ([Entry("a", FILE, size=1, sha256="0" * 64)], "malformed"),
        ([Entry("a", FOLDER, "now")], "malformed"),
        ([Entry("x" * 256, FOLDER)], "too long"),
    ],
)
def test_an_unsafe_manifest_is_refused(link, rows, problem):
    with pytest.raises(SnapshotError, match=problem):
        manifest.read(link.store, stored(link, *rows))


@pytest.mark.parametrize("page", [{}, [1], [[]], [{"a": 1}], [["a", FOLDER, 0, 0, "", "", [], 0, False, 0, 0]]])
def test_a_malformed_page_is_refused(page):
    with pytest.raises(SnapshotError, match="malformed"):
        manifest.read_page(json.dumps(page).encode())


def test_a_link_in_the_target_is_not_followed(link, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    link.target.mkdir()
    (link.target / "a").symlink_to(outside)
    with pytest.raises(SnapshotError, match="a is a link"):
        link.receive(stored(link, Entry("a/b", FOLDER)))
    assert not list(outside.iterdir())


def test_a_chunk_is_checked_against_its_name_and_its_limit(link):
    with pytest.raises(SnapshotError, match="damaged"):
        link.store.receive([(chunks.digest_of(b"a"), chunks.encode(b"b"))])
    bomb = bytes(CHUNK_BYTES + 1)
    with pytest.raises(SnapshotError, match="damaged"):
        link.store.receive([(chunks.digest_of(bomb), chunks.encode(bomb, compress=True))])
    assert not list(link.store.listing())
