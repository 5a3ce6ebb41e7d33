"""Counts jobs by status. Ended jobs are summed into `Tally` rows, so that a count never reads the whole history.

An ended job never changes, and `Job.tallied` is set in the transaction that adds the job to the tallies. So the tallies
plus the untallied jobs always give an exact count, however late `advance()` tallies them, and scheduler passes have no
counters to update.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from django.db.models import BigIntegerField, Case, Count, F, Q, QuerySet, When
from django.db.models.functions import Cast, Coalesce

from jobs.access import among
from jobs.listing import queries
from jobs.models import Job, NameList, Tally
from jobs.states import WAITING, Status
from skyweb.base.database import writing
from users.access import Caller, visible_workspaces
from users.models import User

# Jobs tallied in one transaction. Fewer than this are left untallied, because counting so few rows is cheap.
ROUND = 500
# What a tally adds to a count that leaves out the earlier tries of arrays' members.
NET_JOBS = Case(When(superseded=True, then=-F("jobs")), default=F("jobs"), output_field=BigIntegerField())


def status_counts(jobs: QuerySet[Job]) -> Counter[str]:
    """Counts `jobs` by reading each row, so use it only for jobs named by id. Otherwise use `Selection.counts`."""
    return Counter(dict(jobs.order_by().values_list(Coalesce("status", "status")).annotate(Count("id"))))


def array_counts(numbers: list[int], *scope: Q) -> dict[int, dict[str, int]]:
    """Counts each array's members by status, keyed by the array's number. Each rank counts as its latest try.

    `scope` may test the owner, pool and workspace, which both jobs and tallies have.
    """
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    tallies = Tally.objects.filter(*scope, facet=Tally.Facet.ARRAY, value__in=[str(one) for one in numbers])
    # `status__in` excludes nothing. It is there so that the queries can use the indexes' later columns.
    others = Job.objects.filter(*scope, status__in=Status.values)
    first_tries = others.filter(submission__in=numbers, tallied=False).values_list("status", "submission")
    retries = others.filter(member_of__in=numbers, tallied__in=[False]).exclude(submission=F("member_of"))
    for status, number, jobs in first_tries.annotate(jobs=Count("*")).union(
        retries.values_list("status", "member_of").annotate(jobs=Count("*")),
        tallies.values_list("status", Cast("value", BigIntegerField()), NET_JOBS),
        all=True,
    ):
        counts[number][status] += jobs
    return {number: dict(+own) for number, own in counts.items()}


def held_counts(numbers: Sequence[int]) -> dict[int, int]:
    """Counts each array's waiting members that are on hold. It reads no other job, however many wait."""
    held = Job.objects.filter(status__in=WAITING, held=True)
    first_tries = held.filter(submission__in=numbers, member_of=None).values_list("status", "submission")
    retried = held.filter(member_of__in=numbers).values_list("status", "member_of")
    counts: Counter[int] = Counter()
    for _, number, jobs in first_tries.annotate(jobs=Count("*")).union(retried.annotate(jobs=Count("*")), all=True):
        counts[number] += jobs
    return counts


def job_owners(caller: Caller) -> QuerySet[User]:
    """Returns the users who own a job that the caller may see."""
    visible = among("workspace", visible_workspaces(caller))
    tallied = Tally.objects.filter(visible, facet=Tally.Facet.ALL).values("owner")
    others = Job.objects.filter(visible, tallied=False).values_list(Coalesce("owner", "owner"))
    return User.objects.filter(id__in=tallied.union(others))


def advance(size: int = ROUND) -> bool:
    """Adds `size` ended jobs to the tallies, if at least that many are untallied. Returns whether it did."""
    with writing(wake=None):
        job_ids = queries.untallied_ended_ids(size)
        if len(job_ids) < size:
            return False
        add(job_ids)
        queries.mark_tallied(job_ids)
    return True


def add(job_ids: list[int]) -> None:
    """Adds the jobs to the tallies, and their new names to `NameList`. The caller must set `Job.tallied`."""
    if names := "\n".join(queries.new_names(job_ids)):
        NameList.objects.create(names=names, lowered=names.lower())
    queries.add_to_tallies(job_ids)
