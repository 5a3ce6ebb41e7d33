"""Plain SQL for the forwarder, which polls every second in the scheduler's process."""

from jobs.models import Forwarding
from skyweb.base.db import sql
from skyweb.protocol import LIVE


def forwarding_of(store: str) -> Forwarding:
    [row] = sql.select(Forwarding, "store = %s", store)
    return row


def live_node_ids() -> set[int]:
    statement = "SELECT id FROM jobs_allocation WHERE observed IN %s AND purpose = 'node'"
    return {key for (key,) in sql.values(statement, LIVE)}


def node_ids_after(allocation_id: int, limit: int) -> list[int]:
    statement = "SELECT id FROM jobs_allocation WHERE id > %s AND purpose = 'node' ORDER BY id LIMIT %s"
    return [key for (key,) in sql.values(statement, allocation_id, limit)]
