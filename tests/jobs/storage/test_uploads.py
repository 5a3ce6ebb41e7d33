"""Uploads on the server: who may publish and read them, their limits, and their comparison."""

import gzip
import hashlib
import io
import os
import shutil
import tarfile

import pytest
from asgiref.sync import async_to_sync
from django.test import Client

from jobs.actions.submit import Launch, submit
from jobs.storage import uploads
from pools.actions import create_pool
from pools.apply import apply_pool
from skyweb import protocol
from skyweb.base.errors import Conflict, Refused, TooLarge
from skyweb.snapshots import chunks, manifest
from tests.support.uploading import snapshot_of, upload


def read_chunk(worker, digest, chunk):
    async def body_of(response):
        return b"".join([block async for block in response.streaming_content])

    route, agent = (
        protocol.UPLOAD_ROUTE.format(digest=digest),
        Client(HTTP_AUTHORIZATION=f"Bearer {worker.hello.token}"),
    )
    response = agent.post(f"{route}/chunks/read", chunks.pack_digests([chunk]), "application/octet-stream")
    if response.status_code != 200:
        return response.status_code
    return bytes(chunks.decode(*next(chunks.frames(async_to_sync(body_of)(response)))))


def test_a_worker_reads_only_the_chunks_that_its_live_allocations_use(world):
    worker, code, private = world.join("a"), chunks.digest_of(b"code"), chunks.digest_of(b"private")
    used, other = upload(world.admin, {"file": "code"}), upload(world.admin, {"file": "private"})
    [job] = submit(world.admin, Launch("workdir: .\nrun: work", uploads={".": used})).job_ids
    world.settle()
    assert read_chunk(worker, used, code) == b"code"
    assert (read_chunk(worker, used, private), read_chunk(worker, other, private)) == (404, 404)
    worker.end(job)
    assert read_chunk(worker, used, code) == 404


def test_knowing_another_users_digests_gives_no_upload(world):
    digest, thief = upload(world.admin, {"file": "private"}), world.user("thief")
    store = uploads.own_scope(thief).store
    snapshot_of({"file": "private"}, lambda chunk, data: data == b"private" or store.add(chunk, data))
    with pytest.raises(Conflict, match="missing"):
        uploads.publish(thief, digest)
    with pytest.raises(Refused, match="not been uploaded"):
        submit(thief, Launch("workdir: .\nrun: work", uploads={".": digest}))


def test_whoever_may_edit_a_pool_keeps_its_files_but_cannot_take_them_elsewhere(world):
    owner, file = world.user("owner"), "pool: {workers: 1}\nworkdir: .\nsetup: "
    create_pool(owner, "rig", None)
    files = {".": upload(owner, {"file": "code"})}
    apply_pool(owner, "rig", file + "first", uploads=files)
    assert apply_pool(world.admin, "rig", file + "second", uploads=files)[0].version.number == 2
    worker = world.join("a", "rig")
    world.settle()
    assert read_chunk(worker, files["."], chunks.digest_of(b"code")) == b"code"
    with pytest.raises(Refused, match="not been uploaded"):
        apply_pool(world.admin, "other", file + "third", uploads=files)


def test_the_limits_bound_the_stored_size_and_the_files(world, settings):
    settings.MAX_PACKED_UPLOAD_BYTES, settings.MAX_UNPACKED_UPLOAD_BYTES = 150_000, 350_000
    data = os.urandom(100_000)
    upload(world.admin, dict.fromkeys("abc", data))
    with pytest.raises(TooLarge, match="350,000 bytes in all"):
        upload(world.admin, dict.fromkeys("abcd", data))
    with pytest.raises(TooLarge, match="150,000 bytes when packed"):
        upload(world.admin, {"a": data, "b": data[::-1]})


def test_an_upload_whose_chunks_are_gone_must_be_sent_again(world):
    digest = upload(world.admin, {"file": "code"})
    shutil.rmtree(uploads.own_scope(world.admin).folder)
    assert not uploads.progress(world.admin, digest).complete
    with pytest.raises(Conflict, match="no longer on the server"):
        uploads.require_stored({".": digest})
    assert uploads.progress(world.admin, upload(world.admin, {"file": "code"})).complete


def test_a_copy_that_lacks_a_chunk_is_dropped_and_another_owners_serves_the_worker(world):
    other, code = world.user("other"), chunks.digest_of(b"code")
    digest = upload(world.admin, {"file": "code"})
    upload(other, {"file": "code"})
    uploads.own_scope(other).store.delete([code])
    assert uploads.find_whole(digest).owner == world.admin.user
    assert not uploads.progress(other, digest).complete


def test_uploads_are_the_same_unless_a_name_a_mode_or_a_content_differs(world):
    files = {f"{number}.py": "code" for number in range(400)}

    def is_same(changed, **options):
        return uploads.same_files(first, {".": upload(world.admin, changed, **options)})

    first = {".": upload(world.admin, files)}
    assert is_same(files) and is_same(files, mtime=5)
    assert not (is_same(files | {"7.py": "edit"}) or is_same(files | {"new": ""}) or is_same(files, mode=0o755))
    assert not uploads.same_files(first, {".": "0" * 64}) and not uploads.same_files(first, {})


def test_a_tar_keeps_its_digest_and_becomes_a_snapshot(world):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as made:
        made.addfile(tarfile.TarInfo("file"))
    digest, packed = hashlib.sha256(tar.getvalue()).hexdigest(), gzip.compress(tar.getvalue())
    uploads.receive(world.admin, "0" * 64, 0, packed)
    with pytest.raises(Refused, match="does not match its digest"):
        uploads.complete(world.admin, "0" * 64)
    assert not list(uploads.own_scope(world.admin).store.listing())
    uploads.receive(world.admin, digest, 0, packed[:30])
    uploads.receive(world.admin, digest, 30, packed[30:])
    done = uploads.complete(world.admin, digest)
    assert (done.complete, done.received) == (True, len(packed)) and done == uploads.progress(world.admin, digest)
    entries = manifest.read(uploads.own_scope(world.admin).store, uploads.find(digest).snapshot)
    assert [entry.name for entry in entries] == ["file"]
