"""Plain SQL for the query that runs on each report with GPU samples."""

from jobs.models import Allocation
from skyweb.base.db import sql
from skyweb.protocol import Phase


def watched_for_idle_gpus(allocation_ids: set[int]) -> list[Allocation]:
    """Returns the given allocations that are running their `run` script and have an idle-GPU threshold set."""
    return sql.select(Allocation, "id IN %s AND observed = %s AND idle_below > 0", allocation_ids, Phase.RUNNING.value)
