"""Sends the next members of an array of very short jobs to their workers ahead of time.

A lane is one share of a worker, with allocations that use it one after another. The agent starts each as the one
before it ends, so the share is not idle while the server hears of that and answers. One whose turn does not come
within seconds is handed back, and rejoins the queue as if it had never left.
"""

import math
from collections.abc import Iterator
from itertools import islice, takewhile

from jobs.models import Submission
from jobs.planner.fairness import QueuedTask
from jobs.planner.placement import Placement
from jobs.scheduler import lifecycle, queries
from jobs.scheduler.state import BATCH_SIZE, LiveJob, LiveTask, PassState
from jobs.states import EndReason
from pools.models import Pool

MIN_ARRAY_SIZE = 100  # A smaller one would save too little to be worth the loss of order.
SHORT_JOB_SECONDS = 1.5  # Seconds. The agent holds an allocation for no less than this and PREFETCH_SECONDS together.
PREFETCH_SECONDS, MAX_LANE_LENGTH = 0.5, 16  # Seconds of work to wait in each lane, and allocations.


def prefetch_jobs(pool: Pool, queue: Iterator[QueuedTask], pass_state: PassState) -> None:
    """Call it only when this queue is all that waits in the pool, so that it gives nobody's turn away."""
    ended = [
        (job, task) for job, task in pass_state.active_tasks if task.row.pool_id == pool.id and _was_short(job, task)
    ]
    if not ended or pool.preemption:
        return
    pass_state.save()  # What has just started leaves the queue, and may head a lane.
    array = ended[0][0].submission
    ended = [(job, task) for job, task in ended if job.submission is array]
    usual = sum(task.row.ran_for for _, task in ended) / len(ended)
    worker_ids = {task.nodes[0].worker_id for _, task in ended}
    places = _free_places(
        array, worker_ids, math.ceil(PREFETCH_SECONDS / max(usual, PREFETCH_SECONDS / MAX_LANE_LENGTH)), pass_state
    )
    job_ids = [waiting.job_id for waiting in islice(queue, min(len(places), BATCH_SIZE))]
    pass_state.load(job_ids)
    next_up = (pass_state.jobs[job_id] for job_id in job_ids)
    jobs = takewhile(lambda job: job.submission is array and not job.tasks[0].attempt, next_up)
    lifecycle.start(
        [(job, job.tasks[0], [placement]) for job, placement in zip(jobs, places, strict=False)], pass_state
    )


def _was_short(job: LiveJob, task: LiveTask) -> bool:
    """And is of an array whose members need nothing of the server between one and the next."""
    spec = job.submission.spec
    is_plain = len(spec.tasks) == task.spec.num_nodes == 1 and not task.spec.event_callback
    is_large = job.submission.num_jobs >= MIN_ARRAY_SIZE and not spec.array.max_failures
    is_hardy = task.spec.recovery.max_lost_workers > 1  # Those that wait on a lost worker may have run.
    is_short = task.row.end_reason == EndReason.SUCCEEDED and task.row.ran_for < SHORT_JOB_SECONDS
    return is_plain and is_large and is_hardy and is_short


def _free_places(array: Submission, worker_ids: set[int | None], depth: int, pass_state: PassState) -> list[Placement]:
    """In the order in which their turns are likely to come."""
    usable = [key for key in worker_ids if pass_state.takes_jobs(pass_state.worker(key))]
    places = []
    for lane in queries.lanes_of(array.id, usable):
        if (pass_state.now - lane.head_since).total_seconds() < SHORT_JOB_SECONDS:  # Its head may prove long.
            placement = Placement(pass_state.rooms[lane.worker_id], lane.share, lane.alternative, lane.id)
            places += [(turn, placement) for turn in range(lane.length, depth + 1)]
    return [placement for _, placement in sorted(places, key=lambda place: place[0])]
