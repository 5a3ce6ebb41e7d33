"""Plain SQL for one query that the scheduler runs every second, and for one that the ORM cannot express."""

from datetime import datetime

from django.db import connection

from pools.models import Deployment
from skyweb.base.db import sql

_SKIP_JOB_IDS = """SELECT setval(name, GREATEST(%s, pg_sequence_last_value(name)))
    FROM (SELECT CAST(pg_get_serial_sequence('jobs_job', 'id') AS regclass) AS name) AS sequence"""


def catching_up_since() -> datetime | None:
    """Returns when the current catch-up began, or None if there is none."""
    rows = sql.select(Deployment, "catching_up_since IS NOT NULL")
    return rows[0].catching_up_since if rows else None


def skip_job_ids(last_id: int) -> None:
    """Makes new jobs get ids above `last_id`. Call it after inserting jobs with explicit ids."""
    if connection.vendor == "postgresql":  # SQLite does this by itself.
        sql.values(_SKIP_JOB_IDS, last_id)
