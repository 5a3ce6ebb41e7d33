"""Flushing a real mount while the store stalls or refuses uploads."""

import os
import secrets
import threading
import time
from types import SimpleNamespace

import pytest

from skyweb.agent.data import mounts
from skyweb.agent.data.buckets import BucketClient
from skyweb.agent.system.commands import Unavailable
from skyweb.protocol import Bucket
from tests.agent.conftest import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]


@pytest.fixture(scope="module")
def bucket(s3):
    return s3.bucket(first="SeaweedFS takes seconds over the first write to a bucket.")


@pytest.fixture
def mount(bucket, gate, tmp_path, monkeypatch):
    """Each call returns the mount, its mount point, and its path in the store."""
    made = []
    monkeypatch.setattr(mounts, "LATE_UPLOAD_WAIT", 0)

    def start(**cache):
        path, point = f"{bucket}/{secrets.token_hex(4)}", tmp_path / "point"
        store = BucketClient(Bucket(f"s3://{path}", "/b", cache=cache), gate.variables, os.environ)
        made.append(store.mount(point, tmp_path / "cache", SimpleNamespace(uid=0, gid=0), False))
        made[0].wait()
        return made[0], point, path

    yield start
    made[0].close()


def stall(gate, body):
    """Blocks the uploads of `body`. Returns an event that is set when one arrives, and an event that releases them."""

    def hold(sent):
        if sent == body:
            arrived.set()
            released.wait(60)

    arrived, released, gate.before = threading.Event(), threading.Event(), hold
    return arrived, released


def warning(mounted, capfd):
    return wait_for(lambda: mounted.check() or capfd.readouterr().out)


def test_an_abandoned_upload_that_arrives_late_is_warned_of_and_replaced(mount, gate, s3, capfd):
    mounted, point, path = mount()
    arrived, released = stall(gate, b"old")
    (point / "model").write_text("old")
    assert arrived.wait(60)
    (point / "model").write_text("new")
    assert "the latest model yet: it was changed before its upload ended" in warning(mounted, capfd)
    wait_for(lambda: not mounts._dirty_files(mounted.unsent_folder.parent))
    released.set()
    wait_for(lambda: s3.read(f"{path}/model") == "old")
    mounted.flush()
    assert s3.read(f"{path}/model") == "new"


def test_an_abandoned_upload_is_given_time_to_arrive_during_the_flush(mount, gate, s3, capfd, monkeypatch):
    def sleep(seconds):
        if seconds > 100:
            released.set()
            wait_for(lambda: b"old" in gate.passed)

    mounted, point, path = mount()
    monkeypatch.setattr(mounts, "LATE_UPLOAD_WAIT", 1000)
    monkeypatch.setattr(mounts, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    arrived, released = stall(gate, b"old")
    (point / "model").write_text("old")
    assert arrived.wait(60)
    (point / "model").write_text("new")
    warning(mounted, capfd)
    mounted.flush()
    assert (released.is_set(), s3.read(f"{path}/model")) == (True, "new")


def test_a_file_that_is_renamed_over_one_on_its_way_wins(mount, gate, s3):
    """When the old upload arrives, rclone mistakes it for a damaged copy of the new file, and deletes it."""
    mounted, point, path = mount()
    arrived, released = stall(gate, b"old")
    (point / "model").write_text("old")
    assert arrived.wait(60)
    (point / "draft").write_text("new")
    wait_for(lambda: len(mounts._dirty_files(mounted.unsent_folder.parent)) == 1)
    (point / "draft").replace(point / "model")
    released.set()
    mounted.flush()
    assert s3.read(f"{path}/model") == "new"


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
