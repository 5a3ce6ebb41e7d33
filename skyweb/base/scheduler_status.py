"""The leading scheduler's heartbeat and timings. They are in a file, so that reading them needs no database."""

import json
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field

from django.conf import settings

WRITE_INTERVAL = 2  # Seconds.
DOWN_AFTER = 10  # Seconds without a write of the status file, after which the scheduler counts as down.
PASS_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2, 10)
WAIT_BUCKETS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86_400)
Histogram = list[float]  # A count for each bucket, a count of larger values, and then the sum of all values.


@dataclass
class SchedulerStatus:
    """The content of pulse.json in the home. The field names are its JSON keys, so they must not change."""

    at: float = 0  # The Unix time of the last write.
    passes: Histogram = field(default_factory=lambda: empty_histogram(PASS_BUCKETS))
    # Seconds from submission to first start, by workspace id, so that metrics can omit workspaces that the caller may
    # not see.
    waits: dict[str, Histogram] = field(default_factory=dict)

    @classmethod
    def read(cls) -> "SchedulerStatus":
        try:
            return cls(**json.loads((settings.HOME / "pulse.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    @property
    def alive(self) -> bool:
        return abs(time.time() - self.at) < DOWN_AFTER

    def record_wait(self, workspace_id: int, seconds: float) -> None:
        """Adds the time from a job's submission to its first start to its workspace's histogram."""
        _count(self.waits.setdefault(str(workspace_id), empty_histogram(WAIT_BUCKETS)), WAIT_BUCKETS, max(0, seconds))

    def record_pass(self, seconds: float) -> None:
        """Adds a pass's duration to `passes`, and writes the status file if WRITE_INTERVAL has passed."""
        _count(self.passes, PASS_BUCKETS, seconds)
        if abs(time.time() - self.at) >= WRITE_INTERVAL:
            self.at, draft = time.time(), settings.HOME / "pulse.new"
            with suppress(OSError):  # A full disk must not stop the passes.
                draft.write_text(json.dumps(vars(self)))
                draft.replace(settings.HOME / "pulse.json")


def empty_histogram(buckets: tuple[float, ...]) -> Histogram:
    return [0] * (len(buckets) + 2)


def _count(histogram: Histogram, buckets: tuple[float, ...], seconds: float) -> None:
    histogram[bisect_left(buckets, seconds)] += 1
    histogram[-1] += seconds
