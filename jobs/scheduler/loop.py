"""The scheduler's main loop: run a pass, then sleep until a wake-up or a timeout.

Nothing but metrics stays in memory between passes, so the process can be killed at any moment.
"""

import gc
import logging
import time
from datetime import datetime

from django.db import Error
from django.utils import timezone

from jobs.models import Job, Storage
from jobs.notifications import outbox
from jobs.routing import lost_volumes
from jobs.scheduler import callbacks, dependencies, drains, lifecycle, pools, queue, workers
from jobs.scheduler.running import RunningTasks
from jobs.scheduler.state import BATCH_SIZE, LiveJob, PassState
from jobs.scheduler.suspects import evidence
from jobs.states import EndReason
from jobs.storage import actions as storage_actions
from jobs.storage.queries import due_items
from pools.models import Volume
from skyweb.base import watchdog
from skyweb.base.database import reconnecting, writing
from skyweb.base.db import wakeups
from skyweb.base.scheduler_status import SchedulerStatus

logger = logging.getLogger(__name__)
MIN_BUSY_PAUSE = 0.002  # Seconds between passes while there is more work.
QUICK_PASS = 0.05  # Seconds. After a longer pass, the scheduler pauses for a quarter of the excess.
# One round of the main loop may take this many times the watchdog's timeout. That must exceed a wait for the write lock
# plus a wait for the database, or the watchdog would restart a scheduler that is only waiting.
LOOP_TIMEOUT_FACTOR = 12
scheduler_status = SchedulerStatus()


def run_forever() -> None:
    listener = wakeups.listen("scheduler")
    gc.set_threshold(50_000)  # Collect less often: a large pass creates many objects but few cycles.
    while True:
        with watchdog.watching(LOOP_TIMEOUT_FACTOR):
            if not _try_pass():
                listener.wait(wakeups.POLL_INTERVAL)


def _try_pass() -> bool:
    """Runs one pass, and returns whether the next should follow without waiting for a wake-up."""
    began = time.monotonic()
    try:
        run_again = reconnecting(run_pass)
    except Error as error:
        logger.warning("The database refused a pass, which will be tried again: %s", str(error).strip())
        time.sleep(wakeups.POLL_INTERVAL)
        return True
    scheduler_status.record_pass(took := time.monotonic() - began)
    # The pass held the database's write lock, so pause to let other processes write. The longer the pass took, the
    # longer the pause.
    if (pause := max((took - QUICK_PASS) / 4, run_again * MIN_BUSY_PAUSE)) > 0:
        time.sleep(min(pause, wakeups.POLL_INTERVAL))
    return run_again


def run_pass(now: datetime | None = None) -> bool:
    """Runs one pass in one transaction, and returns whether work is left for another."""
    unstarted: list[Job] = []
    with writing(wake=None), watchdog.watching(watchdog.LENIENT_FACTOR):
        pass_state = PassState(now or timezone.now())
        drains.begin(pass_state)
        workers.watch(pass_state)
        pools.cancel_jobs_in_removed_pools(pass_state)
        # Advance due jobs a second time if more became due, so that a job that was just admitted, such as one whose
        # dependency ended, can start in this pass.
        if _advance_due(pass_state, unstarted) and _advance_due(pass_state, unstarted):
            pass_state.run_again = True
        evidence.review(pass_state)
        workers.release_idle(pass_state)
        # Before planning, so that no job starts on a pool version that has just been replaced.
        pools.update(pass_state)
        if pass_state.has_one_user_workers:
            # Before planning too, so that a job's last callback runs before its worker goes to another user.
            callbacks.dispatch(pass_state)
            pass_state.save()
        running_tasks = RunningTasks(pass_state)
        queue.start_what_fits(running_tasks, pass_state)
        pass_state.save()
        pools.autoscale(running_tasks, pass_state)
        callbacks.dispatch(pass_state)
        pass_state.save()
        drains.mark_emptied(pass_state)
        pass_state.run_again |= _advance_storage()
        if pass_state.changed:
            wakeups.send("web")
    for job in set(unstarted):
        if job.started_at:
            scheduler_status.record_wait(job.workspace_id, (job.started_at - job.submitted_at).total_seconds())
    return pass_state.run_again


def _advance_due(pass_state: PassState, unstarted: list[Job]) -> bool:
    """Advances one batch of due jobs, and returns whether more are due. Adds those not yet started to `unstarted`."""
    due = pass_state.load_due()
    unstarted += [job.row for job in due if not job.row.started_at]
    for job in due:
        lifecycle.advance(job, pass_state)
    pass_state.save()
    outbox.announce([_change_of(job) for job in due if job.submission.spec.notify], pass_state.now)
    return dependencies.admit_jobs(due, pass_state) or len(due) == BATCH_SIZE


def _advance_storage() -> bool:
    """Advances deletions of volumes and named storage, and brings back lost volumes. Returns whether any was due."""
    due = due_items()
    for kind, key in due:
        if kind == "found":
            lost_volumes.bring_back(key)
        elif kind == "moved":
            lost_volumes.redirect_jobs(key)
        else:
            storage_actions.advance_deletion((Volume if kind == "volume" else Storage).objects.get(id=key))
    return bool(due)


def _change_of(job: LiveJob) -> outbox.JobChange:
    ended = [task.attempt for task in job.tasks if task.attempt and task.attempt.ended_at and not task.ended]
    interrupted = [attempt for attempt in ended if attempt.end_reason != EndReason.OUTDATED]
    return outbox.JobChange(job.row, job.submission, interrupted)
