"""The WebSocket that streams a job's log to its page."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from autobahn.exception import Disconnected
from django.http import QueryDict
from pydantic import ValidationError

from jobs.access import get_job
from jobs.logs import follow as follow_logs
from jobs.logs.api import Choice, Reading
from skyweb.base.database import on_thread, stream_threads
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web.handler import Consumer
from skyweb.base.web.strict_requests import check_query
from users.signin.authentication import authenticate_socket


class LogConsumer(Consumer):
    """Follows a job's log, with the parameters of GET /jobs/ID/logs. Each frame is one binary message."""

    sending: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        try:
            start = await on_thread(stream_threads, self._open)
        except (Refused, ValidationError):
            await self.close()
            return
        await self.accept()
        self.sending = asyncio.create_task(self._send_frames(*start))

    async def disconnect(self, code: int) -> None:
        if self.sending:
            self.sending.cancel()

    def _open(self) -> tuple[follow_logs.Snapshot, follow_logs.Cursor]:
        given = QueryDict(self.scope["query_string"])
        check_query(given, Choice.model_fields | Reading.model_fields)
        query = {name: value for name, value in given.items() if value}
        choice, reading = Choice.model_validate(query), Reading.model_validate(query)
        self.source = follow_logs.JobLogs.of(self._job(), choice.task, choice.attempt, choice.node)
        first = self.source.snapshot()
        return first, reading.start(first)

    def _job(self) -> Any:
        job_id = self.scope["url_route"]["kwargs"]["job_id"]
        if not (caller := authenticate_socket(self.scope)):
            raise NotFound
        return get_job(caller, job_id)

    def _refresh(self) -> follow_logs.Snapshot | None:
        try:
            return self._job() and self.source.snapshot()
        except NotFound:
            return None

    async def _send_frames(self, first: follow_logs.Snapshot, cursor: follow_logs.Cursor) -> None:
        with suppress(Disconnected):
            async for header, data in follow_logs.frames(self._refresh, first, cursor, follow=True):
                await self.send(bytes_data=json.dumps(header).encode() + b"\n" + data)
            await self.close()
