"""Batches the database work of all the agents connected to one web process.

Each transaction takes everything that arrived while the previous one ran, so a busy server commits larger batches
instead of more of them.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

from django.conf import settings
from django.db import Error
from django.utils import timezone

from jobs.agents.admission import Admission, admit_agents
from jobs.agents.connection import AgentConnection
from jobs.agents.desired_state import pending_messages
from jobs.agents.listening import record_listening
from jobs.agents.reports import PendingReports, record_reports
from jobs.monitoring import samples
from skyweb.base.database import commits, on_thread, worker_threads
from skyweb.base.db import wakeups
from skyweb.protocol import Desired, Hello, Refusal, Report, Sample

logger = logging.getLogger(__name__)
Deliver = Callable[[Desired | Refusal | None], Awaitable[None]]
RETRY_DELAY = 0.5
MAX_WAIT_FOR_PASS = 0.05  # Seconds that the next batch of reports waits for a scheduler pass, which usually takes less.
MAX_HELLOS_PER_BATCH = 200
MAX_QUEUED_SAMPLES = 100_000  # When more samples than this wait to be written, the oldest are dropped.


class Hub:
    """Runs four loops: admitting agents, recording reports, sending Desired messages, and writing samples."""

    def __init__(self) -> None:
        self._connections: dict[AgentConnection, Deliver] = {}
        self._pending: dict[AgentConnection, PendingReports] = {}
        self._hellos: asyncio.Queue[tuple[Hello, asyncio.Future[Admission]]] = asyncio.Queue()
        self._has_urgent_reports = asyncio.Event()
        self._listening_recorded_at: float | None = None
        self._samples: deque[Sample] = deque(maxlen=MAX_QUEUED_SAMPLES)
        self._has_samples = asyncio.Event()
        steps = (self._admit_batch, self._record_batch, self._send_pending_messages, self._store_samples)
        self._loops = [asyncio.create_task(self._repeat(step)) for step in steps]

    async def admit(self, hello: Hello) -> Admission:
        answer: asyncio.Future[Admission] = asyncio.get_running_loop().create_future()
        self._hellos.put_nowait((hello, answer))
        return await answer

    def attach(self, connection: AgentConnection, deliver: Deliver) -> None:
        """Registers a connection. `deliver` is then called with each message that `pending_messages` returns for it."""
        self._connections[connection] = deliver
        commits().announce()

    def detach(self, connection: AgentConnection) -> None:
        self._connections.pop(connection, None)
        self._pending.setdefault(connection, PendingReports(connection.heard_at)).closed = True
        self._has_urgent_reports.set()

    def add_report(self, connection: AgentConnection, report: Report) -> None:
        connection.heard_at = timezone.now()
        self._pending.setdefault(connection, PendingReports(connection.heard_at)).add(report, connection.heard_at)
        connection.unsaved |= {one.id for one in report.unsaved}
        if report.samples:
            self._samples += (sample for sample in report.samples if sample.id in connection.allocations)
            self._has_samples.set()
        # Changes are saved at once. Any other report is only a heartbeat, and is saved with the next batch, within
        # HEARTBEAT seconds.
        if report.observations or report.unsaved or report.health != connection.reported_health:
            connection.reported_health = report.health
            self._has_urgent_reports.set()

    async def _admit_batch(self) -> None:
        waiting = [await self._hellos.get()]
        waiting += [self._hellos.get_nowait() for _ in range(min(self._hellos.qsize(), MAX_HELLOS_PER_BATCH))]
        try:
            admissions = await on_thread(worker_threads, admit_agents, [hello for hello, _ in waiting], timezone.now())
            for (_, answer), admission in zip(waiting, admissions, strict=True):
                if not answer.done():
                    answer.set_result(admission)
        finally:
            for _, answer in waiting:
                if not answer.done():
                    answer.set_exception(OSError("it could not be admitted just now"))

    async def _record_batch(self) -> None:
        recorded_at = self._listening_recorded_at
        timeout = 0 if recorded_at is None else recorded_at + settings.HEARTBEAT - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(0, timeout)):
                await self._has_urgent_reports.wait()
        self._has_urgent_reports.clear()
        now, batch, self._pending = timezone.now(), self._pending, {}
        commit_count = commits().count
        try:
            woke_scheduler = bool(batch) and await on_thread(worker_threads, record_reports, batch, now)
        except BaseException:
            # Put the unsaved reports back for the next batch, because an agent resends them only after it reconnects.
            for connection, earlier in batch.items():
                later = self._pending.get(connection)
                self._pending[connection] = earlier.merged_with(later) if later else earlier
            self._has_urgent_reports.set()
            raise
        if recorded_at is None or time.monotonic() >= recorded_at + settings.HEARTBEAT:
            await on_thread(worker_threads, record_listening, now, recorded_at is None)
            self._listening_recorded_at = time.monotonic()
        if woke_scheduler:
            # The scheduler's pass is about to take the write lock. Wait for its commit, and collect more reports
            # meanwhile.
            await commits().after(commit_count, MAX_WAIT_FOR_PASS)

    async def _send_pending_messages(self) -> None:
        commit_count = commits().count
        if self._connections:
            for connection, message in await on_thread(worker_threads, pending_messages, list(self._connections)):
                if deliver := self._connections.get(connection):
                    await deliver(message)
        await commits().after(commit_count, min(wakeups.POLL_INTERVAL, settings.HEARTBEAT))

    async def _store_samples(self) -> None:
        """Writes the queued samples to their files. This is a separate loop, so that it never delays saving reports."""
        await self._has_samples.wait()
        self._has_samples.clear()
        batch, self._samples = self._samples, deque(maxlen=MAX_QUEUED_SAMPLES)
        await on_thread(worker_threads, samples.append, batch)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except (Error, OSError) as error:
                logger.warning("Could not sync with the workers, and will try again: %s", str(error).strip())
                await asyncio.sleep(RETRY_DELAY)
            except Exception:
                logger.exception("Could not sync with the workers")
                await asyncio.sleep(RETRY_DELAY)


def hub() -> Hub:
    """Returns the running event loop's hub, and starts it on the first call."""
    return _hub_of(asyncio.get_running_loop())


@cache
def _hub_of(loop: asyncio.AbstractEventLoop) -> Hub:
    return Hub()
