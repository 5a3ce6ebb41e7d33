"""The interface of a log store, whether built in or a plugin, and a helper for stores that post JSON over HTTP."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from jobs.log_stores.lines import Line

TIMEOUT = 10
MIN_TOKEN_LENGTH = 8  # A header value of at least this length may be a token, and is masked in error messages.


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and sign for key, sign, _ in pairs):
        raise ValueError("write KEY=VALUE,KEY=VALUE, with %2C for a comma")
    return {key.strip(): unquote(value.strip()) for key, _, value in pairs}


Pairs = Annotated[dict[str, str], Field(max_length=32), BeforeValidator(_pairs)]
Url = Annotated[str, Field(pattern=r"^https?://[\w.:/\[\]~%-]+$")]


class Options(BaseModel):
    """A store's settings. Each field is read from the environment variable SKYWEB_LOGS_<STORE>_<FIELD>."""

    model_config = ConfigDict(extra="forbid", str_max_length=4000)


@dataclass(frozen=True)
class Batch:
    """Consecutive lines from one node's log: at most 1,000 lines, and at most 128 KiB of the log file."""

    log: str  # An id for the log that is unique even across servers.
    labels: dict[str, str]
    time: float  # A Unix time by which the server had received these lines.
    lines: list[Line]


class StoreError(Exception):
    """Sending failed, and the batch will be retried. Any unexpected exception is treated the same way."""

    def __init__(self, sentence: str, retry_after: float = 0) -> None:
        super().__init__(sentence)
        self.retry_after = retry_after


class BadBatch(StoreError):
    """The store rejected the whole batch, and would reject it again."""


class LinesDropped(Exception):
    """The store accepted the batch but dropped `count` lines, without saying which."""

    def __init__(self, sentence: str, count: int) -> None:
        super().__init__(sentence)
        self.count = count


class LogStore(ABC):
    """A client for one store. It is created again after a failure, so `__init__` is the place to load credentials."""

    declared: ClassVar[type[Options]] = Options  # The `Options` subclass that declares this store's settings.
    # A module that the store needs, such as `botocore`. The pip extra with the store's name installs it.
    library: ClassVar[str] = ""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def send(self, batch: Batch) -> None:
        """Returns once the store has accepted the batch. Several threads call this at once, each for its own log."""


def post(session: Any, url: str, body: dict[str, Any]) -> dict[str, Any]:
    """Posts JSON with a `requests` session and returns the JSON reply. Raises BadBatch or StoreError on failure."""
    import requests

    host = urlsplit(url).netloc
    try:
        reply = session.post(url, json=body, timeout=TIMEOUT, allow_redirects=False)
    except requests.RequestException as error:  # Do not quote the error: it may contain a secret header.
        raise StoreError(f"Cannot reach {host} ({type(error).__name__}).") from None
    text = reply.text
    # Mask header values in the reply, because the OpenTelemetry Collector echoes a token that it refuses.
    for name, value in reply.request.headers.items():
        if not name.startswith("Content-") and len(token := value.rpartition(" ")[2]) >= MIN_TOKEN_LENGTH:
            text = text.replace(token, "***")
    message = f"{host} answered with status {reply.status_code}: {' '.join(text[:400].split())}"
    if reply.status_code in (400, 413, 422):
        raise BadBatch(message)
    if not 200 <= reply.status_code < 300:
        pause = reply.headers.get("Retry-After", "")
        raise StoreError(message, float(pause) if pause.isdecimal() else 0)
    try:
        return dict(reply.json()) if reply.content else {}
    except (ValueError, TypeError):  # The reply is not JSON. It may be a proxy's sign-in page.
        raise StoreError(message) from None
