"""The time limit of a pool's setup.

The server enforces it, because an agent's own limit would go on to stop the processes that setup leaves running.
"""

from jobs.models import Allocation
from pools.models import Listening, PoolVersion, Worker
from skyweb.durations import format_duration


def why_overdue(worker: Worker, setup: Allocation, version: PoolVersion, listening: Listening) -> str:
    """Returns the worker's failure if its unfinished setup has run for too long, or else ""."""
    if not (setup.started_at and version.spec.pool) or worker.lost_at or not worker.connected:
        return ""
    # Setup may have finished while the server was down or the worker was silent, so that time does not count.
    seconds = (worker.last_seen - max(setup.started_at, listening.since)).total_seconds()
    if seconds <= (limit := version.spec.pool.setup_time_limit):
        return ""
    return (
        f"`setup` was stopped on worker {worker} after {format_duration(limit)}."
        " If it needs longer, raise config.skyweb.setup_time_limit in the pool's file."
    )
