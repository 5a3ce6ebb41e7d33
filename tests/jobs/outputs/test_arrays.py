"""The client's download of a whole array, against the server's routes in this process."""

import json

import pytest

from jobs.actions.retry import retry
from jobs.outputs import arrays
from skyweb.client import ApiError, Client, ClientError
from skyweb.client.connection import Connection
from tests.support.outputs import GROUP, client_of, content_of, save


@pytest.fixture
def client(world, monkeypatch):
    """A Client with the lists `paths`, of its requests, and `notices`."""

    def read(connection, method, path, body=b"", query=(), retry_for=None):
        made.paths.append(path)
        given = {name: value for name, value in dict(query).items() if value is not None}
        reply = api.generic(method, f"/api/v1{path}", body or b"", "application/octet-stream", query_params=given)
        if reply.status_code >= 300:
            raise ApiError(json.loads(reply.content)["detail"], status=reply.status_code, path=path, reply={})
        return content_of(reply)

    api, notices = client_of(world.admin), []
    made = Client("http://127.0.0.1", "unused", on_notice=notices.append)
    made.paths, made.notices = [], notices
    monkeypatch.setattr(Connection, "read", read)
    return made


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_each_rank_gets_its_latest_try_and_a_missing_one_is_an_error(world, client, scratch, monkeypatch):
    monkeypatch.setattr(arrays, "PAGE_MEMBERS", 3)
    monkeypatch.setattr(arrays, "MAX_SMALL_BYTES", 10)
    worker, members = world.join("a"), world.submit(num_jobs=4)
    array, large = world.job(members[0])["array"], "more than ten bytes"
    for job_id, text, code in zip(members, ["zero", "half", None, large], [0, 1, 1, 0], strict=True):
        if text:
            save(job_id, {"out/part": text})
        worker.end(job_id, code)
    with pytest.raises(ClientError, match=r"1 of 4 members: rank 2 \(FAILED\)\. The others are in"):
        client.download(array, scratch)
    assert files_in(scratch) == {"0/out/part": "zero", "1/out/part": "half", "3/out/part": large}
    assert "have not succeeded: rank 1 (FAILED)" in client.notices.pop()

    again = retry(world.admin, [array]).job_ids
    world.settle()
    for job_id, text in zip(again, ["one", "two"], strict=True):
        save(job_id, {"out/part": text})
        worker.end(job_id)
    client.paths.clear()
    reply = client.download(array.lower(), scratch)
    assert list(map(files_in(scratch).get, [file["path"] for file in reply["files"]])) == ["zero", "one", "two", large]
    assert (reply["size"], client.notices) == (10 + len(large), [])
    assert {path.split("/")[2] for path in client.paths} == {array, str(members[3])}
    with pytest.raises(ClientError, match="A snapshot is of one job"):
        client.download(array, scratch, snapshot=1)


def test_a_member_that_is_a_group_has_a_folder_for_each_task(world, client, scratch):
    worker, members = world.join("a"), world.submit(GROUP, num_jobs=2)
    for job_id in members:
        for stage in (0, 1):
            save(job_id, {"stage": str(stage)}, stage=stage)
    while worker.running:
        worker.end()
    client.download(array := world.job(members[0])["array"], scratch / "all")
    client.download(array, scratch / "one", task="second")
    assert files_in(scratch) == {
        **{f"all/{rank}/{task}/stage": str(stage) for rank in "01" for stage, task in enumerate(["first", "second"])},
        **{f"one/{rank}/stage": "1" for rank in "01"},
    }
