"""Tells the server how one allocation's transfers are going, and what the job's owner should know of them."""

import logging
import threading
import time
from collections.abc import Iterable

from skyweb.agent.checkpoints.client import OutputClient, Refusal
from skyweb.agent.system.folder import MAX_DETAIL
from skyweb.protocol import SaveStatus
from skyweb.snapshots.chunks import SnapshotError

log = logging.getLogger(__name__)

REPORT_INTERVAL = 2  # Seconds. A transfer that is over sooner reports nothing.
MAX_NOTICES = 5
SAVE_ERRORS = (Refusal, SnapshotError, OSError)
SERVER_IS_FULL = "the server's disk is full, so it waits until there is room"


class Detached(Exception):
    """The server wants the allocation's end now. Its last save is to go on afterwards.

    The text says what the save waits for, and is empty if it is only slow.
    """


class Progress:
    def __init__(self, client: OutputClient, allocation: int) -> None:
        self.last_began_at: float | None = None  # When the job ended, on the monotonic clock.
        self._client, self._id = client, allocation
        self._status, self._reported_at, self._has_reported = SaveStatus(), time.monotonic(), False
        self._failure, self._told = "", set[str]()
        self._lock = threading.Lock()  # A transfer has several threads.

    def begin(self, total: int, is_restore: bool = False) -> None:
        self._status, self._reported_at = SaveStatus(is_restore, total=total), time.monotonic()

    def advance(self, size: int) -> None:
        with self._lock:
            self._status.done = min(self._status.done + size, self._status.total)
        self._report_if_due()

    def wait_for_server(self, is_disk_full: bool) -> None:
        if is_disk_full:
            self.fail(SERVER_IS_FULL)
        self._report_if_due()

    def finish(self) -> None:
        """Ends a restore. The server ends the progress of a save itself, when it publishes the snapshot."""
        if self._has_reported:
            self._client.report(SaveStatus(self._status.is_restore, self._status.total, self._status.total))

    def saved(self) -> None:
        self._failure, self._status = "", SaveStatus()

    def fail(self, error: object) -> str:
        """Reports why a save failed, unless the previous one failed alike. Returns the reason as text."""
        is_os_error = isinstance(error, OSError) and error.filename
        text = f"{error.filename}: {error.strerror}" if is_os_error else str(error)  # type: ignore[attr-defined]
        failure = _printable(text or repr(error)).rstrip(".")[:MAX_DETAIL]
        if failure != self._failure:
            is_bug = isinstance(error, Exception) and not isinstance(error, SAVE_ERRORS)
            log.warning("Cannot save the output of allocation %s: %s", self._id, failure, exc_info=is_bug)
            if self._client.report(SaveStatus(error=failure)):
                self._failure = failure
        return failure

    def tell(self, notices: Iterable[str]) -> None:
        for notice in notices:
            is_new = notice not in self._told and len(self._told) < MAX_NOTICES
            if is_new and self._client.report(SaveStatus(notice=_printable(notice))):
                self._told.add(notice)

    def _report_if_due(self) -> None:
        with self._lock:
            if (now := time.monotonic()) < self._reported_at + REPORT_INTERVAL:
                return
            self._reported_at, self._has_reported = now, True
        self._status.last_for = None if self.last_began_at is None else now - self.last_began_at
        if (advice := self._client.report(self._status)) and advice.detach:
            raise Detached(self._failure)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
