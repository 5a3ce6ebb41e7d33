"""Keeps the worker's token from whoever takes the server's loopback port while the server or its tunnel is down."""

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
    """This user, root, and whoever held the port when the agent first connected, such as the server's own account."""

    def __init__(self, file: Path, url: str) -> None:
        self._file, self._url = file, url
        self._first: set[int] | None = None
        with contextlib.suppress(OSError, ValueError, KeyError):
            self._first = set(json.loads(file.read_text())[url])

    def check(self, ours: Any, theirs: Any) -> None:
        """Takes the addresses of a connection on which nothing secret has been sent yet."""
        if sys.platform != "linux" or not ipaddress.ip_address(theirs[0]).is_loopback:
            return
        # The listener comes first: if it has gone by then, the connection has been accepted, and has an owner.
        users = {_owner(theirs, (ours[0], 0)), _owner(theirs, ours)}
        others = {user for user in users if user not in (None, 0, os.geteuid())}
        if self._first is None:
            self._first = {user for user in others if user}
            with contextlib.suppress(OSError):
                self._file.write_text(json.dumps({self._url: list(self._first)}))
        if strangers := others - self._first:
            raise ConnectionError(
                f"port {theirs[1]} is now held by user {strangers.pop()}, who may be posing as the server."
                f" If the server does run as that user, delete {self._file} and restart the agent"
            )


def _owner(local: Any, remote: Any) -> int | None:
    """Of the TCP socket with these addresses. None if there is none, it awaits `accept`, or the kernel cannot say."""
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
