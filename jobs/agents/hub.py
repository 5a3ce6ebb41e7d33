"""One web process's agents, served in batches: one commit takes whatever arrived during the one before."""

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
RETRY_PAUSE = 0.5
USUAL_PASS = 0.05
MOST_HELLOS = 200
MOST_SAMPLES = 100_000  # Waiting for the disk. Beyond that, the charts lose the oldest.


class Hub:
    def __init__(self) -> None:
        self._connections: dict[AgentConnection, Deliver] = {}
        self._news: dict[AgentConnection, PendingReports] = {}
        self._hellos: asyncio.Queue[tuple[Hello, asyncio.Future[Admission]]] = asyncio.Queue()
        self._urgent = asyncio.Event()
        self._beat_at: float | None = None
        self._samples: deque[Sample] = deque(maxlen=MOST_SAMPLES)
        self._sampled = asyncio.Event()
        steps = (self._admit, self._record, self._update, self._store_samples)
        self._loops = [asyncio.create_task(self._forever(step)) for step in steps]

    async def admit(self, hello: Hello) -> Admission:
        answer: asyncio.Future[Admission] = asyncio.get_running_loop().create_future()
        self._hellos.put_nowait((hello, answer))
        return await answer

    def attach(self, connection: AgentConnection, deliver: Deliver) -> None:
        self._connections[connection] = deliver
        commits().announce()

    def detach(self, connection: AgentConnection) -> None:
        self._connections.pop(connection, None)
        self._news.setdefault(connection, PendingReports(connection.heard_at)).closed = True
        self._urgent.set()

    def add_report(self, connection: AgentConnection, report: Report) -> None:
        connection.heard_at = timezone.now()
        self._news.setdefault(connection, PendingReports(connection.heard_at)).add(report, connection.heard_at)
        if report.samples:
            self._samples += (sample for sample in report.samples if sample.id in connection.allocations)
            self._sampled.set()
        if report.observations or report.health != connection.verdict:  # A bare heartbeat can wait for the next beat.
            connection.verdict = report.health
            self._urgent.set()

    async def _admit(self) -> None:
        waiting = [await self._hellos.get()]
        waiting += [self._hellos.get_nowait() for _ in range(min(self._hellos.qsize(), MOST_HELLOS))]
        try:
            greeted = await on_thread(worker_threads, admit_agents, [hello for hello, _ in waiting], timezone.now())
            for (_, answer), outcome in zip(waiting, greeted, strict=True):
                if not answer.done():
                    answer.set_result(outcome)
        finally:
            for _, answer in waiting:
                if not answer.done():
                    answer.set_exception(OSError("it could not be admitted just now"))

    async def _record(self) -> None:
        beat_in = 0 if self._beat_at is None else self._beat_at + settings.HEARTBEAT - time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(0, beat_in)):
                await self._urgent.wait()
        self._urgent.clear()
        now, news, self._news = timezone.now(), self._news, {}
        seen = commits().count
        try:
            woke_scheduler = bool(news) and await on_thread(worker_threads, record_reports, news, now)
        except BaseException:
            # An agent repeats itself only on a new connection, so what it said must be kept.
            for connection, earlier in news.items():
                self._news[connection] = (
                    earlier.followed_by(self._news[connection]) if connection in self._news else earlier
                )
            self._urgent.set()
            raise
        if self._beat_at is None or time.monotonic() >= self._beat_at + settings.HEARTBEAT:
            await on_thread(worker_threads, record_listening, now, self._beat_at is None)
            self._beat_at = time.monotonic()
        if woke_scheduler:  # The next commit would have to wait for its pass anyway, and takes more if it starts later.
            await commits().after(seen, USUAL_PASS)

    async def _update(self) -> None:
        seen = commits().count
        if self._connections:
            for connection, message in await on_thread(worker_threads, pending_messages, list(self._connections)):
                if deliver := self._connections.get(connection):
                    await deliver(message)
        await commits().after(seen, min(wakeups.SWEEP, settings.HEARTBEAT))

    async def _store_samples(self) -> None:
        """Apart from the commits, so that no job's end waits for a chart."""
        await self._sampled.wait()
        self._sampled.clear()
        some, self._samples = self._samples, deque(maxlen=MOST_SAMPLES)
        await on_thread(worker_threads, samples.append, some)

    async def _forever(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except (Error, OSError) as error:
                logger.warning("Could not sync with the workers, and will try again: %s", str(error).strip())
                await asyncio.sleep(RETRY_PAUSE)
            except Exception:
                logger.exception("Could not sync with the workers")
                await asyncio.sleep(RETRY_PAUSE)


def hub() -> Hub:
    return _hub_of(asyncio.get_running_loop())


@cache
def _hub_of(loop: asyncio.AbstractEventLoop) -> Hub:
    return Hub()
