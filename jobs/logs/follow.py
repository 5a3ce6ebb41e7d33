"""Follows logs as they grow. The API and the job page's WebSocket both stream them with `frames()`."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from django.db import Error

from jobs.logs import files
from jobs.models import Allocation, Job, Task
from jobs.models.retention import require_not_removed
from jobs.states import TaskState
from pools.models import Worker
from skyweb.base.database import commits, on_thread, stream_threads
from skyweb.base.errors import NotFound, Refused
from skyweb.protocol import Cause, Phase

Frame = tuple[dict[str, Any], bytes]  # A header, and the log's bytes if it is a `log` frame.
# Seconds between checks of the log files for new bytes. The interval grows while there are none.
MIN_FILE_POLL, MAX_FILE_POLL = 0.02, 0.25
# Seconds between one follower's database queries: the minimum if anything has been committed since its last query, and
# otherwise the maximum.
MIN_QUERY_INTERVAL, MAX_QUERY_INTERVAL = 0.05, 2
# Seconds after which a follower is sent the status again, even if unchanged, to keep its connection open.
KEEP_ALIVE = 10
LARGE_FRAME = 1 << 14  # Bytes. A follower pauses after sending a frame of at least this size.
# Seconds. Followers pause one at a time, so this limits their combined rate of large frames.
PAUSE_AFTER_LARGE_FRAME = 0.001
# After any follower's database query, the next waits for this multiple of its duration, up to MAX_FILE_POLL.
QUERY_PAUSE_FACTOR = 3


@dataclass(frozen=True)
class Log:
    id: int  # The allocation id.
    task: int
    task_name: str
    attempt: int
    node: int
    num_nodes: int
    complete: bool


@dataclass(frozen=True)
class Snapshot:
    """What the database says at one moment about the logs being read, and about their job, task or worker."""

    logs: list[Log]
    status: str
    reason: str
    exit_code: int | None
    finished: bool


@dataclass
class Cursor:
    """A reader's position in several logs. To keep its text form short, it omits the fully read logs at the start."""

    first_open: int = 0  # Every log with a lower id has been read to its end.
    offsets: dict[int, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return "_".join([str(self.first_open), *(f"{log_id}.{offset}" for log_id, offset in self.offsets.items())])

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not re.fullmatch(r"[0-9]{1,18}(_[0-9]{1,18}\.[0-9]{1,18})*", text):
            raise Refused("cursor: pass back the `cursor` of a frame, unchanged.")
        first_open, *pairs = text.split("_")
        offsets = {int(log_id): int(offset) for log_id, offset in (pair.split(".") for pair in pairs)}
        return cls(int(first_open), offsets)

    @classmethod
    def at_tail(cls, snapshot: Snapshot, lines: int) -> "Cursor":
        cursor = cls()
        for log in reversed(snapshot.logs):
            cursor.offsets[log.id], lines = files.start_of_tail(log.id, lines)
        return cursor

    def skip_all_but(self, snapshot: Snapshot, size: int) -> None:
        """Moves the cursor forward so that at most the last `size` bytes of all the logs remain unread."""
        for log in reversed(snapshot.logs):
            if log.id >= self.first_open:
                end = files.size_of(log.id)
                self.offsets[log.id] = max(self.offsets.get(log.id, 0), end - size)
                size = max(0, size - end)


@dataclass(frozen=True)
class JobLogs:
    """A selection of one job's logs. A field that is None matches everything."""

    job_id: int
    stage: int | None = None
    attempt: int | None = None
    node: int | None = None

    @classmethod
    def of(cls, job: Job, task: str | None, attempt: int | None, node: int | None) -> "JobLogs":
        """Selects logs as `chosen()` does, but raises Removed if retention has deleted the job's logs."""
        if job.ended_at:
            require_not_removed(job.id, "logs")
        logs = cls.chosen(job, task, attempt, node)
        if job.origin_id and logs.stage is not None and (ran_in := job.tasks.get(stage=logs.stage).ran_in_id):
            raise NotFound(f"Task {task} ran in job {ran_in}, which has its log.")
        return logs

    @classmethod
    def chosen(cls, job: Job, task: str | None, attempt: int | None = None, node: int | None = None) -> "JobLogs":
        """Selects some of the job's logs. Raises NotFound for a task, attempt or node that the job does not have.

        `task` is a task's name, or its stage number as a string.
        """
        specs = job.submission.spec.tasks
        stages = {str(stage): stage for stage in range(len(specs))} | {
            spec.name: stage for stage, spec in enumerate(specs)
        }
        if task is not None and task not in stages:
            raise NotFound(f"Job {job.id} has no task {task!r}. It has: {', '.join(spec.name for spec in specs)}.")
        chosen = job.tasks.all() if task is None else job.tasks.filter(stage=stages[task])
        if node is not None and all(node >= specs[one.stage].num_nodes for one in chosen):
            raise NotFound(f"Job {job.id} has no node {node}. Nodes count from 0.")
        if attempt is not None and all(attempt > one.attempt_count + (not one.ended_at) for one in chosen):
            raise NotFound(f"Job {job.id} has no attempt {attempt}. Attempts count from 1.")
        return cls(job.id, None if task is None else stages[task], attempt, node)

    def snapshot(self) -> Snapshot:
        # Read the status before the allocations, so that the list of logs is complete if the job has finished.
        job = Job.objects.select_related("queued_as", "submission").defer("submission__yaml").get(id=self.job_id)
        finished = job.ended_at is not None
        status, reason, exit_code = job.status, job.pending_reason or job.failure_reason, job.exit_code
        if self.stage is not None:
            task = Task.objects.get(job=job, stage=self.stage)
            finished, status, exit_code = task.state == TaskState.ENDED, task.status, task.exit_code
            reason = task.failure_reason if finished else reason
        chosen = {"task__stage": self.stage, "attempt__number": self.attempt, "rank": self.node}
        nodes = (
            job.allocations.exclude(attempt=None)
            .exclude(cause=Cause.HANDED_BACK.value)
            .filter(**{key: one for key, one in chosen.items() if one is not None})
        )
        specs = job.submission.spec.tasks
        found = [
            Log(log_id, stage, specs[stage].name, number, rank, specs[stage].num_nodes, observed == Phase.ENDED)
            for log_id, stage, number, rank, observed in nodes.order_by("id").values_list("id", *chosen, "observed")
        ]
        one_attempt = self.attempt is not None and (self.stage is not None or len(specs) == 1)
        finished |= one_attempt and bool(found) and all(log.complete for log in found)
        return Snapshot(found, status, reason, exit_code, finished)


@dataclass(frozen=True)
class SetupLogs:
    """The logs of a worker's pool setup. Each run of the setup is presented as an attempt."""

    worker_id: int

    def snapshot(self) -> Snapshot:
        worker = Worker.objects.get(id=self.worker_id)
        if worker.state == Worker.State.GONE:
            require_not_removed(worker.id, "setup logs")
        setups = worker.allocations.filter(purpose=Allocation.Purpose.POOL_SETUP).order_by("id")
        found = [Log(setup.id, 0, worker.name, number, 0, 1, setup.ended) for number, setup in enumerate(setups, 1)]
        preparing = worker.state in (Worker.State.PROVISIONING, Worker.State.STARTING)
        return Snapshot(found, *worker.condition, None, finished=not preparing)


async def frames(
    refresh: Callable[[], Snapshot | None], first: Snapshot, cursor: Cursor, follow: bool
) -> AsyncIterator[Frame]:
    """Yields `log` frames with every byte after the cursor, and a `status` frame for each change of status.

    `refresh` reads a new snapshot, or returns None if the reader has lost access, which ends the stream.
    """
    snapshot: Snapshot | None = first
    # The call of `refresh` in progress, if any. It is an asyncio task, so that new bytes are still sent while the call
    # waits for its turn to query the database.
    query: asyncio.Task[Snapshot | None] | None = None
    sent_status, sent_at, queried_at, seen, pause = None, 0.0, time.monotonic(), -1, MIN_FILE_POLL
    throttle = _throttle_of(asyncio.get_running_loop())
    try:
        while snapshot:
            status = {"status": snapshot.status, "reason": snapshot.reason, "exit_code": snapshot.exit_code}
            done = snapshot.finished or not follow
            if not done and (status != sent_status or time.monotonic() > sent_at + KEEP_ALIVE):
                sent_status, sent_at = status, time.monotonic()
                yield {"type": "status", **status, "done": False, "size": 0, "cursor": str(cursor)}, b""
            pause = min(pause * 1.5, MAX_FILE_POLL)
            for header, data in _unread(snapshot, cursor):
                pause = MIN_FILE_POLL
                yield header, data
                await throttle.after_sending(len(data))
            if done:
                yield {"type": "status", **status, "done": True, "size": 0, "cursor": str(cursor)}, b""
                return
            if not query:
                await asyncio.sleep(MIN_FILE_POLL)
                await commits().after(seen, pause - MIN_FILE_POLL)
                interval = MAX_QUERY_INTERVAL if commits().count == seen else MIN_QUERY_INTERVAL
                if time.monotonic() > queried_at + interval:
                    seen, query = commits().count, asyncio.create_task(throttle.query(refresh, snapshot))
            if query and (await asyncio.wait([query], timeout=pause))[0]:
                snapshot, query, queried_at = query.result(), None, time.monotonic()
    finally:
        if query:
            query.cancel()


class Throttle:
    """Paces all followers in one event loop, so that many of them cannot starve agents and other requests."""

    def __init__(self) -> None:
        self._sending, self._querying = asyncio.Lock(), asyncio.Lock()
        self._next_query_at = 0.0

    async def after_sending(self, size: int) -> None:
        if size < LARGE_FRAME:
            await asyncio.sleep(0)
            return
        async with self._sending:
            await asyncio.sleep(PAUSE_AFTER_LARGE_FRAME)

    async def query(self, refresh: Callable[[], Snapshot | None], last: Snapshot) -> Snapshot | None:
        async with self._querying:
            await asyncio.sleep(self._next_query_at - time.monotonic())
            began = time.monotonic()
            try:
                return await on_thread(stream_threads, refresh)
            except Error:
                return last  # Keep following the files while the database is unavailable.
            finally:
                now = time.monotonic()
                self._next_query_at = now + min((now - began) * QUERY_PAUSE_FACTOR, MAX_FILE_POLL)


@cache
def _throttle_of(loop: asyncio.AbstractEventLoop) -> Throttle:
    return Throttle()


def _unread(snapshot: Snapshot, cursor: Cursor) -> Iterator[Frame]:
    at_front = True
    for log in snapshot.logs:
        if log.id < cursor.first_open:
            continue
        offset, end = cursor.offsets.get(log.id, 0), files.size_of(log.id)
        while offset < end and (data := files.read(log.id, offset, min(files.BLOCK, end - offset))):
            cursor.offsets[log.id] = offset + len(data)
            yield {"type": "log", **asdict(log), "offset": offset, "size": len(data), "cursor": str(cursor)}, data
            offset += len(data)
        at_front &= log.complete
        if at_front:
            cursor.first_open = log.id + 1
            cursor.offsets.pop(log.id, None)
