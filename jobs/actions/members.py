"""Gives a retry the place of the array's member that it retries."""

from django.db.models import Exists, Min, OuterRef, QuerySet, Subquery
from django.utils import timezone

from jobs.listing import queries
from jobs.models import Job, Submission
from jobs.states import Status


def replace_members(replaced: QuerySet[Job], retries: QuerySet[Job]) -> None:
    """Call this once `latest_try` points at the new jobs. They must all be of one array, or of none."""
    if (example := next(iter(replaced.select_related("submission")[:1]), None)) and example.array_id:
        retries.update(member_of=example.array_number)
        replaced.update(member_of=example.array_number)
        queries.add_to_tallies(list(replaced.values_list("id", flat=True)), superseded=True)
        _await_the_retries(replaced)


def _await_the_retries(replaced: QuerySet[Job]) -> None:
    """Makes the jobs that still wait for the replaced members wait for their retries instead."""
    links = Submission.after.through.objects.filter(job__in=replaced)
    jobs = Job.objects.filter(submission=OuterRef("id"))
    dependents = Submission.objects.filter(id__in=links.values("submission"))
    waiting = dependents.filter(Exists(jobs.filter(status=Status.PENDING)), ~Exists(jobs.filter(admitted=True)))
    if ids := list(waiting.values_list("id", flat=True)):
        latest = Job.objects.filter(id=OuterRef("job")).values("latest_try")
        links.filter(submission__in=ids).update(job=Subquery(latest))
        # One due job is enough for the scheduler to update what its whole submission says that it waits for.
        pending = Job.objects.filter(submission__in=ids, status=Status.PENDING).values("submission")
        Job.objects.filter(id__in=pending.annotate(first=Min("id")).values("first")).update(due_at=timezone.now())
