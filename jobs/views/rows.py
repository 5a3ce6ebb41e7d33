"""Builds the rows of the job tables, in which an array is one row."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from django.urls import reverse
from django.utils import timezone

from jobs import replies
from jobs.listing import arrays
from jobs.listing.counts import held_counts
from jobs.listing.pages import Page
from jobs.listing.progress import hold_reason
from jobs.states import FAILURES, UNFINISHED, WAITING, Status
from users.access import Caller


@dataclass(frozen=True)
class StatusGroup:
    """The statuses that share a tab of the job list, and a segment of an array's progress bar."""

    label: str
    tone: str
    statuses: tuple[Status, ...]

    def count(self, counts: Mapping[str, int]) -> int:
        return sum(counts.get(status, 0) for status in self.statuses)


STATUS_GROUPS = {
    "running": StatusGroup("Running", "busy", (Status.STARTING, Status.RUNNING, Status.CANCELLING)),
    "pending": StatusGroup("Waiting", "wait", WAITING),
    "succeeded": StatusGroup("Succeeded", "good", (Status.SUCCEEDED,)),
    "failed": StatusGroup("Failed", "bad", FAILURES),
    "cancelled": StatusGroup("Cancelled", "off", (Status.CANCELLED,)),
}


def job_url_builder() -> Callable[[int], str]:
    """Returns a function from a job's id to its page's URL. Calling `reverse` for each row would slow a list by 10%."""
    before, _, after = reverse("job", args=[0]).rpartition("0")
    return lambda job_id: f"{before}{job_id}{after}"


def job_rows(caller: Caller, page: Page) -> list[dict[str, Any]]:
    now, list_url, job_url, rows = timezone.now(), reverse("jobs"), job_url_builder(), []
    held = held_counts([number for number, counts in page.array_counts.items() if counts.keys() & set(WAITING)])
    for job in page.jobs:
        row: dict[str, Any] = {
            **replies.job_out(job, now, counts := page.array_counts.get(job.array_number)),
            "target": str(job.id),
            "url": f"{list_url}?array={job.array_id}" if counts else job_url(job.id),
            "tasks": len(job.submission.spec.tasks),
            "may_change": caller.may_change(job.owner_id),
            "on_hold": job.held and job.status in WAITING,
        }
        if counts:
            row |= {"target": row["array"], **array_progress(counts, held.get(job.array_number, 0))}
            if row["held"]:
                row["pending_reason"] = hold_reason(row["array"], row["held"], row["waiting"])
        rows.append(row)
    return rows


def array_progress(counts: Mapping[str, int], held: int) -> dict[str, Any]:
    """Summarizes an array's counts by status: an overall status, totals, and progress bar segments in percent."""
    total, parts, start = Counter(counts).total(), [], 0.0
    for name in ("succeeded", "failed", "cancelled", "running", "pending"):
        if members := STATUS_GROUPS[name].count(counts):
            width = 100 * members / total
            bar = {"x": f"{start:.2f}", "width": f"{width:.2f}"}
            parts.append({"name": name, "group": STATUS_GROUPS[name], "count": members, **bar})
            start += width
    unfinished = sum(counts.get(status, 0) for status in UNFINISHED)
    return {
        "status": arrays.status_of(counts),
        "parts": parts,
        "total": total,
        "ended": total - unfinished,
        "unfinished": unfinished,
        "waiting": STATUS_GROUPS["pending"].count(counts),
        "held": held,
        "on_hold": 0 < unfinished <= held,
        "to_retry": total - unfinished - counts.get(Status.SUCCEEDED, 0),
    }
