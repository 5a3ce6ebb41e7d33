"""Metrics for Prometheus. They are read from the database and the home, so every web process reports the same."""

import json
import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, product
from types import SimpleNamespace
from typing import Any

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import InterfaceError, OperationalError
from django.db.models import Count, Min, Q
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import visible_jobs
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.states import UNFINISHED, Status
from jobs.usage import machines
from pools.capacity import Room
from pools.models import Pool, Worker, WorkerStatus
from pools.workers.rooms import load_rooms
from skyweb.base import scheduler_status
from users.access import Caller, visible_workspaces
from users.signin.authentication import authenticate_request

MAX_READING_AGE = 60  # Seconds after which a GPU reading is stale. Agents take one every 5 s.
Sample = tuple[str, tuple[str, ...], Any]  # A metric's name, its labels' values, and its value.
_GPU_LABELS = ("pool", "worker", "gpu", "model")
METRICS = {
    "scheduler_alive": ((), "1 if the scheduler has finished a pass in the last 10 seconds."),
    "scheduler_pass_seconds": ((), "How long the scheduler's passes took."),
    "disk_free_bytes": (("folder",), "Free space for the home's logs, uploads and outputs."),
    "job_wait_seconds": ((), "From a job's submission to its first start."),
    "jobs": (("pool", "status"), "Jobs that have not ended."),
    "jobs_ended_total": (("status",), "Jobs that have ended."),
    "longest_wait_seconds": (("pool",), "The age of the oldest job that waits only for its first worker."),
    "workers": (("pool", "status"), "Workers, except those that have been removed."),
    "cpus": (("pool",), "The CPUs of ready workers."),
    "cpus_allocated": (("pool",), "The CPUs of ready workers that jobs hold."),
    "gpu_allocated_ratio": (_GPU_LABELS, "The fraction of the GPU that jobs hold."),
    "gpu_utilization_ratio": (_GPU_LABELS, "How busy the GPU is, while a job holds it."),
    "gpu_memory_used_bytes": (_GPU_LABELS, "The GPU's memory in use, while a job holds it."),
    "gpu_memory_bytes": (_GPU_LABELS, "The GPU's total memory."),
}
BUCKETS = {"scheduler_pass_seconds": scheduler_status.PASS_BUCKETS, "job_wait_seconds": scheduler_status.WAIT_BUCKETS}


@login_not_required
@require_safe
def show(request: HttpRequest) -> HttpResponse:
    try:
        if caller := authenticate_request(request):
            return HttpResponse(exposition(caller), content_type="text/plain; version=0.0.4; charset=utf-8")
    except (OperationalError, InterfaceError):
        return HttpResponse("The server cannot reach its database.\n", "text/plain", 503)
    advice = "Send a token, as `Authorization: Bearer TOKEN`. A viewer's token is enough.\n"
    return HttpResponse(advice, "text/plain", 401, headers={"WWW-Authenticate": "Bearer"})


def exposition(caller: Caller) -> bytes:
    """Returns the metrics that the caller may see, in Prometheus's text format."""
    from prometheus_client import core, generate_latest  # Imported late, to save memory if nobody scrapes.

    families: dict[str, Any] = {}
    for name, (labels, meaning) in METRICS.items():
        plain = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        kind = core.HistogramMetricFamily if name in BUCKETS else plain
        families[name] = kind(f"skyweb_{name}", meaning, labels=labels)
    workspaces = set(visible_workspaces(caller).values_list("id", flat=True))
    for name, values, value in (*_scheduler(workspaces), *_disks(), *_queue(caller, workspaces), *_workers(workspaces)):
        if name in BUCKETS:
            bounds = [*(str(float(bound)) for bound in BUCKETS[name]), "+Inf"]
            families[name].add_metric(values, list(zip(bounds, accumulate(value[:-1]), strict=False)), value[-1])
        else:
            families[name].add_metric(values, value)
    return generate_latest(SimpleNamespace(collect=families.values))


def _scheduler(workspaces: set[int]) -> Iterator[Sample]:
    latest = scheduler_status.SchedulerStatus.read()
    waits = [own for workspace, own in latest.waits.items() if int(workspace) in workspaces]
    yield "scheduler_alive", (), latest.alive
    yield "scheduler_pass_seconds", (), latest.passes
    yield (
        "job_wait_seconds",
        (),
        list(map(sum, zip(scheduler_status.empty_histogram(scheduler_status.WAIT_BUCKETS), *waits, strict=False))),
    )


def _disks() -> Iterator[Sample]:
    folders = {"logs": settings.LOG_DIR, "uploads": settings.UPLOAD_DIR, "outputs": settings.OUTPUT_DIR}
    for name, folder in folders.items():
        with suppress(OSError):
            yield "disk_free_bytes", (name,), shutil.disk_usage(folder).free


def _queue(caller: Caller, workspaces: set[int]) -> Iterator[Sample]:
    # `Coalesce("pool", "pool")` is just `pool`, but grouping by an expression makes SQLite use the index on status.
    # With the plain column it would scan ended jobs too.
    groups = visible_jobs(caller).filter(status__in=UNFINISHED).values_list(Coalesce("pool", "pool"), "status")
    waiting = Q(status=Status.PENDING, held=False, admitted=True, started_at=None)
    found = list(groups.annotate(Count("id"), first=Min("submitted_at", filter=waiting)))
    pools = Pool.objects.only("name", "infra", "job_id").filter(removed_at=None)
    labels = {pool.id: _label(pool) for pool in pools.filter(workspace__in=workspaces)}
    jobs = Counter(dict.fromkeys(product(sorted(labels.values()), map(str, UNFINISHED)), 0))
    waits, now = defaultdict(float, dict.fromkeys(labels.values(), 0.0)), timezone.now()
    for pool_id, status, count, first in found:
        pool = labels.get(pool_id, "")  # The caller may see a job without seeing its pool.
        jobs[pool, status] += count
        waits[pool] = max(waits[pool], (now - (first or now)).total_seconds())
    yield from (("jobs", values, count) for values, count in jobs.items())
    yield from (("longest_wait_seconds", (pool,), seconds) for pool, seconds in waits.items())
    counts = Selection(caller, Filters()).counts
    yield from (("jobs_ended_total", (str(one),), counts[one]) for one in Status if one not in UNFINISHED)


def _workers(workspaces: set[int]) -> Iterator[Sample]:
    live = Worker.objects.filter(state__in=set(Worker.State) - {Worker.State.GONE}).order_by("id")
    workers = list(live.select_related("pool").defer("pool__recent_use", "pool__turns", "pool__health_check"))
    rooms, sums = load_rooms(workers), defaultdict[tuple[str, tuple[str, ...]], float](float)
    cpus = _count_machines_once(workers, rooms)
    for worker in workers:
        if worker.pool.workspace_id not in workspaces:
            continue
        room, pool, (held_cpus, free_cpus) = rooms[worker.id], _label(worker.pool), cpus.get(worker.id, (0, 0))
        sums["workers", (pool, worker.status)] += 1
        sums["cpus", (pool,)] += held_cpus + free_cpus
        sums["cpus_allocated", (pool,)] += held_cpus
        name, readings = f"{worker.pool}/{worker}" if worker.pool.job_id else worker.name, _gpu_readings(worker)
        for gpu in room.gpus:
            held = min(1, room.used_gpus.get(gpu.index, 0))
            use, memory = readings.get(gpu.index, (None, None)) if held else (None, None)
            for metric, value, unit in [
                ("gpu_allocated_ratio", held, 1),
                ("gpu_utilization_ratio", use, 0.01),
                ("gpu_memory_used_bytes", memory, settings.GIB),
                ("gpu_memory_bytes", gpu.memory, settings.GIB),
            ]:
                if value is not None and math.isfinite(value):
                    sums[metric, (pool, name, str(gpu.index), gpu.name)] = round(value * unit, 6)
    return ((metric, values, value) for (metric, values), value in sums.items())


def _count_machines_once(workers: list[Worker], rooms: dict[int, Room]) -> dict[int, tuple[float, float]]:
    """Leaves each GPU in one room only, and returns each ready worker's (held, free) part of its machine's CPUs."""
    cpus: dict[int, tuple[float, float]] = {}
    for group in machines.by_machine(workers):
        if len(group) > 1:
            owners = {gpu.index: worker for worker in reversed(group) for gpu in rooms[worker.id].gpus}
            # Only the worker whose job holds a GPU reports its readings.
            owners |= {gpu.index: one for one in group for gpu in rooms[one.id].gpus if gpu.index in _gpu_readings(one)}
            for worker in group:
                rooms[worker.id].gpus = [gpu for gpu in rooms[worker.id].gpus if owners[gpu.index] is worker]
        # The rooms on an SSH host each count the jobs of all, so one of them stands for the host.
        ready = {
            one.id if one.on_server or not one.host else one.host: rooms[one.id]
            for one in group
            if one.status == WorkerStatus.READY
        }.values()
        uses = [(held := min(room.used_cpus, room.cpus), room.cpus - held) for room in ready]
        total = machines.cpus_of(group) if len(uses) > 1 else math.inf
        cpus.update(zip((room.worker_id for room in ready), machines.fit(total, uses), strict=True))
    return cpus


def _gpu_readings(worker: Worker) -> dict[int, tuple[float | None, float | None]]:
    at, readings = json.loads(worker.gpu_readings or "[0, []]")
    is_fresh = timezone.now().timestamp() - at < MAX_READING_AGE
    return {index: (use, memory) for index, use, memory in readings if is_fresh}


def _label(pool: Pool) -> str:
    """Returns the `pool` label. Job pools are labelled with their infra, as in the usage report."""
    return pool.infra if pool.job_id else pool.name
