"""Flags or stops a job whose GPUs have been idle for too long. jobs/monitoring/idle_gpus.py records the idle times."""

from datetime import datetime, timedelta

from django.conf import settings

from jobs.models import Allocation
from jobs.monitoring.idle_gpus import MAX_SAMPLE_GAP
from jobs.scheduler.attempts import set_timer
from jobs.scheduler.state import LiveJob, PassState
from jobs.states import EndReason, TaskState
from skyweb.durations import format_duration

RECHECK = timedelta(seconds=5)


def check(job: LiveJob, pass_state: PassState) -> None:
    active = (task for task in job.tasks if task.row.state == TaskState.ACTIVE)
    nodes = [node for task in active for node in task.nodes if node.gpus and not node.ended]
    row, rule = job.row, job.submission.spec.idle_gpu
    was_idle, row.idle_since = row.idle_since, None
    if not nodes or row.cancel_requested_at or (action := rule.action or settings.IDLE_GPU_ACTION) == "ignore":
        return
    below, after = rule.below or settings.IDLE_GPU_BELOW, rule.after or settings.IDLE_GPU_AFTER
    for node in nodes:
        node.idle_below = below
    row.idle_since = _idle_since(job, nodes, timedelta(seconds=after), pass_state.now)
    # Stop even a job that an earlier pass only flagged, because IDLE_GPU_ACTION may have changed to "stop" since.
    if row.idle_since and (action == "stop" or not was_idle):
        usage = f"under {below:g}% use for {format_duration(after)}"
        pass_state.add_event(job, None, f"Its GPUs have been {usage}.")
        if action == "stop":
            row.cancel_requested_at, row.cancel_reason = pass_state.now, EndReason.IDLE_GPUS
            row.cancel_message = f"Stopped, because its GPUs had been {usage}."
    elif was_idle and not row.idle_since:
        pass_state.add_event(
            job, None, "No longer flagged as idle: its GPUs are in use, or their readings have stopped."
        )


def _idle_since(job: LiveJob, nodes: list[Allocation], after: timedelta, now: datetime) -> datetime | None:
    """Returns the time since which all the nodes' GPUs have been idle, or None if that is shorter than `after`.

    Only time that is covered by GPU readings counts. Also makes the job due when the answer may next change.
    """
    periods = [(node.idle_since, node.idle_until) for node in nodes if node.idle_since and node.idle_until]
    if len(periods) < len(nodes):
        return None
    since, until = max(since for since, _ in periods), min(until for _, until in periods)
    if until + MAX_SAMPLE_GAP < now:
        return None
    if until - since < after:
        set_timer(job, max(since + after, now + RECHECK))
        return None
    # Check the job again then, so that it is no longer flagged as idle if the GPU readings have stopped.
    set_timer(job, until + MAX_SAMPLE_GAP + RECHECK)
    return since
