"""Sends one store what it lacks, from the log files, beside the scheduler.

An offset moves only after the store has the bytes, so a crash can repeat lines but never lose them. Allocations are
numbered in the order of their commits, so one that came and went unseen is still found after the last that was seen.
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

from jobs.log_stores import lines
from jobs.log_stores.base import BadBatch, Batch, LinesDropped, LogStore, StoreError
from jobs.logs import files as log_files
from jobs.models import Allocation, Forwarding
from pools.workers.join import printable
from skyweb.base import backoff
from skyweb.base.database import writing
from skyweb.base.db import sql
from skyweb.protocol import LIVE

logger = logging.getLogger(__name__)
AT_ONCE = 8
MOST_ENDED = 1000  # Open logs. Later ones wait beyond the last allocation, so a long outage makes no large row.
LONGEST_PAUSE, LONGEST_ASKED_PAUSE = 30, 600
OLDEST = 12 * 3600  # Stores drop lines that are older than their retention, which may be one day.
REST = 4  # Times the CPU time that sending took, since the scheduler's passes share this interpreter.
REFUSED = "[skyweb: the log store refused this line; `skyweb jobs logs` has it]"
LABELS = {
    "job_id": "job_id",
    "job_name": "job__name",
    "task": "task__name",
    "attempt": "attempt__number",
    "node": "rank",
    "user": "job__owner__username",
    "workspace": "job__workspace__name",
}
LIVE_LOGS = "SELECT id FROM jobs_allocation WHERE observed IN %s AND purpose = 'node'"
LATER_LOGS = "SELECT id FROM jobs_allocation WHERE id > %s AND purpose = 'node' ORDER BY id LIMIT %s"


@dataclass
class Turn:
    """One log's turn in a round, and what came of it."""

    log_id: int
    offset: int
    size: int
    ended: bool
    more: bool = False
    sent: bool = False
    refused_lines: int = 0
    error: str = ""
    retry_after: float | None = None  # Set if it failed.
    cpu_time: float = 0


class Forwarder:
    def __init__(self, name: str, make: Callable[[], LogStore]) -> None:
        """A store that is new starts with what is running now."""
        self._name, self._make = name, make
        self._store: LogStore | None = None
        self._threads = ThreadPoolExecutor(AT_ONCE, f"logs-{name}")
        self._server = salted_hmac("log stores", "server").hexdigest()[:8]
        self._unfinished: dict[int, int] = {}  # The sizes at which logs had no whole line left to send.
        self._failures = 0
        self._not_before: datetime | None = None
        with writing(wake=None):
            if not Forwarding.objects.filter(store=name).exists():
                last = Allocation.objects.order_by("-id").values_list("id", flat=True).first() or 0
                live = {str(key): 0 for (key,) in sql.values(LIVE_LOGS, LIVE)}
                Forwarding.objects.create(store=name, last_allocation=last, open_logs=live)

    def forward(self) -> bool:
        """One round, in which each log may send one batch. Returns whether more is left to do at once."""
        now = timezone.now()
        if self._not_before and now < self._not_before:
            return False
        [row] = sql.select(Forwarding, "store = %s", self._name)
        before = vars(row) | {"open_logs": dict(row.open_logs)}
        turns, more = self._turns(row)
        random.shuffle(turns)  # A failure ends a round, and must not always keep the same logs waiting.
        for first in range(0, len(turns), AT_ONCE):
            if not self._take(turns[first : first + AT_ONCE], now):
                break
        for turn in turns:
            self._note(turn, row, now)
            more |= turn.more
        if pauses := [turn.retry_after for turn in turns if turn.retry_after is not None]:
            self._pause(max(pauses), any(turn.sent for turn in turns), row.error)
        else:
            self._failures = 0
        row.behind_since = (row.behind_since or now) if more or pauses else None
        if vars(row) != before:
            with writing(wake=None):
                row.save(force_update=True)
        return more and not pauses

    def _turns(self, row: Forwarding) -> tuple[list[Turn], bool]:
        """Opens the new logs and closes those that are wholly sent. Also says whether more wait to be opened."""
        live = {key for (key,) in sql.values(LIVE_LOGS, LIVE)} if row.open_logs else set()
        room = max(0, MOST_ENDED - sum(int(key) not in live for key in row.open_logs))
        if later := [key for (key,) in sql.values(LATER_LOGS, row.last_allocation, room)]:
            row.open_logs |= dict.fromkeys(map(str, later), 0)
            row.last_allocation = later[-1]
            live = {key for (key,) in sql.values(LIVE_LOGS, LIVE)}
        turns = []
        for key, offset in list(row.open_logs.items()):
            # A log is whole before its end is committed, so the size is read second.
            turn = Turn(int(key), offset, log_files.size_of(int(key)), ended=int(key) not in live)
            if turn.size > offset and (turn.ended or turn.size != self._unfinished.get(turn.log_id)):
                turns.append(turn)
            elif turn.ended:
                del row.open_logs[key]
        self._unfinished = {key: size for key, size in self._unfinished.items() if key in live}
        return turns, len(later) == room

    def _take(self, turns: list[Turn], now: datetime) -> bool:
        """Returns whether all went well."""
        try:
            store = self._store = self._store or self._make()
        except Exception as error:
            _fail(turns[0], error)
            return False
        found = Allocation.objects.filter(id__in=[turn.log_id for turn in turns]).values_list("id", *LABELS.values())
        labels = {key: dict(zip(LABELS, map(str, values), strict=True)) for key, *values in found}
        list(self._threads.map(lambda turn: self._send(store, turn, labels[turn.log_id], now), turns))
        time.sleep(REST * sum(turn.cpu_time for turn in turns))
        return all(turn.retry_after is None for turn in turns)

    def _send(self, store: LogStore, turn: Turn, labels: dict[str, str], now: datetime) -> None:
        began = time.thread_time()
        try:
            block = log_files.read(turn.log_id, turn.offset, min(lines.BLOCK, turn.size - turn.offset))
            to_the_end = turn.offset + len(block) == turn.size
            found, after = lines.cut(block, turn.offset, final=turn.ended and to_the_end)
            if found:
                written = log_files.path_of(turn.log_id).stat().st_mtime
                moment = max(min(written, time.time()), now.timestamp() - OLDEST)
                batch = Batch(f"{self._server}-{turn.log_id}", labels, moment, found)
                try:
                    _deliver(store, batch, turn)
                except BadBatch:  # Perhaps for its age: Loki takes nothing far behind the newest line that it has.
                    _deliver(store, replace(batch, time=time.time()), turn)
            turn.offset, turn.sent = after, bool(found)
            turn.more = after < turn.size and (not to_the_end or len(found) == lines.MOST_LINES)
            if not turn.more:
                self._unfinished[turn.log_id] = turn.size
        except Exception as error:
            _fail(turn, error)
        turn.cpu_time = time.thread_time() - began

    def _note(self, turn: Turn, row: Forwarding, now: datetime) -> None:
        row.open_logs[str(turn.log_id)] = turn.offset
        if turn.ended and turn.offset == turn.size:
            del row.open_logs[str(turn.log_id)]
        if turn.sent:
            row.sent_at, row.refused_lines = now, row.refused_lines + turn.refused_lines
        if turn.error:
            row.error, row.error_at = printable(turn.error, 500), now

    def _pause(self, asked: float, some_were_sent: bool, why: str) -> None:
        if not self._failures:
            logger.warning("Log store %s will be tried again: %s", self._name, why)
        self._failures = 1 if some_were_sent else self._failures + 1
        if not some_were_sent:
            self._store = None  # So that a key which is replaced is read again.
        pause = backoff.delay(self._failures, limit=LONGEST_PAUSE) * random.uniform(0.5, 1)
        self._not_before = timezone.now() + timedelta(seconds=max(pause, min(asked, LONGEST_ASKED_PAUSE)))


def _deliver(store: LogStore, batch: Batch, turn: Turn) -> None:
    """Halves a bad batch until the bad line is alone. It is given up only if the store takes a notice in its place,
    so a store that refuses everything loses nothing."""
    try:
        store.send(batch)
    except LinesDropped as error:
        turn.refused_lines, turn.error = turn.refused_lines + error.count, str(error)
    except BadBatch as error:
        if half := len(batch.lines) // 2:
            _deliver(store, replace(batch, lines=batch.lines[:half]), turn)
            _deliver(store, replace(batch, lines=batch.lines[half:]), turn)
        elif batch.lines[0].text == REFUSED:
            raise
        else:
            _deliver(store, replace(batch, lines=[batch.lines[0]._replace(text=REFUSED)]), turn)
            turn.refused_lines += 1
            turn.error = f"It refused a line of job {batch.labels['job_id']}: {error}"


def _fail(turn: Turn, error: Exception) -> None:
    ours = isinstance(error, StoreError)
    turn.error = str(error) if ours else f"{type(error).__name__}: {error}"
    turn.retry_after = getattr(error, "retry_after", 0) if ours else 0
