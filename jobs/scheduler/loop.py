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
from jobs.scheduler.running import Holdings
from jobs.scheduler.state import BATCH_SIZE, Batch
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
        batch = Batch(now or timezone.now())
        workers.watch(batch)
        pools.end_jobs_of_removed(batch)
        # A second round lets the jobs that a gate has just admitted start in this pass.
        if _advance_due(batch, unstarted) and _advance_due(batch, unstarted):
            batch.again = True
        workers.release_idle(batch)
        pools.update(batch)  # Before placement, so that no job lands on a version that has just been replaced.
        holdings = Holdings(batch)
        queue.start_what_fits(holdings, batch)
        batch.save()
        pools.autoscale(holdings, batch)
        callbacks.dispatch(batch)
        batch.save()
        batch.again |= storage_actions.tidy()
        if batch.changed:
            wakeups.send("web")
    for job in set(unstarted):
        if job.started_at:
            pulse.note_wait(job.workspace_id, (job.started_at - job.submitted_at).total_seconds())
    return batch.again


def _advance_due(batch: Batch, unstarted: list[Job]) -> bool:
    """Returns whether more jobs are due."""
    due = batch.load_due()
    unstarted += [job.row for job in due if not job.row.started_at]
    for job in due:
        lifecycle.advance(job, batch)
    batch.save()
    outbox.announce(due, batch.now)
    return dependencies.review(due, batch) or len(due) == BATCH_SIZE
