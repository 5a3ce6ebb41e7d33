"""The time limit of a pool's setup, which includes fetching its files and image.

The server enforces it, because an agent's own limit would go on to stop the processes that setup leaves running.
"""

from jobs.models import Allocation
from pools.models import Listening, PoolVersion, Worker
from skyweb.durations import format_duration

TIME_TO_REPORT = 60  # Seconds that a worker gets, after the server was down, to say that its setup has finished.


def why_overdue(worker: Worker, setup: Allocation, version: PoolVersion, listening: Listening) -> str:
    """Returns the worker's failure if its unfinished setup has taken too long, or else "". It starts the timer too."""
    if not version.spec.pool or worker.lost_at or not worker.connected:
        return ""
    if not setup.timed_since:
        Allocation.objects.filter(id=setup.id).update(timed_since=max(worker.last_seen, listening.until))
        return ""
    limit = version.spec.pool.setup_time_limit
    # Setup may have finished since the worker was last heard.
    if (worker.last_seen - setup.timed_since).total_seconds() <= limit:
        return ""
    if (worker.last_seen - listening.since).total_seconds() <= min(limit, TIME_TO_REPORT):
        return ""
    step = "`setup`" if setup.started_at else "Fetching the pool's files or image"
    return (
        f"{step} was stopped on worker {worker} after {format_duration(limit)}."
        " If it needs longer, raise config.skyweb.setup_time_limit in the pool's file."
    )
