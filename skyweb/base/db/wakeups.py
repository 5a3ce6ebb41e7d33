"""Empty notices that tell another process to look at the database.

They only cut the delay: every listener also looks once per POLL_INTERVAL, so any of them may be dropped.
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
POLL_INTERVAL = 1.0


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
    """With SQLite: a named pipe, which unlike a socket has no limit on the length of its path."""

    def __init__(self, topic: Topic) -> None:
        name = f"{topic}-{secrets.token_hex(4)}"
        # A sender deletes a pipe that has no reader, so it gets its name only once it is open.
        draft = settings.WAKEUP_DIR / f"new-{name}"
        os.mkfifo(draft, 0o600)
        self.pipe = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        draft.rename(settings.WAKEUP_DIR / name)

    def wait(self, seconds: float) -> bool:
        if not _readable(self.pipe, seconds):
            return False
        os.read(self.pipe, 1 << 16)
        return True


class PostgresListener:
    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self.database: Any = None

    def wait(self, seconds: float) -> bool:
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
        with suppress(OSError):  # A full pipe already says all that there is to say.
            os.write(pipe, b".")
        os.close(pipe)
