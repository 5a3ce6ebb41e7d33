"""What the server remembers about one agent's open socket."""

from dataclasses import dataclass
from datetime import datetime

from jobs.agents.receipts import Issuer


@dataclass(eq=False)
class AgentConnection:
    """One connection of one worker."""

    worker_id: int
    epoch: int
    heard_at: datetime
    revision: int = -1  # Of the last Desired sent.
    allocations: frozenset[int] = frozenset()  # Those in it. The worker may write to these logs and no others.
    health: tuple[str, float] | None = None
    verdict: str | None = None  # What it last said of its health.
    sent: int = 0
    issuer: Issuer | None = None  # If its agent keeps a journal.
    receipt: str = ""  # The worker's own, until it has been sent.
