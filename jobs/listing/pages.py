"""Loads one page of a job list, once the job ids are known."""

from dataclasses import dataclass

from django.db.models import Min

from jobs.access import ARRAY_NUMBER, members_of
from jobs.listing.counts import array_counts
from jobs.listing.queries import load_jobs
from jobs.models import Job
from jobs.states import Status


@dataclass(frozen=True)
class Page:
    jobs: list[Job]
    # For each array, by its number: how many members have each status. Empty unless the list shows one row per array.
    array_counts: dict[int, dict[str, int]]
    next: str | None


def page_of(job_ids: list[int], group_arrays: bool = False, has_more: bool = False) -> Page:
    shown = load_jobs(job_ids)
    next_cursor = None
    if has_more:
        next_cursor = f"{shown[-1].array_number if group_arrays else shown[-1].submission_id}-{shown[-1].id}"
    arrays = [job.array_number for job in shown if group_arrays and job.array_id]
    counts = array_counts(arrays)
    if running := [array for array in arrays if Status.RUNNING in counts[array]]:
        flagged = Job.objects.filter(members_of(running), status=Status.RUNNING).order_by()
        since = dict(flagged.values_list(ARRAY_NUMBER).annotate(Min("idle_since")))
        for job in shown:  # An array's row shows idle GPUs while any of its members has them.
            job.idle_since = since.get(job.array_number, job.idle_since)
    return Page(shown, counts, next_cursor)
