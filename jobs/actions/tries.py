"""Links the tries of a job, and follows dependencies from one try to the next."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery

from jobs.access import ARRAY_NUMBER, Target, among, latest_tries, visible_jobs
from jobs.actions.members import replace_members
from jobs.models import Job, Submission
from jobs.states import DEPENDENCY_FAILED, UNFINISHED, Status
from users.access import Caller

Dependency = Submission.after.through
JobsBySubmission = dict[int, list[int]]


class Dependencies(NamedTuple):
    """The latest tries of the jobs that a job depends on, except those that have succeeded."""

    awaited: list[int]
    failed: list[int]
    failed_again: list[int]  # Those in `failed` that are retries.


def all_tries(latest: QuerySet[Job]) -> QuerySet[Job]:
    """Returns the jobs with their earlier tries."""
    return Job.objects.filter(Q(id__in=latest.values("id")) | Q(latest_try__in=latest.values("id")))


def record_tries(retries: QuerySet[Job]) -> None:
    """Makes new jobs of one submission the latest tries of those that they retry. Call it inside `writing()`."""
    retried = retries.values("retry_of")
    for earlier, column in ((Q(latest_try__in=retried), "latest_try"), (Q(id__in=retried), "id")):
        successor = retries.filter(rank=OuterRef("rank"), retry_of=OuterRef(column))
        Job.objects.filter(earlier).update(latest_try=Subquery(successor.values("id")))
    replace_members(Job.objects.filter(id__in=retried), retries)


def dependencies_of(job_id: int) -> Dependencies:
    rows = _dependencies(job_id).exclude(status=Status.SUCCEEDED).values_list("id", "status", ARRAY_NUMBER, is_retry())
    running = {array for _, status, array, _ in rows if status in UNFINISHED}
    found = Dependencies([], [], [])
    for dependency, _, array, retried in rows:
        # A failed member of an array that is still running can be retried in time, so it is awaited too.
        (found.awaited if array in running else found.failed).append(dependency)
        if retried and array not in running:
            found.failed_again.append(dependency)
    return found


def is_retry() -> Exists:
    """Returns an expression for whether a job that is a latest try has earlier ones."""
    return Exists(Job.objects.filter(latest_try=OuterRef("id")))


def by_submission(jobs: QuerySet[Job]) -> JobsBySubmission:
    grouped = defaultdict(list)
    for job_id, submission_id in jobs.order_by("id").values_list("id", "submission"):
        grouped[submission_id].append(job_id)
    return dict(grouped)


def cancelled_dependents(caller: Caller, retried: JobsBySubmission) -> JobsBySubmission:
    """Returns the jobs that were cancelled because the `retried` ones had failed, directly or through each other.

    It leaves out jobs that the caller may not retry, and jobs that depend on another failed job too.
    """
    found: JobsBySubmission = {}
    running = {job_id for job_ids in retried.values() for job_id in job_ids}
    newest = list(retried)
    changeable = (
        visible_jobs(caller) if caller.is_admin else visible_jobs(caller).filter(among("owner", [caller.user.id]))
    )
    while newest:
        links = Dependency.objects.filter(job__in=all_tries(Job.objects.filter(submission__in=newest)))
        if not (dependents := set(links.values_list("submission", flat=True))):
            break
        cancelled = latest_tries(changeable.filter(submission__in=dependents)).filter(
            cancel_message__startswith=DEPENDENCY_FAILED, ended_at__isnull=False
        )
        newest = []
        for submission_id, job_ids in by_submission(cancelled).items():
            if not (job_ids := [job_id for job_id in job_ids if job_id not in running]):
                continue
            statuses = dict(_dependencies(job_ids[0]).values_list("id", "status"))
            others = {status for job_id, status in statuses.items() if job_id not in running}
            if not running.isdisjoint(statuses) and others <= {*UNFINISHED, Status.SUCCEEDED}:
                found[submission_id] = job_ids
                running.update(job_ids)
                newest.append(submission_id)
    return found


def as_targets(jobs: JobsBySubmission) -> list[Target]:
    """Names the jobs for a request, with an array's id in place of all its members."""
    targets: list[Target] = []
    for submission_id, job_ids in sorted(jobs.items()):
        is_whole = len(job_ids) > 1 and len(job_ids) == Job.objects.filter(submission=submission_id).count()
        targets += [f"A{submission_id}"] if is_whole else job_ids
    return targets


def _dependencies(job_id: int) -> QuerySet[Job]:
    """Returns the latest try of each job that any try of this job was launched after."""
    tries = all_tries(latest_tries(Job.objects.filter(id=job_id)))
    links = Dependency.objects.filter(submission__in=tries.values("submission"))
    return latest_tries(Job.objects.filter(id__in=links.values("job"))).order_by("id")
