"""Sends new log lines from the log files to one log store. It runs as a periodic task of the scheduler.

The offset saved for a log advances only after the store has accepted the bytes, so a crash can repeat lines but never
lose them. New logs are those of allocations with ids above `Forwarding.last_allocation`. Ids rise in commit order, so
this finds even an allocation that started and ended between two polls.
"""

import logging
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.utils import timezone
from django.utils.crypto import salted_hmac

from jobs.log_stores import lines, queries
from jobs.log_stores.base import BadBatch, Batch, LinesDropped, LogStore, StoreError
from jobs.logs import files as log_files
from jobs.models import Allocation, Forwarding
from pools.workers.join import printable
from skyweb import backoff
from skyweb.base.database import writing

logger = logging.getLogger(__name__)
MAX_THREADS = 8
# The most logs of ended nodes that `Forwarding.open_logs` tracks at once. Later logs wait, so that the row stays small
# while a store is down.
MAX_ENDED_LOGS = 1000
# Seconds: the longest backoff after failures, and the longest Retry-After from a store that is obeyed.
MAX_RETRY_DELAY, MAX_RETRY_AFTER = 30, 600
# Seconds. A line older than this is sent as if it were this old, because a store may drop lines older than a day.
MAX_LINE_AGE = 12 * 3600
# After sending, sleep for this multiple of the CPU time used, so that scheduler passes, which run in the same process,
# get the GIL.
PAUSE_FACTOR = 4
REFUSED_NOTICE = "[skyweb: the log store refused this line; `skyweb jobs logs` has it]"
LABELS = {
    "job_id": "job_id",
    "job_name": "job__name",
    "task": "task__name",
    "attempt": "attempt__number",
    "node": "rank",
    "user": "job__owner__username",
    "workspace": "job__workspace__name",
}


@dataclass
class Transfer:
    """One try at sending the next batch of one log, and its result."""

    log_id: int
    offset: int
    size: int
    ended: bool
    more: bool = False
    sent: bool = False
    refused_lines: int = 0
    error: str = ""
    # None unless the transfer failed. Then it is the seconds that the store asked to wait before a retry, or 0.
    retry_after: float | None = None
    cpu_time: float = 0


class Forwarder:
    def __init__(self, name: str, factory: Callable[[], LogStore]) -> None:
        """A newly configured store starts with the logs of running nodes. Older logs are not sent."""
        self._name, self._factory = name, factory
        self._store: LogStore | None = None
        self._threads = ThreadPoolExecutor(MAX_THREADS, f"logs-{name}")
        self._server = salted_hmac("log stores", "server").hexdigest()[:8]
        # By log id: the log's size in bytes when it last had no complete line left to send. The log is skipped until it
        # grows.
        self._partial_line_sizes: dict[int, int] = {}
        self._failures = 0
        self._not_before: datetime | None = None
        with writing(wake=None):
            if not Forwarding.objects.filter(store=name).exists():
                last = Allocation.objects.order_by("-id").values_list("id", flat=True).first() or 0
                live = {str(key): 0 for key in queries.live_node_ids()}
                Forwarding.objects.create(store=name, last_allocation=last, open_logs=live)

    def forward(self) -> bool:
        """Runs one round, which sends at most one batch of each log. Returns whether work remains."""
        now = timezone.now()
        if self._not_before and now < self._not_before:
            return False
        row = queries.forwarding_of(self._name)
        before = vars(row) | {"open_logs": dict(row.open_logs)}
        transfers, more = self._plan_transfers(row)
        # A failure stops the loop below, so shuffle. Otherwise one failing log would always hold up those after it.
        random.shuffle(transfers)
        for first in range(0, len(transfers), MAX_THREADS):
            if not self._send_all(transfers[first : first + MAX_THREADS], now):
                break
        for transfer in transfers:
            self._record_progress(transfer, row, now)
            more |= transfer.more
        if pauses := [transfer.retry_after for transfer in transfers if transfer.retry_after is not None]:
            self._back_off(max(pauses), any(transfer.sent for transfer in transfers), row.error)
        else:
            self._failures = 0
        row.behind_since = (row.behind_since or now) if more or pauses else None
        if vars(row) != before:
            with writing(wake=None):
                row.save(force_update=True)
        return more and not pauses

    def _plan_transfers(self, row: Forwarding) -> tuple[list[Transfer], bool]:
        """Adds new logs to `row.open_logs`, and removes those that have ended and are fully sent.

        Returns a transfer for each log with unsent bytes, and whether more logs may be waiting to be added.
        """
        live = queries.live_node_ids() if row.open_logs else set()
        slots = max(0, MAX_ENDED_LOGS - sum(int(key) not in live for key in row.open_logs))
        if later := queries.node_ids_after(row.last_allocation, slots):
            row.open_logs |= dict.fromkeys(map(str, later), 0)
            row.last_allocation = later[-1]
            live = queries.live_node_ids()
        transfers = []
        for key, offset in list(row.open_logs.items()):
            # A node's log is complete before the node is recorded as ended. So for a node that is not in `live`, this
            # size, which is read after `live`, is final.
            transfer = Transfer(int(key), offset, log_files.size_of(int(key)), ended=int(key) not in live)
            has_grown = transfer.size != self._partial_line_sizes.get(transfer.log_id)
            if transfer.size > offset and (transfer.ended or has_grown):
                transfers.append(transfer)
            elif transfer.ended:
                del row.open_logs[key]
        self._partial_line_sizes = {key: size for key, size in self._partial_line_sizes.items() if key in live}
        return transfers, len(later) == slots

    def _send_all(self, transfers: list[Transfer], now: datetime) -> bool:
        """Sends the transfers in parallel. Returns whether all succeeded."""
        try:
            store = self._store = self._store or self._factory()
        except Exception as error:
            _record_failure(transfers[0], error)
            return False
        found = Allocation.objects.filter(id__in=[transfer.log_id for transfer in transfers]).values_list(
            "id", *LABELS.values()
        )
        labels = {key: dict(zip(LABELS, map(str, values), strict=True)) for key, *values in found}
        list(self._threads.map(lambda transfer: self._send(store, transfer, labels[transfer.log_id], now), transfers))
        time.sleep(PAUSE_FACTOR * sum(transfer.cpu_time for transfer in transfers))
        return all(transfer.retry_after is None for transfer in transfers)

    def _send(self, store: LogStore, transfer: Transfer, labels: dict[str, str], now: datetime) -> None:
        began = time.thread_time()
        try:
            block = log_files.read(transfer.log_id, transfer.offset, min(lines.BLOCK, transfer.size - transfer.offset))
            to_the_end = transfer.offset + len(block) == transfer.size
            found, after = lines.cut(block, transfer.offset, final=transfer.ended and to_the_end)
            if found:
                written = log_files.path_of(transfer.log_id).stat().st_mtime
                moment = max(min(written, time.time()), now.timestamp() - MAX_LINE_AGE)
                batch = Batch(f"{self._server}-{transfer.log_id}", labels, moment, found)
                try:
                    _deliver(store, batch, transfer)
                except BadBatch:
                    # Retry with the current time, because Loki rejects lines that are much older than its newest line.
                    _deliver(store, replace(batch, time=time.time()), transfer)
            transfer.offset, transfer.sent = after, bool(found)
            transfer.more = after < transfer.size and (not to_the_end or len(found) == lines.MAX_LINES)
            if not transfer.more:
                self._partial_line_sizes[transfer.log_id] = transfer.size
        except Exception as error:
            _record_failure(transfer, error)
        transfer.cpu_time = time.thread_time() - began

    def _record_progress(self, transfer: Transfer, row: Forwarding, now: datetime) -> None:
        row.open_logs[str(transfer.log_id)] = transfer.offset
        if transfer.ended and transfer.offset == transfer.size:
            del row.open_logs[str(transfer.log_id)]
        if transfer.sent:
            row.sent_at, row.refused_lines = now, row.refused_lines + transfer.refused_lines
        if transfer.error:
            row.error, row.error_at = printable(transfer.error, 500), now

    def _back_off(self, retry_after: float, some_were_sent: bool, why: str) -> None:
        if not self._failures:
            logger.warning("Log store %s will be tried again: %s", self._name, why)
        self._failures = 1 if some_were_sent else self._failures + 1
        if not some_were_sent:
            self._store = None  # Create the client again, which reloads credentials that may have been replaced.
        pause = backoff.delay(self._failures, limit=MAX_RETRY_DELAY) * random.uniform(0.5, 1)
        self._not_before = timezone.now() + timedelta(seconds=max(pause, min(retry_after, MAX_RETRY_AFTER)))


def _deliver(store: LogStore, batch: Batch, transfer: Transfer) -> None:
    """Sends a batch. If the store rejects it, bisects the batch to find the bad lines.

    A bad line is dropped only if the store accepts the placeholder text REFUSED_NOTICE instead. So a store that rejects
    everything causes no line to be dropped.
    """
    try:
        store.send(batch)
    except LinesDropped as error:
        transfer.refused_lines, transfer.error = transfer.refused_lines + error.count, str(error)
    except BadBatch as error:
        if half := len(batch.lines) // 2:
            _deliver(store, replace(batch, lines=batch.lines[:half]), transfer)
            _deliver(store, replace(batch, lines=batch.lines[half:]), transfer)
        elif batch.lines[0].text == REFUSED_NOTICE:
            raise
        else:
            _deliver(store, replace(batch, lines=[batch.lines[0]._replace(text=REFUSED_NOTICE)]), transfer)
            transfer.refused_lines += 1
            transfer.error = f"The store refused a line of job {batch.labels['job_id']}: {error}"


def _record_failure(transfer: Transfer, error: Exception) -> None:
    is_store_error = isinstance(error, StoreError)
    transfer.error = str(error) if is_store_error else f"{type(error).__name__}: {error}"
    transfer.retry_after = getattr(error, "retry_after", 0) if is_store_error else 0
