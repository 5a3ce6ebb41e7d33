"""The WebSocket consumer for `/ws/agent`. It passes each frame from an agent to the handler for its type."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from autobahn.exception import Disconnected
from django.conf import settings
from django.db import Error
from django.utils import timezone

from jobs.agents.connection import AgentConnection
from jobs.agents.hub import hub
from jobs.logs import files as log_files
from jobs.restore import adoption
from skyweb import protocol
from skyweb.agent import bundle
from skyweb.base.database import on_thread, worker_threads
from skyweb.base.web.handler import Consumer
from skyweb.protocol import Desired, Frame, Hello, Journal, LogChunk, Message, Refusal, Report, Stored, Welcome

logger = logging.getLogger(__name__)
HELLO_TIMEOUT = 10


class AgentConsumer(Consumer):
    """Sends nothing and stores nothing until the agent has authenticated itself with a Hello."""

    connection: AgentConnection | None = None  # Set once the agent's Hello has been accepted.
    closing = False

    async def connect(self) -> None:
        await self.accept()
        self.hello_timer = asyncio.get_running_loop().call_later(
            HELLO_TIMEOUT, lambda: asyncio.ensure_future(self._close())
        )

    async def disconnect(self, code: int) -> None:
        self.closing = True
        self.hello_timer.cancel()
        if self.connection:
            hub().detach(self.connection)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        # Once the socket is closing, queued frames are dropped. It may be closing because a log chunk could not be
        # stored, and accepting the next report would then end the job with part of its log missing.
        if self.closing:
            return
        try:
            await self._dispatch(protocol.decode_frame((bytes_data or b"") if text_data is None else text_data))
        except (ValueError, OverflowError, OSError, Error) as error:
            logger.warning("Hanging up on an agent, which will try again: %s", str(error).strip())
            await self._close()

    async def _dispatch(self, frame: Frame | None) -> None:
        if self.connection:
            if handler := HANDLERS.get(type(frame)):
                await handler(self, self.connection, frame)
        elif isinstance(frame, Hello):
            await self._on_hello(frame)
        else:
            raise ValueError("its first message is not a Hello")

    async def _on_hello(self, hello: Hello) -> None:
        self.hello_timer.cancel()
        digest = await on_thread(worker_threads, bundle.digest)
        admission = await hub().admit(hello)
        if isinstance(admission, Refusal):
            await self._deliver(admission)
            return
        self.connection, worker = admission
        receipt, self.connection.receipt = self.connection.receipt, ""
        keep = protocol.Keep(settings.UNSAVED_KEPT, settings.UNSAVED_MACHINE_KEPT)
        await self._send(
            Welcome(worker.name, worker.pool.name, settings.HEARTBEAT, digest, receipt, worker.unreported, keep)
        )
        hub().attach(self.connection, self._deliver)

    async def _on_report(self, connection: AgentConnection, report: Report) -> None:
        hub().add_report(connection, report)
        await self._send(Stored())

    async def _on_log_chunk(self, connection: AgentConnection, chunk: LogChunk) -> None:
        if chunk.allocation in connection.allocations:
            log_files.write(chunk.allocation, chunk.offset, chunk.data)
        await self._send(Stored(len(chunk.data)))

    async def _on_journal(self, connection: AgentConnection, page: Journal) -> None:
        await on_thread(worker_threads, adoption.apply_journal_page, connection, page, timezone.now())
        await self._send(Stored())

    async def _deliver(self, message: Desired | Refusal | None) -> None:
        """Sends the message, if there is one, and closes the socket unless it is a Desired."""
        if message:
            await self._send(message)
        if not isinstance(message, Desired):
            await self._close()

    async def _send(self, message: Message) -> None:
        try:
            if not self.closing:
                await self.send(protocol.encode(message))
        except Disconnected:
            await self._close()

    async def _close(self) -> None:
        if not self.closing:
            self.closing = True
            if self.connection:
                hub().detach(self.connection)
            await self.close()


# The handler for each type of frame that an agent may send after its Hello. Other types are ignored, since they may
# come from a newer agent.
HANDLERS: dict[type, Callable[[AgentConsumer, AgentConnection, Any], Awaitable[None]]] = {
    Report: AgentConsumer._on_report,
    LogChunk: AgentConsumer._on_log_chunk,
    Journal: AgentConsumer._on_journal,
}
