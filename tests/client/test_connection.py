"""How the client handles the responses of a proxy or a failing server. A fake server replays them from a list."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from skyweb.client import ApiError, Client, ClientError, LogChunk, TaskFile, Unreachable
from skyweb.client.connection import proxy_for

HANG_UP = b""
SUBMITTED = json.dumps({"job_ids": [7], "array": None, "warnings": []}).encode()


def answer(status, body=b"", header=""):
    return f"HTTP/1.0 {status} Reason\r\n{header}\r\n".encode() + body


@contextlib.contextmanager
def playing(*answers):
    """Returns a client and the list of its requests. The fake server repeats its last answer."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            self.wfile.write(answers[min(len(requests), len(answers)) - 1])

        do_GET = do_CONNECT = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Client(f"http://127.0.0.1:{server.server_port}/team/", "sky_token"), requests
        finally:
            server.shutdown()


def test_a_submission_is_repeated_under_one_key(capsys):
    with playing(HANG_UP, answer(502, b"<html>"), answer(201, SUBMITTED)) as (client, requests):
        assert client.launch(TaskFile.for_command("true"))["job_ids"] == [7]
        client.launch(TaskFile.for_command("true"))
    first, second, third, next_launch = (request.headers["Idempotency-Key"] for request in requests)
    assert first == second == third != next_launch
    assert {request.path for request in requests} == {"/team/api/v1/jobs"}
    assert capsys.readouterr().err.count("Trying again") == 1


def test_a_submission_that_is_given_up_says_that_it_may_have_arrived(monkeypatch):
    monkeypatch.setattr("skyweb.client.base.RETRY_FOR", 0.05)
    with playing(HANG_UP) as (client, _), pytest.raises(Unreachable, match="may have been submitted"):
        client.launch(TaskFile.for_command("true"))


@pytest.mark.parametrize("status", [400, 507])
def test_a_refusal_is_not_repeated(status):
    with playing(answer(status, b'{"detail": "No."}')) as (client, requests), pytest.raises(ApiError, match="No"):
        client.launch(TaskFile.for_command("true"))
    assert len(requests) == 1


def test_a_sweeping_cancel_is_not_repeated():
    with playing(HANG_UP) as (client, requests), pytest.raises(Unreachable):
        client.cancel(all_mine=True)
    assert len(requests) == 1


@pytest.mark.parametrize("reply", [answer(200, b"<html>"), answer(404), answer(302, header="Location: /other\r\n")])
def test_another_kind_of_server_points_to_the_url(reply):
    with playing(reply) as (client, requests), pytest.raises(ClientError, match="Check SKYWEB_URL"):
        client.jobs()
    assert len(requests) == 1


@pytest.fixture
def set_proxy(monkeypatch):
    monkeypatch.delenv("https_proxy", raising=False)
    monkeypatch.setenv("no_proxy", ".inside.invalid")
    return lambda address: monkeypatch.setenv("HTTPS_PROXY", address)


def test_a_proxy_is_asked_for_a_tunnel_and_never_sees_the_token(set_proxy):
    with playing(answer(403)) as (proxy, requests):
        set_proxy(f"me:p%40ss@{urlsplit(proxy.url).netloc}")
        with pytest.raises(Unreachable, match=r"403.*HTTPS_PROXY"):
            Client("https://skyweb.invalid", "sky_token").jobs()
    [request] = requests
    assert (request.command, request.path) == ("CONNECT", "skyweb.invalid:443")
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="
    assert "sky_token" not in str(request.headers)


@pytest.mark.parametrize(
    "url", ["https://localhost", "https://127.0.0.2:8", "https://[::1]", "https://a.inside.invalid", "http://a.invalid"]
)
def test_the_proxy_is_not_for_this_machine_for_exceptions_or_for_plain_http(set_proxy, url):
    set_proxy("http://127.0.0.1:3128")
    assert proxy_for(urlsplit(url)) is None


@pytest.mark.parametrize("address", ["socks5://127.0.0.1:1080", "http://me:hunter22@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_is_refused_unquoted(set_proxy, address):
    set_proxy(address)
    with pytest.raises(ClientError, match=r"^HTTPS_PROXY must look like \S+$"):
        proxy_for(urlsplit("https://skyweb.invalid"))


def test_a_log_that_is_cut_at_any_byte_resumes_after_its_last_whole_frame(monkeypatch):
    monkeypatch.setattr("skyweb.client.connection.time.sleep", lambda seconds: None)
    source = {"type": "log", "task": 0, "task_name": "a", "attempt": 1, "node": 0, "num_nodes": 1, "size": 4}
    one, two = (json.dumps(source | {"cursor": word}).encode() + f"\n{word}\n".encode() for word in ("one", "two"))
    end = b'{"type": "status", "status": "SUCCEEDED", "reason": "", "exit_code": 0, "done": true, "size": 0}\n'
    cuts = [answer(200, two[:length]) for length in range(len(two))]
    with playing(answer(200, one), *cuts, answer(503), answer(200, two + end)) as (client, requests):
        chunks = [item.data for item in client.logs(7, follow=True) if isinstance(item, LogChunk)]
    assert chunks == [b"one\n", b"two\n"]
    assert all(request.path.endswith("cursor=one") for request in requests[1:])
