"""How users list, download and delete outputs and their snapshots."""

import hashlib
import io
import stat
import tarfile

import pytest

from jobs.outputs import holds, space
from jobs.storage.chunks import Scope
from skyweb.snapshots import chunks, manifest
from skyweb.snapshots.store import FolderStore
from tests.support.outputs import (
    GROUP,
    PIPELINE,
    Node,
    age_files,
    bytes_on_disk,
    client_of,
    content_of,
    is_on_disk,
    save,
    untar,
)
from users.models import Role


def read_chunk(user, job, snapshot, digest):
    route = f"/api/v1/jobs/{job}/outputs/{snapshot.digest}/chunks/read"
    return user.post(route, chunks.pack_digests([digest]), "application/octet-stream")


def push_out(job):
    for step in range(3):
        save(job, {"step": str(step)})


def test_the_listing_has_each_files_size_and_hash(world, agent, user):
    job, large = world.submit(), b"0123456789" * 500_000
    save(job, {"run/large": large, "empty": ""})
    listing = user.get(f"/api/v1/jobs/{job}/outputs").json()
    assert [(one["path"], one["size"], one["sha256"], one["link"]) for one in listing["files"]] == [
        ("empty", 0, hashlib.sha256().hexdigest(), None),
        ("run/large", len(large), hashlib.sha256(large).hexdigest(), None),
    ]
    assert (listing["size"], listing["error"], listing["warning"]) == (len(large), None, None)
    reply = user.get(f"/api/v1/jobs/{job}/outputs/file", {"path": "run/large"})
    assert content_of(reply) == large and reply["Content-Length"] == str(len(large))


def test_any_one_file_is_found_among_many(world, agent, user):
    job, names = world.submit(), [f"d/{number}" for number in range(600)]
    save(job, {name: name for name in names})
    for name in [*names[::97], min(names), max(names), *filter(manifest.is_cut, names)]:
        assert content_of(user.get(f"/api/v1/jobs/{job}/outputs/file", {"path": name})) == name.encode()
    assert {user.get(f"/api/v1/jobs/{job}/outputs/file", {"path": name}).status_code for name in "ade"} == {404}


def test_the_tar_keeps_modes_times_links_and_odd_names(world, agent, user):
    job, node, odd = world.submit(), Node(agent), "caf\udce9 \n<b>"
    entries = [
        manifest.Entry("empty", stat.S_IFDIR | 0o750, 2000 * 10**9),
        manifest.Entry(odd, stat.S_IFREG | 0o700, 1000_500_000_000, sha256=chunks.digest_of(b"")),
        manifest.Entry("link", stat.S_IFLNK | 0o777, 10**9, link="/elsewhere"),
    ]
    node.publish(manifest.write(entries, Scope.of_outputs(job).store.add))
    with tarfile.open(fileobj=io.BytesIO(content_of(user.get(f"/api/v1/jobs/{job}/outputs.tar")))) as tar:
        assert [(one.name, one.type, one.mode, one.mtime, one.linkname) for one in tar] == [
            (odd, tarfile.REGTYPE, 0o700, 1000.5, ""),
            ("empty", tarfile.DIRTYPE, 0o750, 2000, ""),
            ("link", tarfile.SYMTYPE, 0o777, 1, "/elsewhere"),
        ]


def test_an_unfinished_snapshot_is_given_only_after_the_end_and_with_a_warning(world, agent, user):
    job = world.submit()
    whole, cut = save(job, {"model": "whole"}), save(job, {"model": "cu"}, "unfinished")
    route = f"/api/v1/jobs/{job}/outputs"
    assert untar(user.get(f"{route}.tar")) == {"model": "whole"} and not user.get(route).json()["warning"]
    agent.end(exit_code=1)
    assert untar(user.get(f"{route}.tar")) == {"model": "cu"}
    assert f"The last whole one is {whole.id}." in user.get(route).json()["warning"]
    assert untar(user.get(f"{route}.tar", {"snapshot": whole.id})) == {"model": "whole"}
    assert content_of(user.get(f"{route}/file", {"snapshot": whole.id, "path": "model"})) == b"whole"
    listed = user.get(f"/api/v1/jobs/{job}/snapshots").json()["snapshots"]
    assert [
        [one[key] for key in ("snapshot_id", "attempt", "kind", "files", "size", "retry_starts_here")] for one in listed
    ] == [
        [whole.id, 1, "settled", 1, 5, True],
        [cut.id, 1, "unfinished", 1, 2, False],
    ]


def test_a_retry_would_start_from_the_stage_before_if_the_failed_one_saved_nothing(world, agent, user):
    job = world.submit(PIPELINE)
    save(job, {"data": "early"}, "requested")
    save(job, {"data": "made"}, "final")
    agent.end()
    agent.end(exit_code=1)
    listed = user.get(f"/api/v1/jobs/{job}/snapshots").json()["snapshots"]
    assert [(one["task"], one["retry_starts_here"]) for one in listed] == [("first", False), ("first", True)]


def test_a_groups_members_each_have_their_own(world, agent, user):
    job = world.submit(GROUP)
    for stage in (0, 1):
        save(job, {"result": str(stage)}, stage=stage)
    route = f"/api/v1/jobs/{job}/outputs"
    assert untar(user.get(f"{route}.tar")) == {"first/result": "0", "second/result": "1"}
    assert untar(user.get(f"{route}.tar", {"task": "second"})) == {"result": "1"}
    reply = user.get(f"{route}/file", {"path": "second/result"})
    assert content_of(reply) == b"1" and reply["Content-Disposition"] == 'attachment; filename="result"'
    assert user.get(route, {"task": "third"}).status_code == 404


def test_a_viewer_reads_only_the_chunks_of_the_jobs_own_snapshots(world, agent):
    viewer, (job, other) = client_of(world.user("vic", Role.VIEWER)), world.submit(num_jobs=2)
    own, foreign = save(job, {"step": "1"}), save(other, {"step": "2"})
    unpublished = Node(agent, 0).send({"step": "on its way"})
    assert read_chunk(viewer, job, own, own.digest).status_code == 200
    assert read_chunk(viewer, job, own, unpublished).status_code == 404
    assert read_chunk(viewer, job, foreign, foreign.digest).status_code == 404
    assert viewer.get(f"/api/v1/jobs/{job}/outputs", {"snapshot": foreign.id}).status_code == 404


def test_a_tar_is_whole_although_its_snapshot_is_dropped_meanwhile(world, agent, user):
    job = world.submit()
    save(job, {"step": "before"})
    reply = user.get(f"/api/v1/jobs/{job}/outputs.tar")
    push_out(job)
    age_files(holds.SILENCE + 1)
    space.sweep_due()
    assert untar(reply) == {"step": "before"}
    space.sweep_due()
    assert not is_on_disk("before")


def test_a_download_of_chunks_keeps_its_snapshot_until_it_falls_silent(world, agent, user):
    job = world.submit()
    snapshot, pack = save(job, {"step": "before"}), chunks.digest_of(b"before")
    read_chunk(user, job, snapshot, snapshot.digest)
    push_out(job)
    assert content_of(read_chunk(user, job, snapshot, pack)).endswith(b"before")
    age_files(holds.SILENCE + 1)
    space.sweep_due()
    assert not is_on_disk("before") and read_chunk(user, job, snapshot, pack).status_code == 404


def test_an_ended_jobs_output_can_be_deleted(world, agent, user, settings):
    job = world.submit()
    snapshot, route = save(job, {"model": "12345"}), f"/api/v1/jobs/{job}/outputs"
    assert user.delete(route).status_code == 409
    agent.end()
    read_chunk(user, job, snapshot, snapshot.digest)
    size = bytes_on_disk()
    assert [user.delete(route).json() for _ in range(2)] == [{"freed": size}, {"freed": 0}]
    assert user.get(route).json()["files"] == list(settings.OUTPUT_DIR.glob("*/*")) == []
    assert read_chunk(user, job, snapshot, snapshot.digest).status_code == 404
    assert sum("deleted its output" in event for event in world.events(job)) == 1


def test_the_jobs_page_lists_files_as_text_and_links_to_each_snapshot(world, agent, client):
    job = world.submit()
    snapshot = save(job, {"<img src=x>&.txt": "hello", "\udcff": ""})
    agent.end(exit_code=1)
    client.force_login(world.admin.user)
    page = client.get(f"/jobs/{job}/").text
    assert 'file?path=%3Cimg%20src%3Dx%3E%26.txt">&lt;img src=x&gt;&amp;.txt</a>' in page and r"\xff" in page
    assert f"outputs.tar?snapshot={snapshot.id}" in page and f"/jobs/{job}/retry/?start={snapshot.id}" in page
    assert f'<option value="{snapshot.id}" selected>' in client.get(f"/jobs/{job}/retry/?start={snapshot.id}").text
    assert f"outputs.tar?snapshot={snapshot.id}" in client.get("/admin/jobs/snapshot/").text


def test_the_jobs_page_reads_only_the_start_of_a_large_output(world, agent, client, monkeypatch):
    job, read, get = world.submit(), [], FolderStore.get
    snapshot = save(job, {f"{number:04}": "" for number in range(3000)})
    assert len(manifest.read_root(Scope.of_outputs(job).store, snapshot.digest)) > 10
    monkeypatch.setattr(FolderStore, "get", lambda store, digest: read.append(digest) or get(store, digest))
    client.force_login(world.admin.user)
    assert "3,000 files" in client.get(f"/jobs/{job}/").text and len(read) < 5


@pytest.mark.parametrize("lost", ["root", "pack"])
def test_a_damaged_output_is_an_error_and_the_page_still_shows(world, agent, user, client, lost):
    job = world.submit()
    snapshot = save(job, {"model": "weights"})
    Scope.of_outputs(job).store.delete([snapshot.digest if lost == "root" else chunks.digest_of(b"weights")])
    for route in ("outputs.tar", "outputs/file?path=model"):
        assert "is damaged on the server's disk" in user.get(f"/api/v1/jobs/{job}/{route}").json()["detail"]
    client.force_login(world.admin.user)
    assert client.get(f"/jobs/{job}/").status_code == 200
