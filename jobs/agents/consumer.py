import asyncio
import logging
import struct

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

logger = logging.getLogger(__name__)
HELLO_WITHIN = 10


class AgentConsumer(Consumer):
    """Says nothing and stores nothing until the first message has shown a worker's token."""

    connection: AgentConnection | None = None
    closing = False

    async def connect(self) -> None:
        await self.accept()
        self.deadline = asyncio.get_running_loop().call_later(
            HELLO_WITHIN, lambda: asyncio.ensure_future(self._hang_up())
        )

    async def disconnect(self, code: int) -> None:
        self.closing = True
        self.deadline.cancel()
        if self.connection:
            hub().detach(self.connection)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        # After a chunk that could not be stored, an exit that follows it must not be believed.
        if self.closing:
            return
        try:
            message = None if text_data is None else protocol.decode(text_data)
            if self.connection is None:
                await self._admit(message)
            elif bytes_data is not None:
                await self._store_log(self.connection, bytes_data)
            elif isinstance(message, protocol.Report):
                hub().add_report(self.connection, message)
                await self._say(protocol.Stored())
            elif isinstance(message, protocol.Journal):
                await on_thread(worker_threads, adoption.take, self.connection, message, timezone.now())
                await self._say(protocol.Stored())
        except (ValueError, OverflowError, struct.error, OSError, Error) as error:
            logger.warning("Hanging up on an agent, which will try again: %s", str(error).strip())
            await self._hang_up()

    async def _admit(self, hello: protocol.Message | None) -> None:
        if not isinstance(hello, protocol.Hello):
            raise ValueError("its first message is not a Hello")
        self.deadline.cancel()
        digest = await on_thread(worker_threads, bundle.digest)
        greeted = await hub().admit(hello)
        if isinstance(greeted, protocol.Refusal):
            await self._deliver(greeted)
            return
        self.connection, worker = greeted
        receipt, self.connection.receipt = self.connection.receipt, ""
        await self._say(
            protocol.Welcome(worker.name, worker.pool.name, settings.HEARTBEAT, digest, receipt, worker.unreported)
        )
        hub().attach(self.connection, self._deliver)

    async def _store_log(self, connection: AgentConnection, frame: bytes) -> None:
        allocation_id, offset = protocol.LOG_HEADER.unpack_from(frame)
        chunk = memoryview(frame)[protocol.LOG_HEADER.size :]
        if allocation_id in connection.allocations:
            log_files.write(allocation_id, offset, chunk)
        await self._say(protocol.Stored(len(chunk)))

    async def _deliver(self, message: protocol.Desired | protocol.Refusal | None) -> None:
        if message:
            await self._say(message)
        if not isinstance(message, protocol.Desired):
            await self._hang_up()

    async def _say(self, message: protocol.Message) -> None:
        try:
            if not self.closing:
                await self.send(protocol.encode(message))
        except Disconnected:
            await self._hang_up()

    async def _hang_up(self) -> None:
        if not self.closing:
            self.closing = True
            if self.connection:
                hub().detach(self.connection)
            await self.close()
