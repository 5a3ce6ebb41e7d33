"""Records what agents report of the outputs that they could not save, and tells the jobs' owners."""

from collections.abc import Collection
from datetime import datetime, timedelta

from jobs.models import Allocation, Price, UnsavedOutput
from jobs.notifications import outbox
from jobs.outputs import unsaved
from jobs.usage.prices import timeline
from pools.models import Worker
from pools.workers.join import printable
from skyweb.protocol import Fate, Unsaved

Outcome = UnsavedOutput.Outcome
OUTCOMES = {Fate.SAVED: Outcome.SAVED, Fate.UNWANTED: Outcome.UNWANTED, Fate.MISSING: Outcome.LOST}
MAX_TEXT = 1000
MAX_AGE = 1e9  # Seconds.


def record(worker: Worker, reported: Collection[Unsaved], now: datetime) -> None:
    """Creates, updates or closes the record of each output. An allocation of another worker is ignored."""
    ids = [one.id for one in reported if 0 < one.id < 1 << 63]
    nodes = Allocation.objects.filter(worker=worker, attempt__isnull=False).in_bulk(ids)
    known = UnsavedOutput.objects.select_related("worker", "allocation").in_bulk(nodes)
    for one in reported:
        if one.id not in nodes:
            continue
        row = known.get(one.id) or _new_record(nodes[one.id], worker, one.age, now)
        if row.outcome:
            continue
        why = printable(one.why, MAX_TEXT).rstrip(".")
        is_news = one.id not in known or bool(why and not row.why)
        row.path, row.size, row.why = printable(one.path, MAX_TEXT), min(max(one.size, 0), 1 << 62), why or row.why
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
    for key, worker_id in list(unsaved.kept(worker__in=held).values_list("pk", "worker")):
        if key not in held_ids[worker_id]:
            unsaved.close(unsaved.kept(pk=key), Outcome.LOST, now)


def released(worker_ids: Collection[int], allocation_ids: Collection[int]) -> set[int]:
    """Returns those of the allocations whose outputs their agents are to delete."""
    if not allocation_ids:
        return set()
    closed = UnsavedOutput.objects.filter(worker__in=worker_ids).exclude(outcome="")
    return set(closed.only("pk").in_bulk(allocation_ids))


def _new_record(node: Allocation, worker: Worker, age: float, now: datetime) -> UnsavedOutput:
    assert node.job_id
    # A worker that joined by hand is never removed for being idle, so keeping it costs nothing more.
    prices = timeline(worker, list(Price.objects.order_by("id"))) if worker.infra else []
    cost = (prices[-1][1] or None) if prices else None
    since = now - timedelta(seconds=age if 0 < age < MAX_AGE else 0)
    rented = bool(cost or worker.offer)  # Only clouds and clusters make offers.
    return UnsavedOutput(
        allocation=node, job_id=node.job_id, worker=worker, since=since, rented=rented, hourly_cost=cost
    )
