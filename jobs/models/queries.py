"""Plain SQL on the job tables that several features run on their hot paths."""

from collections.abc import Iterable
from datetime import datetime

from skyweb.base.db import sql


def mark_due(job_ids: Iterable[int | None], now: datetime) -> None:
    """Makes the scheduler load these jobs in its next pass, unless they have ended. Call it inside `writing`."""
    if ids := {job_id for job_id in job_ids if job_id is not None}:
        sql.values("UPDATE jobs_job SET due_at = %s WHERE id IN %s AND ended_at IS NULL", now, ids)
