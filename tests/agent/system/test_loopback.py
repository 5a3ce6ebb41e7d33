"""The agent must notice when another user takes over the server's loopback port. Each test binds its own port."""

import contextlib
import os
import socket

import pytest

from skyweb.agent.system.loopback import ServerUsers
from skyweb.agent.system.server import Server

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a socket to another user")
SERVER, STRANGER = 4001, 4002


@contextlib.contextmanager
def listening_as(user, host, port=0):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, dualstack_ipv6=host == "::") as listener:
        os.fchown(listener.fileno(), user, -1)
        yield listener


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
def test_the_token_goes_only_to_whoever_held_the_port_first(tmp_path, host):
    def heard_by(user, port=0):
        with listening_as(user, host, port) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with pytest.raises(OSError) as failure:
                Server(url, "the-token", ServerUsers(tmp_path / "users", url)).open("/", timeout=0.05)
            with listener.accept()[0] as connection:
                return listener.getsockname()[1], b"the-token" in connection.recv(4096), str(failure.value)

    port, has_token, _ = heard_by(SERVER)
    assert has_token
    _, has_token, why = heard_by(STRANGER, port)
    assert (has_token, f"held by user {STRANGER}" in why) == (False, True)
    assert heard_by(SERVER, port)[1] and heard_by(0, port)[1]


def test_a_stranger_who_accepts_and_then_stops_listening_is_seen_too(tmp_path):
    users = ServerUsers(tmp_path / "users", "url")
    with listening_as(0, "127.0.0.1") as listener, socket.create_connection(listener.getsockname()) as ours:
        users.check(ours.getsockname(), ours.getpeername())
        with listener.accept()[0] as theirs:
            os.fchown(theirs.fileno(), STRANGER, -1)
            listener.close()
            with pytest.raises(ConnectionError, match="posing as the server"):
                users.check(ours.getsockname(), ours.getpeername())


def test_an_agent_says_no_hello_to_a_stranger(new_worker):
    worker = new_worker.start()
    os.fchown(worker._server.socket.fileno(), STRANGER, -1)
    worker.cut()
    worker.reachable = True
    worker.wait_for(lambda: "posing as the server" in worker.output.read_text())
    assert len(worker.hellos) == 1
