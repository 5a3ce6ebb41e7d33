"""The pool and worker pages, which show the jobs on each GPU. pools/views.py handles their forms and buttons."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.conf import settings
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import visible_jobs
from jobs.logs import files as log_files
from jobs.models import Allocation
from jobs.models.retention import removal_notices
from jobs.outputs import unsaved
from jobs.states import TaskState
from jobs.views.rows import job_url_builder
from pools import versions
from pools.access import get_pool, get_worker, visible_pools
from pools.forms import NewEmptyPool, ResizePool, SharePaths
from pools.maintenance.forms import drain_form
from pools.maintenance.views import page_context
from pools.models import Pool, WorkerStatus
from pools.replies import WorkerOut, pools_out
from skyweb import shared_paths
from skyweb.agent.logs.terminal import plain_text
from skyweb.protocol import LIVE
from users.access import Caller, caller_of, visible_workspaces

MAX_EVENTS = 50
WORKERS_IN_LIST = 12
SETUP_LOG_BYTES = 1 << 16


@require_safe
def show_all(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    pools = _pools_with_jobs(caller, visible_pools(caller))
    for pool in pools:
        pool["more_workers"] = max(0, len(pool["workers"]) - WORKERS_IN_LIST)
        pool["workers"] = pool["workers"][:WORKERS_IN_LIST]
    context = {
        "pools": pools,
        "create_form": NewEmptyPool(request),
        "drain_form": drain_form(request, None) if caller.is_admin else None,
    }
    return render(request, "pools/list.html", context | page_context(caller, None))


@require_safe
def show_pool(request: HttpRequest, pool: str) -> HttpResponse:
    caller = caller_of(request)
    found = get_pool(caller, pool)
    may_change = caller.may_change(found.owner_id) and not found.job_id  # Only the scheduler changes a job pool.
    pool_out = _pools_with_jobs(caller, [found])[0]
    valid_tokens = found.join_tokens.filter(revoked_at=None, expires_at__gt=timezone.now()).exclude(created_by=None)
    context = {
        "pool": pool_out,
        "envs": pool_out["envs"].items(),  # In a template, `items` would find a variable of that name.
        "may_change": may_change,
        "rollback_to": versions.default_target(found) if may_change and found.version_id else None,
        "share_form": SharePaths(request, found) if may_change and caller.is_admin else None,
        "resize_form": ResizePool(request, found) if may_change and found.infra else None,
        "drain_form": drain_form(request, found) if may_change else None,
        "open_paths": shared_paths.merged(settings.SHARED_PATHS, found.shared_paths),
        "queued": found.tasks.filter(state=TaskState.QUEUED).count(),
        "events": found.events.order_by("-id")[:MAX_EVENTS],
        "tokens": valid_tokens.select_related("created_by").order_by("-id") if may_change else (),
    }
    return render(request, "pools/pool.html", context | page_context(caller, found))


@require_safe
def show_worker(request: HttpRequest, pool: str, worker: str) -> HttpResponse:
    caller = caller_of(request)
    found = get_pool(caller, pool)
    row = get_worker(found, worker)
    pool_out = _pools_with_jobs(caller, [found])[0]
    # A removed worker still has a page, but its pool no longer lists it.
    listed = next((one for one in pool_out["workers"] if one["number"] == row.number), None)
    setup = row.allocations.filter(purpose=Allocation.Purpose.POOL_SETUP).order_by("id").last()
    context = {
        "pool": pool_out,
        "row": row,
        "worker": listed,
        "reason": listed["detail"] if listed else row.condition[1],
        "may_change": caller.may_change(found.owner_id),
        "drain_form": drain_form(request, row) if caller.may_change(found.owner_id) else None,
        "next_try": row.retry_at if row.retry_at and row.retry_at > timezone.now() else None,
        "unsaved": unsaved.kept(worker=row, job__workspace__in=visible_workspaces(caller)).select_related("job")[
            :MAX_EVENTS
        ],
        "setup": setup,
        "removed": None if listed else removal_notices(row.id, "setup logs").get("setup logs"),
        "setup_log": setup and plain_text(log_files.last_bytes(setup.id, SETUP_LOG_BYTES)),
        "setup_log_cut": setup and log_files.size_of(setup.id) > SETUP_LOG_BYTES,
        "events": row.events.order_by("-id")[:MAX_EVENTS],
    }
    return render(request, "pools/worker.html", context | page_context(caller, row))


def _pools_with_jobs(caller: Caller, pools: Iterable[Pool]) -> list[dict[str, Any]]:
    """The pools' API replies, with the jobs on each worker and GPU. A job that the caller may not see is left out."""
    nodes = Allocation.objects.filter(observed__in=LIVE, attempt__isnull=False).order_by("id")
    found = list(nodes.values_list("worker__pool__name", "worker__number", "job_id", "gpus", "gpu_fraction"))
    # Two queries, because a join can take PostgreSQL minutes while its statistics are stale.
    jobs = visible_jobs(caller).filter(id__in={row[2] for row in found})
    visible = {job["id"]: job for job in jobs.values("id", "name", user=F("owner__username"))}
    holders, job_url = defaultdict(list), job_url_builder()
    for pool_name, number, job_id, gpus, fraction in found:
        if job_id in visible:
            holders[pool_name, number].append(
                {**visible[job_id], "url": job_url(job_id), "gpus": gpus, "fraction": fraction}
            )
    return [
        {
            **pool,
            "workers": [_worker_with_jobs(one, holders[pool["name"], one["number"]]) for one in pool["workers"]],
            "ready": sum(one["status"] == WorkerStatus.READY for one in pool["workers"]),
            "worker_count": len(pool["workers"]),
        }
        for pool in pools_out(caller, pools)
    ]


def _worker_with_jobs(worker: WorkerOut, holders: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        **worker,
        "jobs": holders,
        "cpu_jobs": [job for job in holders if not job["gpus"]],
        "used_cpus": worker["cpus"] - worker["free_cpus"],
        "used_memory": worker["memory"] - worker["free_memory"],
        "gpu_models": list(dict.fromkeys(gpu["name"] for gpu in worker["gpus"])),
        "gpus": [{**gpu, "jobs": [job for job in holders if gpu["index"] in job["gpus"]]} for gpu in worker["gpus"]],
    }
