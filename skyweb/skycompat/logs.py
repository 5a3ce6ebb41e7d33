"""Logs and events as the client reads them: whole lines, among which only we can put its control markers."""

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
Recheck = Callable[[], Caller | None]  # Gives None once the stream must end.
LONGEST_LINE = 1 << 20
EVENTS_AT_ONCE = 1000
QUICKEST_LOOK, SLOWEST_LOOK = 0.1, 2


@dataclass(frozen=True)
class Source:
    """A job's log or events, a pool's events, or a worker's log of its setup."""

    job_id: int | None = None
    task: str | None = None
    pool: str = ""
    worker: str = ""
    events: bool = False
    tail: int | None = None

    def owner(self, caller: Caller) -> Any:
        """Raises NotFound unless the caller may see it."""
        if self.job_id is not None:
            return get_job(caller, self.job_id)
        pool = get_pool(caller, self.pool)
        return get_worker(pool, self.worker) if self.worker else pool

    def readable(self, caller: Caller) -> "Source":
        """Also raises it for a log that has been removed."""
        found = self.owner(caller)
        if not self.events:
            require_not_removed(found.id, "setup logs" if self.worker else "logs")
        return self

    def snapshot(self, caller: Caller) -> follow_logs.Snapshot:
        found = self.owner(caller)
        return (
            follow_logs.SetupLogs(found.id) if self.worker else follow_logs.JobLogs.chosen(found, self.task)
        ).snapshot()


def lines(source: Source, caller: Caller, recheck: Recheck, follow: bool, console: bool = True) -> AsyncIterator[bytes]:
    """Without `console` it is for a file, and has nothing of ours but the names of several writers."""

    def allowed(look: Callable[[Caller], Found]) -> Found | None:
        with suppress(NotFound):
            return look(now) if (now := recheck()) else None
        return None

    found = source.owner(caller)
    if source.events:
        ids = found.events.order_by("-id").values_list("id", flat=True)
        start = (ids[source.tail :].first() or 0) if source.tail is not None else 0
        return _events(lambda after: allowed(lambda now: _events_after(source.owner(now), after)), start, follow)
    first = source.snapshot(caller)
    cursor = follow_logs.Cursor() if source.tail is None else follow_logs.Cursor.at_tail(first, source.tail)
    frames = follow_logs.frames(lambda: allowed(source.snapshot), first, cursor, follow)
    names_tasks = not source.worker and source.task is None and len(found.submission.spec.tasks) > 1
    return _output(frames, f"Job {found.id}" if source.job_id and follow else "", names_tasks, console)


def defused(text: bytes) -> bytes:
    """The client hides a line that holds one of these, or reconnects, or opens a login."""
    return re.sub(rb"<(?=sky-(?:payload|interactive))", b"< ", text)


def control(kind: str, text: str = "") -> bytes:
    """The client does not count these lines, so they may differ when it reconnects and skips what it has shown."""
    shown = re.sub(r"[\x00-\x1f<>\\]", " ", text).replace("[", "(").replace("]", ")")  # It is read as markup.
    return f"<sky-payload>{json.dumps(f'<{kind}>{shown}</{kind}>')}</sky-payload>\n".encode()


async def pause(seen: int) -> None:
    await asyncio.sleep(QUICKEST_LOOK)
    await commits().after(seen, SLOWEST_LOOK)


async def _output(
    frames: AsyncIterator[follow_logs.Frame], title: str, names_tasks: bool, console: bool
) -> AsyncIterator[bytes]:
    unfinished: dict[int, tuple[bytes, bytes]] = {}  # By log: its prefix, and the start of a line.
    spinning = False

    def shown(prefix: bytes, whole: bytes) -> bytes:
        text = b"".join(prefix + line for line in whole.splitlines(keepends=True)) if prefix else whole
        # The client takes a bad byte near a block's end for the start of a character, and holds the line back.
        return defused(text.decode(errors="replace").encode()) if console else text

    async for header, data in frames:
        waits = header.get("status") in (Status.PENDING, Status.STARTING, Status.RECOVERING) and not header["done"]
        if spinning and not waits:
            yield control("rich_exit")
        if waits and title:
            yield control(
                "rich_update" if spinning else "rich_init", f"{title} is {header['status']}. {header['reason']}"
            )
            yield control("rich_start")
        spinning = waits and bool(title)
        floor = int(header["cursor"].partition("_")[0])
        for ended in [log_id for log_id in unfinished if log_id < floor or header.get("done")]:
            prefix, rest = unfinished.pop(ended)
            yield shown(prefix, rest + b"\n")  # The client drops a last line that has no end.
        if header["type"] == "log":
            prefix, text = _prefix(header, names_tasks), unfinished.pop(header["id"], (b"", b""))[1] + data
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1  # A last CR may be half of a CRLF.
            if len(text) - end > LONGEST_LINE:
                text, end = text + b"\n", len(text) + 1
            if text[end:]:
                unfinished[header["id"]] = prefix, text[end:]
            yield shown(prefix, text[:end])
        elif header["done"]:
            if title:
                yield defused(f"{title}: {header['status']}. {header['reason']}".strip().encode() + b"\n")
        else:
            yield control("heartbeat")


def _prefix(header: dict[str, Any], names_tasks: bool) -> bytes:
    names = [header["task_name"]] * names_tasks + [f"node {header['node']}"] * (header["num_nodes"] > 1)
    names += [f"attempt {header['attempt']}"] * (header["attempt"] > 1)
    return f"({', '.join(names)}) ".encode() if names else b""


def _events_after(owner: Any, after: int) -> tuple[list[tuple[int, str]], bool]:
    events = owner.events.filter(id__gt=after).order_by("id")[:EVENTS_AT_ONCE]
    rows = [
        (one.id, f"{one.at:%Y-%m-%d %H:%M:%S} UTC {getattr(one, 'status', '')}".strip() + f"  {one}\n")
        for one in events
    ]
    return rows, bool(getattr(owner, "ended_at", None))


async def _events(
    look: Callable[[int], tuple[list[tuple[int, str]], bool] | None], after: int, follow: bool
) -> AsyncIterator[bytes]:
    told_at = time.monotonic()
    while True:
        seen = commits().count
        try:
            news = await on_thread(stream_threads, look, after)
        except Error:
            if not follow:
                raise
            news = [], False
        if news is None:
            return
        rows, ended = news
        if rows:
            after = rows[-1][0]
            yield defused("".join(line for _, line in rows).encode())
        elif ended or not follow:
            return
        else:
            if time.monotonic() > told_at + follow_logs.KEEP_ALIVE:
                told_at = time.monotonic()
                yield control("heartbeat")
            await pause(seen)
