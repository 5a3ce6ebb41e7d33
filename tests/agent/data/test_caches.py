"""Saved folders and download caches are bounded, and give way when the disk is short."""

import os
import subprocess
import time

import pytest

from skyweb.agent.data import caches, cleanup
from skyweb.agent.runtime import saved_folders
from skyweb.agent.system.folder import Folder, Record
from skyweb.agent.system.settings import JobUser, WorkerSettings
from skyweb.protocol import Observation, Phase

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
MIB = 1 << 20


class Disk:
    """It has 100 MiB."""

    def __init__(self, path):
        self.path, self.store = path, saved_folders.SavedFolders(str(path))
        user = JobUser("root", 0, 0, [], "/", separate=False)
        self.settings = WorkerSettings(str(path), str(path), "", "", user, "bash", {}, {})
        Folder(path).create()
        (path / "caches").mkdir()

    def write(self, name, mib, days_ago=0):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x" * (mib * MIB))
        os.utime(path, (time.time() - days_ago * 86400,) * 2)

    def save(self, name, mib, days_ago=0, key="", is_in_use=False, is_published=True):
        key, data = key or saved_folders.key_for("test", "ann", name), self.path / f"{name}.data"
        self.write((draft := self.store.draft(key, str(data))) / name, mib)
        if is_published:
            self.store.publish(key, draft)
            os.utime(self.path / "saved" / key, (time.time() - days_ago * 86400,) * 2, follow_symlinks=False)
        if not is_in_use:
            (data / "uses" / draft.name).unlink()

    def evict(self):
        caches.evict(self.settings)
        files = [*self.path.glob("saved/*.*/*"), *self.path.glob("caches/**/*")]
        return {file.name for file in files if file.is_file()}


@pytest.fixture
def disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", tmp_path], check=True)
    yield Disk(tmp_path)
    subprocess.run(["umount", tmp_path], check=True)


def test_what_is_old_unfinished_or_from_before_a_restart_goes_unless_a_job_uses_it(disk):
    disk.save("recent", 1, days_ago=1)
    disk.save("old", 1, days_ago=cleanup.MAX_AGE / 86400 + 1)
    disk.save("used", 1, days_ago=30, is_in_use=True)
    disk.save("unfinished", 1, is_published=False)
    disk.save("building", 1, is_published=False, is_in_use=True)
    disk.save("unsynced", 1, key="0-test-ann-0")
    assert disk.evict() == {"recent", "used", "building"}


def test_together_they_take_half_of_the_disk_and_the_least_recently_used_go_first(disk):
    disk.save("older", 20, days_ago=2)
    disk.save("newer", 20, days_ago=1)
    disk.write("caches/ann/pip/wheel", 20)
    assert disk.evict() == {"newer", "wheel"}
    disk.write("caches/ann/huggingface/hub/small/older-model", 20, days_ago=2)
    disk.write("caches/ann/huggingface/hub/large/newer-model", 20, days_ago=1)
    assert disk.evict() == {"newer-model", "wheel"}


def test_on_a_short_disk_only_the_caches_of_running_jobs_stay(disk):
    Folder(disk.path).claim(Record(Observation(1, Phase.RUNNING), "", [], owner="ann"))
    disk.write("caches/ann/pip/anns", 1, days_ago=9)
    disk.write("caches/bob/pip/bobs", 1)
    disk.save("idle", 1)
    disk.save("used", 1, is_in_use=True)
    disk.write("elsewhere/hub/model/file", 80)
    (disk.path / "caches/bob/huggingface").symlink_to(disk.path / "elsewhere")
    assert disk.evict() - {"file"} == {"anns", "used"}
    assert (disk.path / "elsewhere/hub/model/file").exists()
