"""Summarises an array's members as one status, duration and time span."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Min, Q, Sum

from jobs.access import ARRAY_NUMBER, members_of
from jobs.models import Job
from jobs.states import FAILURES, UNFINISHED, WAITING, Status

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
    running_since: list[float]  # The Unix time at which each running member would have started, with no break.
    held: int  # The waiting members that are on hold.


def status_of(counts: Mapping[str, int]) -> Status:
    """Returns an array's status: that of its most active member or, once all have ended, the worst result."""
    return next(status for status in _PRECEDENCE if counts.get(status))


def summaries(members: list[Job], now: datetime) -> dict[int, Summary]:
    """Summarises the arrays of these jobs, by the array's number.

    This reads the row of every member, so the dashboard uses the cheaper `counts.array_counts()` instead.
    """
    jobs = Job.objects.filter(members_of([job.array_number for job in members]))
    groups: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for group in jobs.values("status", array=ARRAY_NUMBER).annotate(
        count=Count("*"),
        first=Min("id"),
        start=Min("started_at"),
        end=Max("ended_at"),
        seconds=Sum("ran_for"),
        recoveries=Sum("recovery_count"),
        held=Count("id", filter=Q(held=True)),
    ):
        groups[group["array"]][group["status"]] = group

    counts = {
        array: {status: group["count"] for status, group in by_status.items()} for array, by_status in groups.items()
    }
    example_ids = {array: by_status[status_of(counts[array])]["first"] for array, by_status in groups.items()}
    examples = {job.id: job for job in members}
    examples |= Job.objects.select_related("queued_as").in_bulk(set(example_ids.values()) - examples.keys())

    running_for: defaultdict[int, float] = defaultdict(float)
    running_since: defaultdict[int, list[float]] = defaultdict(list)
    unfinished = [array for array, by_status in groups.items() if by_status.keys() & set(UNFINISHED)]
    running = Job.objects.filter(members_of(unfinished), status__in=UNFINISHED).exclude(running_since=None)
    for array, status, since, ran_for in running.values_list(ARRAY_NUMBER, "status", "running_since", "ran_for"):
        running_for[array] += max(0, (now - (since or now)).total_seconds())
        if status == Status.RUNNING:
            running_since[array].append((since or now).timestamp() - ran_for)

    found = {}
    submissions = {job.submission_id: job.submission for job in members}
    for array, by_status in groups.items():
        if example := examples.get(example_ids[array]):  # Retention may have deleted it since its id was read.
            example.submission = submissions.get(example.submission_id) or example.submission
            found[array] = Summary(
                counts[array],
                example,
                started_at=min((group["start"] for group in by_status.values() if group["start"]), default=None),
                ended_at=None if array in unfinished else max(group["end"] for group in by_status.values()),
                duration=running_for[array] + sum(group["seconds"] for group in by_status.values()),
                recovery_count=sum(group["recoveries"] for group in by_status.values()),
                running_since=running_since[array],
                held=sum(by_status[status]["held"] for status in WAITING if status in by_status),
            )
    return found
