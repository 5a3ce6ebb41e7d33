"""Downloads of outputs by the client and the CLI, from a real server."""

import json

import pytest

from skyweb.client import Client
from skyweb.client.connection import Connection
from skyweb.snapshots import transfer
from skyweb.snapshots.chunks import CHUNK_BYTES

pytestmark = pytest.mark.slow


class Break(Exception):
    pass


@pytest.fixture(scope="module")
def job(server):
    task = """run: |
  cd $SKYWEB_OUTPUT
  echo 1 > step; skyweb-checkpoint
  echo 2 > step; head -c 16777216 /dev/urandom > model; chmod 700 model; touch -d @1000 model
"""
    return server.until(server.launch(task), "SUCCEEDED")["job_id"]


def test_a_download_goes_on_after_a_break_and_fetches_only_what_is_lacking(server, job, tmp_path, monkeypatch):
    def download(breaks_at=None):
        def on_progress(done, total):
            totals.append(total)
            if breaks_at and done >= breaks_at:
                raise Break

        totals = [0]
        Client(server.url, server.token, on_progress=on_progress).download(job, tmp_path)
        return totals[-1]

    monkeypatch.setattr(transfer, "BATCH_BYTES", 1 << 40)  # So the chunks come in order, on one thread.
    with pytest.raises(Break):
        download(breaks_at=CHUNK_BYTES)
    assert not (tmp_path / "model").exists()
    assert download() == 3 * CHUNK_BYTES + len("2\n")
    whole, found = (tmp_path / "model").read_bytes(), (tmp_path / "model").stat()
    assert (len(whole), found.st_mode & 0o777, found.st_mtime) == (4 * CHUNK_BYTES, 0o700, 1000)
    assert download() == 0
    with (tmp_path / "model").open("r+b") as file:
        file.write(b"edited")
    assert download() == CHUNK_BYTES and (tmp_path / "model").read_bytes() == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "step"]


def test_a_download_starts_again_if_its_snapshot_has_just_been_replaced(server, job, tmp_path, monkeypatch):
    def list_a_replaced_snapshot_once(connection, *arguments, **options):
        monkeypatch.undo()
        listing = connection.call(*arguments, **options)
        listing["sources"][0]["digest"] = "0" * 64
        return listing

    monkeypatch.setattr(Connection, "call", list_a_replaced_snapshot_once)
    Client(server.url, server.token).download(job, tmp_path)
    assert (tmp_path / "step").read_text() == "2\n"


def test_an_earlier_snapshot_is_listed_and_downloaded(server, job, tmp_path):
    heading, first, *_, last = (line.split() for line in server.cli("jobs", "snapshots", job).stdout.splitlines())
    assert (heading[3], first[3], last[3]) == ("KIND", "requested", "final")
    listing = json.loads(server.cli("jobs", "outputs", job, "--from", first[0], "-o", "json", check=True).stdout)
    assert [file["path"] for file in listing["files"]] == ["step"]
    server.cli("jobs", "download", job, tmp_path / "earlier", "--from", first[0], check=True)
    assert (tmp_path / "earlier/step").read_text() == "1\n"
    assert f"skyweb jobs snapshots {job}" in server.cli("jobs", "download", job, tmp_path, "--from", 10**9).stderr


def test_a_groups_download_has_a_folder_for_each_member(server, tmp_path):
    members = "".join(f"\n---\nname: {name}\nrun: echo {name} > $SKYWEB_OUTPUT/result" for name in ("left", "right"))
    job = server.until(server.launch(f"name: pair\nexecution: parallel{members}"), "SUCCEEDED")["job_id"]
    Client(server.url, server.token).download(job, tmp_path)
    assert {path.parent.name: path.read_text() for path in tmp_path.glob("*/result")} == {
        "left": "left\n",
        "right": "right\n",
    }


def test_a_download_returns_the_listing_without_asking_the_server_for_it(server, job, tmp_path):
    client = Client(server.url, server.token)
    assert client.request("GET", f"/jobs/{job}/outputs", files="false")["files"] == []
    assert client.download(job, tmp_path) == client.outputs(job)
