"""Pauses the queue after a restore, until the workers have reported what they ran since the backup.

`begin` takes every unfinished job out of the queue. Each worker then sends its journal, before it is told what to run,
and `adoption` applies the journal. `finish` requeues the jobs once every worker has reported or is lost.

A task that waits for the catch-up has `Task.held` set, but not `Job.held`. A user's hold sets both.
"""

from contextlib import suppress
from datetime import datetime

from django.conf import settings
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery

from jobs.models import Attempt, Event, Job, Output, Schedule, ScheduledRun, Submission, Task
from jobs.restore import adoption, queries, retries
from jobs.scheduler.state import BATCH_SIZE, PassState
from jobs.schedules import cron
from jobs.states import UNFINISHED, EndReason, TaskState
from pools.models import Deployment, Listening, Pool, Worker
from pools.provisioning import foreign
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.protocol import Want

WAITING = "The server has been restored, and waits for its workers to say whether this has run."
# The catch-up lasts at least this many heartbeats. Workers that joined after the backup are not in the database, and
# need that time to reconnect.
MIN_LISTENING_HEARTBEATS = 2


def begin(now: datetime) -> None:
    """Starts the catch-up. Call it right after the restore, while no server is running."""
    Deployment.objects.filter(id=Deployment.get().id).update(restored_at=now, catching_up_since=now)
    Listening.objects.all().delete()
    foreign.mark_all_inherited()
    Worker.objects.update(unreported=~Q(state=Worker.State.GONE))
    Task.objects.exclude(state=TaskState.ENDED).update(held=True)
    Job.objects.exclude(queued_as=None).update(queued_as=None, wait_reason=WAITING)
    _skip_due_runs(now)


def finish(now: datetime) -> bool:
    """Ends the catch-up once every worker has reported or is lost. Returns True if it should be called again at once.

    The scheduler calls this periodically.
    """
    if not _all_have_reported():
        return False
    with writing():
        if not _all_have_reported() or Job.objects.filter(due_at__lte=now, tasks__held=True).exists():
            return False  # The scheduler has yet to act on what was reported.
        pass_state = PassState(now)
        are_linked, has_ended_any = retries.link_all(pass_state)
        if not are_linked:
            return has_ended_any
        if _infer_dependencies(pass_state):
            return True
        _stop_incomplete_attempts(pass_state)
        _hold_jobs_with_lost_input(now)
        _hold_jobs_that_may_have_run(now)
        Task.objects.filter(held=True, job__held=False).update(held=False)
        queued = Task.objects.filter(job=OuterRef("id"), state=TaskState.QUEUED).order_by("stage").values("shape")
        waiting = Job.objects.filter(status__in=UNFINISHED, wait_reason=WAITING)
        waiting.update(wait_reason="", queued_as=Subquery(queued[:1]))
        Deployment.objects.update(catching_up_since=None)
    return False


def _all_have_reported() -> bool:
    """Returns whether a catch-up is in progress and no worker is still awaited."""
    since = queries.catching_up_since()
    if not (since and (listening := Listening.objects.first())):
        return False
    listened = min(listening.until - listening.since, abs(listening.until - since))  # The clock may have gone back.
    awaited = Worker.objects.filter(unreported=True, lost_at=None).exclude(token_digest=None)
    awaited = awaited.exclude(state__in=[Worker.State.FAILED, Worker.State.STOPPING, Worker.State.GONE])
    return listened.total_seconds() >= MIN_LISTENING_HEARTBEATS * settings.HEARTBEAT and not awaited.exists()


def _skip_due_runs(now: datetime) -> None:
    """Marks overdue schedule runs as missed, because the server may have launched them after the backup."""
    for schedule in Schedule.objects.filter(next_at__lte=now):
        message = "It was due between a backup and its restore, so it may have been launched."
        skipped = {"outcome": ScheduledRun.Outcome.MISSED, "message": message}
        ScheduledRun.objects.get_or_create(skipped, schedule=schedule, due_at=schedule.next_at or now)
        with suppress(Exception):  # The schedule launcher reports a schedule that can no longer be parsed.
            later = next(cron.times_after(schedule.cron, schedule.time_zone, now), None)
            Schedule.objects.filter(id=schedule.id).update(next_at=later)


def _infer_dependencies(pass_state: PassState) -> bool:
    """Marks as SUCCEEDED the unfinished jobs that an admitted job depends on, and returns whether there were any.

    A job is admitted only after its dependencies succeed, so this holds even if their workers cannot report it.
    """
    begun = Job.objects.filter(admitted=True, submission=OuterRef("submission"))
    links = Submission.after.through.objects.filter(job__status__in=UNFINISHED, job__cancel_requested_at=None)
    links = links.filter(Exists(begun))
    open_tasks = Task.objects.filter(job__in=links.values("job")).exclude(state=TaskState.ENDED)
    job_ids = list(open_tasks.values_list("job", flat=True).distinct()[:BATCH_SIZE])
    pass_state.load(job_ids)
    for job in pass_state.jobs.values():
        for task in job.tasks:
            adoption.infer_success(job, task, pass_state, "a job that depends on it has started")
    pass_state.save()
    return bool(job_ids)


def _stop_incomplete_attempts(pass_state: PassState) -> None:
    """Stops the nodes of multi-node attempts for which some worker never reported. Their tasks are requeued."""
    incomplete = Attempt.objects.filter(task__in=Task.objects.filter(held=True), end_message=adoption.INCOMPLETE)
    pass_state.load(set(incomplete.values_list("task__job", flat=True)))
    for task in (task for job in pass_state.jobs.values() for task in job.tasks):
        for node in task.nodes if task.attempt and task.attempt.end_message == adoption.INCOMPLETE else ():
            pass_state.set_desired(node, Want.STOP)
    pass_state.save()


def _hold_jobs_with_lost_input(now: datetime) -> None:
    """Holds jobs that would start from a missing or outdated output, and so could succeed with a wrong result."""
    lost = Output.objects.filter(error=adoption.LOST_OUTPUT, task__end_reason=EndReason.SUCCEEDED)
    readers = Q(job__in=lost.values("task__job")) | Q(job__submission__after__in=lost.values("task__job"))
    unstarted = Task.objects.filter(readers, attempt_count=0).exclude(state=TaskState.ENDED)
    _hold_jobs(unstarted, "the restore has lost the output of what ran before it", now)


def _hold_jobs_that_may_have_run(now: datetime) -> None:
    """Holds waiting jobs that may have run since the backup, on an autoscaled machine that is gone with its journal.

    This applies to an autoscaled pool in which a worker has not reported, or no worker from before the restore has.
    """
    joined = Worker.objects.filter(pool=OuterRef("id")).exclude(token_digest=None)
    reported = joined.filter(unreported=False, created_at__lt=Deployment.get().restored_at).exclude(
        state=Worker.State.GONE
    )
    autoscaled = Pool.objects.exclude(infra="").filter(min_workers__lt=F("max_workers"))
    uncertain_pools = autoscaled.filter(Exists(joined.filter(unreported=True)) | ~Exists(reported))
    waiting = Task.objects.filter(pool__in=uncertain_pools, state__in=[TaskState.QUEUED, TaskState.RESTING])
    _hold_jobs(waiting, "it may have run since the backup, on a machine that is gone", now)


def _hold_jobs(tasks: QuerySet[Task], why: str, now: datetime) -> None:
    tasks = tasks.filter(held=True, job__held=False, job__status__in=UNFINISHED)
    if job_ids := sorted(set(tasks.exclude(job__tasks__state=TaskState.ACTIVE).values_list("job", flat=True))):
        bulk.insert_copies(Event(at=now, message=f"Put on hold: {why}. Release it, or cancel it."), job_id=job_ids)
        for start in range(0, len(job_ids), BATCH_SIZE):  # SQLite limits the parameters of a statement.
            Job.objects.filter(id__in=job_ids[start : start + BATCH_SIZE]).update(held=True)
