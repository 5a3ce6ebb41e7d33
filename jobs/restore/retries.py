"""Puts the retries that a backup lacks among their other tries. Workers bring those back in any order, or never."""

from contextlib import suppress
from typing import Any

from django.db.models import Q

from jobs.access import LATEST_TRY, latest_tries
from jobs.actions.members import replace_members
from jobs.actions.tries import all_tries
from jobs.models import Job, RestoredRetry, Submission, Task
from jobs.outputs.carry import carry_over
from jobs.scheduler import attempts
from jobs.scheduler.state import BATCH_SIZE, PassState
from jobs.states import EndReason
from skyweb.base.errors import Refused


def record(job_id: int, receipt: dict[str, Any], stage: int) -> None:
    """Gives a job that has just been recreated, at `stage`, what its receipt says about its earlier tries."""
    earlier, origin = receipt["earlier_tries"], receipt["origin"]
    array = Submission.objects.filter(id=receipt["member_of"] or 0).only("id").first()
    Job.objects.filter(id=job_id).update(origin=origin, member_of=array)
    _link(RestoredRetry.objects.create(job_id=job_id, earlier_tries=earlier, task_ids=receipt.get("task_ids", [])))
    if origin and (source := Job.objects.filter(Q(id=origin) | Q(origin=origin), id__in=earlier).order_by("id").last()):
        _carry_output(job_id, source.id, stage)


def link_all(pass_state: PassState) -> tuple[bool, bool]:
    """Links the tries, once the workers have reported. Returns whether all are linked, and whether it ended any.

    A job can be retried only after it has ended. So an earlier try whose end no worker has reported is ended here, or
    it would run again beside its retry.
    """
    rows = list(RestoredRetry.objects.order_by("job"))
    ids = sorted({job_id for row in rows for job_id in row.tries})
    latest: dict[int, int] = {}
    for start in range(0, len(ids), BATCH_SIZE):
        latest.update(Job.objects.filter(id__in=ids[start : start + BATCH_SIZE]).values_list("id", LATEST_TRY))
    unlinked = [row for row in rows if len({latest[job_id] for job_id in row.tries if job_id in latest}) > 1]
    unfinished = {job_id for row in unlinked for job_id in _link(row)}
    pass_state.load(sorted(unfinished)[:BATCH_SIZE])
    tasks = [(job, task) for job in pass_state.jobs.values() for task in job.tasks if not task.ended]
    for job, task in tasks:
        message = "A later try has taken its place. If it ended after the backup, the restore has lost its result."
        attempts.end_now(job, task, pass_state, EndReason.CANCELLED, message)
        job.row.due_at = pass_state.now
    pass_state.save()
    return not unfinished, bool(tasks)


def _link(row: RestoredRetry) -> list[int]:
    """Makes the newest of the tries the latest. If earlier ones have yet to end, it only returns their ids."""
    known = Job.objects.filter(id__in=row.tries)
    *replaced, latest = latest_tries(known).order_by("id").values_list("id", "ended_at")
    # An array's counts can replace only a member that has ended.
    if unfinished := [job_id for job_id, ended_at in replaced if not ended_at]:
        return unfinished
    if replaced:
        jobs = Job.objects.filter(id__in=[job_id for job_id, _ in replaced]).order_by("id")
        all_tries(jobs).update(latest_try=latest[0])
        replace_members(jobs, Job.objects.filter(id=latest[0]))
    previous = known.filter(id__lt=row.job_id).order_by("id").last()
    Job.objects.filter(id=row.job_id).update(retry_of=previous)
    return []


def _carry_output(job_id: int, source: int, stage: int) -> None:
    """Gives a recreated retry what the backup has of an earlier try's output, for a recovery before its next save."""
    for task in Task.objects.filter(job=source, stage__lt=stage, end_reason=EndReason.SUCCEEDED):
        Task.objects.filter(job=job_id, stage=task.stage).update(ran_in=task.ran_in_id or source)
    with suppress(Refused):  # The output has been deleted or lost.
        carry_over({source: job_id})
