"""Admits or cancels the jobs of gated submissions, which wait for dependencies or for an array's limits."""

from django.db.models import QuerySet

from jobs.actions.cancel import request_cancel
from jobs.models import Job, Submission
from jobs.scheduler import queries
from jobs.scheduler.state import LiveJob, PassState
from jobs.states import FAILURES, UNFINISHED, EndReason, Status
from skyweb.base.wording import count, listed


def admit_jobs(jobs: list[LiveJob], pass_state: PassState) -> bool:
    """Admits or cancels the gated jobs that were waiting for a change in `jobs`. Returns whether there were any."""
    ended = [job.row.id for job in jobs if job.row.ended_at]
    due = {job.submission.id for job in jobs if job.submission.gated and (job.row.ended_at or not job.row.admitted)}
    if ended:
        due |= queries.dependents_of(ended)
    gated = Submission.objects.filter(id__in=due) if due else ()
    return sum(_admit(pass_state.changes.track(submission), pass_state) for submission in gated) > 0


def _admit(submission: Submission, pass_state: PassState) -> int:
    """Admits or cancels the submission's jobs, as its dependencies and array limits say. Returns how many."""
    limits = submission.spec.array
    waiting = submission.jobs.filter(status=Status.PENDING)
    unadmitted = waiting.filter(admitted=False)
    if failed := submission.after.filter(status__in=[*FAILURES, Status.CANCELLED]).order_by("id").first():
        return _cancel(
            waiting, f"Not run, because job {failed.id}, which it depends on, ended {failed.status}.", pass_state
        )
    if awaited := list(submission.after.filter(status__in=UNFINISHED).order_by("id").values_list("id", flat=True)):
        submission.gate_reason = f"Waiting for {'jobs' if len(awaited) > 1 else 'job'} {listed(awaited, 5)} to succeed."
        return 0
    if limits.max_failures and submission.jobs.filter(status__in=FAILURES).count() >= limits.max_failures:
        message = f"Not run, because its array reached the limit of {count(limits.max_failures, 'failure')}."
        return _cancel(waiting.filter(started_at=None), message, pass_state)
    if limits.max_parallel:
        submission.gate_reason = f"Waiting for its turn: its array runs {limits.max_parallel} at a time."
        free_slots = limits.max_parallel - submission.jobs.filter(status__in=UNFINISHED, admitted=True).count()
        # With an order by id instead of rank, PostgreSQL would scan every older job to find the array's first.
        unadmitted = Job.objects.filter(id__in=unadmitted.order_by("rank")[: max(0, free_slots)])
    return unadmitted.update(admitted=True, due_at=pass_state.now)


def _cancel(jobs: QuerySet[Job], message: str, pass_state: PassState) -> int:
    return len(request_cancel(jobs, EndReason.CANCELLED, message, pass_state.now))
