"""The agent's main loop: keeps a WebSocket open to the server, and passes frames to and from the reconciler."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from skyweb import protocol
from skyweb.addresses import is_loopback
from skyweb.agent.checkpoints.outputs import Outputs
from skyweb.agent.connection import monitoring
from skyweb.agent.connection.journal import JournalFile
from skyweb.agent.connection.reconciler import Reconciler, has_failed
from skyweb.agent.connection.update import Updater
from skyweb.agent.data import caches, cleanup, held_volumes
from skyweb.agent.data.uploads import Uploads
from skyweb.agent.supervision.old_jobs import OldJobs
from skyweb.agent.supervision.runner import ProcessRunner
from skyweb.agent.system import background, processes
from skyweb.agent.system.backoff import MAX_DELAY, Backoff
from skyweb.agent.system.folder import Folder, read_range
from skyweb.agent.system.server import Server
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import (
    MAX_MISSED_HEARTBEATS,
    Desired,
    Frame,
    Hello,
    Observation,
    Refusal,
    Report,
    Sample,
    Stored,
    Welcome,
)

log = logging.getLogger(__name__)

OPEN_TIMEOUT = 5
WELCOME_TIMEOUT = 30
# Seconds. A prefetched allocation that has not started within one to two of these intervals is returned to the server.
HAND_BACK_INTERVAL = 2
# Seconds between reports while prefetched allocations are waiting. The worker has its next jobs already, so the delay
# idles nothing, and fewer, larger reports cost the server less.
REPORT_BATCH_DELAY = 0.1
MAX_SAMPLES_PER_REPORT = 2000
MAX_INCOMING_BYTES = 1 << 28
# Errors after which the agent reconnects. ValueError comes from a malformed frame, and ImportError from a SOCKS proxy,
# because the bundle has no SOCKS library.
_CONNECTION_ERRORS = (OSError, EOFError, asyncio.TimeoutError, WebSocketException, ValueError, ImportError)

Handlers = dict[type, Callable[[Any], None]]


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class AgentClient:
    def __init__(
        self, server: Server, hello: Hello, folder: Folder, settings: WorkerSettings, updater: Updater
    ) -> None:
        self._server, self._hello, self._updater = server, hello, updater
        self._folder, self._settings, self._uploads = folder, settings, Uploads(folder.uploads, server)
        self._outputs = Outputs(settings, server)
        self._unsaved, self._old_jobs = self._outputs.unsaved, OldJobs(folder, settings.jobs)
        self._runner = ProcessRunner(folder, settings, self._uploads, self._outputs, self._observe)
        self._journal = JournalFile(folder.journal, lambda: self._reconciler.observations(), self._outputs.has_saved)
        self._reconciler: Reconciler = Reconciler(self._runner, self._journal.record_end)
        self._health = monitoring.HealthMonitor(self._runner, [gpu.index for gpu in hello.gpus], self._set_health)
        # Handlers by frame type. Any other type is ignored, since it may come from a newer server.
        self._handshake_handlers: Handlers = {Refusal: self._on_refusal}
        self._handlers: Handlers = {Refusal: self._on_refusal, Desired: self._on_desired, Stored: self._on_stored}
        self._health_problem: str | None = None
        self._notice = ""
        self._samples: list[Sample] = []
        self._wake_sender = asyncio.Event()
        self._report_due = False  # Whether to send a report even if no allocation has changed.
        self._has_desired = False  # Whether a Desired has arrived on this connection.
        self._missed_heartbeats = 0
        self._heartbeat: float = MAX_DELAY
        self._backoff = Backoff()
        self._logged_problem = ""

    async def run(self) -> Refusal:
        """Returns only when the server refuses this worker permanently. Jobs keep running however this ends."""
        try:
            self._unsaved.load()
            self._unsaved.on_news = self._wake_sender.set
            self._runner.adopt()
            background.start(monitoring.sample_periodically(self._runner, self._add_samples))
            background.start(
                cleanup.run_periodically(self._settings, self._uploads.evict, lambda: caches.evict(self._settings))
            )
            background.start(self._hand_back_periodically())
            background.start(self._old_jobs.remove_cache())
            while True:
                try:
                    await self._connect()
                except _Refused as error:
                    if not error.refusal.bundle_digest:
                        return error.refusal
                    # Only the protocol version was refused. During an upgrade another web process may accept it, so
                    # retry.
                    self._log_problem(error.refusal.reason)
                    self._updater.offer(error.refusal.bundle_digest)
                except _CONNECTION_ERRORS as error:
                    self._log_problem(str(error) or type(error).__name__)
                await asyncio.sleep(self._backoff.next_delay(limit=self._heartbeat))
        finally:
            self._runner.close()

    async def _connect(self) -> None:
        """Runs one connection, which raises `_Refused` or one of `_CONNECTION_ERRORS`, or returns for a new Hello."""
        socket = await connect(
            self._server.socket_url,
            proxy=None if is_loopback(self._server.url) else True,
            compression=None,
            open_timeout=OPEN_TIMEOUT,
            ping_interval=None,
            max_size=MAX_INCOMING_BYTES,
        )
        try:
            self._server.check_peer(socket.local_address, socket.remote_address)
            has_old_jobs = bool(self._old_jobs)
            await self._handshake(socket)
            await self._exchange_frames(socket, has_old_jobs)
        finally:
            socket.transport.abort()  # A closing handshake would block if the network is down.

    async def _handshake(self, socket: ClientConnection) -> None:
        address = self._hello.address or socket.local_address[0]
        receipt = self._journal.worker_receipt()
        hello = dataclasses.replace(self._hello, address=address, receipt=receipt)
        hello.volumes = await held_volumes.find(self._folder)
        hello.unsaved = self._unsaved.ids()
        self._old_jobs.restrict(hello)
        await socket.send(protocol.encode_frame(hello))
        welcome = None
        while not isinstance(welcome, Welcome):
            welcome = await asyncio.wait_for(self._dispatch(socket, self._handshake_handlers), WELCOME_TIMEOUT)
        log.info("Connected to %s as worker %s of pool %s.", self._server.url, welcome.name, welcome.pool)
        self._heartbeat, self._logged_problem, self._has_desired = max(welcome.heartbeat, 0.05), "", False
        self._reconciler.reset_connection()
        self._unsaved.reset_connection()
        self._folder.set_keep(welcome.keep)
        self._journal.save_worker_receipt(welcome.receipt)
        if welcome.wants_journal:
            await self._send_journal(socket)
        processes.trim_memory()
        self._updater.offer(welcome.bundle_digest)

    async def _send_journal(self, socket: ClientConnection) -> None:
        """Sends the journal page by page, and waits for each answer.

        If all pages were sent at once, the server could take longer than the heartbeat timeout to process them.
        """
        log.info("The server has been restored from a backup. Telling it what has run here.")
        for page in self._journal.pages():
            await socket.send(protocol.encode_frame(page))
            if not page.is_last:
                await asyncio.wait_for(self._dispatch(socket, self._handshake_handlers), WELCOME_TIMEOUT)

    async def _exchange_frames(self, socket: ClientConnection, until_old_jobs_end: bool) -> None:
        """Receives, sends and counts heartbeats until one of the three tasks raises."""
        receiver, sender = background.start(self._receive(socket)), background.start(self._send(socket))
        tasks = [receiver, sender, background.start(self._count_heartbeats())]
        if until_old_jobs_end:
            tasks.append(background.start(self._old_jobs.wait()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if sender.done() and not receiver.done():
                await asyncio.wait([receiver], timeout=1)  # The server may have sent a Refusal before it closed.
            next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()  # Reading the exception keeps asyncio from logging it.

    async def _dispatch(self, socket: ClientConnection, handlers: Handlers) -> Frame | None:
        """Receives one frame, passes it to the handler for its type, and returns it."""
        frame = protocol.decode_frame(await socket.recv())
        self._missed_heartbeats = 0
        if handler := handlers.get(type(frame)):
            handler(frame)
        return frame

    async def _receive(self, socket: ClientConnection) -> None:
        while True:
            await self._dispatch(socket, self._handlers)

    def _on_refusal(self, refusal: Refusal) -> NoReturn:
        raise _Refused(refusal)

    def _on_desired(self, desired: Desired) -> None:
        self._journal.record_desired(desired)
        self._reconciler.apply_desired(desired)
        self._health.set_check(desired.health)
        self._unsaved.release(desired.release)
        self._report_due |= not self._has_desired
        self._has_desired = True
        self._wake_sender.set()

    def _on_stored(self, stored: Stored) -> None:
        # The backoff is reset here, not at the Welcome, or the agent would reconnect rapidly to a server that accepts
        # agents and then fails.
        self._backoff.reset()
        if stored.log_bytes:
            self._reconciler.confirm_log_bytes(stored.log_bytes)
            self._wake_sender.set()

    async def _send(self, socket: ClientConnection) -> None:
        is_batching = False

        def end_batch() -> None:
            nonlocal is_batching
            is_batching = False
            self._wake_sender.set()

        while True:
            await self._wake_sender.wait()
            self._wake_sender.clear()
            while chunk := self._reconciler.take_chunk():
                await socket.send(protocol.encode_frame(chunk))
            if is_batching and self._reconciler.has_waiting:
                continue
            while report := self._take_report():
                await socket.send(protocol.encode_frame(report))
                if self._reconciler.has_waiting and not is_batching:
                    is_batching = True
                    asyncio.get_running_loop().call_later(REPORT_BATCH_DELAY, end_batch)

    def _take_report(self) -> Report | None:
        unsaved = self._unsaved.take_news()
        # The server must know of an unsaved output by the time of its allocation's end, or it may remove the worker.
        observations = [] if self._unsaved.has_news else self._reconciler.take_observations()
        if not (unsaved or observations or self._report_due):
            return None
        report = Report(time.time(), observations, self._samples, self._health_problem, self._notice, unsaved)
        self._samples, self._report_due = [], False
        return report

    async def _count_heartbeats(self) -> None:
        """Has a report sent at each heartbeat, and raises TimeoutError when the server has stopped answering.

        It counts heartbeats instead of seconds, so that time in which the agent was suspended is not taken for silence.
        """
        while self._missed_heartbeats < MAX_MISSED_HEARTBEATS:
            if not self._missed_heartbeats:
                with contextlib.suppress(OSError):
                    self._folder.heard.touch()
            self._missed_heartbeats += 1
            await asyncio.sleep(self._heartbeat)
            with contextlib.suppress(OSError):
                self._notice = read_range(str(self._folder.notice), 0, 500).decode(errors="replace").strip()
            self._journal.rotate_if_full()
            self._request_report()
        raise TimeoutError(f"no answer for {MAX_MISSED_HEARTBEATS} heartbeats")

    async def _hand_back_periodically(self) -> None:
        while True:
            await asyncio.sleep(HAND_BACK_INTERVAL)
            self._reconciler.hand_back_overdue()
            self._wake_sender.set()

    def _observe(self, observation: Observation, log_size: int) -> None:
        self._reconciler.observe(observation, log_size)
        if has_failed(observation):
            self._health.check_soon()
        self._wake_sender.set()

    def _add_samples(self, samples: list[Sample]) -> None:
        self._samples = (self._samples + samples)[-MAX_SAMPLES_PER_REPORT:]
        self._request_report()

    def _set_health(self, problem: str) -> None:
        if problem != self._health_problem:
            self._health_problem = problem
            self._request_report()

    def _request_report(self) -> None:
        self._report_due = True
        self._wake_sender.set()

    def _log_problem(self, problem: str) -> None:
        """Logs why the connection failed, unless the previous try failed for the same reason."""
        if problem != self._logged_problem:
            self._logged_problem = problem
            log.warning("No connection to %s (%s). Jobs go on, and the agent keeps trying.", self._server.url, problem)
