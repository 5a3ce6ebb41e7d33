"""The scheduler: load what is due, decide, commit, and sleep until woken.

It keeps nothing but metrics in memory between passes, so it can be killed at any instant.
"""

import gc
import logging
import time
from datetime import datetime

from django.db import Error
from django.utils import timezone

from jobs.models import Job
from jobs.notifications import outbox
from jobs.scheduler import callbacks, dependencies, lifecycle, pools, queue, workers
from jobs.scheduler.running import RunningTasks
from jobs.scheduler.state import BATCH_SIZE, LiveJob, PassState
from jobs.storage import actions as storage_actions
from skyweb.base import watchdog
from skyweb.base.database import reconnecting, writing
from skyweb.base.db import wakeups
from skyweb.base.scheduler_status import Pulse

logger = logging.getLogger(__name__)
PAUSE_WHEN_BUSY = 0.002
QUICK_PASS = 0.05
BETWEEN_PASSES = 12  # Times the watchdog's patience: more than a wait for the lock and one for the database together.
pulse = Pulse()


def run_forever() -> None:
    listener = wakeups.listen("scheduler")
    gc.set_threshold(50_000)  # A large pass makes many objects and few cycles.
    while True:
        with watchdog.watching(BETWEEN_PASSES):
            if not _try_pass():
                listener.wait(wakeups.SWEEP)


def _try_pass() -> bool:
    """Returns whether the next should not wait for a wake-up."""
    began = time.monotonic()
    try:
        more = reconnecting(run_pass)
    except Error as error:
        logger.warning("The database refused a pass, which will be tried again: %s", str(error).strip())
        time.sleep(wakeups.SWEEP)
        return True
    pulse.note_pass(took := time.monotonic() - began)
    # Every other writer has waited for this pass, so the longer it took, the longer they get.
    if (pause := max((took - QUICK_PASS) / 4, more * PAUSE_WHEN_BUSY)) > 0:
        time.sleep(min(pause, wakeups.SWEEP))
    return more


def run_pass(now: datetime | None = None) -> bool:
    """One transaction. Returns whether work is left for another pass at once."""
    unstarted: list[Job] = []
    with writing(wake=None), watchdog.watching(watchdog.UNHURRIED):
        pass_state = PassState(now or timezone.now())
        workers.watch(pass_state)
        pools.end_jobs_of_removed(pass_state)
        # A second round lets the jobs that a gate has just admitted start in this pass.
        if _advance_due(pass_state, unstarted) and _advance_due(pass_state, unstarted):
            pass_state.run_again = True
        workers.release_idle(pass_state)
        pools.update(pass_state)  # Before placement, so that no job lands on a version that has just been replaced.
        running_tasks = RunningTasks(pass_state)
        queue.start_what_fits(running_tasks, pass_state)
        pass_state.save()
        pools.autoscale(running_tasks, pass_state)
        callbacks.dispatch(pass_state)
        pass_state.save()
        pass_state.run_again |= storage_actions.advance_deletions()
        if pass_state.changed:
            wakeups.send("web")
    for job in set(unstarted):
        if job.started_at:
            pulse.note_wait(job.workspace_id, (job.started_at - job.submitted_at).total_seconds())
    return pass_state.run_again


def _advance_due(pass_state: PassState, unstarted: list[Job]) -> bool:
    """Returns whether more jobs are due."""
    due = pass_state.load_due()
    unstarted += [job.row for job in due if not job.row.started_at]
    for job in due:
        lifecycle.advance(job, pass_state)
    pass_state.save()
    outbox.announce([_change_of(job) for job in due if job.submission.spec.notify], pass_state.now)
    return dependencies.review(due, pass_state) or len(due) == BATCH_SIZE


def _change_of(job: LiveJob) -> outbox.JobChange:
    interrupted = [task.attempt for task in job.tasks if task.attempt and task.attempt.ended_at and not task.ended]
    return outbox.JobChange(job.row, job.submission, interrupted)
