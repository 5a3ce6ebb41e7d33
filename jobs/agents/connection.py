"""What the server remembers about one agent's open socket."""

from dataclasses import dataclass
from datetime import datetime

from jobs.agents.receipts import ReceiptIssuer


@dataclass(eq=False)
class AgentConnection:
    worker_id: int
    epoch: int  # The worker's `epoch` at admission. If the worker's is higher, a newer connection has replaced this.
    heard_at: datetime  # When the latest report arrived.
    worker_revision: int = -1  # The worker's `revision` when the last Desired was sent.
    allocations: frozenset[int] = frozenset()  # The ids in the last Desired. The agent may report only on these.
    health_check: tuple[str, float] | None = None  # The script and interval in the last Desired.
    reported_health: str | None = None  # `Report.health` of the latest report.
    desired_count: int = 0  # How many Desired messages have been sent.
    issuer: ReceiptIssuer | None = None  # None if the agent keeps no journal.
    receipt: str = ""  # The worker's own receipt, for the Welcome. It is cleared once sent, to save memory.
