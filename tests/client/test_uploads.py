"""The client's uploads, against a real server."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from skyweb.client import ApiError, Client, ClientError, LogChunk, TaskFile, upload_index
from skyweb.client.connection import Connection
from skyweb.client.upload_reader import Reader
from skyweb.snapshots import transfer
from skyweb.snapshots.tree import File

LARGE = 100_000  # A file of this size has a chunk of its own.


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SKYWEB_HOME", str(tmp_path / "home"))
    made = Client(server.url, server.token, on_notice=lambda text: made.notices.append(text))
    made.notices = []
    return made


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder whose files count as old at once."""
    monkeypatch.setattr(File, "is_older_than", lambda file, now_ns: True)
    (root := tmp_path / "project").mkdir()
    (root / "data").write_bytes(os.urandom(LARGE))
    (root / "train.py").write_text("first")
    return root


@pytest.fixture
def traffic(monkeypatch):
    """Records the names of the files that are read, and the sizes of the bodies that are sent."""
    read, send, seen = Reader.read, Connection.read, {"read": [], "sent": []}
    monkeypatch.setattr(Reader, "read", lambda *given: seen["read"].append(given[1].name) or read(*given))

    def sending(self, method, path, body=None, **options):
        seen["sent"] += [len(body)] if method == "PUT" else []
        return send(self, method, path, body, **options)

    monkeypatch.setattr(Connection, "read", sending)
    return seen


def run_in(client, folder, script):
    [job_id] = client.launch(TaskFile(f"workdir: {folder}\nrun: {script}".encode()))["job_ids"]
    return b"".join(item.data for item in client.logs(job_id, follow=True) if isinstance(item, LogChunk)).decode()


def before_reading(monkeypatch, name, change):
    read = Reader.read

    def changing(self, file, offset, length):
        if file.name == name:
            change()
        return read(self, file, offset, length)

    monkeypatch.setattr(Reader, "read", changing)


def test_after_an_edit_only_that_is_read_and_sent(client, project, traffic):
    client.upload(project)
    (project / "train.py").write_text("second")
    traffic.update(read=[], sent=[])
    assert run_in(client, project, "cat train.py; wc -c <data") == f"second{LARGE}\n"
    assert traffic["read"] == ["train.py"] and sum(traffic["sent"]) < LARGE / 100
    client.upload(project)
    assert traffic["read"] == ["train.py"]
    assert [notice.split(str(project))[1] for notice in client.notices][1:] == [
        f" (2 files, 97.7 KiB), sending {sum(traffic['sent']) - 3 * 36} B.",
        " is unchanged (2 files, 97.7 KiB), so it is not uploaded again.",
    ]


def test_a_file_that_was_written_within_the_clocks_tick_is_read_again(client, project, traffic, monkeypatch):
    monkeypatch.setattr(File, "is_older_than", lambda file, now_ns: file.name != "data")
    client.upload(project)
    client.upload(project)
    assert traffic["read"].count("data") == 2


def test_an_interrupted_upload_goes_on_and_the_job_gets_the_files(server, client, project, traffic, monkeypatch):
    def interrupt(done, total):
        raise KeyboardInterrupt

    monkeypatch.setattr(transfer, "BATCH_BYTES", 1)
    monkeypatch.setattr(transfer, "SENDING_THREADS", 1)
    (project / "more").write_bytes(more := os.urandom(LARGE))
    (project / "train.py").unlink()
    with pytest.raises(KeyboardInterrupt):
        Client(server.url, server.token, on_progress=interrupt).upload(project)
    traffic.update(sent=[])
    assert run_in(client, project, "sha256sum more").split()[0] == hashlib.sha256(more).hexdigest()
    assert LARGE < sum(traffic["sent"]) < 2 * LARGE


def test_launches_side_by_side_can_upload_the_same_folder(client, project):
    with ThreadPoolExecutor(6) as threads:
        [digest] = set(threads.map(client.upload, [project] * 6))
    assert client.request("GET", f"/uploads/{digest}")["complete"]


def test_an_index_that_names_chunks_which_the_server_lacks_is_dropped(client, project, tmp_path):
    digest, [path] = client.upload(project), (tmp_path / "home/upload-indexes").iterdir()
    index = upload_index.load(path)
    index.pages = {key: ["1" * 64] for key in index.pages}
    upload_index.save(path, index)
    assert client.upload(project) == digest


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [b"weights", b'[["data"', b'["'], ids=["files", "page", "root"])
def test_launching_again_replaces_chunks_that_were_damaged_on_the_server(server, client, project, damaged):
    def stored():
        return set(server.home.glob("uploads/chunks/*/*"))

    def launch():
        [job_id] = client.launch(TaskFile(f"workdir: {project}\nrun: head -qc7 data more".encode()))["job_ids"]
        return server.until(job_id)["failure_reason"] or server.log(job_id)

    for name in ("data", "more"):
        (project / name).write_bytes(b"weights" + os.urandom(LARGE))
    before = stored()
    client.upload(project)
    found = [path for path in stored() - before if path.read_bytes()[1:].startswith(damaged)]
    for path in found:
        path.write_bytes(path.read_bytes()[:-1])
    assert found and ((first := launch()) == "weights" * 2 or "Launch the job again" in first)
    assert launch() == "weights" * 2


def test_indexes_are_private_and_few_and_harmless_when_damaged_or_unwritable(client, project, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_index, "MAX_INDEXES", 2)
    for path in (project / "data", project / "train.py", project):
        digest = client.upload(path)
    indexes = list((folder := tmp_path / "home/upload-indexes").iterdir())
    assert [path.stat().st_mode & 0o777 for path in (folder, *indexes)] == [0o700, 0o600, 0o600]
    for path in indexes:
        path.write_bytes(path.read_bytes().replace(b'["', b'[7,"'))
    assert client.upload(project) == digest
    shutil.rmtree(folder)
    folder.touch()
    assert client.upload(project) == digest


def test_a_file_that_keeps_growing_arrives_as_it_was_listed(client, project, monkeypatch):
    def append():
        with (project / "train.py").open("a") as file:
            file.write(" more")

    before_reading(monkeypatch, "train.py", append)
    assert run_in(client, project, "cat train.py") == "first"


def test_a_file_that_is_rewritten_or_deleted_is_listed_again(client, project, monkeypatch):
    changes = [(project / "data").unlink, lambda: (project / "train.py").write_text("another, and longer")]
    before_reading(monkeypatch, "train.py", lambda: changes and changes.pop()())
    assert run_in(client, project, "ls; cat train.py") == "train.py\nanother, and longer"


def test_a_file_that_is_rewritten_without_end_is_named(client, project, monkeypatch):
    file = project / "train.py"
    before_reading(monkeypatch, "train.py", lambda: file.write_bytes(os.urandom(file.stat().st_size + 1)))
    with pytest.raises(ClientError, match=r"train\.py keeps changing.*\.skyignore"):
        client.upload(project)


def test_a_folder_past_the_limit_is_refused_unread_and_its_biggest_part_named(client, project, traffic):
    (project / "checkpoints").mkdir()
    with (project / "checkpoints/last").open("wb") as sparse:
        sparse.truncate(100 * 2**30)
    with pytest.raises(ClientError, match=r"The biggest: checkpoints/ \(100 GiB\), data"):
        client.upload(project)
    assert traffic["read"] == []


def test_files_over_the_packed_limit_are_compressed_or_else_refused_unsent(client, project, traffic, monkeypatch):
    def with_low_limit(self, method, path, **options):
        return call(self, method, path, **options) | {"max_packed": 2 * LARGE}

    call = Connection.call
    monkeypatch.setattr(Connection, "call", with_low_limit)
    (project / "text").write_text(os.urandom(8).hex() * LARGE)
    client.upload(project)
    assert sum(traffic["sent"]) < 2 * LARGE
    (project / "weights").write_bytes(os.urandom(3 * LARGE))
    traffic.update(sent=[])
    with pytest.raises(ClientError, match="packs to more than the limit of 195"):
        client.upload(project)
    assert traffic["sent"] == []


def test_a_server_without_the_routes_is_said_to_be_too_old(client, project, monkeypatch):
    def old_server(self, method, path, *given, **options):
        if "chunks" in path:
            raise ApiError("Not found.", status=404, path=path, reply={})
        return read(self, method, path, *given, **options)

    read = Connection.read
    monkeypatch.setattr(Connection, "read", old_server)
    with pytest.raises(ClientError, match="too old for this client"):
        client.upload(project)
