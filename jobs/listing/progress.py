"""How far along an array, or any set of jobs, is: the jobs that are done, the rate, and the time left."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from django.db.models import OuterRef, Q, QuerySet, Subquery
from typing_extensions import TypedDict

from jobs.access import ARRAY_NUMBER, Target, among, array_filter, members_of, parse_target
from jobs.listing import pace, queries
from jobs.listing.arrays import Summary
from jobs.listing.counts import array_counts, held_counts, status_counts
from jobs.models import Job, Submission
from jobs.models.jobs import RAN_TO_ITS_END
from jobs.states import FAILURES, WAITING, Status

MAX_COMPLETIONS = 2000
MAX_INDEXED_ARRAYS = 10  # Each costs a few queries. With more, one query that reads all their members is used.
ACTIVE = (Status.STARTING, Status.RUNNING)


class JobProgress(TypedDict):
    total: int
    done: int  # Those that have ended, in any way.
    succeeded: int
    failed: int
    cancelled: int
    running: int
    starting: int  # This includes prefetched jobs, which wait on a worker for their turn.
    waiting: int
    held: int  # Those of `waiting` that are on hold.
    rate: float | None  # Jobs per second. None when it is not known, or nothing moves.
    time_left: float | None  # Seconds.


@dataclass(frozen=True)
class JobSet:
    """Some jobs. The members of whole `arrays` are read through tallies and indexes, and the `others` row by row."""

    arrays: Sequence[int]
    others: Q | None = None

    @classmethod
    def named(cls, targets: Sequence[Target]) -> "JobSet":
        """Check the targets with `select_jobs` first, which refuses those that the caller may not see."""
        parsed = set(map(parse_target, targets))
        numbers = {number for is_array, number in parsed if is_array}
        first = Job.objects.filter(submission=OuterRef("id")).order_by("rank").values(number=ARRAY_NUMBER)[:1]
        found = Submission.objects.filter(id__in=numbers).values_list("id", Subquery(first))
        # The id of a retry of several members stands for only some ranks of their array.
        whole = sorted(number for number, array in found if number == array)[:MAX_INDEXED_ARRAYS]
        if len(whole) == len(parsed):
            return cls(whole)
        job_ids = [number for is_array, number in parsed if not is_array]
        return cls(whole, (Q(id__in=job_ids) | array_filter(numbers - set(whole))) & ~members_of(whole))

    @cached_property
    def jobs(self) -> QuerySet[Job]:
        return Job.objects.filter(members_of(self.arrays) | (self.others or Q(id__in=[])))

    def counts(self) -> Counter[str]:
        counts = sum(map(Counter, array_counts(list(self.arrays)).values() if self.arrays else ()), Counter[str]())
        counts += status_counts(Job.objects.filter(self.others)) if self.others else Counter()
        return Counter(dict(sorted(counts.items())))

    def count_held(self) -> int:
        others = Job.objects.filter(self.others, among("status", WAITING), held=True).count() if self.others else 0
        return sum(held_counts(self.arrays).values()) + others

    def with_status(self, status: Status) -> list[QuerySet[Job]]:
        """Returns the jobs with an unfinished status in parts, each from its oldest."""
        parts = [Q(submission=number) for number in self.arrays]
        parts += [Q(member_of__in=self.arrays)] * bool(self.arrays) + ([self.others] if self.others else [])
        # With an order by id alone, PostgreSQL might scan every older job to find the first.
        return [Job.objects.filter(part, status=status).order_by("submission", "id") for part in parts]

    def completions(self) -> list[QuerySet[Job]]:
        ended = Job.objects.filter(RAN_TO_ITS_END).order_by("-ended_at")
        parts = [ended.alias(array=ARRAY_NUMBER).filter(array=number) for number in self.arrays]
        return parts + ([ended.filter(self.others)] if self.others else [])


def progress_of(jobs: JobSet, counts: Mapping[str, int], now: datetime, summary: Summary | None = None) -> JobProgress:
    """`counts` has the number of `jobs` in each status. It makes no query unless some of them run or wait.

    With the `summary` of the one array that they are, it makes one at most.
    """

    def number(*statuses: Status) -> int:
        return sum(counts.get(status, 0) for status in statuses)

    completed, waiting = number(Status.SUCCEEDED, *FAILURES), number(*WAITING)
    held = summary.held if summary else waiting and min(waiting, jobs.count_held())
    rate = time_left = None
    if number(*ACTIVE) and completed >= pace.MIN_COMPLETIONS:
        unstarted = waiting + number(Status.STARTING)
        running_since = summary.running_since if summary else _running_since(jobs)
        rate, time_left = pace.estimate(_completions(jobs), running_since, unstarted, now.timestamp())
    return {
        "total": sum(counts.values()),
        "done": completed + number(Status.CANCELLED),
        "succeeded": number(Status.SUCCEEDED),
        "failed": number(*FAILURES),
        "cancelled": number(Status.CANCELLED),
        "running": number(Status.RUNNING, Status.CANCELLING),
        "starting": number(Status.STARTING),
        "waiting": waiting,
        "held": held,
        "rate": rate and float(f"{rate:.4g}"),
        "time_left": None if held else time_left and round(time_left, 1),
    }


def pending_reason(jobs: JobSet, counts: Mapping[str, int], progress: JobProgress) -> str | None:
    """Why the first of the jobs waits, if none of them is running. Very short jobs may have a rate even so."""
    status = next((one for one in (Status.RUNNING, Status.STARTING, *WAITING) if counts.get(one)), Status.RUNNING)
    if status == Status.RUNNING or progress["rate"]:
        return None
    if status in WAITING and progress["held"] == progress["waiting"] and len(jobs.arrays) == 1 and not jobs.others:
        return hold_reason(f"A{jobs.arrays[0]}", progress["held"], progress["waiting"])
    # If only some are on hold, the others say why nothing runs.
    free = Q(held=False) if progress["held"] < progress["waiting"] else Q()
    firsts = (part.filter(free).first() for part in jobs.with_status(status))
    first = next(filter(None, firsts), None)
    return (first and first.pending_reason) or None


def hold_reason(array_id: str, held: int, waiting: int) -> str:
    if held == waiting:
        return f"On hold. `skyweb jobs release {array_id}` lets it go on."
    return f"On hold: {held:,} of the {waiting:,} that wait. `skyweb jobs release {array_id}` lets them go on."


def _completions(jobs: JobSet) -> list[pace.Run]:
    found: list[pace.Run] = []
    for part in jobs.completions():
        rows = part.values_list(queries.unix_time("ended_at"), "ran_for", "status")[:MAX_COMPLETIONS]
        found += [pace.Run(end, end - ran_for, status == Status.SUCCEEDED) for end, ran_for, status in rows]
    return sorted(found, reverse=True)[:MAX_COMPLETIONS]


def _running_since(jobs: JobSet) -> Iterable[float]:
    """When each running job would have started, had it run without a break."""
    running = jobs.jobs.filter(status=Status.RUNNING, running_since__isnull=False)
    return [since - ran_for for since, ran_for in running.values_list(queries.unix_time("running_since"), "ran_for")]
