"""The Python client against a real server."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from skyweb.client import Client, LogChunk, TaskFile
from skyweb.spec import Overrides


def output(items):
    return b"".join(item.data for item in items if isinstance(item, LogChunk))


@pytest.fixture
def client(server):
    return Client(server.url, server.token)


def test_a_list_is_read_across_pages(client, monkeypatch):
    monkeypatch.setattr("skyweb.client.base.PAGE_SIZE", 2)
    name = f"mine-{secrets.token_hex(4)}"
    reply = client.launch(TaskFile.for_command("true"), Overrides(name=name), num_jobs=5)
    waited = client.wait(reply["array"])
    assert (waited["done"], waited["status_counts"]) == (True, {"SUCCEEDED": 5})
    assert waited["progress"] == client.array(reply["array"])["progress"]
    for limit in (3, None):
        assert [job["job_id"] for job in client.jobs(name=name, limit=limit)["jobs"]] == reply["job_ids"][::-1][:limit]


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_log_a_wait_and_a_submission_outlast_a_killed_server(deployment, scratch):
    deployment.apart().agent("worker")
    client = Client(deployment.url, deployment.token)
    script = f"seq 1 1000; until [ -e {scratch}/go ]; do sleep 0.05; done; seq 1001 2000"
    [job_id] = client.launch(TaskFile.for_command(script))["job_ids"]
    items = client.logs(job_id, follow=True)
    first = next(item for item in items if isinstance(item, LogChunk))
    deployment.kill("web")
    (scratch / "go").touch()
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(output, items)
        waited = threads.submit(client.wait, job_id, timeout=120)
        submitted = threads.submit(client.launch, TaskFile.for_command("true"))
        deployment.restart("web")
    assert first.data + rest.result() == "".join(f"{number}\n" for number in range(1, 2001)).encode()
    assert waited.result()["status_counts"] == {"SUCCEEDED": 1}
    assert [job["job_id"] for job in client.jobs()["jobs"]] == [*submitted.result()["job_ids"], job_id]
