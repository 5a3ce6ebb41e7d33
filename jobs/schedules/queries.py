"""Plain SQL for the launcher, which polls every second in the scheduler's process."""

from datetime import datetime

from jobs.models import Schedule
from skyweb.base.db import sql


def due_schedules(now: datetime, planned_after: datetime) -> list[Schedule]:
    """Returns the schedules that are due, and the unpaused ones whose `planned_at` is later than `planned_after`.

    A `planned_at` in the future means that the clock was set back, so that `next_at` must be computed again.
    """
    condition = "next_at <= %s OR (next_at IS NOT NULL AND planned_at > %s) ORDER BY next_at"
    return sql.select(Schedule, condition, now, planned_after)
