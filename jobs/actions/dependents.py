"""Foresees which waiting jobs the scheduler will cancel because they depend on jobs that are cancelled."""

from collections.abc import Iterable

from jobs.actions.tries import Dependency, JobsBySubmission, by_submission
from jobs.models import Job
from jobs.states import Status


def dependents_of(job_ids: Iterable[int]) -> JobsBySubmission:
    """Returns the other jobs that wait for these, directly or through each other. Some may be hidden from a caller."""
    gone, found = set(job_ids), JobsBySubmission()
    newest = set(gone)
    while newest:
        links = Dependency.objects.filter(job__id__range=(min(newest), max(newest))).values_list("job", "submission")
        submissions = {submission for job_id, submission in links if job_id in newest} - found.keys()
        newest = set()
        for submission, ids in by_submission(
            Job.objects.filter(submission__in=submissions, status=Status.PENDING)
        ).items():
            if others := [job_id for job_id in ids if job_id not in gone]:
                found[submission] = others
                newest.update(others)
    return found
