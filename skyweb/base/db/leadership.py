"""Leader election: one scheduler leads, and any others stand by.

On SQLite the leader holds a file lock. On PostgreSQL it holds a session-level advisory lock. The database ends that
session when the leader dies or stops renewing it, so the election never compares two machines' clocks.
"""

import fcntl
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg2
from django.conf import settings
from django.db import connection

from skyweb.base.db import write_lock

logger = logging.getLogger(__name__)
LEADER_LOCK = write_lock.POSTGRES_KEY + 1
SESSION_TIMEOUT, RENEW_INTERVAL, RETRY_INTERVAL = 6, 2, 0.5  # Seconds.
SESSION_NAME = "skyweb scheduler "
STANDING_BY = "Another scheduler leads. This one stands by."
# Closes the connections of earlier leaders. One that was paused in a transaction would still hold the write lock, and
# block every other writer.
END_EARLIER_LEADERS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND starts_with(application_name, %s)"""

# The random key of an advisory lock that identifies this process's time as leader, or None unless it has led on
# PostgreSQL. The lock is freed when the lead is lost, and `writing()` then raises, so a former leader cannot write.
term: int | None = None


def acquire(on_loss: Callable[[], object]) -> None:
    """Blocks until this process leads.

    If it later loses the lead, its writes fail and `on_loss` is called, which must end the process.
    """
    global term
    if connection.vendor != "postgresql":
        _acquire_file_lock()
        return
    new_term = secrets.randbits(62)
    session = _acquire_session_lock(new_term)
    connection.close()
    connection.settings_dict["OPTIONS"]["application_name"] = f"{SESSION_NAME}{new_term}"
    term = new_term
    threading.Thread(target=_renew, args=[session, on_loss], name="leadership", daemon=True).start()


def _acquire_file_lock() -> None:
    # Never closed, so that the lock is held until the process ends.
    lock = os.open(settings.HOME / "scheduler.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.warning(STANDING_BY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        logger.warning("This scheduler now leads.")


def _acquire_session_lock(new_term: int) -> Any:
    """Blocks until a new session holds both LEADER_LOCK and the lock `new_term`, and returns the session's cursor."""
    session: Any = None
    logged = ""
    while True:
        try:
            if session is None:
                session = psycopg2.connect(**connection.get_connection_params()).cursor()
                session.connection.autocommit = True
                session.execute("SET idle_session_timeout = %s", [f"{SESSION_TIMEOUT}s"])
                session.execute("SELECT pg_advisory_lock(%s)", [new_term])
            session.execute("SELECT pg_try_advisory_lock(%s)", [LEADER_LOCK])
            if session.fetchone()[0]:
                session.execute(END_EARLIER_LEADERS, [SESSION_NAME])
                if logged:
                    logger.warning("This scheduler now leads.")
                return session
            message = STANDING_BY
        except psycopg2.Error as error:
            session, message = None, f"Waiting for the database: {str(error).strip()}"
        if message != logged:
            logger.warning(logged := message)
        time.sleep(RETRY_INTERVAL)


def _renew(session: Any, on_loss: Callable[[], object]) -> None:
    with suppress(psycopg2.Error):
        while True:
            time.sleep(RENEW_INTERVAL)
            session.execute("SELECT 1")
    logger.warning("This scheduler has lost the lead, and is restarting.")
    on_loss()
