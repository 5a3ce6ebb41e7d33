"""Runs retention. For each kind of data, deletes the oldest items while they are too old or the total is too large.

Each kind has one or more sources. Any installed app may add to SOURCES from its own `retention` module.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import repeat

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules

from jobs.retention import job_data, sources, uploads
from jobs.retention.sources import BATCH, GRACE, Item, RetentionSource
from pools.models import PoolEvent
from skyweb.base import clock_jumps
from users.models import AuditEntry

INTERVAL = 300
SOURCES: dict[str, list[RetentionSource]] = {
    "logs": [job_data.JobLogs("logs"), job_data.SetupLogs("setup logs")],
    "samples": [job_data.Samples("samples")],
    "outputs": [job_data.Outputs("outputs")],
    "uploads": [uploads.Uploads()],
    "events": [job_data.Events("events"), sources.Rows(PoolEvent)],
    "audit": [sources.Rows(AuditEntry)],
    "requests": [sources.HalfSentUploads(), uploads.Unpublished()],
}


class Rounds:
    """Runs retention as a periodic task. A round goes through every kind of data, and each `step()` does one batch."""

    def __init__(self) -> None:
        self._round: Iterator[object] | None = None

    def step(self) -> bool:
        batches, self._round = self._round or one_round(timezone.now() - clock_jumps.detector.forward_jump()), None
        if next(batches, None):
            self._round = batches
        return self._round is not None


def one_round(now: datetime, dry_run: bool = False) -> Iterator[tuple[str, Sequence[Item]]]:
    """Runs retention once over every kind of data, and yields (kind, removed items) after each short batch of work.

    A batch that only measures sizes yields no items.
    """
    autodiscover_modules("retention")
    failure = None
    for kind, (days, max_bytes) in settings.KEEP.items():
        if not (days or max_bytes):
            continue
        for source in SOURCES[kind]:
            yield from ((kind, ()) for _ in source.refresh())
        for batch in _batches_to_remove(SOURCES[kind], now, days, max_bytes):
            for source, items in batch.items():
                try:
                    yield kind, items if dry_run else source.remove(items)
                except OSError as error:  # Raise at the end: one undeletable file must not stop the other deletions.
                    failure = failure or error
    if failure:
        raise failure


def _batches_to_remove(
    kind_sources: list[RetentionSource], now: datetime, days: float, max_bytes: float
) -> Iterator[dict[RetentionSource, list[Item]]]:
    excess = sum(source.size() for source in kind_sources) - max_bytes if max_bytes else 0
    batch: defaultdict[RetentionSource, list[Item]] = defaultdict(list)
    for item, source in heapq.merge(
        *(zip(one.oldest(), repeat(one)) for one in kind_sources), key=lambda pair: pair[0].at
    ):
        if now - item.at < GRACE or not (excess > 0 or (days and now - item.at > timedelta(days))):
            break
        excess -= item.size
        batch[source].append(item)
        if len(batch[source]) == BATCH:
            yield {source: batch.pop(source)}
    yield batch
