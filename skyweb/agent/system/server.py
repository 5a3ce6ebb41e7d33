"""The server's address, and authenticated HTTP requests to it."""

import http.client
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from skyweb import protocol
from skyweb.addresses import is_loopback
from skyweb.agent.system.loopback import ServerUsers

TIMEOUT = 30
NETWORK_ERRORS = (OSError, http.client.HTTPException)


@dataclass
class Server:
    url: str
    token: str = field(repr=False)
    users: ServerUsers | None = None

    def check_peer(self, local: Any, peer: Any) -> None:
        """Raises ConnectionError if the server's loopback port belongs to a user whom `ServerUsers` does not trust.

        With https it does nothing, since TLS verifies the server.
        """
        if self.users and self.url.startswith("http:"):
            self.users.check(local, peer)

    @property
    def socket_url(self) -> str:
        return "ws" + self.url[len("http") :] + protocol.AGENT_SOCKET

    def open(
        self, route: str, method: str = "GET", body: bytes | None = None, timeout: float = TIMEOUT
    ) -> http.client.HTTPResponse:
        """Sends a request with the worker's token, and returns the response. Raises one of NETWORK_ERRORS."""
        proxies = urllib.request.ProxyHandler({} if is_loopback(self.url) else None)
        request = urllib.request.Request(self.url + route, body, {"Content-Type": "application/octet-stream"})
        request.method = method
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        return urllib.request.build_opener(proxies, _CheckingHandler(self)).open(request, timeout=timeout)

    def download(self, route: str) -> Iterator[bytes]:
        with self.open(route) as response:
            while data := response.read(1 << 18):
                yield data
            if response.length:
                raise http.client.IncompleteRead(b"")


class _CheckingHandler(urllib.request.HTTPHandler):
    """Calls `Server.check_peer` after connecting, and before the request is sent."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connect(host: str, **options: Any) -> http.client.HTTPConnection:
            connection = http.client.HTTPConnection(host, **options)
            try:
                connection.connect()
                self._server.check_peer(connection.sock.getsockname(), connection.sock.getpeername())
            except OSError:
                connection.close()
                raise
            return connection

        return self.do_open(connect, request)
