"""Two ways to cut a worker off from its server with no TCP reset, so that only missed heartbeats reveal the cut."""

import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import threading
from contextlib import suppress

TEST_ADDRESSES = ipaddress.ip_network("198.18.0.0/15")  # Set aside for testing networks, and never routed.
PROGRAMS = ("ip", "ss", "nft", "nsenter")
DROP_ALL = """
table inet cut {
    chain incoming { type filter hook input priority 0; policy drop; }
    chain outgoing { type filter hook output priority 0; policy drop; }
}
"""


class Namespace:
    """A network namespace whose only link leads to `host` on this machine. Stop its processes before exiting it."""

    def __init__(self):
        self.name = f"skyweb{secrets.token_hex(4)}"
        self.prefix = ("nsenter", f"--net=/run/netns/{self.name}")  # `ip netns exec` would hide the cgroups.
        taken = _run("ip", "-4", "address")
        while True:
            first = TEST_ADDRESSES[4 * secrets.randbelow(TEST_ADDRESSES.num_addresses // 4)]
            self.host, self.guest = str(first + 1), str(first + 2)
            if f" {self.host}/" not in taken:
                return

    @staticmethod
    def lacks():
        """Returns what this machine lacks to create a namespace: root, or programs."""
        return ["root"] * (os.geteuid() != 0) + [name for name in PROGRAMS if not shutil.which(name)]

    def __enter__(self):
        _run("ip", "netns", "add", self.name)
        _run("ip", "link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", self.name)
        for prefix, link, address in (((), self.name, self.host), (self.prefix, "eth0", self.guest)):
            _run(*prefix, "ip", "address", "add", f"{address}/30", "dev", link)
            _run(*prefix, "ip", "link", "set", link, "up")
        _run(*self.prefix, "ip", "link", "set", "lo", "up")
        return self

    def __exit__(self, *error):
        # Otherwise the kernel would keep trying to close these connections, over the default route.
        subprocess.run(["ss", "--kill", "dst", self.guest], capture_output=True)
        _run("ip", "link", "delete", self.name)
        _run("ip", "netns", "delete", self.name)

    def join(self, deployment, name, **options):
        deployment.agent(name, "--allow-http", prefix=self.prefix, **options)

    def cut(self):
        _run(*self.prefix, "nft", DROP_ALL)

    def heal(self):
        _run(*self.prefix, "nft", "delete table inet cut")


class Relay:
    """A TCP proxy to the server, which holds all data back while it is cut. It does not need root."""

    host = "127.0.0.1"

    def __enter__(self):
        self._listener = socket.create_server((self.host, 0))
        self._open = threading.Event()
        self.heal()
        return self

    def __exit__(self, *error):
        self.heal()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def join(self, deployment, name, **options):
        _in_background(self._accept, (deployment.host, deployment.port))
        deployment.agent(name, url=f"http://{self.host}:{self._listener.getsockname()[1]}", **options)

    def cut(self):
        self._open.clear()

    def heal(self):
        self._open.set()

    def _accept(self, server):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0], server)

    def _serve(self, near, server):
        self._open.wait()
        with near, suppress(OSError), socket.create_connection(server) as far:
            replies = _in_background(self._copy, far, near)
            self._copy(near, far)
            replies.join()

    def _copy(self, source, destination):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self._open.wait():
                destination.sendall(data)
        self._open.wait()
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
