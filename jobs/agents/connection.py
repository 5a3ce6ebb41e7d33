"""What the server remembers about one agent's open socket."""

from dataclasses import dataclass
from datetime import datetime

from jobs.agents.receipts import ReceiptIssuer
from pools.models import Worker
from skyweb.protocol import HealthCheck


@dataclass(eq=False)
class AgentConnection:
    worker_id: int
    # `Worker.epoch` when this socket was accepted. If the worker's is now higher, a newer connection has replaced this
    # one.
    epoch: int
    heard_at: datetime  # When the latest report arrived.
    issuer: ReceiptIssuer
    worker: Worker  # As it was admitted. What the agent said of itself holds until it connects again.
    pool_version_id: int | None = None  # The pool's version, when the worker's latest receipt was made.
    may_check_health: bool = True  # False if the pool's health check may be a member's, and the worker is for admins.
    worker_revision: int = -1  # `WorkerRevision.revision` when the last Desired message was sent.
    # The ids of the allocations in the last Desired message. Reports and logs of any other allocation are ignored.
    allocations: frozenset[int] = frozenset()
    health_check: HealthCheck | None = None  # The one in the last Desired message.
    reported_health: str | None = None  # The latest `Report.health`. A report that changes it is saved at once.
    # The ids of the allocations whose unsaved outputs the agent has reported, and has been told to delete.
    unsaved: frozenset[int] = frozenset()
    released: frozenset[int] = frozenset()
    desired_count: int = 0  # How many Desired messages have been sent.
    receipt: str = ""  # The receipt of the worker's row, to send in the Welcome message. Then cleared, to save memory.
