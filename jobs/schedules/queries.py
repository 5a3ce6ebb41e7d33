"""Plain SQL for the launcher, which polls every second in the scheduler's process."""

from datetime import datetime

from jobs.models import Schedule
from skyweb.base.db import sql


def due_schedules(now: datetime, planned_after: datetime) -> list[Schedule]:
    """Returns the due schedules, and active ones planned after `planned_after`, which means the clock was set back."""
    condition = "next_at <= %s OR (next_at IS NOT NULL AND planned_at > %s) ORDER BY next_at"
    return sql.select(Schedule, condition, now, planned_after)
