"""A job's tasks in their order: stages, groups and cancels, and the job's status that follows from them."""

import logging
from datetime import datetime, timedelta

from jobs.planner.placement import Placement
from jobs.scheduler import attempts, idle_gpus
from jobs.scheduler.state import LiveJob, LiveTask, PassState
from jobs.states import FAILURES, FINAL_STATUS, EndReason, Status, TaskState

logger = logging.getLogger(__name__)


def advance(job: LiveJob, pass_state: PassState) -> None:
    """Makes every move that the job's rows call for. Calling it again does no harm."""
    job.row.due_at, job.row.wait_reason = None, ""
    if job.row.ended_at:
        return
    try:
        idle_gpus.review(job, pass_state)
        _move_tasks(job, pass_state)
    except (AssertionError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
        # One job that trips a fault of ours must not stop the queue for all.
        logger.exception("Could not advance job %s", job.row.id)
        for task in job.tasks:
            attempts.end_now(
                job, task, pass_state, EndReason.INTERNAL_ERROR, "An internal error; see the scheduler's log."
            )
    _roll_up(job, pass_state)


def start(starts: list[tuple[LiveJob, LiveTask, list[Placement]]], pass_state: PassState) -> None:
    # A lost worker's report makes its jobs due, but with many due, their turn in the queue may come first.
    starts = [(job, task, placements) for job, task, placements in starts if not attempts.can_resume(task, pass_state)]
    attempts.start(starts, pass_state)
    for job in {job.row.id: job for job, _, _ in starts}.values():
        _roll_up(job, pass_state)


def _roll_up(job: LiveJob, pass_state: PassState) -> None:
    row, tasks = job.row, [task.row for task in job.tasks]
    unfinished = [task.row for task in job.tasks if not task.ended]
    undone = [task.row for task in job.tasks if task.spec.primary and task.row.status != Status.SUCCEEDED]
    # A failure says more than the cancels that it caused, and a task that is recovering more than one that runs.
    decider = min(undone, key=lambda task: (task.status not in FAILURES, task.stage), default=None)
    current = min(unfinished, key=lambda task: (task.status != Status.RECOVERING, task.stage), default=None)

    clocks = [max(tasks, key=lambda task: task.duration(pass_state.now))] if job.is_group else tasks
    row.ran_for = sum(task.ran_for for task in clocks)
    row.running_since = next((task.running_since for task in clocks if task.running_since), None)
    row.started_at = min((task.started_at for task in tasks if task.started_at), default=None)
    row.recovery_count = sum(task.recovery_count for task in tasks)
    row.queued_as_id = current.shape_id if current and current.state == TaskState.QUEUED else None
    if current:
        row.pool_id = current.pool_id
        if row.cancel_requested_at:
            row.status = Status.CANCELLING
        else:  # Stopping a group's helpers is part of running it.
            row.status = Status.RUNNING if current.stopping else current.status
        return
    row.ended_at, row.due_at, row.wait_reason = pass_state.now, None, ""
    if row.cancel_requested_at:  # It was acknowledged, so it outranks whatever a group's members had come to.
        row.status, row.failure_reason = FINAL_STATUS[row.cancel_reason], row.cancel_message
    elif decider:
        row.status, row.exit_code, row.failure_reason = decider.status, decider.exit_code, decider.failure_reason
        if len(tasks) > 1 and decider.status in FAILURES:
            row.failure_reason = f"Task {decider.name}: {decider.failure_reason}"
    else:
        row.status, row.exit_code = Status.SUCCEEDED, 0
    if len(tasks) > 1:
        pass_state.add_event(job, None, row.failure_reason or "The job succeeded.")


def _move_tasks(job: LiveJob, pass_state: PassState) -> None:
    if job.row.cancel_requested_at:
        for task in job.tasks:
            attempts.stop(job, task, pass_state, EndReason(job.row.cancel_reason), job.row.cancel_message)
        return
    for task in job.tasks:
        if not task.row.stopping:
            attempts.advance(job, task, pass_state)
    if job.row.admitted:
        run = _run_together if job.is_group else _run_in_order
        run(job, pass_state)


def _run_in_order(job: LiveJob, pass_state: PassState) -> None:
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


def _run_together(job: LiveJob, pass_state: PassState) -> None:
    first = job.tasks[0]
    if first.row.state == TaskState.BLOCKED:
        first.move(TaskState.QUEUED)  # Its shape is the whole group's, until the group has started.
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
