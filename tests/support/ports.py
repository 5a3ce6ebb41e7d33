"""Ports for tests. A server binds its port seconds after it is chosen, so each xdist process has its own ports."""

import itertools
import os
import secrets
import socket
from contextlib import contextmanager, suppress

# Above the Slurm tests' ports, and below the ports of SSH tunnels and the kernel's ephemeral range.
PORTS = range(14000, 20000)
SHARES = max(8, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def _own_ports():
    own = PORTS[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) :: SHARES]
    start = secrets.randbelow(len(own))  # Start at random, since another test run may be using this machine.
    return itertools.cycle([*own[start:], *own[:start]])


_in_turn = _own_ports()


def free_port():
    while True:
        port = next(_in_turn)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


@contextmanager
def unanswered(host="127.0.0.1"):
    """Binds a port without listening, and yields it. It refuses connections unless a job listens on it."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((host, 0))
        yield held.getsockname()[1]
