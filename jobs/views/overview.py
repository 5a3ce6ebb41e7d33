"""The overview page: job counts, GPUs, the queue, recent failures and refused schedules."""

from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

from django.db.models import Min, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import ARRAY_NUMBER, visible_jobs
from jobs.listing.filters import Filters
from jobs.listing.pages import page_of
from jobs.listing.search import Selection
from jobs.schedules.actions import refused_schedules
from jobs.states import FAILURES, Status
from jobs.views.rows import STATUS_GROUPS, job_rows
from pools.access import visible_pools
from pools.models import WorkerStatus
from pools.replies import WorkerOut, pools_out
from users.access import Caller, caller_of

ROWS_PER_PANEL = 6
RECENT = timedelta(days=1)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    counts = Selection(caller, Filters()).counts
    failed = Selection(caller, Filters(status=[*FAILURES]), Q(ended_at__gte=timezone.now() - RECENT), group_arrays=True)
    idle = Selection(caller, Filters(), Q(status=Status.RUNNING, idle_since__isnull=False))
    mine = Selection(caller, Filters(user=caller.user.username), group_arrays=True)
    workers = [worker for pool in pools_out(caller, visible_pools(caller)) for worker in pool["workers"]]
    refused = refused_schedules(caller, timezone.now() - RECENT)
    context = {
        "refused": refused.count(),
        "refused_rows": refused[:ROWS_PER_PANEL],
        "idle": idle.counts.total(),
        "idle_rows": job_rows(caller, idle.page(ROWS_PER_PANEL)),
        "any_jobs": bool(counts),
        "running": STATUS_GROUPS["running"].count(counts),
        "waiting": STATUS_GROUPS["pending"].count(counts),
        "failed": failed.counts.total(),
        "workers": len(workers),
        "ready": sum(worker["status"] == WorkerStatus.READY for worker in workers),
        "gpus": gpus_by_type(workers),
        "queue": _queue(caller),
        "failures": job_rows(caller, failed.page(ROWS_PER_PANEL)),
        "mine": job_rows(caller, mine.page(ROWS_PER_PANEL)),
    }
    return render(request, "jobs/overview.html", context)


def gpus_by_type(workers: list[WorkerOut]) -> list[dict[str, Any]]:
    """Counts the GPUs of each type. An unused GPU is `free` if its worker is ready, and otherwise `unavailable`."""
    amounts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    # During a pool's update, two workers on one host report the same GPUs. Each GPU is counted once: ready workers sort
    # last, so their entries overwrite the others.
    gpus = {
        (worker["host"] or id(worker), gpu["index"]): (gpu, worker["status"] == WorkerStatus.READY)
        for worker in sorted(workers, key=lambda worker: worker["status"] == WorkerStatus.READY)
        for gpu in worker["gpus"]
    }
    for gpu, ready in gpus.values():
        amounts[gpu["name"]].update(
            {"total": 1, "busy": 1 - gpu["free"], "free" if ready else "unavailable": gpu["free"]}
        )
    return [
        {"name": name, **counts, "busy_percent": 100 * counts["busy"] / counts["total"]}
        | {"usable_percent": 100 - 100 * counts["unavailable"] / counts["total"]}
        for name, counts in sorted(amounts.items())
    ]


def _queue(caller: Caller) -> list[dict[str, Any]]:
    """The first waiting jobs, by priority and then age. An array is one row."""
    waiting = visible_jobs(caller).filter(status__in=STATUS_GROUPS["pending"].statuses).values(array=ARRAY_NUMBER)
    firsts = waiting.annotate(first=Min("id"), rank_by=Min("priority")).order_by("-rank_by", "first")[:ROWS_PER_PANEL]
    return job_rows(caller, page_of([row["first"] for row in firsts], group_arrays=True))
