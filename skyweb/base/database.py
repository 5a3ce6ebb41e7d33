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
from skyweb.base.db import sql, wakeups, write_lock

Result = TypeVar("Result")

WRITE_LOCK = int.from_bytes(b"skyweb")
LOCK_TIMEOUT = 20  # Seconds, for the write lock.
STALL_TIMEOUT = 30  # Seconds that a command can stand still with PostgreSQL's write lock. Servers get less.
# Each thread keeps one connection, so these bound a web process's connections.
# Workers have threads of their own: slow pages must not make them look silent.
request_threads = ThreadPoolExecutor(8, "request")
stream_threads = ThreadPoolExecutor(2, "stream")
worker_threads = ThreadPoolExecutor(4, "worker")
_term: int | None = None


@contextmanager
def writing(wake: wakeups.Topic | None = "scheduler") -> Iterator[None]:
    """A transaction that runs alone, so what it reads stays true until it commits.

    SQLite has one writer anyway. Giving PostgreSQL the same rule leaves one set of races to think about: none.
    """
    with _in_postgres() if connection.vendor == "postgresql" else _in_sqlite():
        yield
        if wake:
            wakeups.send(wake)


def fence(term: int) -> None:
    """From now on this process writes only while some other session holds the advisory lock of that number."""
    global _term
    _term = term


async def on_thread(threads: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object) -> Result:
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
    """The database ends the transaction of a process that stands still."""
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
    statements.append(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")
    if _term is not None:  # Asked under the write lock, so the next leader's first write comes after this one.
        statements.append(f"SELECT pg_try_advisory_xact_lock_shared({_term})")
    if sql.run("; ".join(statements), [])[0][0] is True:
        raise OperationalError("this scheduler no longer leads")


@contextmanager
def _in_sqlite() -> Iterator[None]:
    """Only its end frees the lock of a process that hangs. The commit is not watched: it may wait for a busy disk."""
    if connection.in_atomic_block:
        with transaction.atomic():
            yield
        return
    turn = write_lock.held(settings.HOME / "write.lock", LOCK_TIMEOUT)
    with turn, watchdog.blocking_others(), transaction.atomic():
        sqlite = connection.connection  # The watchdog's thread has a `connection` of its own.
        with watchdog.watching(progress=lambda: sqlite.total_changes), _timed():
            yield


@contextmanager
def _timed() -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        watchdog.record_write(time.monotonic() - began)


class Commits:
    """Lets coroutines sleep until the scheduler has committed something."""

    def __init__(self) -> None:
        self.count = 0
        self._arrived = asyncio.Event()
        threading.Thread(target=self._listen, args=[asyncio.get_running_loop()], daemon=True).start()

    async def after(self, count: int, seconds: float = wakeups.POLL_INTERVAL) -> None:
        """Returns once there is a commit later than `count`, or after the given time."""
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
    return _commits_of(asyncio.get_running_loop())


@cache
def _commits_of(loop: asyncio.AbstractEventLoop) -> Commits:
    return Commits()
