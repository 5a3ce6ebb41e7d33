"""The connection to the server, made again whenever it breaks."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import random
import time

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from skyweb import protocol
from skyweb.agent.connection import monitoring
from skyweb.agent.connection.journal import JournalFile
from skyweb.agent.connection.reconciler import Reconciler
from skyweb.agent.connection.update import Updater
from skyweb.agent.data import cleanup
from skyweb.agent.data.outputs import Outputs
from skyweb.agent.data.uploads import Uploads
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.supervision.runner import ProcessRunner
from skyweb.agent.system import background, processes
from skyweb.agent.system.folder import Folder, read_range
from skyweb.agent.system.server import Server, is_loopback
from skyweb.protocol import Desired, Hello, Observation, Refusal, Report, Sample, Stored, Welcome

log = logging.getLogger(__name__)

OPEN_TIMEOUT = 5
WELCOME_TIMEOUT = 30
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 3
SILENT_HEARTBEATS = 3
LANE_PATIENCE = 2  # An allocation waits for its turn for between once and twice this.
GATHER = 0.1  # While lanes are stocked, nothing waits for a report, and a larger one costs the server less.
MAX_SAMPLES = 2000  # In one report.
MAX_INCOMING = 1 << 28
# ValueError is a malformed message, and ImportError a SOCKS proxy.
_BROKEN = (OSError, EOFError, asyncio.TimeoutError, WebSocketException, ValueError, ImportError)


class AgentClient:
    def __init__(
        self, server: Server, hello: Hello, folder: Folder, settings: WorkerSettings, updater: Updater
    ) -> None:
        self._server, self._hello, self._updater = server, hello, updater
        self._folder, self._settings, self._uploads = folder, settings, Uploads(folder.uploads, server)
        self._runner = ProcessRunner(folder, settings, self._uploads, Outputs(settings, server), self._observe)
        self._journal = JournalFile(folder.journal, lambda: self._reconciler.observations(), self._has_output)
        self._reconciler: Reconciler = Reconciler(self._runner, self._journal.note_end)
        self._health = monitoring.Health(self._runner, [gpu.index for gpu in hello.gpus], self._set_health)
        self._verdict: str | None = None
        self._samples: list[Sample] = []
        self._news = asyncio.Event()
        self._report_due = False
        self._silent_heartbeats = 0
        self._heartbeat: float = MAX_BACKOFF
        self._backoff = FIRST_BACKOFF
        self._complaint = self._notice = ""

    async def run(self) -> Refusal:
        """Returns only when the server refuses this worker for good. Jobs go on, however it ends."""
        try:
            self._runner.adopt()
            background.start(monitoring.sample(self._runner, self._add_samples))
            background.start(cleanup.run_periodically(self._settings, self._uploads))
            background.start(self._hand_back())
            while True:
                try:
                    refusal = await self._connect()
                    if not refusal.bundle_digest:
                        return refusal
                    # Not for good: during an upgrade, the next web process to answer may be of another version.
                    self._complain(refusal.reason)
                    self._updater.offer(refusal.bundle_digest)
                except _BROKEN as error:
                    self._complain(str(error) or type(error).__name__)
                await asyncio.sleep(self._backoff * random.uniform(0.5, 1))
                self._backoff = min(self._backoff * 2, self._heartbeat, MAX_BACKOFF)
        finally:
            self._runner.close()

    async def _connect(self) -> Refusal:
        socket = await connect(
            self._server.socket_url,
            proxy=None if is_loopback(self._server.url) else True,
            compression=None,
            open_timeout=OPEN_TIMEOUT,
            ping_interval=None,
            max_size=MAX_INCOMING,
        )
        try:
            self._server.check_peer(socket.local_address, socket.remote_address)
            address = self._hello.address or socket.local_address[0]
            receipt = self._journal.own_receipt()
            hello = dataclasses.replace(self._hello, address=address, keeps_journal=True, receipt=receipt)
            await socket.send(protocol.encode(hello))
            answer = None
            while not isinstance(answer, Welcome | Refusal):
                answer = protocol.decode(await asyncio.wait_for(socket.recv(decode=True), WELCOME_TIMEOUT))
            return answer if isinstance(answer, Refusal) else await self._converse(socket, answer)
        finally:
            socket.transport.abort()  # A polite close would wait on a dead link.

    async def _converse(self, socket: ClientConnection, welcome: Welcome) -> Refusal:
        log.info("Connected to %s as worker %s of pool %s.", self._server.url, welcome.name, welcome.pool)
        self._heartbeat, self._silent_heartbeats, self._complaint = max(welcome.heartbeat, 0.05), 0, ""
        self._reconciler.reset_connection()
        self._journal.keep_own_receipt(welcome.receipt)
        if welcome.wants_journal:
            await self._send_journal(socket)
        processes.trim_memory()
        self._updater.offer(welcome.bundle_digest)
        tasks = [background.start(work) for work in (self._receive(socket), self._send(socket), self._beat())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done() and tasks[1].done():
                await asyncio.wait(tasks[:1], timeout=1)  # A refusal may be waiting behind the close.
            return next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()

    async def _send_journal(self, socket: ClientConnection) -> None:
        """One page at a time, so that a long journal is not taken for the server's silence."""
        log.info("The server has been restored from a backup. Telling it what has run here.")
        for page in self._journal.pages():
            await socket.send(protocol.encode(page))
            if not page.is_last:
                await asyncio.wait_for(socket.recv(), WELCOME_TIMEOUT)

    async def _receive(self, socket: ClientConnection) -> Refusal:
        first = True
        while True:
            message = protocol.decode(await socket.recv(decode=True))
            self._silent_heartbeats = 0
            if isinstance(message, Desired):
                self._journal.note_desired(message)
                self._reconciler.apply_desired(message)
                self._health.follow(message.health)
                self._report_due |= first
                first = False
                self._news.set()
            elif isinstance(message, Stored):
                self._backoff = FIRST_BACKOFF  # Not at the welcome: a server that then fails would be hammered.
                if message.log_bytes:
                    self._reconciler.confirm_log_bytes(message.log_bytes)
                    self._news.set()
            elif isinstance(message, Refusal):
                return message

    async def _send(self, socket: ClientConnection) -> Refusal:
        gathering = False

        def end_gathering() -> None:
            nonlocal gathering
            gathering = False
            self._news.set()

        while True:
            await self._news.wait()
            self._news.clear()
            while chunk := self._reconciler.take_chunk():
                await socket.send(protocol.LOG_HEADER.pack(chunk[0], chunk[1]) + chunk[2])
            if gathering and self._reconciler.has_waiting:
                continue
            while (observations := self._reconciler.take_observations()) or self._report_due:
                report = Report(time.time(), observations, self._samples, self._verdict, self._notice)
                self._samples, self._report_due = [], False
                await socket.send(protocol.encode(report))
                if self._reconciler.has_waiting and not gathering:
                    gathering = True
                    asyncio.get_running_loop().call_later(GATHER, end_gathering)

    async def _hand_back(self) -> None:
        while True:
            await asyncio.sleep(LANE_PATIENCE)
            self._reconciler.hand_back_overdue()
            self._news.set()

    async def _beat(self) -> Refusal:
        """Counts beats, not seconds, so that a pause of the agent itself is not taken for the server's silence."""
        while self._silent_heartbeats < SILENT_HEARTBEATS:
            if not self._silent_heartbeats:
                with contextlib.suppress(OSError):
                    self._folder.heard.touch()
            self._silent_heartbeats += 1
            await asyncio.sleep(self._heartbeat)
            with contextlib.suppress(OSError):
                self._notice = read_range(str(self._folder.notice), 0, 500).decode(errors="replace").strip()
            self._journal.make_room()
            self._report_soon()
        raise TimeoutError(f"no answer for {SILENT_HEARTBEATS} heartbeats")

    def _observe(self, observation: Observation, log_size: int) -> None:
        self._reconciler.observe(observation, log_size)
        self._news.set()

    def _has_output(self, allocation: int) -> bool:
        return os.access(f"{self._settings.jobs}/{allocation}/output.json", os.F_OK)

    def _add_samples(self, samples: list[Sample]) -> None:
        self._samples = (self._samples + samples)[-MAX_SAMPLES:]
        self._report_soon()

    def _set_health(self, verdict: str) -> None:
        if verdict != self._verdict:
            self._verdict = verdict
            self._report_soon()

    def _report_soon(self) -> None:
        self._report_due = True
        self._news.set()

    def _complain(self, problem: str) -> None:
        if problem != self._complaint:
            self._complaint = problem
            log.warning("No connection to %s (%s). Jobs go on, and the agent keeps trying.", self._server.url, problem)
