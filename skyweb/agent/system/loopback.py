"""Checks which user owns the server's loopback port.

While the server or its tunnel is down, another user could listen on that port and receive the worker's token.
"""

import contextlib
import ipaddress
import json
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Any

# From sock_diag(7): a netlink header with an inet_diag_req_v2, and the parts of the answer that are needed.
_NETLINK_SOCK_DIAG, _BY_FAMILY = 4, 20
_REQUEST = struct.Struct("=IHH8xBB2xi2s2s16s16s4xq")
_ANSWER = struct.Struct("=4xH10x64xII")


class ServerUsers:
    """The users who may own the server's loopback port: the agent's, root, and its owner at the first connection."""

    def __init__(self, file: Path, url: str) -> None:
        self._file, self._url = file, url
        self._trusted: set[int] | None = None
        with contextlib.suppress(OSError, ValueError, KeyError):
            self._trusted = set(json.loads(file.read_text())[url])

    def check(self, local: Any, peer: Any) -> None:
        """Raises ConnectionError if `peer` is on loopback and its socket belongs to a user who is not trusted.

        Call it before sending anything secret.
        """
        if sys.platform != "linux" or not ipaddress.ip_address(peer[0]).is_loopback:
            return
        # Look up the owner of the listening socket, then of the connected one. A connection has no owner until it is
        # accepted, but if the listener has already closed, it was accepted. So in this order one lookup finds the
        # owner.
        users = {_owner(peer, (local[0], 0)), _owner(peer, local)}
        others = {user for user in users if user not in (None, 0, os.geteuid())}
        if self._trusted is None:
            self._trusted = {user for user in others if user}
            with contextlib.suppress(OSError):
                self._file.write_text(json.dumps({self._url: list(self._trusted)}))
        if untrusted := others - self._trusted:
            raise ConnectionError(
                f"port {peer[1]} is now held by user {untrusted.pop()}, who may be posing as the server."
                f" If the server does run as that user, delete {self._file} and restart the agent"
            )


def _owner(local: Any, remote: Any) -> int | None:
    """Returns the uid that owns this TCP socket, or None if it is missing, not yet accepted, or cannot be queried."""
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = [address[1].to_bytes(2, "big") for address in (local, remote)]
    hosts = [socket.inet_pton(family, address[0]) for address in (local, remote)]
    request = _REQUEST.pack(_REQUEST.size, _BY_FAMILY, 1, family, socket.IPPROTO_TCP, -1, *ports, *hosts, -1)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(request)
        kind, user, inode = _ANSWER.unpack_from(kernel.recv(4096))
        return user if kind == _BY_FAMILY and inode else None
    return None
