"""Retention: of each kind, the oldest goes while it is too old, or while the kind takes too much room.

A kind's things lie on one or more shelves. Any installed app may add to SOURCES from its `retention` module.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import repeat

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules

from jobs.retention import job_data, sources
from jobs.retention.sources import BATCH, Item, RetentionSource
from pools.models import PoolEvent
from skyweb.base import clock
from users.models import AuditEntry

INTERVAL = 300
GRACE = timedelta(hours=1)  # Nothing younger goes: it may be part of a launch, or about to be read.
SOURCES: dict[str, list[RetentionSource]] = {
    "logs": [job_data.JobLogs("logs"), job_data.SetupLogs("setup logs")],
    "samples": [job_data.Samples("samples")],
    "outputs": [job_data.Outputs("outputs")],
    "uploads": [sources.Uploads()],
    "events": [job_data.Events("events"), sources.Rows(PoolEvent)],
    "audit": [sources.Rows(AuditEntry)],
    "requests": [sources.HalfSentUploads()],
}


class Rounds:
    """For a chore: each step is one batch, and the step after a round's last starts the next round."""

    def __init__(self) -> None:
        self._round: Iterator[object] | None = None

    def step(self) -> bool:
        batches, self._round = self._round or one_round(timezone.now() - clock.jumps.ahead()), None
        if next(batches, None):
            self._round = batches
        return self._round is not None


def one_round(now: datetime, dry_run: bool = False) -> Iterator[tuple[str, Sequence[Item]]]:
    """After each short batch of work it gives the kind, and what was removed, if anything."""
    autodiscover_modules("retention")
    failure = None
    for kind, (days, most_bytes) in settings.KEEP.items():
        if not (days or most_bytes):
            continue
        for shelf in SOURCES[kind]:
            yield from ((kind, ()) for _ in shelf.survey())
        for batch in _due(SOURCES[kind], now, days, most_bytes):
            for shelf, items in batch.items():
                try:
                    yield kind, items if dry_run else shelf.remove(items)
                except OSError as error:  # One file that will not go must not let the disk fill.
                    failure = failure or error
    if failure:
        raise failure


def _due(
    own: list[RetentionSource], now: datetime, days: float, most_bytes: float
) -> Iterator[dict[RetentionSource, list[Item]]]:
    excess = sum(shelf.size() for shelf in own) - most_bytes if most_bytes else 0
    batch: defaultdict[RetentionSource, list[Item]] = defaultdict(list)
    for item, shelf in heapq.merge(*(zip(one.oldest(), repeat(one)) for one in own), key=lambda pair: pair[0].at):
        if now - item.at < GRACE or not (excess > 0 or (days and now - item.at > timedelta(days))):
            break
        excess -= item.size
        batch[shelf].append(item)
        if len(batch[shelf]) == BATCH:
            yield {shelf: batch.pop(shelf)}
    yield batch
