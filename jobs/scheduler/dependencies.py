"""Admits or cancels the jobs of gated submissions, which wait for dependencies or for an array's limits."""

from django.db.models import QuerySet
from django.db.models.functions import Coalesce

from jobs.access import ARRAY_NUMBER, members_of
from jobs.actions.cancel import request_cancel
from jobs.models import Job, Submission
from jobs.scheduler import queries
from jobs.scheduler.state import LiveJob, PassState
from jobs.states import DEPENDENCY_FAILED, FAILURES, UNFINISHED, EndReason, Status
from skyweb.base.wording import count, listed


def admit_jobs(jobs: list[LiveJob], pass_state: PassState) -> bool:
    """Admits or cancels the gated jobs that were waiting for a change in `jobs`. Returns whether there were any."""
    ended = [job.row.id for job in jobs if job.row.ended_at]
    due = {job.submission.id for job in jobs if job.submission.gated and (job.row.ended_at or not job.row.admitted)}
    if ended:
        due |= queries.dependents_of(ended)
    freed = {job.row.array_number: job.submission for job in jobs if job.submission.gated and job.row.ended_at}
    for array, submission in freed.items():
        if submission.num_jobs > 1:
            due |= {array, *_waiting_retries(array, submission.spec.array.max_parallel or 1)}
    gated = Submission.objects.filter(id__in=due).order_by("id") if due else ()
    return sum(_admit(pass_state.changes.track(submission), pass_state) for submission in gated) > 0


def _waiting_retries(array: int, limit: int) -> list[int]:
    """Returns the ids of the oldest submissions with retried members that wait for their turn in the array."""
    waiting = Job.objects.filter(member_of=array, status=Status.PENDING, admitted=False)
    return list(
        waiting.values_list(Coalesce("submission", "submission"), flat=True)
        .distinct()
        .order_by(Coalesce("submission", "submission"))[:limit]
    )


def _admit(submission: Submission, pass_state: PassState) -> int:
    """Admits or cancels the submission's jobs, as its dependencies and array limits say. Returns how many."""
    limits = submission.spec.array
    waiting = submission.jobs.filter(status=Status.PENDING)
    unadmitted = waiting.filter(admitted=False)
    unfinished = submission.after.filter(status__in=UNFINISHED)
    unsuccessful = submission.after.filter(status__in=[*FAILURES, Status.CANCELLED]).alias(array=ARRAY_NUMBER)
    # While other members of its array run, a failed member can still be retried in time.
    if failed := unsuccessful.exclude(array__in=unfinished.values(number=ARRAY_NUMBER)).order_by("id").first():
        return _cancel(
            waiting, f"{DEPENDENCY_FAILED} {failed.id}, which it depends on, ended {failed.status}.", pass_state
        )
    if awaited := list(unfinished.order_by("id").values_list("id", flat=True)):
        submission.gate_reason = f"Waiting for {'jobs' if len(awaited) > 1 else 'job'} {listed(awaited, 5)} to succeed."
        if late := unsuccessful.order_by("id").first():
            submission.gate_reason += f" Job {late.id} ended {late.status}, and must be retried before its array ends."
        return 0
    # Each retry has its own allowance of failures, or the failures that it leaves alone could cancel it at once.
    failures = submission.jobs.filter(status__in=FAILURES, latest_try=None)
    if limits.max_failures and failures.count() >= limits.max_failures:
        message = f"Not run, because its array reached the limit of {count(limits.max_failures, 'failure')}."
        return _cancel(waiting.filter(started_at=None), message, pass_state)
    if limits.max_parallel:
        submission.gate_reason = f"Waiting for its turn: its array runs {limits.max_parallel} at a time."
        array = submission.jobs.order_by("rank").values_list(ARRAY_NUMBER, flat=True)[0]
        # Members that are not gated take no slot, because nothing would admit another when they end.
        members = Job.objects.filter(members_of([array]), submission__gated=True)
        free_slots = limits.max_parallel - members.filter(status__in=UNFINISHED, admitted=True).count()
        # With an order by id instead of rank, PostgreSQL would scan every older job to find the array's first.
        unadmitted = Job.objects.filter(id__in=unadmitted.order_by("rank")[: max(0, free_slots)])
    return unadmitted.update(admitted=True, due_at=pass_state.now)


def _cancel(jobs: QuerySet[Job], message: str, pass_state: PassState) -> int:
    return len(request_cancel(jobs, EndReason.CANCELLED, message, pass_state.now))
