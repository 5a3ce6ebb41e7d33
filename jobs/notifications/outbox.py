"""Queues notifications in the same transaction as the change that they report. sender.py sends them afterwards."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Max, Q, QuerySet
from django.db.models.functions import Coalesce

from jobs.access import members_of
from jobs.listing.counts import status_counts
from jobs.models import Attempt, Destination, Event, Job, Notification, Submission, Suspicion
from jobs.states import FAILURES, UNFINISHED, Status
from pools.models import Pool, Worker
from skyweb.base.errors import Refused
from skyweb.base.web.url_prefix import route_path
from users.models import Workspace


class JobChange(NamedTuple):
    """A job that a scheduler pass has just advanced."""

    row: Job
    submission: Submission
    # For each unfinished task whose latest attempt has ended, that attempt. Each causes a `recovery` event.
    interrupted: list[Attempt]

    @property
    def array_id(self) -> str | None:
        self.row.submission = self.submission  # The pass loads them separately, and this saves a query.
        return self.row.array_id


def allowed(workspace_id: int) -> QuerySet[Destination]:
    return Destination.objects.filter(Q(workspace=None) | Q(workspace=workspace_id))


def require_allowed(names: Collection[str], workspace: Workspace) -> None:
    if names and (missing := set(names) - set(allowed(workspace.id).values_list("name", flat=True))):
        raise Refused(
            f"notify: workspace {workspace} has no destination named {min(missing)!r}."
            " `skyweb destinations` lists those that you may use, and an admin can add one."
        )


def page_path(route: str, *args: object) -> str:
    """The path of a page for a notification to link to. The route must be in jobs/urls.py.

    This uses only jobs.urls, because the root URLconf imports the API and plugins' pages, which would slow the
    scheduler pass that first calls this.
    """
    return route_path(route, "jobs.urls", args)


def post(
    destinations: QuerySet[Destination], occasion: str, now: datetime, event: str, path: str, **details: Any
) -> None:
    """Queues a notification for each destination.

    `occasion` is a key that prevents duplicates: a destination that already has a notification with it is skipped.
    """
    link = f"{settings.PUBLIC_URL or settings.LOCAL_URL}{path}"
    payload = {"event": event, "at": now.isoformat(), "url": link, **details}
    common = {
        "occasion": occasion,
        "job_id": details.get("job_id"),
        "payload": payload,
        "created_at": now,
        "due_at": now,
    }
    Notification.objects.bulk_create(
        [Notification(destination=one, **common) for one in destinations], ignore_conflicts=True
    )


def announce(jobs: list[JobChange], now: datetime) -> None:
    """Queues the notifications that these changes call for. Call it after the changes are saved.

    Pass only jobs whose task file sets `notify`, because any other would cost queries and notify nobody.
    """
    events: dict[tuple[int, str, str], tuple[JobChange, str]] = {}
    for job in jobs:
        for event, event_key, reason in _events_of(job):
            # An array sends one notification for each kind of event, not one for each member.
            events.setdefault((job.submission.id, event, "" if job.array_id else event_key), (job, reason))
    for (submission_id, event, event_key), (job, reason) in events.items():
        row, submission, counts = job.row, job.submission, None
        subject, path = f"Job {row.id} ({row.name})", page_path("job", row.id)
        if event == "end":
            if job.array_id:
                members = Job.objects.filter(members_of([row.array_number]))
                if members.filter(status__in=UNFINISHED).exists():
                    continue
                counts = status_counts(members)
                # An array ends again after a retry, so its newest submission tells the occasions apart.
                submission_id = members.aggregate(newest=Max(Coalesce("submission", "submission")))["newest"]
                row = members.filter(status__in=FAILURES).order_by("rank").first() or row
                subject, path = f"Array {job.array_id} ({row.name})", page_path("array", row.array_number)
                reason = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())) + "."
                reason += f" Job {row.id}: {row.failure_text}" if row.status in FAILURES else ""
            succeeded = set(counts or [row.status]) == {Status.SUCCEEDED}
            event = "failure" if row.status in FAILURES else "success" if succeeded else "cancel"
        if event in submission.spec.notify_on:
            verb = {"failure": "failed", "success": "succeeded", "recovery": "is recovering", "idle": "has idle GPUs"}
            details = _details(row, job.array_id, f"{subject} {verb[event]}", reason) | {"status_counts": counts}
            destinations = allowed(row.workspace_id).filter(name__in=submission.spec.notify)
            post(destinations, f"submission {submission_id} {event} {event_key}".strip(), now, event, path, **details)


def announce_failed_save(job: Job, event: Event, kind: str = "save_failure") -> None:
    """Tells those who hear of the job's failure that its output is not saved. An array tells them once of each kind."""
    submission = job.submission
    if submission.spec.notify and "failure" in submission.spec.notify_on:
        details = _details(job, job.array_id, f"Job {job.id} ({job.name}) cannot save its output", event.message)
        destinations = allowed(job.workspace_id).filter(name__in=submission.spec.notify)
        occasion = f"submission {submission.id} {kind} {'' if job.array_id else event.id}".strip()
        post(destinations, occasion, event.at, kind, page_path("job", job.id), **details)


def announce_blame(job: Job, submission: Submission, worker: Worker, blamed: Suspicion, now: datetime) -> None:
    """Tells those who hear of an array's failure that it keeps off a worker. `job` is one of its members."""
    if submission.spec.notify and "failure" in submission.spec.notify_on:
        array = f"A{blamed.array_id}"
        title, reason = f"Array {array} ({job.name}) keeps off worker {worker}", f"On {worker}, {blamed.verdict}."
        details = _details(job, array, title, reason) | {"worker": worker.name}
        destinations = allowed(job.workspace_id).filter(name__in=submission.spec.notify)
        post(destinations, f"blamed {blamed.id}", now, "broken_worker", page_path("array", blamed.array_id), **details)


def announce_broken_worker(pool: Pool, worker: Worker, occasion: str, message: str, now: datetime) -> None:
    """Tells the destinations in the pool's file. A job pool has no file of its own."""
    if pool.version and not pool.job_id and (names := pool.version.spec.notify):
        details = {"title": f"Worker {worker} of pool {pool} is at fault", "reason": message}
        details |= {"pool": pool.name, "worker": worker.name, "workspace": pool.workspace.name}
        destinations = allowed(pool.workspace_id).filter(name__in=names)
        post(destinations, occasion, now, "broken_worker", page_path("pool", pool.name), **details)


def _details(job: Job, array: str | None, title: str, reason: str) -> dict[str, Any]:
    details: dict[str, Any] = {"job_id": job.id, "array": array, "name": job.name}
    details |= {"user": job.owner.username, "workspace": job.workspace.name, "exit_code": job.exit_code}
    return details | {"title": title, "reason": reason, "status": str(job.status), "status_counts": None}


def _events_of(job: JobChange) -> Iterator[tuple[str, str, str]]:
    """Yields (kind, key, reason) for each event of the job. The key tells apart events of the same kind."""
    if job.row.ended_at:
        yield "end", "", job.row.failure_text
    if job.row.idle_since:
        since = f"{job.row.idle_since:%Y-%m-%d %H:%M:%S}"
        yield "idle", since, job.row.cancel_message or f"Its GPUs have been idle since {since} UTC."
    for attempt in job.interrupted:
        yield "recovery", str(attempt.id), attempt.end_message
