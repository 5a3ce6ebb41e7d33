"""The Suspicion rows that one pass has read."""

from collections.abc import Collection, Mapping
from datetime import datetime

from jobs.models import Suspicion
from jobs.planner import suspicion
from jobs.scheduler import queries
from pools.models import Worker
from skyweb.base.db import bulk

ArrayTask = tuple[int, int]  # (`Job.array_number`, stage)


class Suspicions:
    def __init__(self, workers: Mapping[int, Worker], changes: bulk.Changes, now: datetime) -> None:
        self._workers, self._changes, self._now = workers, changes, now
        self._arrays: set[int] = set()
        self._rows: dict[ArrayTask, dict[int, Suspicion]] = {}
        self._lapsed: list[Suspicion] = []

    def load(self, arrays: Collection[int]) -> None:
        """Reads the rows of those arrays in one query, unless this pass already has."""
        if not (missing := set(arrays) - self._arrays):
            return
        self._arrays |= missing
        for row in queries.suspicions_of(missing):
            worker = self._workers.get(row.worker_id)
            is_healthy = worker and not (worker.unhealthy or worker.removal_requested_at)
            if (row.blamed_on == Suspicion.Evidence.HEALTH and is_healthy) or suspicion.has_outlasted(row, self._now):
                self._lapsed.append(row)
            else:
                self._rows.setdefault((row.array_id, row.stage), {})[row.worker_id] = self._changes.track(row)

    def of(self, task: ArrayTask) -> dict[int, Suspicion]:
        """Returns the task's rows by worker id, including those of workers that are gone."""
        self.load(task[:1])
        return self._rows.get(task, {})

    def add(self, row: Suspicion) -> Suspicion:
        self.delete_lapsed()  # One of them may be for the same worker.
        bulk.insert([row])
        self._rows.setdefault((row.array_id, row.stage), {})[row.worker_id] = self._changes.track(row)
        return row

    def clear(self, row: Suspicion) -> None:
        self._lapsed.append(self._rows[row.array_id, row.stage].pop(row.worker_id))

    def delete_lapsed(self) -> None:
        if self._lapsed:
            queries.delete_suspicions([row.id for row in self._lapsed])
            self._lapsed = []
