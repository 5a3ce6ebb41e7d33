"""Write transactions, and the threads on which the web server reaches the database."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeVar

from django.conf import settings
from django.db import Error, OperationalError, connection, transaction

from skyweb.base import watchdog
from skyweb.base.db import leadership, sql, wakeups, write_lock

Result = TypeVar("Result")

LOCK_TIMEOUT = 20  # Seconds to wait for the write lock.
# Seconds that a process may idle while it holds the write lock, before PostgreSQL ends its session. This applies only
# to a process with no watchdog, such as a management command. Others use the watchdog's timeout.
STALL_TIMEOUT = 30
# Each thread keeps one database connection, so the sizes of these thread pools limit a web process's connections.
# Agents have their own threads (`worker_threads`), so that slow pages cannot delay heartbeats and make workers look
# lost.
request_threads = ThreadPoolExecutor(8, "request")
stream_threads = ThreadPoolExecutor(2, "stream")
worker_threads = ThreadPoolExecutor(4, "worker")
# Transfers have their own too, so that they cannot delay a launch or a cancel. skyweb/base/web/handler.py assigns them.
upload_threads = ThreadPoolExecutor(4, "upload")
output_threads = ThreadPoolExecutor(4, "output")
archive_threads = ThreadPoolExecutor(2, "archive")


@contextmanager
def writing(wake: wakeups.Topic | None = "scheduler") -> Iterator[None]:
    """Opens a transaction that holds the global write lock, so what it reads stays true until it commits.

    SQLite allows only one writer anyway, and the lock gives PostgreSQL the same behaviour. The commit sends a wake-up
    to the processes that `wake` names ("scheduler" or "web"), or to none if it is None.
    """
    with _in_postgres() if connection.vendor == "postgresql" else _in_sqlite():
        yield
        if wake:
            wakeups.send(wake)


async def on_thread(threads: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a function that uses the database on one of `threads`, and returns its result."""
    return await asyncio.get_running_loop().run_in_executor(threads, reconnecting, partial(function, *arguments))


def reconnecting(function: Callable[[], Result]) -> Result:
    """Calls the function. After a database error, the thread's next call gets a new connection."""
    try:
        return function()
    except Error:
        connection.close()
        raise


@contextmanager
def _in_postgres() -> Iterator[None]:
    """Holds PostgreSQL's write lock. If this process stalls, the database ends the transaction and frees the lock."""
    with transaction.atomic():
        _lock_postgres()
        with _timed():
            yield


def _lock_postgres() -> None:
    statements = []
    if not connection.savepoint_ids:
        stall = watchdog.timeout() or STALL_TIMEOUT
        statements.append(f"SET LOCAL idle_in_transaction_session_timeout = {stall * 1000:.0f}")
        statements.append(f"SET LOCAL lock_timeout = {LOCK_TIMEOUT * 1000:.0f}")
    statements.append(f"SELECT pg_advisory_xact_lock({write_lock.POSTGRES_KEY})")
    if leadership.term is not None:
        # A leading scheduler's election session holds the advisory lock `leadership.term`. If that lock can be taken
        # here, this scheduler has lost the lead. The check runs under the write lock, so a write that passes it commits
        # before the next leader's first write.
        statements.append(f"SELECT pg_try_advisory_xact_lock_shared({leadership.term})")
    if sql.run("; ".join(statements), [])[0][0] is True:
        raise OperationalError("this scheduler no longer leads")


@contextmanager
def _in_sqlite() -> Iterator[None]:
    """Holds SQLite's write lock. If this process hangs, the watchdog ends it, since nothing else would free the lock.

    The watchdog does not time the commit itself, which may have to wait for a busy disk.
    """
    if connection.in_atomic_block:
        with transaction.atomic():
            yield
        return
    file_lock = write_lock.held(settings.HOME / "write.lock", LOCK_TIMEOUT)
    with file_lock, watchdog.blocking_others(), transaction.atomic():
        sqlite = connection.connection  # Read here, since Django's `connection` differs on the watchdog's thread.
        with watchdog.watching(progress=lambda: sqlite.total_changes), _timed():
            yield


@contextmanager
def _timed() -> Iterator[None]:
    """Tells the watchdog how long the block took, so that it allows a slow machine more time before a restart."""
    began = time.monotonic()
    try:
        yield
    finally:
        watchdog.record_write(time.monotonic() - began)


class Commits:
    """Lets coroutines sleep until the next wake-up for web processes, which usually follows a scheduler's commit."""

    def __init__(self) -> None:
        self.count = 0
        self._arrived = asyncio.Event()
        threading.Thread(target=self._listen, args=[asyncio.get_running_loop()], daemon=True).start()

    async def after(self, count: int, seconds: float = wakeups.POLL_INTERVAL) -> None:
        """Waits up to `seconds` for a wake-up. Returns at once if one has arrived since `self.count` was `count`."""
        if self.count == count:
            try:
                async with asyncio.timeout(seconds):
                    await self._arrived.wait()
            except TimeoutError:
                return

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        listener = wakeups.listen("web")
        while not loop.is_closed():
            if listener.wait(wakeups.POLL_INTERVAL) and not loop.is_closed():
                loop.call_soon_threadsafe(self.announce)

    def announce(self) -> None:
        self.count += 1
        self._arrived.set()
        self._arrived = asyncio.Event()


def commits() -> Commits:
    """Returns the running event loop's `Commits`."""
    return _commits_of(asyncio.get_running_loop())


@cache
def _commits_of(loop: asyncio.AbstractEventLoop) -> Commits:
    return Commits()
