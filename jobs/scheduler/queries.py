"""The plain SQL of a scheduler pass. The ORM would take far longer to build these queries than they take to run.

tests/jobs/test_query_counts.py checks how many queries a pass makes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models.expressions import RawSQL

from jobs.models import Allocation, Attempt, Job, Shape, Submission, Suspicion, Task
from jobs.models.queries import LANE, SHARE, SIZE, share_of
from jobs.planner.accounts import Payer
from jobs.planner.fairness import QueuedTask
from jobs.routing.queries import job_owner_status_sql
from jobs.states import UNFINISHED
from pools.capacity import Share
from pools.models import Listening, Pool, PoolVersion, Worker
from skyweb.base.db import sql
from skyweb.protocol import LIVE, Phase

FIRST_PAGE = 16  # How many of a shape's queued tasks the first query reads.

_LIVE_WORKER_STATES = [state.value for state in Worker.State if state != Worker.State.GONE]
# Every pass loads every live worker, so it defers these fields, which the scheduler does not use. Reading one of them
# would cost a query for each worker, and `PassState.save` would not write a change to it.
_UNUSED_WORKER_FIELDS = (
    *("job_user", "limits", "limits_advice", "sandbox", "sandbox_advice", "agent_version", "gpu_readings"),
    *("plan", "machine_name", "full_infra", "gone_at"),
)
_QUEUED = "jobs_task WHERE state = 'queued' AND held = FALSE"
# The queued tasks of one shape that may start. A job must not start once its cancel is committed, so this skips a
# cancelled job's task even if no pass has ended it yet.
_STARTABLE = f"{_QUEUED} AND shape_id = %s AND (SELECT cancel_requested_at FROM jobs_job WHERE id = job_id) IS NULL"
_OWNER_MAY_LAUNCH = f"{job_owner_status_sql('job_id')} IN ('admin', 'member')"


class RunningNode(NamedTuple):
    """One node of an attempt that has not ended, with what the planner needs to know of its task."""

    pool_id: int
    job_id: int
    stage: int
    shape_id: int
    ran_for: float  # The seconds that the task ran in its earlier attempts.
    payer: Payer
    priority: int
    created_at: float  # When the attempt was created, as a Unix time. `started_at` is a Unix time too.
    started_at: float | None
    worker_id: int
    desired: int
    share: Share


class Lane(NamedTuple):
    id: int
    length: int  # How many allocations it has, including the one that runs.
    head_since: datetime  # When its first allocation's attempt started, or else was created.
    worker_id: int
    alternative: int
    share: Share


# Pools and workers


def live_pools() -> list[Pool]:
    return sql.select(Pool, "removed_at IS NULL")


def live_workers() -> list[Worker]:
    return sql.select(Worker, "state IN %s ORDER BY id", _LIVE_WORKER_STATES, defer=_UNUSED_WORKER_FIELDS)


def pool_version(version_id: int) -> PoolVersion:
    return sql.by_id(PoolVersion, [version_id], defer=("yaml",))[version_id]


def listening() -> Listening | None:
    return sql.by_id(Listening, [1]).get(1)


def latest_setups(worker_ids: Collection[int]) -> dict[int | None, Allocation]:
    """Returns the latest run of a pool's setup on each worker, by worker id."""
    if not worker_ids:
        return {}
    setups = sql.select(Allocation, "worker_id IN %s AND purpose = 'pool_setup' ORDER BY id", worker_ids)
    return {setup.worker_id: setup for setup in setups}


def last_payers(worker_ids: Collection[int]) -> dict[int, Payer]:
    """Returns the payer of the latest node that has ended on each worker, by worker id."""
    statement = """SELECT node.worker_id, job.owner_id, job.workspace_id
        FROM jobs_allocation node JOIN jobs_job job ON job.id = node.job_id WHERE node.id IN
        (SELECT max(id) FROM jobs_allocation WHERE observed = %s AND worker_id IN %s AND purpose = 'node'
        GROUP BY worker_id)"""
    rows = sql.values(statement, Phase.ENDED.value, worker_ids)
    return {worker_id: (owner, workspace) for worker_id, owner, workspace in rows}


def record_warmth(uses: Collection[tuple[int, int]], now: datetime) -> None:
    """Takes (key, worker id) pairs."""
    statement = """INSERT INTO jobs_warmth ("key", worker_id, used_at) VALUES (%s, %s, %s)
        ON CONFLICT ("key", worker_id) DO UPDATE SET used_at = excluded.used_at"""
    sql.run(statement, [(*use, sql.adapt_datetime(now)) for use in uses], many=True)


def workers_with_warmth(key: int, since: datetime) -> set[int]:
    rows = sql.values('SELECT worker_id FROM jobs_warmth WHERE "key" = %s AND used_at > %s', key, since)
    return {worker_id for (worker_id,) in rows}


# Jobs


def due_jobs(now: datetime, limit: int) -> list[Job]:
    """Returns up to `limit` due jobs.

    It picks those that became due last, so that the backlog from cancelling a large array delays no other job.
    """
    # The subquery selects only ids, so that the database does not sort whole rows.
    latest = "SELECT id FROM jobs_job WHERE due_at <= %s ORDER BY due_at DESC, id LIMIT %s"
    return sql.select(Job, f"id IN ({latest}) ORDER BY due_at, id", now, limit)


def jobs_by_id(job_ids: Collection[int]) -> dict[int, Job]:
    return sql.by_id(Job, job_ids)


def submissions_by_id(submission_ids: Collection[int]) -> dict[int, Submission]:
    return sql.by_id(Submission, submission_ids, defer=Submission.DISPLAY_ONLY_FIELDS)


def tasks_of(job_ids: Collection[int]) -> list[Task]:
    return sql.select(Task, "job_id IN %s ORDER BY job_id, stage", job_ids)


def latest_attempts(task_ids: Collection[int]) -> list[Attempt]:
    is_latest = "number = (SELECT attempt_count FROM jobs_task WHERE id = task_id)"
    return sql.select(Attempt, f"task_id IN %s AND {is_latest}", task_ids)


def nodes_of(attempt_ids: Collection[int]) -> list[Allocation]:
    return sql.select(Allocation, "attempt_id IN %s ORDER BY rank", attempt_ids)


def dependents_of(job_ids: Collection[int]) -> set[int]:
    """Returns the ids of the submissions that depend on any of the jobs."""
    rows = sql.values("SELECT DISTINCT submission_id FROM jobs_submission_after WHERE job_id IN %s", job_ids)
    return {submission_id for (submission_id,) in rows}


# The queue


def shapes_by_id(shape_ids: Collection[int]) -> dict[int, Shape]:
    return sql.by_id(Shape, shape_ids)


def waiting_shapes() -> list[Shape]:
    """Returns the shapes that have a queued task or a wait reason.

    A shape that has no queued task left is still returned until a pass clears its wait reason. Otherwise the next task
    of that shape would show the stale reason.
    """
    # The recursive query jumps from one shape id to the next in the `queue` index, so its cost does not grow with the
    # number of queued tasks.
    condition = f"""id IN (WITH RECURSIVE hops (shape) AS (
        SELECT min(shape_id) FROM {_QUEUED}
        UNION ALL SELECT (SELECT min(shape_id) FROM {_QUEUED} AND shape_id > shape) FROM hops WHERE shape IS NOT NULL
    ) SELECT shape FROM hops UNION ALL SELECT id FROM jobs_shape WHERE wait_reason > '')"""
    return sql.select(Shape, condition)


def queued_tasks(shape_id: int) -> Iterator[QueuedTask]:
    """Yields a shape's queued tasks by priority and then age. It reads pages lazily, so a long queue is no slower."""
    statement = f"""SELECT job_id, stage, priority, aversions, setup_key, workdir_key FROM {_STARTABLE}
        ORDER BY priority DESC, job_id, stage LIMIT %s OFFSET %s"""
    start, end = 0, FIRST_PAGE
    while True:
        page = sql.values(statement, shape_id, end - start, start)
        for job_id, stage, priority, aversions, *keys in page:
            by_worker = {int(worker_id): aversion for worker_id, aversion in sql.decode_json(aversions).items()}
            yield QueuedTask(job_id, stage, priority, by_worker, tuple(filter(None, keys)))
        if start + len(page) < end:
            return
        start, end = end, end * 4


def count_queued(shape_id: int, limit: int) -> int:
    return sql.values(f"SELECT count(*) FROM (SELECT 1 FROM {_STARTABLE} LIMIT %s) AS tasks", shape_id, limit)[0][0]


def recent_shape_counts(pool_id: int, limit: int) -> dict[int, int]:
    """Counts the tasks of the pool's latest `limit` jobs, by shape id."""
    statement = """SELECT shape_id, count(*) FROM jobs_task WHERE job_id IN
        (SELECT id FROM jobs_job WHERE pool_id = %s ORDER BY submission_id DESC, id DESC LIMIT %s)
        GROUP BY shape_id ORDER BY shape_id"""
    return dict(sql.values(statement, pool_id, limit))


# Running tasks


def running_nodes() -> list[RunningNode]:
    statement = f"""SELECT task.pool_id, task.job_id, task.stage, task.shape_id, task.ran_for, job.owner_id,
        job.workspace_id, job.priority, attempt.created_at, attempt.started_at, node.worker_id, node.desired, {SHARE}
        FROM jobs_allocation node JOIN jobs_attempt attempt ON attempt.id = node.attempt_id
        JOIN jobs_task task ON task.id = node.task_id JOIN jobs_job job ON job.id = node.job_id
        WHERE node.observed IN %s AND attempt.ended_at IS NULL ORDER BY node.id"""
    nodes = []
    for row in sql.values(statement, LIVE):
        pool, job, stage, shape, ran_for, owner, workspace, priority, created, started, worker, desired, *share = row
        task = pool, job, stage, shape, ran_for, (owner, workspace), priority
        times = _unix_time(created), started and _unix_time(started)
        nodes.append(RunningNode(*task, *times, worker, desired, share_of(*share)))
    return nodes


def running_node_groups() -> list[tuple[int, int, float, Share]]:
    """Groups the running nodes by shape, size and the hour in which they began.

    Returns (shape id, number of nodes, mean start as a Unix time, one node's share). A lane counts as one node.
    """
    since = sql.unix_time_of("attempt.created_at")
    statement = f"""SELECT task.shape_id, count(DISTINCT {LANE}), avg({since}), {SIZE}
        FROM jobs_allocation node JOIN jobs_attempt attempt ON attempt.id = node.attempt_id
        JOIN jobs_task task ON task.id = node.task_id
        WHERE node.observed IN %s AND attempt.ended_at IS NULL GROUP BY task.shape_id, {SIZE}, round({since} / 3600)"""
    return [(shape_id, nodes, at, share_of(*share)) for shape_id, nodes, at, *share in sql.values(statement, LIVE)]


def running_members(array: int, stage: int) -> Counter[int]:
    """Counts the array's unfinished nodes of that stage, by worker id."""
    statement = """SELECT node.worker_id, count(*) FROM jobs_allocation node JOIN jobs_job job ON job.id = node.job_id
        JOIN jobs_task task ON task.id = node.task_id WHERE node.observed IN %s AND node.purpose = 'node'
        AND coalesce(job.member_of_id, job.submission_id) = %s AND task.stage = %s GROUP BY node.worker_id"""
    return Counter(dict(sql.values(statement, LIVE, array, stage)))


def lanes_of(submission_id: int, worker_ids: Collection[int | None]) -> list[Lane]:
    """Returns an array's lanes on those workers. An allocation with no prefetched job behind it is a lane of one."""
    # The `+ 0` keeps the database from using the index on `submission_id`, which would visit every job of the array.
    statement = f"""SELECT {LANE}, attempt.created_at, attempt.started_at, node.worker_id, node.alternative, {SHARE}
        FROM jobs_allocation node JOIN jobs_attempt attempt ON attempt.id = node.attempt_id
        JOIN jobs_job job ON job.id = node.job_id
        WHERE node.observed IN %s AND node.worker_id IN %s AND job.submission_id + 0 = %s ORDER BY node.id"""
    rows_by_lane = defaultdict(list)
    for lane_id, *columns in sql.values(statement, LIVE, worker_ids, submission_id):
        rows_by_lane[lane_id].append(columns)
    lanes = []
    for lane_id, rows in rows_by_lane.items():
        created_at, started_at, worker_id, alternative, *share = rows[0]
        head_since = (started_at or created_at).replace(tzinfo=UTC)
        lanes.append(Lane(lane_id, len(rows), head_since, worker_id, alternative, share_of(*share)))
    return lanes


# Suspected workers


def suspicions_of(arrays: Collection[int]) -> list[Suspicion]:
    return sql.select(Suspicion, "array_id IN %s ORDER BY id", arrays)


def delete_suspicions(row_ids: Collection[int]) -> None:
    sql.values("DELETE FROM jobs_suspicion WHERE id IN %s", row_ids)


# Callbacks


def has_live_callbacks() -> bool:
    return bool(sql.values("SELECT 1 FROM jobs_allocation WHERE observed IN %s AND purpose = 'callback' LIMIT 1", LIVE))


def allocation_owner_status() -> RawSQL:
    """Returns an annotation for a query of allocations: the OwnerStatus of the job's owner."""
    return RawSQL(job_owner_status_sql("jobs_allocation.job_id"), [])


def pools_with_pending_callbacks() -> set[int]:
    """Returns the ids of the pools in which a callback that may run is waiting for a worker."""
    statement = f"""SELECT DISTINCT (SELECT pool_id FROM jobs_task WHERE id = task_id) FROM jobs_allocation
        WHERE observed IN %s AND purpose = 'callback' AND worker_id IS NULL AND {_OWNER_MAY_LAUNCH}"""
    return {pool_id for (pool_id,) in sql.values(statement, LIVE)}


# Job pools


def resting_tasks(pool_ids: Collection[int]) -> list[tuple[int, int]]:
    """Returns (job id, shape id) for each task of those pools that is between attempts."""
    statement = "SELECT job_id, shape_id FROM jobs_task WHERE state = 'resting' AND pool_id IN %s"
    return sql.values(statement, pool_ids) if pool_ids else []


def started_task_counts(pool_ids: Collection[int]) -> list[tuple[int, int, int]]:
    """Returns (pool id, stage, count) for the tasks that are active, or are between attempts and may start again."""
    statement = f"""SELECT pool_id, stage, count(*) FROM jobs_task WHERE state IN ('active', 'resting')
        AND pool_id IN %s AND (state = 'active' OR {_OWNER_MAY_LAUNCH}) GROUP BY pool_id, stage"""
    return sql.values(statement, pool_ids)


def finished_job_pools(pool_ids: Collection[int]) -> list[int]:
    """Returns the ids of those job pools whose job, or every job of whose array, has ended."""
    statement = """SELECT pool.id FROM pools_pool pool JOIN jobs_job job ON job.id = pool.job_id WHERE pool.id IN %s
        AND NOT EXISTS (SELECT 1 FROM jobs_job WHERE submission_id = job.submission_id AND status IN %s)"""
    rows = sql.values(statement, pool_ids, [status.value for status in UNFINISHED]) if pool_ids else []
    return [pool_id for (pool_id,) in rows]


def _unix_time(column: datetime) -> float:
    """Converts a UTC datetime from a raw query, which is naive on SQLite, to a Unix time."""
    return column.replace(tzinfo=UTC).timestamp()
