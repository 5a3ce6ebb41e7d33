"""Flushing a real mount while the store stalls or refuses uploads."""

import os
import secrets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from skyweb.agent.data import mounts
from skyweb.agent.data.buckets import BucketClient
from skyweb.agent.system.commands import Unavailable
from skyweb.protocol import Bucket
from tests.agent.conftest import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

PART, LAST_REQUEST = b"old", b"CompleteMultipartUpload"


@pytest.fixture(scope="module")
def bucket(s3):
    return s3.bucket(first="SeaweedFS takes seconds over the first write to a bucket.")


@pytest.fixture
def mount(bucket, gate, tmp_path, monkeypatch):
    """Each call returns the mount, its mount point, and its path in the store."""
    made = []

    def start(**cache):
        path, point = f"{bucket}/{secrets.token_hex(4)}", tmp_path / "point"
        store = BucketClient(Bucket(f"s3://{path}", "/b", cache=cache), gate.variables, os.environ)
        made.append(store.mount(point, tmp_path / "cache", SimpleNamespace(uid=0, gid=0), False))
        made[0].wait()
        made[0]._late_upload_wait = 0
        return made[0], point, path

    yield start
    made[0].close()


def stall(gate, marker):
    """Holds the first write whose body has `marker`. Returns an event for its arrival, and a function that ends it."""

    def hold(body):
        if marker in body and not arrived.is_set():
            held.append(body)
            arrived.set()
            released.wait(60)

    def release():
        released.set()
        wait_for(lambda: any(body is held[0] for body in gate.passed))

    held, arrived, released, gate.before = [], threading.Event(), threading.Event(), hold
    return arrived, release


def contents(s3, path):
    return {
        name: s3.read(f"{path}/{name}") for name in s3.rclone("lsf", "-R", "--files-only", f":s3:{path}").stdout.split()
    }


def ending(mounted, in_pool):
    return mounts.PoolMount(mounted.unsent_folder.parent).flush if in_pool else mounted.flush


def warning(mounted, capfd):
    return wait_for(lambda: mounted.check() or capfd.readouterr().out)


@pytest.mark.parametrize(
    ("held", "in_pool", "change", "expected"),
    [
        (PART, False, "printf new >d/model", {"d/model": "new"}),
        (LAST_REQUEST, False, "printf new >d/model", {"d/model": "new"}),
        (LAST_REQUEST, False, "rm d/model", {}),
        (LAST_REQUEST, False, "mv d e", {"e/model": "old"}),
        (PART, True, ": >d/model", {"d/model": ""}),
        (LAST_REQUEST, True, "printf new >d/model", {"d/model": "new"}),
        (LAST_REQUEST, True, "mv d/model best", {"best": "old"}),
    ],
)
def test_an_abandoned_upload_that_arrives_after_the_job_changes_nothing(
    mount, gate, s3, held, in_pool, change, expected
):
    mounted, point, path = mount()
    flush, (arrived, release) = ending(mounted, in_pool), stall(gate, held)
    (point / "d").mkdir()
    (point / "d/model").write_text("old")
    assert arrived.wait(60)
    subprocess.run(change, shell=True, cwd=point, check=True)
    flush()
    release()
    assert contents(s3, path) == expected


def test_a_store_that_cannot_abort_gets_time_for_a_late_upload_which_is_then_replaced(
    mount, gate, s3, capfd, monkeypatch
):
    def sleep(seconds):
        if seconds > 100:
            release()
            replaced.append(s3.read(f"{path}/model"))

    popen, replaced = subprocess.Popen, []
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", lambda command, **how: popen([*command, "--s3-upload-cutoff=1M"], **how))
        mounted, point, path = mount()
    mounted._late_upload_wait = 1000
    monkeypatch.setattr(mounts, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    arrived, release = stall(gate, b"old")
    (point / "model").write_text("old")
    assert arrived.wait(60)
    (point / "model").write_text("new")
    # rclone either cancels the upload, or fails it on seeing that the file has changed.
    assert "does not have the latest model yet" in warning(mounted, capfd)
    mounted.flush()
    assert (replaced, s3.read(f"{path}/model")) == (["old"], "new")


@pytest.mark.parametrize(("in_pool", "last"), [(False, "new"), (True, "new"), (True, "newest")])
def test_a_job_waits_for_an_upload_whose_file_was_replaced_by_a_rename(mount, gate, s3, monkeypatch, in_pool, last):
    mounted, point, path = mount()
    flush, (arrived, release) = ending(mounted, in_pool), stall(gate, LAST_REQUEST)
    (point / "model").write_text("old")
    assert arrived.wait(60)
    (point / "draft").write_text("new")
    wait_for(lambda: "draft: vfs cache: upload succeeded" in mounted._log.read_text())
    (point / "draft").replace(point / "model")
    if last != "new":
        (point / "model").write_text(last)
        wait_for(lambda: "model: vfs cache: upload succeeded" in mounted._log.read_text())
    is_waiting = threading.Event()
    clock = SimpleNamespace(sleep=lambda seconds: is_waiting.set() or time.sleep(seconds), monotonic=time.monotonic)
    monkeypatch.setattr(mounts, "time", clock)
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(flush)
        wait_for(lambda: is_waiting.is_set() or flushed.done())
        assert not flushed.done()
        release()
        flushed.result()
    mounted.close()
    assert contents(s3, path) == {"model": last}


def test_a_later_write_from_elsewhere_is_left_alone(mount, gate, s3):
    mounted, point, path = mount()
    for text in ("first", "second"):
        (point / "model").write_text(text)
        wait_for(lambda: not mounts._dirty_files(mounted.unsent_folder.parent))
    s3.rclone("rcat", f":s3:{path}/model", input="theirs")
    mounted.flush()
    assert s3.read(f"{path}/model") == "theirs"


def test_a_flush_sends_at_once_what_rclone_would_hold_back(mount, s3):
    mounted, point, path = mount(vfs_write_back="1h")
    (point / "draft/shards").mkdir(parents=True)
    for name in ("shards/0", "é *?.bin", "gone"):
        (point / "draft" / name).write_text(name)
    (point / "draft/gone").unlink()
    (point / "draft").rename(point / "step-1")
    (point / "empty").touch()
    mounted.flush()
    listed = s3.rclone("lsf", "-R", "--files-only", f":s3:{path}").stdout.splitlines()
    assert sorted(listed) == ["empty", "step-1/shards/0", "step-1/é *?.bin"]
    assert s3.read(f"{path}/step-1/shards/0") == "shards/0"


def test_a_flush_outlasts_a_few_refusals(mount, gate, s3):
    mounted, point, path = mount(vfs_write_back="1h")
    refusals = [403, 403]
    gate.before = lambda _: refusals and refusals.pop()
    (point / "model").write_text("new")
    mounted.flush()
    assert (s3.read(f"{path}/model"), refusals) == ("new", [])


def test_a_flush_gives_up_on_a_store_that_keeps_refusing_and_keeps_the_file(mount, gate, capfd, monkeypatch):
    monkeypatch.setattr(mounts, "UPLOAD_RETRY_TIMEOUT", 0)
    mounted, point, path = mount()
    gate.before = lambda _: 403
    (point / "model").write_text("new")
    assert "Forbidden" in warning(mounted, capfd)
    with pytest.raises(Unavailable, match=f"1 of the files written did not reach s3://{path}: .*Forbidden"):
        mounted.flush()
    assert (mounted.unsent_folder / "unsent/model").read_text() == "new"
