"""`sky jobs queue`, which lists one row for each task."""

from datetime import datetime
from itertools import groupby
from typing import Annotated, Any, Literal

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from pydantic import BaseModel, Field

from jobs import replies
from jobs.listing.filters import Filters
from jobs.listing.queries import load_jobs
from jobs.listing.search import Selection
from jobs.models import Job, Task
from jobs.states import Status
from pools.models import DEFAULT_POOL, Pool
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Text
from skyweb.skycompat.calls.fields import Count, JobIds
from skyweb.skycompat.calls.queries import load_tasks
from skyweb.skycompat.outcomes import Outcome
from skyweb.skycompat.signin import user_id
from users.access import caller_of
from users.models import User, Workspace

MAX_JOBS = 20_000
BATCH_SIZE = 2000
SORT_COLUMNS = {
    **dict.fromkeys(["job_id", "id", "submitted_at"], "id"),
    **dict.fromkeys(["job_name", "name"], "name"),
    **dict.fromkeys(["job_duration", "duration"], "ran_for"),
    **dict.fromkeys(["recovery_count", "recoveries"], "recovery_count"),
    **dict.fromkeys(["user_hash", "user"], "owner__username"),
    **dict.fromkeys(["cloud", "infra"], "pool__infra"),
    "status": "status",
}
UNUSED_STATUSES = ("SUBMITTED", "WINDING_DOWN")  # SkyPilot has these statuses, and skyweb does not.
Timestamp = Annotated[float, Field(ge=0, le=10**10)]


class QueueBody(BaseModel):
    skip_finished: bool = False
    all_users: bool = False
    job_ids: JobIds | None = None
    statuses: Annotated[list[Text], Field(max_length=20)] | None = None
    name_match: Text | None = None
    user_match: Text | None = None
    pool_match: Text | None = None
    infra_match: Text | None = None
    workspace_match: Text | None = None
    submitted_after: Timestamp | None = None
    submitted_before: Timestamp | None = None
    limit: Count | None = None
    page: Annotated[Count, Field(ge=1)] | None = None
    fields: Annotated[list[Text], Field(max_length=200)] | None = None
    sort_by: Text | None = None
    sort_order: Literal["asc", "desc"] | None = None


def queue(request: HttpRequest, query: QueueBody) -> Outcome:
    caller = caller_of(request)
    if (column := SORT_COLUMNS.get(query.sort_by or "id")) is None:
        raise Refused(f"sort_by: {query.sort_by!r} is not one of {', '.join(SORT_COLUMNS)}.")
    given = query.model_dump(include={"skip_finished", "submitted_after", "submitted_before"})
    given["status"] = [status for status in query.statuses or () if status not in UNUSED_STATUSES]
    filters = Filters(**given, user=None if query.all_users else caller.user.username)
    job_ids = [] if query.statuses is not None and not filters.status else query.job_ids
    named = None if job_ids is None else Q(id__in=job_ids)
    jobs = Selection(caller, filters, named, query.name_match or "", group_arrays=False, **_scope(query))
    counts = jobs.counts
    size = counts.total() if query.limit is None else min(query.limit, counts.total())
    if size > MAX_JOBS:
        raise Refused(f"{counts.total():,} jobs match, and one listing holds {MAX_JOBS:,}. Add a filter or --limit.")
    start, sign = ((query.page or 1) - 1) * (query.limit or size), "" if query.sort_order == "asc" else "-"
    if (sign, column) == ("-", "id"):
        ids = jobs.newest_ids(min(start + size, counts.total()))[start:]
    else:
        ids = list(jobs.jobs().order_by(sign + column, f"{sign}id").values_list("id", flat=True)[start : start + size])
    rows = [
        row for first in range(0, len(ids), BATCH_SIZE) for row in _rows(ids[first : first + BATCH_SIZE], query.fields)
    ]
    unfiltered = Selection(caller, Filters(user=filters.user)).counts.total()
    return Outcome({"jobs": rows, "total": counts.total(), "total_no_filter": unfiltered, "status_counts": counts})


def old_queue(request: HttpRequest, query: QueueBody) -> Outcome:
    """Handles the `sky` client's older route, `jobs/queue`, whose result is the list of rows without totals."""
    return Outcome(queue(request, query).value["jobs"])


def _scope(query: QueueBody) -> dict[str, QuerySet[Any]]:
    """Returns the owners, pools and workspaces that the `*_match` filters select."""
    infra = (query.infra_match or "").replace("k8s", "kubernetes", 1).strip("*/")
    on_infra = Q(infra__iexact=infra) | Q(infra__istartswith=f"{infra}/") if infra else Q()
    scope: dict[str, QuerySet[Any]] = {}
    if query.user_match:
        scope["owner"] = User.objects.filter(username__icontains=query.user_match)
    if query.pool_match or infra:
        scope["pool"] = Pool.objects.filter(on_infra, name__icontains=query.pool_match or "")
    if query.workspace_match:
        scope["workspace"] = Workspace.objects.filter(name__icontains=query.workspace_match)
    return scope


def _rows(ids: list[int], fields: list[str] | None) -> list[dict[str, Any]]:
    # Always send `job_id` and `status`, which the client needs. Send the large `user_yaml` only if `fields` names it.
    wanted, now = fields and {*fields, "job_id", "status"}, timezone.now()
    with_file = "user_yaml" in (fields or ())
    jobs = load_jobs(ids, defer=() if with_file else ("yaml",))
    tasks = {job_id: list(own) for job_id, own in groupby(load_tasks(ids), lambda task: task.job_id)}
    rows = (
        _row(job, task, now) | ({"user_yaml": job.submission.yaml} if with_file else {})
        for job in jobs
        for task in tasks[job.id]
    )
    return [{name: value for name, value in row.items() if not wanted or name in wanted} for row in rows]


def _row(job: Job, task: Task, now: datetime) -> dict[str, Any]:
    submission, pool = job.submission, task.pool
    spec, resources = submission.spec, replies.requested_resources(submission, task.stage)
    use_job_status = len(spec.tasks) == 1 or (job.status == Status.CANCELLING and not task.ended_at)
    return {
        "job_id": job.id,
        "task_id": task.stage,
        "job_name": job.name,
        "task_name": task.name,
        "status": job.status if use_job_status else task.status,
        "schedule_state": "DONE" if job.ended_at else "ALIVE" if job.started_at else "WAITING",
        "workspace": job.workspace.name,
        "user_name": job.owner.username,
        "user_hash": user_id(job.owner_id),
        "submitted_at": job.submitted_at.timestamp(),
        "start_at": task.started_at and task.started_at.timestamp(),
        "end_at": task.ended_at and task.ended_at.timestamp(),
        "job_duration": task.duration(now),
        "recovery_count": task.recovery_count,
        "priority": job.priority,
        "resources": resources,
        "cluster_resources": resources,
        "infra": pool.infra or "-",
        # `sky jobs pool down --all` cancels every job whose row names a pool. It does not bring down the default pool
        # or job pools, so leave those unnamed to spare their jobs.
        "pool": None if pool.name == DEFAULT_POOL or pool.job_id else pool.name,
        "current_cluster_name": pool.name,
        "job_id_on_pool_cluster": job.id,
        "details": _details(job, task),
        "failure_reason": task.failure_reason or None,
        "entrypoint": submission.command,
        "metadata": {"git_commit": submission.git_commit} if submission.git_commit else {},
        "labels": spec.tasks[task.stage].labels,
        "is_job_group": spec.kind == "group",
        "is_primary_in_job_group": spec.tasks[task.stage].primary if spec.kind == "group" else None,
    }


def _details(job: Job, task: Task) -> str | None:
    if not task.ended_at:
        return job.pending_reason or None
    if task.ran_in_id:
        return f"Ran in job {task.ran_in_id}."
    if job.latest_try_id and task.status != Status.SUCCEEDED:
        # `sky` shows the details in place of the reason for a failure.
        return f"Retried as job {job.latest_try_id}. {task.failure_text}".strip()
    return f"Failure: {task.failure_text}" if task.error_line else None
