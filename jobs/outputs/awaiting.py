"""Makes a retry wait for its original's last save while that is still on a worker, instead of starting from less."""

from collections.abc import Mapping
from datetime import datetime

from django.db.models import F, Q

from jobs.models import Job, Output, Task, UnsavedOutput
from jobs.outputs import unsaved
from jobs.outputs.carry import carry_over
from jobs.states import TaskState


def begin(retries: Mapping[int, int], now: datetime) -> dict[int, str]:
    """Takes each new retry's id by its original's. Returns, by the id of each that must wait, the reason."""
    is_last_save = Q(outcome="", allocation__attempt__number=F("allocation__task__attempt_count"))
    # The original may itself be a retry that was cancelled while it waited.
    candidates = UnsavedOutput.objects.filter(is_last_save | Q(awaited_by__isnull=False))
    waiting = set()
    for key, job_id, awaited_by in list(candidates.values_list("pk", "job", "awaited_by")):
        if retry_id := retries.get(job_id) or retries.get(awaited_by):
            UnsavedOutput.objects.filter(pk=key).update(awaited_by=retry_id)
            Task.objects.filter(job=retry_id, state=TaskState.QUEUED).update(state=TaskState.BLOCKED)
            Job.objects.filter(id=retry_id).update(queued_as=None, due_at=now)
            waiting.add(retry_id)
    return {retry_id: reason(retry_id) for retry_id in waiting}


def waiting_jobs() -> set[int]:
    return set(UnsavedOutput.objects.filter(awaited_by__isnull=False).values_list("awaited_by", flat=True))


def reason(retry_id: int) -> str:
    """Says what the retry waits for. It is empty once every save that it waited for has an outcome."""
    if not (row := unsaved.kept(awaited_by=retry_id).first()):
        return ""
    return (
        f"Waiting for the last save of job {row.job_id}, which is still on worker {row.worker}"
        f"{f': {row.why}' if row.why else ''}. To start without it, cancel this job and retry with --from or --fresh."
    )


def finish(retry_id: int) -> str:
    """Gives the retry what was saved while it waited, and returns the message of an event that says so."""
    rows = UnsavedOutput.objects.filter(awaited_by=retry_id)
    outcomes = list(rows.values_list("job", "outcome"))
    rows.update(awaited_by=None)
    job_id = outcomes[0][0]
    saved = [outcome == unsaved.Outcome.SAVED for _, outcome in outcomes]
    is_present = not Output.objects.filter(task__job=job_id).exclude(deleted_at=None).exists()
    start = carry_over({job_id: retry_id}).get(retry_id) if any(saved) and is_present else None
    if start and all(saved):
        return f"The last save of job {job_id} has arrived. It starts from snapshot {start.id} of the output."
    return f"The last save of job {job_id} gave nothing newer to start from, so it starts from what was saved before."
