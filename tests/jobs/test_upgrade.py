"""The conversion of uploads and outputs from before snapshots. tests/release converts those of the real release."""

import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tarfile
from itertools import count
from pathlib import Path

import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db.models import QuerySet

from jobs import upgrade
from jobs.models import OldOutput, OldUpload, Output, Snapshot, Task, Upload
from jobs.storage import chunks, uploads
from jobs.storage.chunks import Scope
from skyweb.base.db import schema
from skyweb.ops.backup.create import exclusive_lock
from skyweb.ops.management.commands.migrate import Command, convert_files
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import CHUNK_BYTES
from skyweb.snapshots.store import FolderStore
from tests.support.outputs import PIPELINE, save, saved, start
from tests.support.stored import use_own_home
from users.models import User

FILES = {"model": "weights", "steps/1": "one", "empty": ""}


@pytest.fixture(autouse=True)
def agent(world, settings, tmp_path):
    use_own_home(settings, tmp_path)
    return world.join("box")


def old_output(world, job, files=FILES, stage=0, **others):
    entries = dict(others)
    for name, text in files.items():
        (folder := settings.OUTPUT_DIR / str(job)).mkdir(exist_ok=True)
        (folder / sha256(text)).write_text(text)
        entries[name] = stat.S_IFREG | 0o640, len(text), 1_700_000_000.25, sha256(text)
    task = Task.objects.get(job=job, stage=stage)
    Output.objects.create(task=task)
    OldOutput.objects.create(task=task, manifest=json.dumps(entries), attempt=1, saved_at=world.now)
    return job


def old_upload(world, text, *owners):
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("code")).size = len(text)
        tar.addfile(member, io.BytesIO(text.encode()))
    digest = hashlib.sha256(plain.getvalue()).hexdigest()
    (path := settings.UPLOAD_DIR / f"{digest}.tar.gz").write_bytes(gzip.compress(plain.getvalue()))
    os.utime(path, (1_700_000_000,) * 2)
    for owner in owners or [world.admin.user]:
        OldUpload.objects.create(owner=owner, digest=digest, created_at=world.now)
    return digest


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def convert():
    """Returns what it printed, and what it warned of."""
    convert_files(Command(out := io.StringIO(), err := io.StringIO()))
    return out.getvalue(), err.getvalue()


def uploaded(digest, owner):
    upload = uploads.find(digest, owner.id)
    [entry] = manifest.read(store := Scope.of_uploads(owner.id).store, upload.snapshot)
    return bytes(store.read(entry.chunks[0])).decode()


def check_nothing_old_is_left():
    assert {path.name for path in (*settings.UPLOAD_DIR.iterdir(), *settings.OUTPUT_DIR.iterdir())} <= {"chunks"}
    assert not (OldUpload.objects.exists() or OldOutput.objects.exists())


def test_outputs_keep_their_files_links_modes_and_times(world, agent):
    job, large = world.submit(PIPELINE), "x" * (CHUNK_BYTES + 1)
    agent.end(job)
    old_output(world, job, stage=0)
    others = {"latest": (stat.S_IFLNK | 0o777, 0, 5.0, "steps/1"), "steps": (stat.S_IFDIR | 0o755, 0, 1e17, "")}
    old_output(world, job, files := FILES | {"large\udcff": large}, stage=1, **others)
    (settings.OUTPUT_DIR / "incoming/7").mkdir(parents=True)
    said, warned = convert()
    assert ("1 of 1 outputs" in said, warned) == (True, "")
    assert (saved(job, "first"), start(job, stage=1)) == (FILES, files)
    first, second = Snapshot.objects.order_by("id")
    assert (first.kind, second.kind, second.files, second.created_at) == ("final", "mid-work", 5, world.now)
    entries = {one.name: one for one in manifest.read(Scope.of_outputs(job).store, second.digest)}
    assert (entries["model"].mode & 0o777, entries["model"].mtime_ns) == (0o640, 1_700_000_000_250_000_000)
    assert (entries["latest"].link, entries["large\udcff"].sha256) == ("steps/1", sha256(large))
    check_nothing_old_is_left()
    assert (convert(), list(chunks.unswept())) == (("", ""), [])


def test_each_owner_gets_an_upload_that_keeps_its_digest_and_its_age(world):
    owners = world.admin.user, User.objects.create(username="other", folded_name="other")
    digest = old_upload(world, "shared", *owners)
    convert()
    assert [uploaded(digest, owner) for owner in owners] == ["shared"] * 2
    assert {upload.used_at.timestamp() for upload in Upload.objects.all()} == {1_700_000_000}
    check_nothing_old_is_left()


@pytest.mark.parametrize(
    ("owner", "step"), [(FolderStore, "put"), (shutil, "rmtree"), (Path, "unlink"), (QuerySet, "delete")]
)
def test_a_conversion_that_is_killed_at_any_step_is_finished_by_the_next(world, monkeypatch, owner, step):
    def kill_one(*arguments, **keywords):
        if next(calls) == last:
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    real, owners = getattr(owner, step), (world.admin.user, User.objects.create(username="other", folded_name="other"))
    for last in count():
        calls, job, digest = count(), old_output(world, world.submit()), old_upload(world, str(last), *owners)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(owner, step, kill_one)
                convert()
            break
        except KeyboardInterrupt:
            assert convert()[1] == ""
        assert (saved(job), Snapshot.objects.filter(lineage=job).count()) == (FILES, 1)
        assert [uploaded(digest, one) for one in owners] == [str(last)] * 2
        check_nothing_old_is_left()
    assert last > 0


def test_a_full_disk_stops_it_with_advice_and_the_jobs_before_have_freed_their_space(world, monkeypatch):
    def put(store, *chunk, real=FolderStore.put):
        if store.folder.name == str(second):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(store, *chunk)

    first, second = (old_output(world, world.submit()) for _ in range(2))
    with monkeypatch.context() as patch, pytest.raises(CommandError, match=r"No space left .* Nothing is lost\. Free"):
        patch.setattr(FolderStore, "put", put)
        convert()
    assert not (settings.OUTPUT_DIR / str(first)).exists()
    with pytest.raises(ImproperlyConfigured, match="Run `skyweb manage migrate`"):
        schema.require_current()
    convert()
    schema.require_current()
    assert saved(first) == saved(second) == FILES


def test_a_damaged_or_missing_file_is_named_and_costs_no_other(world):
    hurt, sound = (old_output(world, world.submit(), FILES | {"rest": "kept"}) for _ in range(2))
    (settings.OUTPUT_DIR / str(hurt) / sha256("weights")).write_text("weighty")
    (settings.OUTPUT_DIR / str(hurt) / sha256("one")).unlink()
    cut, whole = old_upload(world, "cut"), old_upload(world, "whole")
    os.truncate(settings.UPLOAD_DIR / f"{cut}.tar.gz", 30)
    _, warned = convert()
    assert f"Job {hurt}: The server's copy of 'model' and 'steps/1' was missing or damaged" in warned
    assert f"Upload {cut[:12]} is damaged" in warned and "missing or damaged" in world.events(hurt)[-1]
    assert (saved(hurt), start(hurt), start(sound)) == ({"empty": "", "rest": "kept"}, {}, FILES | {"rest": "kept"})
    assert (uploads.find(cut), uploaded(whole, world.admin.user)) == (None, "whole")
    assert (settings.OUTPUT_DIR / f"damaged/{hurt}/{sha256('weights')}").read_text() == "weighty"
    assert (settings.UPLOAD_DIR / f"damaged/{cut}.tar.gz").exists() and not upgrade.is_due()


def test_a_database_that_is_migrated_without_its_files_is_converted_where_they_are(world, settings, tmp_path):
    job, digest = old_output(world, world.submit()), old_upload(world, "code")
    only_a_link = old_output(world, world.submit(), {}, latest=(stat.S_IFLNK | 0o777, 0, 5.0, "/bucket"))
    home = settings.UPLOAD_DIR, settings.OUTPUT_DIR
    settings.UPLOAD_DIR = settings.OUTPUT_DIR = elsewhere = tmp_path / "elsewhere"
    assert f"lacks the outputs of 2 jobs ({job} and {only_a_link}) and 1 upload" in convert()[1]
    assert Output.objects.get(task__job=job).error == upgrade.ABSENT and not elsewhere.exists()
    schema.require_current()

    settings.UPLOAD_DIR, settings.OUTPUT_DIR = home
    with pytest.raises(ImproperlyConfigured, match="on this machine"):
        schema.require_current()
    assert convert()[1] == ""
    assert (saved(job), uploaded(digest, world.admin.user)) == (FILES, "code")
    assert (Snapshot.objects.get(lineage=only_a_link).files, Output.objects.exclude(error="").count()) == (1, 0)


def test_files_that_come_late_do_not_replace_a_newer_save(world):
    save(job := old_output(world, world.submit()), {"model": "newer"})
    convert()
    assert start(job) == {"model": "newer"}
    check_nothing_old_is_left()


def test_files_that_the_database_does_not_know_are_left_alone(world):
    job, digest = old_output(world, world.submit()), old_upload(world, "code")
    OldOutput.objects.all().delete(), OldUpload.objects.all().delete()
    old_upload(world, "known")
    convert()
    assert (settings.UPLOAD_DIR / f"{digest}.tar.gz").exists() and any((settings.OUTPUT_DIR / str(job)).iterdir())


def test_nothing_is_converted_under_a_backup(world):
    old_upload(world, "code")
    with exclusive_lock(settings.HOME, ""), pytest.raises(CommandError, match="A backup or another `migrate`"):
        convert()
    assert upgrade.is_due()
