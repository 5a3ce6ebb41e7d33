"""Decides where each retried job starts: from nothing, or from the stage and the output that its original reached."""

from collections import defaultdict

from jobs.actions.submit import Continuation
from jobs.models import Snapshot, Submission, Task
from jobs.states import EndReason
from skyweb.base.wording import count, listed


def continuations(original: Submission, job_ids: list[int], before_stage: int | None = None) -> dict[int, Continuation]:
    """Returns how a retry would continue each job, by its id. `before_stage` limits the stages that are skipped."""
    span = min(job_ids), max(job_ids)
    ran_in = defaultdict(list)
    # A group's tasks need each other, so they all run again.
    if original.spec.kind != "group":
        done = Task.objects.filter(job__submission=original, job__id__range=span, end_reason=EndReason.SUCCEEDED)
        for job_id, earlier in done.order_by("job", "stage").values_list("job", "ran_in"):
            ran_in[job_id].append(earlier or job_id)
    origins = dict(original.jobs.filter(id__range=span).values_list("id", "origin"))
    return {one: Continuation(origins[one] or one, ran_in[one][:before_stage]) for one in job_ids}


def stopped_stages(original: Submission, job_ids: list[int]) -> set[int]:
    """Returns the stages at which the jobs failed, or at which a pipeline was cancelled."""
    tasks = Task.objects.filter(job__submission=original, job__id__range=(min(job_ids), max(job_ids)))
    rows = tasks.exclude(end_reason=EndReason.SUCCEEDED).order_by("-stage").values_list("job", "stage", "end_reason")
    chosen = set(job_ids)
    if original.spec.kind == "group":
        return {stage for job_id, stage, reason in rows if job_id in chosen and reason != EndReason.CANCELLED}
    return set({job_id: stage for job_id, stage, _ in rows if job_id in chosen}.values())


def describe_start(
    copy: Submission,
    job_id: int,
    succeeded: bool,
    continuation: Continuation | None,
    snapshot: Snapshot | None,
    waits: str,
) -> str:
    """Tells the user where the retry of `job_id` starts. `waits` says why that is not known yet, if it is not."""
    if not continuation:
        return f"Runs job {job_id}{', which succeeded,' * succeeded} again from nothing, with a new task id."
    names, skipped = [task.name for task in copy.spec.tasks], len(continuation.ran_in)
    stage = f" at task {names[skipped]}" if copy.spec.kind == "pipeline" and skipped < len(names) else ""
    if waits:
        output = waits
    elif not snapshot:
        output = "It had saved no output."
    elif copy.spec.kind == "group":
        output = "Each task starts from its saved output."
    else:
        output = f"It starts from snapshot {snapshot.id} of the output."
    done = f" Not run again: {listed(names[:skipped])}." if skipped else ""
    return f"Continues job {job_id}{stage}, with the same task id. {output}{done}"


def summarize_starts(retries: Submission) -> list[str]:
    """Tells the user where the new jobs of a retry start."""
    if not retries.is_array:
        job = retries.jobs.get()
        return [f"Job {job.id}: {job.events.order_by('id')[1].message}"]  # The first event is the submission.
    fresh = retries.jobs.filter(origin=None).count()
    numbers = {
        "going on from any saved output, with the same task ids": retries.jobs.count() - fresh,
        "starting from nothing, with new task ids": fresh,
    }
    array = retries.jobs.order_by("rank")[0].array_id
    return [f"Array {array}: {count(jobs, 'job')} {start}." for start, jobs in numbers.items() if jobs]
