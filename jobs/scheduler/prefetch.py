"""Sends the next jobs of an array of very short jobs to their workers early.

A lane is one share of a worker, with allocations that use it one after another. The agent starts each allocation as
soon as the one before it ends, so the share is not idle during a round trip to the server. If an allocation cannot
start within seconds, the agent hands it back, and its task returns to its old place in the queue.
"""

import math
from itertools import islice, takewhile

from jobs.models import Shape, Submission
from jobs.planner.placement import Placement
from jobs.scheduler import lifecycle, queries
from jobs.scheduler.state import BATCH_SIZE, LiveJob, LiveTask, PassState
from jobs.states import EndReason
from pools.models import Pool

MIN_ARRAY_SIZE = 100  # A smaller array would gain too little to be worth starting its jobs out of order.
# Only jobs that run for less than SHORT_JOB_SECONDS are prefetched. SHORT_JOB_SECONDS + PREFETCH_SECONDS must not
# exceed the agent's HAND_BACK_INTERVAL. Otherwise the agent would return prefetched jobs before their turn came.
SHORT_JOB_SECONDS = 1.5
PREFETCH_SECONDS = 0.5  # How many seconds of work should wait in each lane.
MAX_LANE_LENGTH = 16  # The most allocations that wait in one lane.


def prefetch_jobs(pool: Pool, shape: Shape, pass_state: PassState) -> None:
    """Adds queued jobs to the lanes of an array whose short jobs have just ended.

    This bypasses fair share, so call it only when a single shape is waiting in the pool.
    """
    ended = [
        (job, task)
        for job, task in pass_state.active_tasks
        if task.row.pool_id == pool.id and _suits_prefetch(job, task)
    ]
    if not ended or pool.preemption:
        return
    pass_state.save()  # Save first, so that the queries below see the tasks that this pass has started.
    array = ended[0][0].submission
    ended = [(job, task) for job, task in ended if job.submission is array]
    mean_seconds = sum(task.row.ran_for for _, task in ended) / len(ended)
    worker_ids = {task.nodes[0].worker_id for _, task in ended} - shape.request.excluded
    worker_ids -= pass_state.suspicions.of((ended[0][0].row.array_number, 0)).keys()
    depth = math.ceil(PREFETCH_SECONDS / max(mean_seconds, PREFETCH_SECONDS / MAX_LANE_LENGTH))
    slots = _free_slots(array, worker_ids, depth, pass_state)
    job_ids = [task.job_id for task in islice(queries.queued_tasks(shape.id), min(len(slots), BATCH_SIZE))]
    pass_state.load(job_ids)
    next_up = (pass_state.jobs[job_id] for job_id in job_ids)
    jobs = takewhile(lambda job: job.submission is array and not job.tasks[0].attempt, next_up)
    lifecycle.start([(job, job.tasks[0], [placement]) for job, placement in zip(jobs, slots, strict=False)], pass_state)


def _suits_prefetch(job: LiveJob, task: LiveTask) -> bool:
    """Whether the task succeeded quickly, in a large array whose jobs need nothing from the server between them."""
    spec = job.submission.spec
    is_plain = len(spec.tasks) == task.spec.num_nodes == 1 and not task.spec.event_callback
    is_large = job.submission.num_jobs >= MIN_ARRAY_SIZE and not spec.array.max_failures
    # When a worker is lost, its prefetched jobs count as lost too, since they may have run. So prefetch only jobs whose
    # budget lets them recover from that.
    may_rerun = task.spec.recovery.max_lost_workers > 1
    is_short = task.row.end_reason == EndReason.SUCCEEDED and task.row.ran_for < SHORT_JOB_SECONDS
    return is_plain and is_large and may_rerun and is_short


def _free_slots(array: Submission, worker_ids: set[int | None], depth: int, pass_state: PassState) -> list[Placement]:
    """Returns a placement for each free position in the array's lanes, in the order in which they should start."""
    usable = [worker_id for worker_id in worker_ids if pass_state.takes_jobs(pass_state.worker(worker_id))]
    # A callback, or a job in another pool, may be waiting for a worker that takes one user at a time.
    usable = [worker_id for worker_id in usable if not pass_state.rooms[worker_id or 0].others(array.owner_id)]
    slots = []
    for lane in queries.lanes_of(array.id, usable):
        # Skip a lane whose current job has run for SHORT_JOB_SECONDS or more, as new jobs could wait long behind it.
        if (pass_state.now - lane.head_since).total_seconds() < SHORT_JOB_SECONDS:
            placement = Placement(pass_state.rooms[lane.worker_id], lane.share, lane.alternative, lane.id)
            slots += [(position, placement) for position in range(lane.length, depth + 1)]
    return [placement for _, placement in sorted(slots, key=lambda slot: slot[0])]
