from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

from django.db.models import Min, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import visible_jobs
from jobs.listing.filters import Filters
from jobs.listing.pages import page_of
from jobs.listing.search import Selection
from jobs.states import FAILURES, Status
from jobs.views.rows import GROUPS, rows_of
from pools.access import visible_pools
from pools.replies import WorkerOut, pools_out
from users.access import Caller, caller_of

ROWS = 6
RECENT = timedelta(days=1)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    counts = Selection(caller, Filters()).counts
    failed = Selection(caller, Filters(status=[*FAILURES]), Q(ended_at__gte=timezone.now() - RECENT))
    idle = Selection(caller, Filters(), Q(status=Status.RUNNING, idle_since__isnull=False))
    mine = Selection(caller, Filters(user=caller.user.username))
    workers = [worker for pool in pools_out(caller, visible_pools(caller)) for worker in pool["workers"]]
    context = {
        "idle": idle.counts.total(),
        "idlers": rows_of(caller, idle.page(ROWS)),
        "any_jobs": bool(counts),
        "running": GROUPS["running"].count(counts),
        "waiting": GROUPS["pending"].count(counts),
        "failed": failed.counts.total(),
        "workers": len(workers),
        "ready": sum(worker["status"] == "READY" for worker in workers),
        "gpus": gpus_by_type(workers),
        "queue": _queue(caller),
        "failures": rows_of(caller, failed.page(ROWS, group_arrays=True)),
        "mine": rows_of(caller, mine.page(ROWS, group_arrays=True)),
    }
    return render(request, "jobs/overview.html", context)


def gpus_by_type(workers: list[WorkerOut]) -> list[dict[str, Any]]:
    """A GPU that no job holds is free only if its worker takes jobs."""
    amounts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    # While a pool is updated, one host has two workers with the same GPUs. The one that is ready comes last.
    gpus = {
        (worker["host"] or id(worker), gpu["index"]): (gpu, worker["status"] == "READY")
        for worker in sorted(workers, key=lambda worker: worker["status"] == "READY")
        for gpu in worker["gpus"]
    }
    for gpu, ready in gpus.values():
        amounts[gpu["name"]].update({"total": 1, "busy": 1 - gpu["free"], "free" if ready else "out": gpu["free"]})
    return [
        {"name": name, **own, "busy_percent": 100 * own["busy"] / own["total"]}
        | {"usable_percent": 100 - 100 * own["out"] / own["total"]}
        for name, own in sorted(amounts.items())
    ]


def _queue(caller: Caller) -> list[dict[str, Any]]:
    """By priority and then age, with an array as its first waiting member."""
    waiting = visible_jobs(caller).filter(status__in=GROUPS["pending"].statuses).values("submission")
    firsts = waiting.annotate(first=Min("id"), rank_by=Min("priority")).order_by("-rank_by", "first")[:ROWS]
    return rows_of(caller, page_of([row["first"] for row in firsts], group_arrays=True))
