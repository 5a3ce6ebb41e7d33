"""The `sky` adapter's behaviour that needs a real server and real sockets."""

import base64
import http.client
import json
import secrets
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.support.harness import eventually


def send(server, method, path, body=None):
    connection = http.client.HTTPConnection(server.host, server.port, timeout=60)
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
    connection.request(method, f"/sky/{path}", body and json.dumps(body), headers)
    return connection


def running_requests(server):
    with closing(send(server, "GET", "api/status")) as connection:
        return json.load(connection.getresponse())


@pytest.mark.slow
@pytest.mark.fuzz
def test_followers_hold_no_thread_and_are_forgotten_when_they_hang_up(server, scratch):
    job_id = server.launch(f"run: echo first; until test -e {scratch}/go; do sleep 0.1; done")
    server.until(job_id, "RUNNING")
    with ExitStack() as stack:
        followers = [
            stack.enter_context(closing(send(server, "POST", "jobs/logs", {"job_id": job_id}))) for _ in range(50)
        ]
        for reply in [follower.getresponse() for follower in followers]:
            assert b"first\n" in stack.enter_context(reply)
        assert len(running_requests(server)) == 50
        pid = server.processes["up"].pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        assert max(len(list(Path(f"/proc/{child}/task").iterdir())) for child in children) < 50
    eventually(lambda: running_requests(server) == [])
    (scratch / "go").touch()
    assert server.until(job_id)["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_only_a_member_may_send_a_large_body_and_only_as_a_piece_of_an_upload(server):
    def status(authorization, size, path=f"upload_v2?upload_id={'1' * 64}&chunk_index=0&total_chunks=2"):
        with closing(http.client.HTTPConnection(server.host, server.port, timeout=60)) as connection:
            with suppress(ConnectionError):
                connection.request("POST", f"/sky/{path}", bytes(size), {"Authorization": authorization})
            return connection.getresponse().status

    def with_password(role):
        name = f"{role}-{secrets.token_hex(3)}"
        server.api("POST", "/users", {"username": name, "password": "plum-orchard-lantern", "role": role})
        return "Basic " + base64.b64encode(f"{name}:plum-orchard-lantern".encode()).decode()

    admin, senders = f"Bearer {server.token}", [with_password("user"), with_password("viewer"), "Bearer sky_wrong", ""]
    for size in ((8 << 20) + 1, 12 << 20):
        assert [status(sender, size) for sender in (admin, *senders)] == [200, 200, 413, 413, 413]
    assert status(admin, 12 << 20, "validate") == status(admin, 95_000_001) == 413
