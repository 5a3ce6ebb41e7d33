"""Streams logs and events to the `sky` client as whole lines, escaping text that it would take for control lines."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from django.db import Error

from jobs.access import get_job
from jobs.logs import follow as follow_logs
from jobs.models.retention import require_not_removed
from jobs.states import Status
from pools.access import get_pool, get_worker
from skyweb.base.database import commits, on_thread, stream_threads
from skyweb.base.errors import NotFound
from users.access import Caller

Found = TypeVar("Found")
Recheck = Callable[[], Caller | None]  # Authenticates an open stream's caller again. None means the stream must end.
MAX_LINE_BYTES = 1 << 20
EVENT_BATCH_SIZE = 1000
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.1, 2


@dataclass(frozen=True)
class Source:
    """Names a job's log or events, a pool's events, or a worker's setup log. Stored in `Request.details`."""

    job_id: int | None = None
    task: str | None = None
    pool: str = ""
    worker: str = ""
    events: bool = False
    tail: int | None = None

    def subject(self, caller: Caller) -> Any:
        """Returns the job, worker or pool. Raises NotFound unless the caller may see it."""
        if self.job_id is not None:
            return get_job(caller, self.job_id)
        pool = get_pool(caller, self.pool)
        return get_worker(pool, self.worker) if self.worker else pool

    def require_readable(self, caller: Caller) -> "Source":
        """Returns self. Raises NotFound if the caller may not see the log, or if retention has deleted it."""
        found = self.subject(caller)
        if not self.events:
            require_not_removed(found.id, "setup logs" if self.worker else "logs")
        return self

    def snapshot(self, caller: Caller) -> follow_logs.Snapshot:
        found = self.subject(caller)
        return (
            follow_logs.SetupLogs(found.id) if self.worker else follow_logs.JobLogs.chosen(found, self.task)
        ).snapshot()


def lines(source: Source, caller: Caller, recheck: Recheck, follow: bool, console: bool = True) -> AsyncIterator[bytes]:
    """Streams the log or events that `source` names, checking the caller's access again before each read.

    Pass `console=False` for a download: invalid UTF-8 and the client's control tags are then left in a log. Lines still
    get a prefix that names the task, node and attempt.
    """

    def read_if_allowed(read: Callable[[Caller], Found]) -> Found | None:
        with suppress(NotFound):
            return read(current) if (current := recheck()) else None
        return None

    found = source.subject(caller)
    if source.events:
        ids = found.events.order_by("-id").values_list("id", flat=True)
        start = (ids[source.tail :].first() or 0) if source.tail is not None else 0
        return _event_lines(
            lambda after: read_if_allowed(lambda current: _events_after(source.subject(current), after)), start, follow
        )
    first = source.snapshot(caller)
    cursor = follow_logs.Cursor() if source.tail is None else follow_logs.Cursor.at_tail(first, source.tail)
    frames = follow_logs.frames(lambda: read_if_allowed(source.snapshot), first, cursor, follow)
    show_task_name = not source.worker and source.task is None and len(found.submission.spec.tasks) > 1
    return _log_lines(frames, f"Job {found.id}" if source.job_id and follow else "", show_task_name, console)


def escape_markers(text: bytes) -> bytes:
    """Puts a space in the `sky` client's control tags, so that a job's output cannot hide lines or prompt a login."""
    return re.sub(rb"<(?=sky-(?:payload|interactive))", b"< ", text)


def control_line(kind: str, text: str = "") -> bytes:
    """Returns a line that drives the client's spinner or keeps its connection alive.

    After reconnecting, the client skips as many lines as it has shown. It does not count control lines, so they may
    differ between connections.
    """
    # The client parses the text as Rich markup, so remove the characters that could form a tag.
    shown = re.sub(r"[\x00-\x1f<>\\]", " ", text).replace("[", "(").replace("]", ")")
    return f"<sky-payload>{json.dumps(f'<{kind}>{shown}</{kind}>')}</sky-payload>\n".encode()


async def wait_for_commit(seen: int) -> None:
    """Waits until `commits().count` has passed `seen`, for between MIN_POLL_SECONDS and about MAX_POLL_SECONDS."""
    await asyncio.sleep(MIN_POLL_SECONDS)
    await commits().after(seen, MAX_POLL_SECONDS)


async def _log_lines(
    frames: AsyncIterator[follow_logs.Frame], title: str, show_task_name: bool, console: bool
) -> AsyncIterator[bytes]:
    """Turns log frames into lines. With a `title`, also shows a spinner while the job waits, and its final status."""
    unfinished: dict[int, tuple[bytes, bytes]] = {}  # Log id -> (line prefix, its incomplete last line).
    has_spinner = False

    def render(prefix: bytes, whole: bytes) -> bytes:
        text = b"".join(prefix + line for line in whole.splitlines(keepends=True)) if prefix else whole
        # Replace invalid UTF-8. The client would hold back the line while it waited for the rest of a character.
        return escape_markers(text.decode(errors="replace").encode()) if console else text

    async for header, data in frames:
        is_waiting = header.get("status") in (Status.PENDING, Status.STARTING, Status.RECOVERING) and not header["done"]
        if has_spinner and not is_waiting:
            yield control_line("rich_exit")
        if is_waiting and title:
            yield control_line(
                "rich_update" if has_spinner else "rich_init", f"{title} is {header['status']}. {header['reason']}"
            )
            yield control_line("rich_start")
        has_spinner = is_waiting and bool(title)
        first_open_log = int(header["cursor"].partition("_")[0])
        for ended in [log_id for log_id in unfinished if log_id < first_open_log or header.get("done")]:
            prefix, rest = unfinished.pop(ended)
            yield render(prefix, rest + b"\n")  # The client drops a last line that has no newline.
        if header["type"] == "log":
            prefix, text = _prefix(header, show_task_name), unfinished.pop(header["id"], (b"", b""))[1] + data
            # End after the last line break, but not after a final CR, whose LF may be in the next frame.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            if len(text) - end > MAX_LINE_BYTES:
                text, end = text + b"\n", len(text) + 1
            if text[end:]:
                unfinished[header["id"]] = prefix, text[end:]
            yield render(prefix, text[:end])
        elif header["done"]:
            if title:
                yield escape_markers(f"{title}: {header['status']}. {header['reason']}".strip().encode() + b"\n")
        else:
            yield control_line("heartbeat")


def _prefix(header: dict[str, Any], show_task_name: bool) -> bytes:
    names = [header["task_name"]] * show_task_name + [f"node {header['node']}"] * (header["num_nodes"] > 1)
    names += [f"attempt {header['attempt']}"] * (header["attempt"] > 1)
    return f"({', '.join(names)}) ".encode() if names else b""


def _events_after(subject: Any, after: int) -> tuple[list[tuple[int, str]], bool]:
    """Returns a job's or pool's next events after the id `after`, as (id, line), and whether the job has ended."""
    events = subject.events.filter(id__gt=after).order_by("id")[:EVENT_BATCH_SIZE]
    rows = [
        (event.id, f"{event.at:%Y-%m-%d %H:%M:%S} UTC {getattr(event, 'status', '')}".strip() + f"  {event}\n")
        for event in events
    ]
    return rows, bool(getattr(subject, "ended_at", None))


async def _event_lines(
    read: Callable[[int], tuple[list[tuple[int, str]], bool] | None], after: int, follow: bool
) -> AsyncIterator[bytes]:
    sent_at = time.monotonic()
    while True:
        seen = commits().count
        try:
            batch = await on_thread(stream_threads, read, after)
        except Error:
            if not follow:
                raise
            batch = [], False
        if batch is None:
            return
        rows, ended = batch
        if rows:
            after = rows[-1][0]
            yield escape_markers("".join(line for _, line in rows).encode())
        elif ended or not follow:
            return
        else:
            if time.monotonic() > sent_at + follow_logs.KEEP_ALIVE:
                sent_at = time.monotonic()
                yield control_line("heartbeat")
            await wait_for_commit(seen)
