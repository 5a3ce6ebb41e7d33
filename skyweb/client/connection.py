"""HTTP requests to one server, with retries and proxy support."""

import base64
import contextlib
import http.client
import json
import os
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

from skyweb import API_VERSION, API_VERSION_HEADER, __version__
from skyweb.addresses import is_loopback
from skyweb.client.errors import ApiError, ClientError, Unreachable

RETRY_FOR = 60.0  # Seconds for which an idempotent request is retried.
FIRST_CONTACT_RETRY_FOR = 1.0  # The limit on retrying until the server first answers, so a wrong URL fails fast.
CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 60.0  # Must exceed the 15 s between a followed log's keep-alives, or a quiet log would time out.


class Connection:
    def __init__(self, url: str, token: str, notify: Callable[[str], None]) -> None:
        self.url = url
        self.notify = notify
        self.was_reached = False
        self._token = token

    @property
    def account(self) -> str:
        """Differs for each server and user. It holds the token, so store only a hash of it."""
        return f"{self.url} {self._token}"

    def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Like `read`, but returns the reply's JSON."""
        data = self.read(method, path, body, **options)
        try:
            return json.loads(data) if data else None
        except ValueError:
            raise self.not_skyweb() from None

    def read(
        self, method: str, path: str, body: object = None, *, retry_for: float | None = None, **options: Any
    ) -> bytes:
        """Returns the reply's body. Retries for `retry_for` seconds, which is safe only for an idempotent request."""
        retries = Retries(self, retry_for or 0)
        while True:
            try:
                with self.open(method, path, body, **options) as response:
                    data = response.read()
                break
            except ClientError as error:
                retries.pause_or_raise(error)
        retries.succeeded()
        return data

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = READ_TIMEOUT,
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends one request, with no retry. A network error while the caller reads also raises `Unreachable`."""
        address = urlsplit(self.url)
        target = f"{address.path}/api/v1{quote(path, errors='replace')}{_query_string(query or {})}"
        headers = {"User-Agent": f"skyweb/{__version__}", API_VERSION_HEADER: str(API_VERSION), **(headers or {})}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        if body is not None:
            headers["Content-Type"] = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(self._connect(address, min(timeout, CONNECT_TIMEOUT))) as http_connection:
            try:
                http_connection.sock.settimeout(timeout)
                # A server that rejects the body closes the connection early. Read its response anyway, for the reason.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    http_connection.request(method, target, data, headers)
                with http_connection.getresponse() as response:
                    if response.status >= 300:
                        raise self._api_error(path, response)
                    yield response
            except (OSError, http.client.HTTPException) as error:
                raise Unreachable(f"Lost the connection to {self.url} ({_cause(error)}).") from None

    def too_old(self) -> ClientError:
        advice = "Upgrade the server, or use its version of the client."
        return ClientError(f"The server at {self.url} is too old for this client. {advice}")

    def not_skyweb(self) -> ClientError:
        return ClientError(f"What answers at {self.url} is not skyweb. Check SKYWEB_URL.")

    def _connect(self, address: SplitResult, timeout: float) -> http.client.HTTPConnection:
        connection_class = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        if proxy := proxy_for(address):
            http_connection = connection_class(proxy.hostname or "", proxy.port or 80, timeout=timeout)
            login = base64.b64encode(f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode())
            headers = {"Proxy-Authorization": f"Basic {login.decode()}"} if proxy.username else {}
            http_connection.set_tunnel(address.hostname or "", address.port or 443, headers)
        else:
            http_connection = connection_class(address.netloc, timeout=timeout)
        try:
            http_connection.connect()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            http_connection.close()
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise ClientError(f"No secure connection to {self.url}: {_cause(error)}.") from None
            advice = "" if self.was_reached else " Start it with `skyweb up`, or set SKYWEB_URL."
            if proxy:
                advice = " The request used HTTPS_PROXY. To connect directly, add the host to NO_PROXY."
            raise Unreachable(f"No server answers at {self.url} ({_cause(error)}).{advice}") from None
        self.was_reached = True
        return http_connection

    def _api_error(self, path: str, response: http.client.HTTPResponse) -> ApiError:
        try:
            reply = dict(json.loads(response.read(1_000_000)))
            message = str(reply["detail"])
        except (ValueError, TypeError, KeyError):
            reply, message = {}, f"{self.url} answered {response.status} {response.reason}."
            # Redirects are not followed, because that could leak the token to another host.
            if location := response.getheader("Location"):
                message += f" It points to {location}."
            if response.status < 400 or response.status == 404:
                message += " Check SKYWEB_URL."
        if response.status == 401 and path != "/login":
            message = f"{message} The server is {self.url}. SKYWEB_TOKEN, if set, is used instead of a saved token."
        return ApiError(message, status=response.status, path=path, reply=reply)


class Retries:
    """Sleeps between retries with a growing delay, and notifies the user once for each outage."""

    def __init__(self, connection: Connection, retry_for: float) -> None:
        self._connection = connection
        self._retry_for = retry_for
        self._failing_since: float | None = None
        self._has_notified = False

    def pause_or_raise(self, error: ClientError) -> None:
        is_transient = isinstance(error, ApiError) and error.status >= 500 and error.status not in (501, 507)
        if not (is_transient or isinstance(error, Unreachable)):
            raise error
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        failing_for = time.monotonic() - self._failing_since
        was_reached = self._connection.was_reached
        if failing_for >= (self._retry_for if was_reached else min(self._retry_for, FIRST_CONTACT_RETRY_FOR)):
            raise error
        if was_reached and not self._has_notified:
            self._connection.notify(f"{error} Trying again...")
            self._has_notified = True
        time.sleep(min(0.1 + failing_for / 2, 2))

    def succeeded(self) -> None:
        if self._has_notified:
            self._connection.notify("Reconnected.")
        self._failing_since, self._has_notified = None, False


def proxy_for(address: SplitResult) -> SplitResult | None:
    """The proxy in HTTPS_PROXY, or None if the URL is plain http, is a loopback address, or matches NO_PROXY."""
    setting = os.environ.get("https_proxy", os.environ.get("HTTPS_PROXY", "")).strip()
    if address.scheme != "https" or not setting:
        return None

    from urllib.request import proxy_bypass  # Slow to import.

    if is_loopback(address.geturl()) or proxy_bypass(address.netloc):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(setting if "://" in setting else f"http://{setting}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0 and " " not in setting:
            return proxy
    raise ClientError("HTTPS_PROXY must look like http://[USER:PASSWORD@]HOST:PORT.")


def _query_string(query: Mapping[str, object]) -> str:
    given = {
        name: str(value).lower() if isinstance(value, bool) else value
        for name, value in query.items()
        if value is not None
    }
    encoded = urlencode(given, doseq=True, errors="replace")
    return f"?{encoded}" if encoded else ""


def _cause(error: Exception) -> str:
    if isinstance(error, http.client.HTTPException):
        return "the answer was cut off"
    return getattr(error, "strerror", None) or str(error)
