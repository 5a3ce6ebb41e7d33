"""Takes a job through its tasks, as a pipeline or a group, and derives the job's status from theirs."""

import logging
from datetime import datetime, timedelta

from django.conf import settings

from jobs.listing import error_keys
from jobs.outputs import awaiting, unsaved
from jobs.planner.placement import Placement
from jobs.scheduler import attempts, idle_gpus
from jobs.scheduler.state import LiveJob, LiveTask, PassState
from jobs.states import FAILURES, FINAL_STATUS, EndReason, Status, TaskState

logger = logging.getLogger(__name__)


def advance(job: LiveJob, pass_state: PassState) -> None:
    """Advances the job and its tasks as far as the loaded rows allow. It is safe to call at any time, and again."""
    job.row.due_at, job.row.wait_reason = None, ""
    if job.row.ended_at:
        return
    try:
        idle_gpus.check(job, pass_state)
        _advance_tasks(job, pass_state)
    except (AssertionError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
        # A bug that one job triggers must not stop the scheduler for every other job.
        logger.exception("Could not advance job %s", job.row.id)
        for task in job.tasks:
            attempts.end_now(
                job, task, pass_state, EndReason.INTERNAL_ERROR, "An internal error occurred; see the scheduler's log."
            )
    _update_job(job, pass_state)


def start(starts: list[tuple[LiveJob, LiveTask, list[Placement]]], pass_state: PassState) -> None:
    """Starts an attempt of each task on its placements."""
    # Skip a task whose last attempt ended as WORKER_LOST but can be reopened. `advance` will reopen that attempt, but
    # when more jobs are due than a pass loads, the planner may place the task first.
    starts = [(job, task, placements) for job, task, placements in starts if not attempts.can_resume(task, pass_state)]
    attempts.start(starts, pass_state)
    for job in {job.row.id: job for job, _, _ in starts}.values():
        _update_job(job, pass_state)


def _update_job(job: LiveJob, pass_state: PassState) -> None:
    """Derives the job's status, times and result from its tasks."""
    row, tasks = job.row, [task.row for task in job.tasks]
    unfinished = [task.row for task in job.tasks if not task.ended]
    unsuccessful = [task.row for task in job.tasks if task.spec.primary and task.row.status != Status.SUCCEEDED]
    # `decider` is the task that gives the job its result: a failed task, in preference to those cancelled because of
    # it. `current` is the task that gives an unfinished job its status: a recovering task, in preference to a running
    # one.
    decider = min(unsuccessful, key=lambda task: (task.status not in FAILURES, task.stage), default=None)
    current = min(unfinished, key=lambda task: (task.status != Status.RECOVERING, task.stage), default=None)

    timed = [max(tasks, key=lambda task: task.duration(pass_state.now))] if job.is_group else tasks
    row.ran_for = sum(task.ran_for for task in timed)
    row.running_since = next((task.running_since for task in timed if task.running_since), None)
    row.started_at = min((task.started_at for task in tasks if task.started_at), default=None)
    row.recovery_count = sum(task.recovery_count for task in tasks)
    row.queued_as_id = current.shape_id if current and current.state == TaskState.QUEUED else None
    if current:
        row.pool_id = current.pool_id
        if row.cancel_requested_at:
            row.status = Status.CANCELLING
        else:  # A group stops its non-primary tasks as a normal part of its run, so the job does not show CANCELLING.
            row.status = Status.RUNNING if current.stopping else current.status
        return
    row.ended_at, row.due_at, row.wait_reason = pass_state.now, None, ""
    # A cancel decides the job's result even if some of its tasks had already failed or succeeded, because the user has
    # been told that the job is cancelled.
    if row.cancel_requested_at:
        row.status, row.failure_reason = FINAL_STATUS[row.cancel_reason], row.cancel_message
    elif decider:
        row.status, row.exit_code, row.failure_reason = decider.status, decider.exit_code, decider.failure_reason
        row.error_line, row.failed_on_id = decider.error_line, decider.failed_on_id
        if len(tasks) > 1 and decider.status in FAILURES:
            row.failure_reason = f"Task {decider.name}: {decider.failure_reason}"
    else:
        row.status, row.exit_code = Status.SUCCEEDED, 0
    if row.status in FAILURES:
        row.error_key = error_keys.key_of(row, pass_state.worker(row.failed_on_id).name if row.failed_on_id else "")
    if len(tasks) > 1:
        pass_state.add_event(job, None, row.failure_reason or "The job succeeded.")
    if row.failure_reason and any(node.worker_id in pass_state.kept_until for task in job.tasks for node in task.nodes):
        unsaved.quote_in_message(row)


def _advance_tasks(job: LiveJob, pass_state: PassState) -> None:
    if job.row.cancel_requested_at:
        for task in job.tasks:
            attempts.stop(job, task, pass_state, EndReason(job.row.cancel_reason), job.row.cancel_message)
        return
    if job.row.origin_id and job.row.id in pass_state.awaiting_saves:
        job.row.wait_reason = awaiting.reason(job.row.id)
        if job.row.wait_reason:
            return
        pass_state.awaiting_saves.remove(job.row.id)
        pass_state.add_event(job, None, awaiting.finish(job.row.id))
    if job.row.retry_of_id and _waits_for_earlier_try(job, pass_state):
        return
    for task in job.tasks:
        if not task.row.stopping:
            attempts.advance(job, task, pass_state)
    if job.row.admitted:
        advance_stages = _advance_group if job.is_group else _advance_pipeline
        advance_stages(job, pass_state)


def _waits_for_earlier_try(job: LiveJob, pass_state: PassState) -> bool:
    """Keeps an exclusive retry out of the queue while an attempt of an earlier try may be running on a lost worker."""
    open_tasks = [task for task in job.tasks if not task.ended]
    if any(task.row.state != TaskState.BLOCKED for task in open_tasks):
        return False
    if not any(task.spec.recovery.exclusive for task in open_tasks):
        return False
    if not (earlier := pass_state.unconfirmed_tries.get(job.row.id)):
        return False
    job.row.wait_reason = (
        f"The task is exclusive, and job {earlier[0]} may still be running on lost worker {earlier[1]};"
        " waiting for that worker to return or be removed."
    )
    # The end of that attempt makes only its own job due.
    attempts.set_timer(job, pass_state.now + timedelta(seconds=settings.HEARTBEAT))
    return True


def _advance_pipeline(job: LiveJob, pass_state: PassState) -> None:
    """Queues the next stage once the earlier ones have succeeded. A job with one task is a pipeline of one stage."""
    failed: LiveTask | None = None
    for task in job.tasks:
        if failed:
            attempts.stop(
                job, task, pass_state, EndReason.CANCELLED, f"Not run, because task {failed.row.name} failed."
            )
        elif task.row.state == TaskState.BLOCKED and not (task.spec.run or task.spec.setup):
            attempts.end_task(
                job, task, pass_state, EndReason.SUCCEEDED, "Succeeded: it has nothing to run.", exit_code=0
            )
        elif task.row.state == TaskState.BLOCKED:
            task.move(TaskState.QUEUED)
            pass_state.add_event(job, task, f"Queued in pool {pass_state.pools[task.row.pool_id]}.")
        if not task.ended:
            return
        if not failed and task.row.end_reason != EndReason.SUCCEEDED:
            failed = task


def _advance_group(job: LiveJob, pass_state: PassState) -> None:
    """Queues the group, and stops the remaining tasks once the primary tasks have ended."""
    first = job.tasks[0]
    if first.row.state == TaskState.BLOCKED:
        first.move(TaskState.QUEUED)  # Until the group starts, this task's shape covers all members.
        pass_state.add_event(job, first, f"Queued in pool {pass_state.pools[first.row.pool_id]}.")
    primaries = [task.row for task in job.tasks if task.spec.primary]
    ends: list[datetime] = [task.ended_at for task in primaries if task.ended_at]
    if len(ends) < len(primaries):
        return
    succeeded = all(task.end_reason == EndReason.SUCCEEDED for task in primaries)
    for task in job.tasks:
        stop_at = max(ends) + timedelta(seconds=task.spec.termination_delay if succeeded else 0)
        if stop_at <= pass_state.now or task.row.stopping:
            attempts.stop(job, task, pass_state, EndReason.CANCELLED, "Stopped, because the primary tasks have ended.")
        elif not task.ended:
            attempts.set_timer(job, stop_at)
