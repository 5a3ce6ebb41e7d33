"""The bounds that rest on Daphne's internals."""

import socket
from contextlib import suppress
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("framing", ["Content-Length: 999999999", "Transfer-Encoding: chunked"])
def test_a_huge_body_is_refused_before_it_has_all_arrived(server, framing):
    piece = b"x" * MIB if "Length" in framing else b"100000\r\n" + b"x" * MIB + b"\r\n"
    with connect(server, f"POST /api/v1/jobs HTTP/1.1\r\n{framing}") as connection:
        with suppress(ConnectionError):
            connection.sendall(piece * 8 + piece[:1000])
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_stalled_reader_holds_no_log_in_memory(deployment):
    job_id = deployment.up().launch(f"run: head -c {120 * MIB} /dev/zero")
    deployment.until(job_id, "SUCCEEDED")
    before = web_server_peak_memory(deployment)
    request = f"GET /api/v1/jobs/{job_id}/logs HTTP/1.0"
    with connect(deployment, request) as stalled, connect(deployment, request) as eager:
        eventually(lambda: stalled.recv(1))
        assert sum(iter(lambda: len(eager.recv(MIB)), 0)) > 120 * MIB
        assert web_server_peak_memory(deployment) - before < 40 * MIB
