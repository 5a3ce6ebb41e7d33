"""Plain SQL for the sender, which polls every second in the scheduler's process."""

from datetime import datetime

from jobs.models import Notification
from skyweb.base.db import sql

# The + in `+destination_id` stops SQLite from using that column's index to group, which would scan the whole outbox.
FIRST_OF_EACH = "id IN (SELECT MIN(id) FROM jobs_notification WHERE due_at <= %s GROUP BY +destination_id)"


def oldest_due_by_destination(now: datetime) -> dict[int, Notification]:
    return {one.destination_id: one for one in sql.select(Notification, FIRST_OF_EACH, now)}
