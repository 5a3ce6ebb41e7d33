"""Adds each worker's time to the hourly `Usage` rows exactly once, so that reports never have to read jobs.

Each worker has a `Meter` row, which holds the time up to which its use has been added. Use is added only up to the
worker's last heartbeat, because a job on a silent worker may have ended long ago.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from django.db.models import Max, Q, QuerySet
from django.utils import timezone

from jobs.models import Allocation, Job, JobCost, Label, Meter, Price, Usage
from jobs.usage import machines
from jobs.usage.prices import timeline
from jobs.usage.shares import Amount, Amounts, Holding, divide, held_since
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
class Backlog:
    """A period of one worker that can be metered now, and the allocations that may have been on it then."""

    meter: Meter
    start: datetime
    end: datetime
    nodes: list[Any]  # Oldest first.
    is_last: bool  # Whether the worker is gone, and nothing follows `end`.
    behind: bool = False
    has_all: bool = False  # Whether the worker has no later allocation than these.


@dataclass
class Reading:
    """One worker's usage from `before.until` to `after.until`, not yet added to the `Usage` rows."""

    before: Meter
    after: Meter
    amounts: Amounts
    behind: bool = False  # Whether the reading stopped at MAX_ALLOCATIONS, so that more usage remains to be read.


def advance() -> bool:
    """Adds each worker's new usage to the `Usage` rows. Returns whether any worker had too much for one call."""
    newest = Meter.objects.aggregate(id=Max("worker"))["id"] or 0
    if new := list(Worker.objects.filter(id__gt=newest).order_by("id").values_list("id", flat=True)):
        with writing(wake=None):
            Meter.objects.bulk_create([Meter(worker_id=key) for key in new], ignore_conflicts=True)
    prices, behind = list(Price.objects.order_by("id")), False
    newest_allocation = Allocation.objects.aggregate(id=Max("id"))["id"] or 0
    meters = {meter.worker: meter for meter in Meter.objects.filter(closed=False).select_related("worker__pool")}
    groups = ([meters[worker] for worker in group] for group in machines.by_machine(meters))
    readings = (reading for group in groups for reading in _read(group, prices, newest_allocation))
    while batch := list(islice(readings, MAX_WORKERS)):
        _commit(batch)
        behind |= any(reading.behind for reading in batch)
    return behind


def cost_of(job: Job) -> float | None:
    """Returns the job's cost so far, in US dollars, or None if none of its workers had a price."""
    own_pools = job.tasks.filter(pool__job_id=job.id).values("pool")
    workers = Worker.objects.filter(Q(id__in=job.allocations.values("worker")) | Q(pool__in=own_pools))
    prices = list(Price.objects.order_by("id"))
    priced = [worker for worker in workers.select_related("pool") if timeline(worker, prices)]
    if not (priced or prices):  # A worker with no price may have been charged that of another on its machine.
        return None
    # `advance()` adds cost to `JobCost` and moves the `Meter` rows past it. Read `JobCost` first: if `advance()` runs
    # between the two reads, the total is then briefly too low, where the other order would count some cost twice.
    total = Amount(cost=JobCost.objects.filter(job=job).values_list("cost", flat=True).first())
    meters = Meter.objects.in_bulk([worker.id for worker in priced])
    for worker in priced:
        meter = meters.get(worker.id) or Meter()
        meter.worker = worker
        fully_metered = job.ended_at and meter.until and meter.until > job.ended_at and not worker.pool.job_id
        # For this last minute or so, the worker is read as if it had its machine to itself.
        for reading in [] if meter.closed or fully_metered else _read([meter], prices):
            for (_, job_id), amount in reading.amounts.items():
                if (job_id or worker.pool.job_id) == job.id:
                    total.add(*astuple(amount))
    return total.cost and round(total.cost, 6)


def _read(meters: Sequence[Meter], prices: Sequence[Price], newest_allocation: int = 0) -> list[Reading]:
    """Computes the usage of one machine's workers since their `until`. A worker with nothing new has no reading.

    `newest_allocation` is the highest allocation id of any worker. Once all of a worker's allocations are read,
    `last_allocation` skips ahead to that id, so that the next query scans fewer rows.
    """
    backlogs = [backlog for meter in meters if (backlog := _backlog(meter))]
    # What is idle on a machine depends on all its workers' jobs, so the workers are read up to the same time.
    awaited = [one.end for one in backlogs if one.behind or not one.meter.worker.is_lost_or_gone]
    steps = [_step(one, max(one.start, min([one.end, *awaited])), prices, newest_allocation) for one in backlogs]
    tenants = [tenant for _, tenant in steps]
    if len(steps) > 1:
        parts = machines.divide_machine(tenants, machines.cpus_of([one.meter.worker for one in backlogs]))
    else:
        parts = [divide(one.whole, one.holdings, one.prices) for one in tenants]
    return [
        replace(reading, amounts=amounts)
        for (reading, tenant), amounts in zip(steps, parts, strict=True)
        if tenant.whole.end > tenant.whole.start or reading.after.closed or reading.behind
    ]


def _step(
    backlog: Backlog, end: datetime, prices: Sequence[Price], newest_allocation: int
) -> tuple[Reading, machines.Tenant]:
    """Returns the reading of a backlog up to `end`, without its amounts, and what they are computed from."""
    meter, worker, start, nodes = backlog.meter, backlog.meter.worker, backlog.start, list(backlog.nodes)
    is_whole = end == backlog.end
    # What began after `end` is left for the next reading to load, or `open_allocations` could grow without limit.
    while not is_whole and nodes and nodes[-1].id > meter.last_allocation and _held_since(nodes[-1], backlog.end) > end:
        nodes.pop()
    skips = backlog.has_all and len(nodes) == len(backlog.nodes)
    last = max(meter.last_allocation, nodes[-1].id if nodes else 0, newest_allocation if skips else 0)
    after = Meter(worker=worker, until=end, last_allocation=last, closed=backlog.is_last and is_whole)
    holdings = []
    for node in nodes:
        span = _held_since(node, end).timestamp(), (node.ended_at or end).timestamp()
        size = worker if node.whole_worker else node
        holdings.append(Holding(node.job, *span, size.cpus, size.memory, len(node.gpus) * node.gpu_fraction))
        after.open_allocations += [node.id] if not node.ended_at or node.ended_at > end else []
    whole = Holding(0, start.timestamp(), end.timestamp(), worker.cpus, worker.memory, len(worker.gpus))
    gpu_indexes, joined = frozenset(gpu["index"] for gpu in worker.gpus), min(worker.joined_at or start, start)
    tenant = machines.Tenant(
        whole, holdings, timeline(worker, prices), gpu_indexes, joined.timestamp(), not worker.infra
    )
    return Reading(meter, after, {}, backlog.behind and is_whole), tenant


def _backlog(meter: Meter) -> Backlog | None:
    """Loads what the worker has done since `meter.until`. Returns None if its time has not begun to count."""
    worker = meter.worker
    billed = worker.hourly_cost is not None  # A cloud also charges for the time spent booting and shutting down.
    start = meter.until or (worker.made_at if billed else worker.joined_at)
    end = (billed and worker.gone_at) or worker.last_active_at
    gone = worker.state == Worker.State.GONE
    # If the clock jumped forward within the last day, it may be wrong, so do not yet charge for the time that it
    # skipped.
    if (jump := clock_jumps.detector.forward_jump()) and end > (trusted := timezone.now() - jump):
        end, gone = trusted, False
    if not start:
        return Backlog(meter, end, end, [], is_last=True) if gone else None
    if end <= start:
        return Backlog(meter, start, start, [], is_last=gone)
    nodes: Any = Allocation.objects.filter(purpose=Allocation.Purpose.NODE).values_list(
        *SPAN_FIELDS, *SIZE_FIELDS, named=True
    )
    # `observed__in` excludes nothing. It is there so that the query can use the index on (observed, worker).
    later = nodes.filter(observed__in=list(Phase), worker=worker, id__gt=meter.last_allocation)
    new = list(later.order_by("id")[:MAX_ALLOCATIONS])
    if behind := len(new) == MAX_ALLOCATIONS and _held_since(new[-1], end) < end:
        end = max(start, _held_since(new[-1], end))
    loaded = [*nodes.filter(id__in=meter.open_allocations).order_by("id"), *new]
    return Backlog(meter, start, end, loaded, gone and not behind, behind, len(new) < MAX_ALLOCATIONS)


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
