"""What is said of an array as a whole."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Min, Sum

from jobs.models import Job
from jobs.states import FAILURES, UNFINISHED, Status

_PRECEDENCE = (
    *(Status.RUNNING, Status.RECOVERING, Status.STARTING, Status.CANCELLING, Status.PENDING),
    *(*FAILURES, Status.CANCELLED, Status.SUCCEEDED),
)


@dataclass(frozen=True)
class Summary:
    counts: dict[str, int]
    example: Job  # The first member that has the array's status.
    started_at: datetime | None
    ended_at: datetime | None
    duration: float
    recovery_count: int


def status_of(counts: Mapping[str, int]) -> Status:
    """That of its most active member; once all have ended, that of its worst."""
    return next(status for status in _PRECEDENCE if counts.get(status))


def summaries(members: list[Job], now: datetime) -> dict[int, Summary]:
    """By submission, for the arrays that these jobs are in. It reads all their members, so pages use only counts."""
    submissions = {job.submission_id: job.submission for job in members}
    jobs = Job.objects.filter(submission__in=submissions).order_by()
    groups: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for group in jobs.values("submission", "status").annotate(
        count=Count("*"),
        first=Min("id"),
        start=Min("started_at"),
        end=Max("ended_at"),
        seconds=Sum("ran_for"),
        recoveries=Sum("recovery_count"),
    ):
        groups[group["submission"]][group["status"]] = group

    counts = {array: {status: group["count"] for status, group in own.items()} for array, own in groups.items()}
    example_ids = {array: own[status_of(counts[array])]["first"] for array, own in groups.items()}
    examples = {job.id: job for job in members}
    examples |= Job.objects.select_related("queued_as").in_bulk(set(example_ids.values()) - examples.keys())

    running_for: defaultdict[int, float] = defaultdict(float)
    unfinished = [array for array, own in groups.items() if own.keys() & set(UNFINISHED)]
    running = Job.objects.filter(submission__in=unfinished, status__in=UNFINISHED).exclude(running_since=None)
    for array, since in running.values_list("submission", "running_since"):
        running_for[array] += max(0, (now - (since or now)).total_seconds())

    found = {}
    for array, own in groups.items():
        if example := examples.get(example_ids[array]):  # Unless retention has just removed it.
            example.submission = submissions[array]
            found[array] = Summary(
                counts[array],
                example,
                started_at=min((group["start"] for group in own.values() if group["start"]), default=None),
                ended_at=None if array in unfinished else max(group["end"] for group in own.values()),
                duration=running_for[array] + sum(group["seconds"] for group in own.values()),
                recovery_count=sum(group["recoveries"] for group in own.values()),
            )
    return found
