"""The bounds that rest on Daphne's internals."""

import io
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from daphne.http_protocol import WebRequest
from twisted.internet.abstract import FileDescriptor
from twisted.internet.testing import StringTransport
from twisted.web import http

from skyweb.base.web import daphne_limits
from tests.support.harness import eventually

MIB = 1 << 20


def connect(server, request_head):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(f"{request_head}\r\nHost: localhost\r\nAuthorization: Bearer {server.token}\r\n\r\n".encode())
    return connection


def web_server_peak_memory(server):
    up = server.processes["up"].pid
    web = Path(f"/proc/{up}/task/{up}/children").read_text().split()[0]
    return int(Path(f"/proc/{web}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


@pytest.fixture
def arriving(monkeypatch):
    """Returns a function that starts a request under the patches, and gives it the first MiB of its body."""
    monkeypatch.setattr(WebRequest, "gotLength", http.Request.gotLength)
    monkeypatch.setattr(WebRequest, "handleContentChunk", http.Request.handleContentChunk)
    monkeypatch.setattr(WebRequest, "process", lambda _: None)
    daphne_limits.refuse_bodies_over(8 * MIB, lambda head: 0)
    with ExitStack() as files:

        def arrive(method="POST", path="/api/v1/jobs"):
            channel = SimpleNamespace(transport=StringTransport(), _command=method.encode(), _path=path.encode())
            WebRequest.gotLength(request := SimpleNamespace(channel=channel), 2 * MIB)
            files.enter_context(request.content)
            WebRequest.handleContentChunk(request, bytes(MIB))
            return request

        yield arrive


def reply_to(request):
    return request.channel.transport.value()[:12]


def test_bodies_that_are_arriving_share_one_bound(arriving, monkeypatch):
    monkeypatch.setattr(daphne_limits, "MAX_BUFFERED_BYTES", 2 * MIB)
    first, second, third = arriving(), arriving(), arriving()
    for ended in (first, third):
        ended.content.close()
    assert list(map(reply_to, (first, second, third, arriving()))) == [b"", b"", b"HTTP/1.1 503", b""]


def test_transfers_cannot_use_up_the_room_for_a_launch(arriving, monkeypatch):
    monkeypatch.setattr(daphne_limits, "MAX_BUFFERED_BYTES", 2 * MIB)
    saves = [arriving("PUT", "/api/v1/agent/outputs/1/chunks") for _ in range(3)]
    assert list(map(reply_to, (*saves, arriving()))) == [b"", b"", b"HTTP/1.1 503", b""]


def test_only_a_few_bodies_are_kept_in_memory(arriving, monkeypatch):
    monkeypatch.setattr(daphne_limits, "MAX_BYTES_IN_MEMORY", 5 * MIB)
    requests = [arriving(), arriving(), arriving()]
    requests[0].content.close()
    assert [isinstance(one.content, io.BytesIO) for one in (*requests, arriving())] == [True, True, False, True]


def test_twisted_has_the_sizes_that_are_raised():
    assert max(FileDescriptor.bufferSize, FileDescriptor.SEND_LIMIT) < daphne_limits.SOCKET_BLOCK_BYTES


@pytest.mark.parametrize("framing", ["Content-Length: 999999999", "Transfer-Encoding: chunked"])
def test_a_huge_body_is_refused_before_it_has_all_arrived(server, framing):
    piece = b"x" * MIB if "Length" in framing else b"100000\r\n" + b"x" * MIB + b"\r\n"
    with connect(server, f"POST /api/v1/jobs HTTP/1.1\r\n{framing}") as connection:
        with suppress(ConnectionError):
            connection.sendall(piece * 8 + piece[:1000])
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_stalled_reader_holds_no_log_in_memory(deployment):
    job_id = deployment.up().launch(f"run: head -c {120 * MIB} /dev/zero")
    deployment.until(job_id, "SUCCEEDED")
    before = web_server_peak_memory(deployment)
    request = f"GET /api/v1/jobs/{job_id}/logs HTTP/1.0"
    with connect(deployment, request) as stalled, connect(deployment, request) as eager:
        eventually(lambda: stalled.recv(1))
        assert sum(iter(lambda: len(eager.recv(MIB)), 0)) > 120 * MIB
        assert web_server_peak_memory(deployment) - before < 40 * MIB
