"""Adds each worker's time to the hourly `Usage` rows exactly once, so that reports never have to read jobs.

Each worker has a `Meter` row, which holds the time up to which its use has been added. Use is added only up to the
worker's last heartbeat, because a job on a silent worker may have ended long ago.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from django.db.models import Max, Q, QuerySet
from django.utils import timezone

from jobs.models import Allocation, Job, JobCost, Label, Meter, Price, Usage
from jobs.usage.prices import timeline
from jobs.usage.shares import Amount, Holding, divide, held_since
from pools.models import Worker
from skyweb.base import clock_jumps
from skyweb.base.database import writing
from skyweb.protocol import Phase

MAX_ALLOCATIONS = 2000  # The most new allocations that one call of `advance()` reads for each worker.
# Workers whose usage is saved in one transaction. Their job ids go into one query, and SQLite allows at most 32,766
# parameters.
MAX_WORKERS = 10
SPAN_FIELDS = ("id", "job", "lane", "attempt__created_at", "started_at", "ended_at")
SIZE_FIELDS = ("whole_worker", "cpus", "memory", "gpus", "gpu_fraction")


@dataclass
class Reading:
    """One worker's usage from `before.until` to `after.until`, not yet added to the `Usage` rows."""

    before: Meter
    after: Meter
    # By (Unix time of the hour's start, job id). The job id is None for idle time.
    amounts: dict[tuple[int, int | None], Amount]
    behind: bool = False  # Whether the reading stopped at MAX_ALLOCATIONS, so that more usage remains to be read.


def advance() -> bool:
    """Adds each worker's new usage to the `Usage` rows. Returns whether any worker had too much for one call."""
    newest = Meter.objects.aggregate(id=Max("worker"))["id"] or 0
    if new := list(Worker.objects.filter(id__gt=newest).order_by("id").values_list("id", flat=True)):
        with writing(wake=None):
            Meter.objects.bulk_create([Meter(worker_id=key) for key in new], ignore_conflicts=True)
    prices, behind = list(Price.objects.order_by("id")), False
    newest_allocation = Allocation.objects.aggregate(id=Max("id"))["id"] or 0
    meters = Meter.objects.filter(closed=False).select_related("worker__pool")
    readings = filter(None, (_read(meter, prices, newest_allocation) for meter in meters))
    while batch := list(islice(readings, MAX_WORKERS)):
        _commit(batch)
        behind |= any(reading.behind for reading in batch)
    return behind


def cost_of(job: Job) -> float | None:
    """Returns the job's cost so far, in US dollars, or None if none of its workers had a price."""
    own_pools = job.tasks.filter(pool__job_id=job.id).values("pool")
    workers = Worker.objects.filter(Q(id__in=job.allocations.values("worker")) | Q(pool__in=own_pools))
    prices = list(Price.objects.order_by("id"))
    if not (priced := [worker for worker in workers.select_related("pool") if timeline(worker, prices)]):
        return None
    # `advance()` adds cost to `JobCost` and moves the `Meter` rows past it. Read `JobCost` first: if `advance()` runs
    # between the two reads, the total is then briefly too low, where the other order would count some cost twice.
    total = Amount(cost=JobCost.objects.filter(job=job).values_list("cost", flat=True).first())
    meters = Meter.objects.in_bulk([worker.id for worker in priced])
    for worker in priced:
        meter = meters.get(worker.id) or Meter()
        meter.worker = worker
        fully_metered = job.ended_at and meter.until and meter.until > job.ended_at and not worker.pool.job_id
        reading = None if meter.closed or fully_metered else _read(meter, prices)
        for (_, job_id), amount in reading.amounts.items() if reading else ():
            if (job_id or worker.pool.job_id) == job.id:
                total.add(*astuple(amount))
    return total.cost and round(total.cost, 6)


def _read(meter: Meter, prices: Sequence[Price], newest_allocation: int = 0) -> Reading | None:
    """Computes the worker's usage since `meter.until`. Returns None if there is nothing new.

    `newest_allocation` is the highest allocation id of any worker. Once all of this worker's allocations are read,
    `last_allocation` skips ahead to that id, so that the next query scans fewer rows.
    """
    worker = meter.worker
    billed = worker.hourly_cost is not None  # A cloud also charges for the time spent booting and shutting down.
    start = meter.until or (worker.made_at if billed else worker.joined_at)
    end = (billed and worker.gone_at) or worker.last_active_at
    gone = worker.state == Worker.State.GONE
    # If the clock jumped forward within the last day, it may be wrong, so do not yet charge for the time that it
    # skipped.
    if (jump := clock_jumps.detector.forward_jump()) and end > (trusted := timezone.now() - jump):
        end, gone = trusted, False
    if not start or end <= start:
        return Reading(meter, Meter(worker=worker, until=meter.until, closed=True), {}) if gone else None
    nodes: Any = Allocation.objects.filter(purpose=Allocation.Purpose.NODE).values_list(
        *SPAN_FIELDS, *SIZE_FIELDS, named=True
    )
    # `observed__in` excludes nothing. It is there so that the query can use the index on (observed, worker).
    later = nodes.filter(observed__in=list(Phase), worker=worker, id__gt=meter.last_allocation)
    new = list(later.order_by("id")[:MAX_ALLOCATIONS])
    if behind := len(new) == MAX_ALLOCATIONS and _held_since(new[-1], end) < end:
        end = max(start, _held_since(new[-1], end))
    holdings, still_open = [], []
    for node in [*nodes.filter(id__in=meter.open_allocations), *new]:
        span = _held_since(node, end).timestamp(), (node.ended_at or end).timestamp()
        size = worker if node.whole_worker else node
        holdings.append(Holding(node.job, *span, size.cpus, size.memory, len(node.gpus) * node.gpu_fraction))
        still_open += [node.id] if not node.ended_at or node.ended_at > end else []
    last = max(new[-1].id if new else meter.last_allocation, newest_allocation if len(new) < MAX_ALLOCATIONS else 0)
    after = Meter(worker=worker, until=end, last_allocation=last, open_allocations=still_open)
    after.closed = gone and not behind
    whole_worker_span = Holding(0, start.timestamp(), end.timestamp(), worker.cpus, worker.memory, len(worker.gpus))
    return Reading(meter, after, divide(whole_worker_span, holdings, timeline(worker, prices)), behind)


def _held_since(node: Any, end: datetime) -> datetime:
    return held_since(node.lane, node.attempt__created_at, node.started_at, node.ended_at or end)


def _commit(readings: list[Reading]) -> None:
    job_ids = {job_id or one.before.worker.pool.job_id for one in readings for _, job_id in one.amounts}
    usage_keys = _usage_keys(Job.objects.filter(id__in=[key for key in job_ids if key]))
    with writing(wake=None):
        current = Meter.objects.in_bulk([reading.before.pk for reading in readings])
        sums: dict[tuple[object, ...], Amount] = defaultdict(Amount)
        costs: dict[int, float] = defaultdict(float)
        for reading in readings:
            before, pool = reading.before, reading.before.worker.pool
            if (current[before.pk].until, current[before.pk].last_allocation) != (before.until, before.last_allocation):
                continue  # Another process has added this worker's usage since its `Meter` was read.
            reading.after.save(force_update=True)
            place = before.worker.infra if pool.job_id else pool.name
            for (hour, job_id), amount in reading.amounts.items():
                billed_job = job_id or pool.job_id  # A job also pays for the idle time of its job pool.
                usage_key = usage_keys.get(billed_job, (pool.workspace_id, None, "{}"))
                if any(astuple(amount)):
                    sums[datetime.fromtimestamp(hour, UTC), *usage_key, place, not job_id].add(*astuple(amount))
                if billed_job and billed_job in usage_keys and amount.cost is not None:
                    costs[billed_job] += amount.cost
        _add_usage(sums)
        earlier = dict(JobCost.objects.filter(job__in=costs).values_list("job", "cost"))
        rows = [JobCost(job_id=job_id, cost=earlier.get(job_id, 0) + cost) for job_id, cost in costs.items()]
        JobCost.objects.bulk_create(rows, update_conflicts=True, unique_fields=["job"], update_fields=["cost"])


def _usage_keys(jobs: QuerySet[Job]) -> dict[int | None, tuple[int, int | None, str]]:
    """Maps each job id to what its `Usage` rows are keyed by: workspace id, owner id and labels as JSON."""
    labels: dict[int, dict[str, str]] = defaultdict(dict)
    own = Label.objects.filter(submission__in=jobs.values("submission"))
    for submission, key, value in own.values_list("submission", "key", "value"):
        labels[submission][key] = value
    return {
        job_id: (workspace, owner, json.dumps(labels[submission], sort_keys=True))
        for job_id, workspace, owner, submission in jobs.values_list("id", "workspace", "owner", "submission")
    }


def _add_usage(sums: dict[tuple[object, ...], Amount]) -> None:
    names = ("hour", "workspace_id", "user_id", "labels", "pool", "idle")
    stored = Usage.objects.filter(hour__in={key[0] for key in sums}, labels__in={key[3] for key in sums})
    rows = []
    known = {row[4:]: row[:4] for row in stored.values_list("id", "gpu_hours", "cpu_hours", "cost", *names)}
    for key, amount in sums.items():
        row_id, *earlier = known.get(key, (None, 0, 0, None))
        amount.add(*earlier)
        rows.append(Usage(id=row_id, **dict(zip(names, key, strict=True)), **vars(amount)))
    amounts = ["gpu_hours", "cpu_hours", "cost"]
    Usage.objects.bulk_create(rows, update_conflicts=True, unique_fields=["id"], update_fields=amounts)
