"""Records on each allocation how long its GPUs have been idle. jobs/scheduler/idle_gpus.py acts on the result."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from jobs.models.queries import mark_due
from jobs.monitoring import queries
from skyweb.base.db import bulk
from skyweb.protocol import Sample

# A longer gap between two samples starts a new idle period. Agents take a sample every five seconds.
MAX_SAMPLE_GAP = timedelta(seconds=60)


def record_idle_periods(samples: Sequence[Sample], now: datetime) -> None:
    """Updates `idle_since` and `idle_until`, and marks a job due when its idle period starts or ends.

    Call it inside a `writing()` transaction, before saving the allocations' new phases from the same reports. Otherwise
    samples taken during a task's `setup` script would count as idle time of its `run` script.
    """
    measured = {sample.id for sample in samples if sample.gpu_use is not None}
    if not measured:
        return
    changes, due = bulk.Changes(), set()
    watched = {node.id: changes.track(node) for node in queries.watched_for_idle_gpus(measured)}
    for sample in samples:
        if not (node := watched.get(sample.id)) or sample.gpu_use is None or not 0 < sample.at < 1e11:
            continue
        at, before = min(datetime.fromtimestamp(sample.at, UTC), now), node.idle_since
        if not 0 <= sample.gpu_use < node.idle_below:
            node.idle_since = node.idle_until = None
        elif node.idle_until and at - node.idle_until <= MAX_SAMPLE_GAP:
            node.idle_until = max(at, node.idle_until)
        else:
            node.idle_since = node.idle_until = at
        if node.idle_since != before:
            due.add(node.job_id)
    changes.save()
    mark_due(due, now)
