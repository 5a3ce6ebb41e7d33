"""Records what agents report of the outputs that they could not save, and tells the jobs' owners."""

from collections.abc import Collection
from datetime import datetime

from jobs.models import Allocation, UnsavedOutput
from jobs.notifications import outbox
from jobs.outputs import unsaved
from pools.models import Worker
from pools.workers.join import printable
from skyweb.protocol import Fate, Unsaved

Outcome = UnsavedOutput.Outcome
OUTCOMES = {Fate.SAVED: Outcome.SAVED, Fate.UNWANTED: Outcome.UNWANTED, Fate.MISSING: Outcome.LOST}
MAX_TEXT = 1000


def record(worker: Worker, reported: Collection[Unsaved], now: datetime) -> None:
    """Creates, updates or closes the record of each output. An allocation of another worker is ignored."""
    ids = [one.id for one in reported if 0 < one.id < 1 << 63]
    nodes = Allocation.objects.filter(worker=worker, attempt__isnull=False).in_bulk(ids)
    known = UnsavedOutput.objects.select_related("worker", "allocation").in_bulk(nodes)
    for one in reported:
        if one.id not in nodes:
            continue
        row = known.get(one.id) or unsaved.new_record(nodes[one.id], worker, one.age, now)
        if row.outcome:
            continue
        why = printable(one.why, MAX_TEXT).rstrip(".")
        is_news = not row.path or bool(why and not row.why)
        row.why = why or (row.why if row.path else "")
        row.path, row.size = printable(one.path, MAX_TEXT) or "?", min(max(one.size, 0), 1 << 62)
        row.save()
        if one.fate:
            unsaved.close(unsaved.kept(pk=row.pk), OUTCOMES[one.fate], now)
        elif is_news:
            event = unsaved.add_event(row, row.notice, now)
            if row.why:
                outbox.announce_failed_save(row.job, event, "unsaved")


def close_missing(held: dict[int, list[int]], now: datetime) -> None:
    """Takes all the outputs that each worker holds, by worker id, and closes the worker's other records."""
    held_ids = {worker_id: set(ids) for worker_id, ids in held.items()}
    for key, worker_id in list(unsaved.kept(worker__in=held).exclude(path="").values_list("pk", "worker")):
        if key not in held_ids[worker_id]:
            unsaved.close(unsaved.kept(pk=key), Outcome.LOST, now)


def released(worker_ids: Collection[int], allocation_ids: Collection[int]) -> set[int]:
    """Returns those of the allocations whose outputs their agents are to delete."""
    if not allocation_ids:
        return set()
    closed = UnsavedOutput.objects.filter(worker__in=worker_ids).exclude(outcome="")
    return set(closed.only("pk").in_bulk(allocation_ids))
