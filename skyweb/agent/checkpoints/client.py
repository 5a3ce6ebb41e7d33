"""The requests about one allocation's output. They wait out any outage of the server, including a full disk."""

import contextlib
import json
import logging
import threading
import urllib.error
from collections.abc import Callable
from typing import Any

from skyweb.addresses import is_loopback
from skyweb.agent.system.backoff import Backoff
from skyweb.agent.system.server import NETWORK_ERRORS, Server
from skyweb.protocol import OUTPUT_ROUTE, OutputTerms, RoundAdvice, RoundPoll, Save, SaveAdvice, SaveStatus, build
from skyweb.snapshots.transfer import Remote

log = logging.getLogger(__name__)

TIMEOUT = 120
CONFLICT, NOT_WANTED, DISK_FULL = 409, 410, 507
_BUSY = (408, 429)


class Refusal(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Outage(Exception):
    """A network or server error, which is retried, unlike an error of the worker's disk."""

    def __init__(self, error: BaseException, is_disk_full: bool = False) -> None:
        super().__init__(error)
        self.is_disk_full = is_disk_full


class OutputClient:
    """`on_outage` is called before each retry, and may raise to give up."""

    def __init__(self, server: Server, allocation: int, on_outage: Callable[[Outage], None]) -> None:
        self.dropped = threading.Event()  # Once it is set, every request raises a Refusal with NOT_WANTED.
        self.remote = Remote(self.request, compress=not is_loopback(server.url))
        self._server, self._id, self._on_outage = server, allocation, on_outage

    def terms(self, once: bool = False) -> OutputTerms:
        return self.call("GET", "", None, OutputTerms, once)

    def poll(self, poll: RoundPoll) -> RoundAdvice:
        """Tries once, since the answer's times count from the request. Raises Outage."""
        try:
            return self.call("POST", "round", poll, RoundAdvice, once=True)
        except Refusal as refusal:  # One error of the server must not fail the round for every node.
            raise Outage(refusal) if refusal.status >= 500 else refusal from None

    def publish(self, save: Save) -> None:
        self.request("POST", "", _encode(save))

    def report(self, status: SaveStatus) -> SaveAdvice | None:
        """Tries once, and returns None if the server did not take the status."""
        with contextlib.suppress(Outage, ValueError, TypeError):
            return build(SaveAdvice, json.loads(self._once("POST", "status", _encode(status))))
        return None

    def call(self, method: str, route: str, message: object, reply: type[Any], once: bool = False) -> Any:
        """Sends a dataclass, and returns the reply as one. With `once`, raises Outage instead of waiting."""
        text = (self._once if once else self.request)(method, route, None if message is None else _encode(message))
        try:
            return build(reply, json.loads(text))
        except (ValueError, TypeError, AttributeError):
            raise Refusal("the server's answer is malformed") from None

    def request(self, method: str, route: str, body: bytes | None) -> bytes:
        backoff = Backoff()
        while True:
            try:
                return self._once(method, route, body)
            except Outage as outage:
                if not backoff.failures:
                    log.warning("The output of allocation %s waits for the server: %s", self._id, outage)
                self._on_outage(outage)
                self.dropped.wait(backoff.next_delay())

    def _once(self, method: str, route: str, body: bytes | None) -> bytes:
        if self.dropped.is_set():
            raise Refusal("the job has ended", NOT_WANTED)
        path = f"{OUTPUT_ROUTE.format(allocation=self._id)}/{route}".rstrip("/")
        try:
            with self._server.open(path, method, body, TIMEOUT) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            detail = f"the server answered {error.code} {error.reason}"
            with error, contextlib.suppress(*NETWORK_ERRORS, ValueError, LookupError, TypeError):
                detail = str(json.loads(error.read(4096))["detail"])
            if error.code >= 502 or error.code in _BUSY:
                raise Outage(error, error.code == DISK_FULL) from None
            raise Refusal(detail, error.code) from None
        except NETWORK_ERRORS as error:
            raise Outage(error) from None


def _encode(message: object) -> bytes:
    return json.dumps(vars(message)).encode()
