"""Describes one array for the API and its page: its progress, its failures, and the pool versions that it ran on."""

from collections import Counter
from datetime import datetime

from django.core.cache import cache
from django.db.models import Count
from typing_extensions import TypedDict

from jobs.access import parse_target, select_jobs
from jobs.listing import arrays, failures
from jobs.listing.progress import JobProgress, JobSet, pending_reason, progress_of
from jobs.models import Allocation, Job
from pools.models import PoolVersion
from skyweb.base.errors import Refused
from users.access import Caller

# Counting an array's pool versions reads all its allocations, so those who watch a large array share one count.
MIN_CACHED_SIZE, CACHE_SECONDS = 5000, 15


class VersionUse(TypedDict):
    pool: str
    version: int
    jobs: int  # The members that had an attempt on it.


class ArrayDetail(TypedDict):
    array: str
    part_of: str | None  # For the id of a retry of several members, their array.
    name: str
    user: str
    workspace: str
    submitted_at: datetime
    status: str
    status_counts: dict[str, int]
    pending_reason: str | None  # Set while no member runs.
    progress: JobProgress
    failures: failures.Failures
    pool_versions: list[VersionUse]
    mixed_versions: bool  # It ran on more than one version of a pool.


def array_detail(caller: Caller, array_id: str, now: datetime) -> ArrayDetail:
    is_array, number = parse_target(array_id)
    if not is_array:
        raise Refused(f"{number} is the id of a job. An array's id starts with A, such as A12.")
    select_jobs(caller, [array_id])
    first = Job.objects.filter(submission=number).select_related("owner", "workspace").earliest("rank")
    members = JobSet.named([array_id])
    counts = members.counts()
    progress = progress_of(members, counts, now)
    if progress["total"] < MIN_CACHED_SIZE:
        versions = _pool_versions(members)
    else:  # The key changes when the array ends, so that its final figures are exact at once.
        key = f"pool-versions-{number}-{progress['done'] == progress['total']}"
        versions = cache.get_or_set(key, lambda: _pool_versions(members), CACHE_SECONDS) or []
    return {
        "array": f"A{number}",
        "part_of": None if first.array_number == number else f"A{first.array_number}",
        "name": first.name,
        "user": first.owner.username,
        "workspace": first.workspace.name,
        "submitted_at": first.submitted_at,
        "status": str(arrays.status_of(counts)),
        "status_counts": counts,
        "pending_reason": pending_reason(members, counts, progress),
        "progress": progress,
        "failures": failures.group(members.jobs, first.array_number),
        "pool_versions": versions,
        "mixed_versions": any(times > 1 for times in Counter(use["pool"] for use in versions).values()),
    }


def _pool_versions(members: JobSet) -> list[VersionUse]:
    """Leaves out pools that were made for one job, since each of those has a version of its own."""
    nodes = Allocation.objects.filter(job__in=members.jobs, attempt__isnull=False, started_at__isnull=False)
    jobs = dict(nodes.values_list("pool_version").annotate(Count("job", distinct=True)))
    versions = PoolVersion.objects.filter(id__in=[key for key in jobs if key], pool__job_id=None).order_by(
        "pool", "number"
    )
    rows = versions.values_list("id", "pool__name", "number")
    return [{"pool": pool, "version": number, "jobs": jobs[key]} for key, pool, number in rows]
