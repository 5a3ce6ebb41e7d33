"""One scheduler leads, and any others stand by.

On PostgreSQL the leader is whoever holds a session's lock. The database ends that session when its owner dies or
falls silent, so no clock is compared with another.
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

from skyweb.base import database

logger = logging.getLogger(__name__)
LEADER_LOCK = database.WRITE_LOCK + 1
DEPOSED_AFTER, RENEW_EVERY, TRY_EVERY = 6, 2, 0.5
SESSION_NAME = "skyweb scheduler "
STANDING_BY = "Another scheduler leads. This one stands by."
# One that was paused in a transaction would keep every other writer waiting.
END_EARLIER_LEADERS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND starts_with(application_name, %s)"""


def acquire(on_loss: Callable[[], object]) -> None:
    """Returns once this process leads. When it no longer does, it cannot write, and `on_loss` must end it."""
    if connection.vendor != "postgresql":
        _take_file_lock()
        return
    term = secrets.randbits(62)
    session = _await_session(term)
    connection.close()
    connection.settings_dict["OPTIONS"]["application_name"] = f"{SESSION_NAME}{term}"
    database.fence(term)
    threading.Thread(target=_renew, args=[session, on_loss], name="leadership", daemon=True).start()


def _take_file_lock() -> None:
    lock = os.open(settings.HOME / "scheduler.lock", os.O_WRONLY | os.O_CREAT, 0o600)  # Open until the process ends.
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.warning(STANDING_BY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        logger.warning("This scheduler now leads.")


def _await_session(term: int) -> Any:
    """A cursor whose session holds the leader's lock and the term's."""
    session: Any = None
    told = ""
    while True:
        try:
            if session is None:
                session = psycopg2.connect(**connection.get_connection_params()).cursor()
                session.connection.autocommit = True
                session.execute("SET idle_session_timeout = %s", [f"{DEPOSED_AFTER}s"])
                session.execute("SELECT pg_advisory_lock(%s)", [term])
            session.execute("SELECT pg_try_advisory_lock(%s)", [LEADER_LOCK])
            if session.fetchone()[0]:
                session.execute(END_EARLIER_LEADERS, [SESSION_NAME])
                if told:
                    logger.warning("This scheduler now leads.")
                return session
            news = STANDING_BY
        except psycopg2.Error as error:
            session, news = None, f"Waiting for the database: {str(error).strip()}"
        if news != told:
            logger.warning(told := news)
        time.sleep(TRY_EVERY)


def _renew(session: Any, on_loss: Callable[[], object]) -> None:
    with suppress(psycopg2.Error):
        while True:
            time.sleep(RENEW_EVERY)
            session.execute("SELECT 1")
    logger.warning("This scheduler has lost the lead, and starts afresh.")
    on_loss()
