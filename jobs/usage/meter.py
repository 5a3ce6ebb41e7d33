"""Adds each worker's time to hourly sums, once, so that a report reads those and never the jobs.

A worker is metered only as far as it has been heard from, since a job on a silent one may have ended long ago.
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
from skyweb.base import clock
from skyweb.base.database import writing
from skyweb.protocol import Phase

MOST_ALLOCATIONS = 2000  # Of one worker in one step.
MOST_WORKERS = 10  # In one transaction. Their jobs' ids go into one query, and SQLite takes 32,766 parameters.
SPAN = ("id", "job", "lane", "attempt__created_at", "started_at", "ended_at")
SIZE = ("whole_worker", "cpus", "memory", "gpus", "gpu_fraction")


@dataclass
class Reading:
    before: Meter
    after: Meter
    amounts: dict[tuple[int, int | None], Amount]
    behind: bool = False


def advance() -> bool:
    """One step for every worker. Returns whether some have further to go."""
    newest = Meter.objects.aggregate(id=Max("worker"))["id"] or 0
    if new := list(Worker.objects.filter(id__gt=newest).order_by("id").values_list("id", flat=True)):
        with writing(wake=None):
            Meter.objects.bulk_create([Meter(worker_id=key) for key in new], ignore_conflicts=True)
    prices, behind = list(Price.objects.order_by("id")), False
    top = Allocation.objects.aggregate(id=Max("id"))["id"] or 0
    meters = Meter.objects.filter(closed=False).select_related("worker__pool")
    readings = filter(None, (_read(meter, prices, top) for meter in meters))
    while some := list(islice(readings, MOST_WORKERS)):
        _commit(some)
        behind |= any(reading.behind for reading in some)
    return behind


def cost_of(job: Job) -> float | None:
    """In US dollars, up to now. None when none of its machines had a price."""
    own_pools = job.tasks.filter(pool__job_id=job.id).values("pool")
    workers = Worker.objects.filter(Q(id__in=job.allocations.values("worker")) | Q(pool__in=own_pools))
    prices = list(Price.objects.order_by("id"))
    if not (priced := [worker for worker in workers.select_related("pool") if timeline(worker, prices)]):
        return None
    # Read before the meters: if they move in between, the cost is briefly too low, and never counted twice.
    total = Amount(cost=JobCost.objects.filter(job=job).values_list("cost", flat=True).first())
    meters = Meter.objects.in_bulk([worker.id for worker in priced])
    for worker in priced:
        meter = meters.get(worker.id) or Meter()
        meter.worker = worker
        settled = job.ended_at and meter.until and meter.until > job.ended_at and not worker.pool.job_id
        reading = None if meter.closed or settled else _read(meter, prices)
        for (_, job_id), amount in reading.amounts.items() if reading else ():
            if (job_id or worker.pool.job_id) == job.id:
                total.add(*astuple(amount))
    return total.cost and round(total.cost, 6)


def _read(meter: Meter, prices: Sequence[Price], top: int = 0) -> Reading | None:
    """`top` is an allocation that exists already, so that an idle worker's next search starts there."""
    worker = meter.worker
    billed = worker.hourly_cost is not None  # A cloud charges for booting and for shutting down too.
    start = meter.until or (worker.made_at if billed else worker.joined_at)
    end = (billed and worker.gone_at) or worker.last_seen
    gone = worker.state == Worker.State.GONE
    if (jump := clock.jumps.ahead()) and end > (trusted := timezone.now() - jump):  # Hours that may never have been.
        end, gone = trusted, False
    if not start or end <= start:
        return Reading(meter, Meter(worker=worker, until=meter.until, closed=True), {}) if gone else None
    nodes: Any = Allocation.objects.filter(purpose=Allocation.Purpose.NODE).values_list(*SPAN, *SIZE, named=True)
    # Naming every phase lets the index on phase and worker serve.
    later = nodes.filter(observed__in=list(Phase), worker=worker, id__gt=meter.last_allocation)
    new = list(later.order_by("id")[:MOST_ALLOCATIONS])
    if behind := len(new) == MOST_ALLOCATIONS and _began(new[-1], end) < end:
        end = max(start, _began(new[-1], end))
    holdings, still_open = [], []
    for node in [*nodes.filter(id__in=meter.open_allocations), *new]:
        span = _began(node, end).timestamp(), (node.ended_at or end).timestamp()
        size = worker if node.whole_worker else node
        holdings.append(Holding(node.job, *span, size.cpus, size.memory, len(node.gpus) * node.gpu_fraction))
        still_open += [node.id] if not node.ended_at or node.ended_at > end else []
    last = max(new[-1].id if new else meter.last_allocation, top if len(new) < MOST_ALLOCATIONS else 0)
    after = Meter(worker=worker, until=end, last_allocation=last, open_allocations=still_open)
    after.closed = gone and not behind
    stretch = Holding(0, start.timestamp(), end.timestamp(), worker.cpus, worker.memory, len(worker.gpus))
    return Reading(meter, after, divide(stretch, holdings, timeline(worker, prices)), behind)


def _began(node: Any, end: datetime) -> datetime:
    return held_since(node.lane, node.attempt__created_at, node.started_at, node.ended_at or end)


def _commit(readings: list[Reading]) -> None:
    job_ids = {job_id or one.before.worker.pool.job_id for one in readings for _, job_id in one.amounts}
    payers = _payers(Job.objects.filter(id__in=[key for key in job_ids if key]))
    with writing(wake=None):
        current = Meter.objects.in_bulk([reading.before.pk for reading in readings])
        sums: dict[tuple[object, ...], Amount] = defaultdict(Amount)
        costs: dict[int, float] = defaultdict(float)
        for reading in readings:
            before, pool = reading.before, reading.before.worker.pool
            if (current[before.pk].until, current[before.pk].last_allocation) != (before.until, before.last_allocation):
                continue  # Another process has added this stretch.
            reading.after.save(force_update=True)
            place = before.worker.infra if pool.job_id else pool.name
            for (hour, job_id), amount in reading.amounts.items():
                payer = job_id or pool.job_id  # A job also pays for the idle time of machines that are its own.
                who = payers.get(payer, (pool.workspace_id, None, "{}"))
                if any(astuple(amount)):
                    sums[datetime.fromtimestamp(hour, UTC), *who, place, not job_id].add(*astuple(amount))
                if payer and payer in payers and amount.cost is not None:
                    costs[payer] += amount.cost
        _add_usage(sums)
        earlier = dict(JobCost.objects.filter(job__in=costs).values_list("job", "cost"))
        rows = [JobCost(job_id=job_id, cost=earlier.get(job_id, 0) + cost) for job_id, cost in costs.items()]
        JobCost.objects.bulk_create(rows, update_conflicts=True, unique_fields=["job"], update_fields=["cost"])


def _payers(jobs: QuerySet[Job]) -> dict[int | None, tuple[int, int | None, str]]:
    """Each job's workspace, owner and labels."""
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
