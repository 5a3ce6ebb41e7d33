"""Notes on each allocation how long its GPUs have been idle without a break. The scheduler gives the verdict."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from jobs.models import Allocation
from skyweb.base.db import bulk, sql
from skyweb.protocol import Phase, Sample

LONGEST_GAP = timedelta(seconds=60)  # Agents take a reading every five seconds.


def note(samples: Sequence[Sample], now: datetime) -> None:
    """Call it inside `writing`, before phases are advanced, so that no reading of `setup` counts."""
    measured = {sample.id for sample in samples if sample.gpu_use is not None}
    if not measured:
        return
    changes, due = bulk.Changes(), set()
    found = sql.select(Allocation, "id IN %s AND observed = %s AND idle_below > 0", measured, Phase.RUNNING.value)
    watched = {node.id: changes.track(node) for node in found}
    for sample in samples:
        if not (node := watched.get(sample.id)) or sample.gpu_use is None or not 0 < sample.at < 1e11:
            continue
        at, before = min(datetime.fromtimestamp(sample.at, UTC), now), node.idle_since
        if not 0 <= sample.gpu_use < node.idle_below:
            node.idle_since = node.idle_until = None
        elif node.idle_until and at - node.idle_until <= LONGEST_GAP:
            node.idle_until = max(at, node.idle_until)
        else:
            node.idle_since = node.idle_until = at
        if node.idle_since != before:
            due.add(node.job_id)
    changes.save()
    if due:
        sql.values("UPDATE jobs_job SET due_at = %s WHERE id IN %s AND ended_at IS NULL", now, due)
