"""The backup file's format, and the consistency of outputs that are saved during a backup."""

import gzip
import io
import json
import os
import stat
import tarfile
from hashlib import sha256
from types import SimpleNamespace

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.migrations.recorder import MigrationRecorder

from jobs.models import Allocation
from jobs.models.storage import Saved
from jobs.storage import outputs
from skyweb import __version__
from skyweb.base.db import schema
from skyweb.base.errors import Refused
from skyweb.ops.backup import create, file_format, tables
from skyweb.protocol import OUTPUT_PIECE

HEADER = {"format": 1, "version": __version__, "made_at": 0, "migrations": [], "tables": {}, "database_only": False}


def write(path, name="logs/0/1.log", **header):
    with file_format.create(path, file_format.Header(**HEADER | header)) as writer:
        writer.add(name, b"text")
        writer.stop_compressing()
        writer.add("uploads/packed", os.urandom(100))
    return path


def test_a_backup_that_is_cut_or_changed_anywhere_is_refused(tmp_path, monkeypatch):
    # The time is in the compressed bytes. At some times, the bit flipped below would decompress to the same content.
    monkeypatch.setattr(file_format, "time", SimpleNamespace(time=lambda: 1_798_770_000))
    whole = write(tmp_path / "backup").read_bytes()
    file_format.unpack(tmp_path / "backup", tmp_path / "whole")
    assert (tmp_path / "whole/logs/0/1.log").read_text() == "text"
    seam = whole.index(b"\x1f\x8b\x08", 1)
    damaged = [whole[:size] for size in (*range(0, len(whole), 97), seam, len(whole) - 1)]
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (seam - 20, seam + 560, -6)]
    for number, content in enumerate(damaged):
        (tmp_path / "backup").write_bytes(content)
        with pytest.raises(Refused, match="not a skyweb backup"):
            file_format.unpack(tmp_path / "backup", tmp_path / str(number))


def test_another_file_is_neither_restored_nor_replaced(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as other:
        other.addfile(tarfile.TarInfo("notes"))
    for content in (b"SQLite format 3", gzip.compress(b"text"), tar.getvalue()):
        (path := tmp_path / "other").write_bytes(content)
        with pytest.raises(Refused, match="not a skyweb backup"):
            file_format.unpack(path, tmp_path / "staged")
        with pytest.raises(Refused, match="Name another file"):
            write(path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["logs/../../escaped", "/escaped", "client.json"])
def test_a_backup_holds_only_its_own_folders(tmp_path, name):
    with pytest.raises(Refused, match="damaged"):
        file_format.unpack(write(tmp_path / "backup", name), tmp_path / "staged")
    assert [path.name for path in tmp_path.iterdir()] == ["backup"]


@pytest.mark.parametrize("newer", [{"format": 2}, {"version": "99.0"}, {"migrations": [("jobs", "9999_later")]}])
def test_a_backup_from_a_newer_release_is_refused(tmp_path, newer):
    with pytest.raises(Refused, match="newer release"):
        file_format.unpack(write(tmp_path / "backup", **newer), tmp_path / "staged")


def test_a_backup_that_fails_leaves_the_earlier_one(tmp_path):
    earlier = write(write(tmp_path / "backup")).read_bytes()
    with pytest.raises(OSError, match="full"), file_format.create(tmp_path / "backup", file_format.Header(**HEADER)):
        raise OSError("full")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_the_drafts_of_killed_backups_are_removed_and_no_others(tmp_path):
    with file_format.create(tmp_path / "running", file_format.Header(**HEADER)):
        [running] = tmp_path.iterdir()
        (tmp_path / "monday.abcd1234.partial").write_bytes(write(tmp_path / "sunday").read_bytes()[:-200])
        (tmp_path / "tuesday.abcd1234.partial").touch()
        (theirs := tmp_path / "film.abcd1234.partial").write_text("another program's")
        write(tmp_path / "tuesday")
        assert set(tmp_path.glob("*.partial")) == {running, theirs}


def test_an_output_is_one_whole_save_though_others_come_meanwhile(world, tmp_path, monkeypatch):
    world.join("box")
    job, saves, link = world.submit(), iter(range(9)), create._link

    def save():
        node, changed, number = Allocation.objects.get(), {}, next(saves)
        for name in ("model", "optimizer"):
            digest = sha256(data := f"{name} {number}".encode())
            outputs.receive(node, OUTPUT_PIECE.pack(digest.digest(), len(data), 0, len(data)) + data)
            changed[name] = Saved(stat.S_IFREG, 0, 0, digest.hexdigest())
        outputs.commit(node, changed, [])

    def link_and_save_once(*paths):
        monkeypatch.setattr(create, "_link", link)
        return [link(*paths), save()][0]

    save()
    monkeypatch.setattr(create, "_link", link_and_save_once)
    with file_format.create(tmp_path / "backup", file_format.Header(**HEADER)) as writer:
        monkeypatch.setattr(writer, "add_file", lambda *file, add=writer.add_file: [save(), add(*file)])
        assert create._add_output(writer, job, 1 << 40, ["manifest"]) == {"output": 1, "missing": 0}
    file_format.unpack(tmp_path / "backup", staged := tmp_path / "staged")
    [manifest] = json.loads(next(staged.glob("tables/jobs_output/*")).read_text())
    files = [staged / f"outputs/{job}/{saved[-1]}" for saved in json.loads(manifest).values()]
    assert [file.read_text() for file in files] == ["model 1", "optimizer 1"]


def test_only_the_migrations_of_installed_apps_make_a_database_older_or_newer(db):
    recorder = MigrationRecorder(tables.connection)
    recorder.record_applied("a_removed_plugin", "0001_initial")
    schema.require_current()
    recorder.record_unapplied("users", "0002_default_workspace")
    with pytest.raises(ImproperlyConfigured, match=r"lacks 1 .* Run `skyweb manage migrate`"):
        schema.require_current()
    recorder.record_applied("jobs", "9999_later")
    with pytest.raises(ImproperlyConfigured, match=r"newer than skyweb .* jobs\.9999_later"):
        schema.pending()
