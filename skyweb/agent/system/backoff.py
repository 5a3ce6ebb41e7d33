"""The delays between the agent's retries when it cannot reach the server."""

import random

from skyweb import backoff

FIRST_DELAY = 0.1
MAX_DELAY = 3


class Backoff:
    """Exponential backoff. The delays are jittered, so that the agents of a fleet do not all retry at once."""

    def __init__(self) -> None:
        self.failures = 0

    def next_delay(self, limit: float = MAX_DELAY) -> float:
        """Counts a failure, and returns the seconds to wait before the next try."""
        delay = backoff.delay(self.failures, first=FIRST_DELAY, limit=min(limit, MAX_DELAY))
        self.failures += 1
        return delay * random.uniform(0.5, 1)

    def reset(self) -> None:
        self.failures = 0
