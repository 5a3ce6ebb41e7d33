"""Decides which jobs a caller may see and change. Every request that fetches a job goes through here."""

import re
from collections.abc import Collection, Iterable, Sequence

from django.db.models import BigIntegerField, Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import In

from jobs.models import Job, Submission
from skyweb.base.errors import Forbidden, NotFound, Refused
from users.access import Caller, visible_workspaces

Target = int | str  # A job id, or an array id such as `A12`.
MAX_TARGETS = 10_000
LATEST_TRY = Coalesce("latest_try", "id", output_field=BigIntegerField())
ARRAY_NUMBER = Coalesce("member_of", "submission", output_field=BigIntegerField())  # As `Job.array_number`.


def visible_jobs(caller: Caller) -> QuerySet[Job]:
    return Job.objects.all() if caller.is_admin else Job.objects.filter(among("workspace", visible_workspaces(caller)))


def among(column: str, values: Iterable[object]) -> Q:
    """Filters like `column__in=values`, but stops the database from using that column's index.

    Use it for a condition that many rows match. SQLite might otherwise prefer this column's index to a more selective
    one.
    """
    return Q(In(Coalesce(column, column), values.values("pk") if isinstance(values, QuerySet) else values))


def get_job(caller: Caller, job_id: int) -> Job:
    jobs = visible_jobs(caller).select_related("submission", "owner", "workspace", "pool", "queued_as")
    if job := jobs.filter(id=job_id).first():
        return job
    raise NotFound(f"There is no job {job_id}.")


def select_jobs(caller: Caller, targets: Sequence[Target]) -> QuerySet[Job]:
    """Returns the jobs that `targets` name. Raises NotFound if any target is missing or hidden from the caller."""
    if len(targets) > MAX_TARGETS:
        raise Refused(f"Name at most {MAX_TARGETS:,} jobs at once. An array's id, such as A12, stands for all of it.")
    parsed = [parse_target(target) for target in targets]
    job_ids = {number for is_array, number in parsed if not is_array}
    array_ids = {number for is_array, number in parsed if is_array}
    jobs = visible_jobs(caller)
    if missing := job_ids - set(jobs.filter(id__in=job_ids).values_list("id", flat=True)):
        raise NotFound(f"There is no job {min(missing)}.")
    for array_id in array_ids:
        if not jobs.filter(submission_id=array_id, submission__is_array=True).exists():
            raise NotFound(f"There is no array A{array_id}.")
    return jobs.filter(Q(id__in=job_ids) | array_filter(array_ids))


def array_filter(numbers: Collection[int]) -> Q:
    """Selects the jobs that array ids stand for: the latest try of each rank, even one made after this call.

    A retry of several members has an id of its own, which stands for only those ranks of their array.
    """
    first = Job.objects.filter(submission=OuterRef("id")).order_by("rank").values("member_of")[:1]
    found = Submission.objects.filter(id__in=numbers).values_list("id", Subquery(first))
    retries = {number: array for number, array in found if array not in (None, number)}
    same_rank = Job.objects.filter(submission__in=retries, member_of=OuterRef("member_of"), rank=OuterRef("rank"))
    return members_of(set(numbers) - retries.keys()) | Q(
        Exists(same_rank), member_of__in=retries.values(), latest_try=None
    )


def members_of(arrays: Collection[int]) -> Q:
    """Selects the latest try of each rank of the arrays, which are given by `Job.array_number`."""
    return (Q(submission__in=arrays) | Q(member_of__in=arrays)) & Q(latest_try=None)


def latest_tries(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """Returns the latest try of each job, which is the job itself if it has not been retried."""
    return Job.objects.filter(id__in=jobs.order_by().values(latest=LATEST_TRY))


def parse_target(target: Target) -> tuple[bool, int]:
    """Returns whether the target is an array, and its id: `A12` gives (True, 12), and `12` gives (False, 12)."""
    if match := re.fullmatch(r"([Aa]?)([0-9]{1,18})", str(target).strip()):
        return bool(match[1]), int(match[2])
    raise Refused(f"{str(target)[:40]!r} is neither a job's id, such as 12, nor an array's, such as A3.")


def require_job_owner(caller: Caller, jobs: QuerySet[Job], verb: str) -> None:
    """Raises Forbidden unless the caller is an admin or owns all of `jobs`. The error uses `verb`, such as "retry"."""
    if not caller.is_admin and (foreign := jobs.exclude(owner=caller.user).first()):
        raise Forbidden(f"Only its owner or an admin may {verb} job {foreign.id}.")
