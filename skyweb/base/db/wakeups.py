"""Wake-ups: empty messages that tell another process to read the database.

They only reduce latency. Every listener also polls once per POLL_INTERVAL, so a lost wake-up does no harm.
"""

import errno
import os
import secrets
import select
import time
from contextlib import suppress
from typing import Any, Literal

import psycopg2
from django.conf import settings
from django.db import connection, transaction

Topic = Literal["scheduler", "web"]
POLL_INTERVAL = 1.0  # Seconds.


def send(topic: Topic) -> None:
    """Wakes the topic's listeners once the current transaction commits."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"NOTIFY skyweb_{topic}")
    else:
        transaction.on_commit(lambda: _write_pipes(topic), robust=True)


def listen(topic: Topic) -> "PipeListener | PostgresListener":
    return PostgresListener(topic) if connection.vendor == "postgresql" else PipeListener(topic)


class PipeListener:
    """The listener for SQLite. It uses a named pipe, because a Unix socket's path has a length limit."""

    def __init__(self, topic: Topic) -> None:
        name = f"{topic}-{secrets.token_hex(4)}"
        # A sender deletes a pipe that has no reader. So create this one under a temporary name, and rename it once it
        # is open.
        draft = settings.WAKEUP_DIR / f"new-{name}"
        os.mkfifo(draft, 0o600)
        self.pipe = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        draft.rename(settings.WAKEUP_DIR / name)

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether a wake-up arrived."""
        if not _readable(self.pipe, seconds):
            return False
        os.read(self.pipe, 1 << 16)
        return True


class PostgresListener:
    """The listener for PostgreSQL. It runs LISTEN on a connection of its own."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self.database: Any = None

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether a wake-up arrived.

        It also returns True after connecting and after an error, since a wake-up may have been missed.
        """
        try:
            if self.database is None or self.database.closed:
                self.database = psycopg2.connect(**connection.get_connection_params())
                self.database.autocommit = True
                self.database.cursor().execute(f"LISTEN skyweb_{self.topic}")
            elif _readable(self.database.fileno(), seconds):
                self.database.poll()
                self.database.notifies.clear()
            else:
                return False
        except psycopg2.Error:
            self.database = None
            time.sleep(seconds)
        return True


def _readable(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(max(0, seconds) * 1000))


def _write_pipes(topic: Topic) -> None:
    for entry in os.scandir(settings.WAKEUP_DIR):
        if not entry.name.startswith(topic):
            continue
        try:
            pipe = os.open(entry.path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:
                (settings.WAKEUP_DIR / entry.name).unlink(missing_ok=True)
            continue
        with suppress(OSError):  # If the pipe is full, its listener already has wake-ups to read.
            os.write(pipe, b".")
        os.close(pipe)
