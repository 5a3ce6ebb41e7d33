"""Plain SQL for the queries that run on each agent's report and after each commit."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from jobs.models import Allocation, Job, Shape, Submission, Task
from pools.models import Listening, Pool, PoolVersion, Worker
from skyweb.base.db import sql
from skyweb.protocol import LIVE
from users.models import User


class WorkerRevision(NamedTuple):
    """The columns of a worker and its pool that say whether its agent needs a new message."""

    epoch: int
    revision: int  # `Worker.revision` plus `Worker.ends_reported`. When it rises, the agent needs a new Desired.
    state: str
    unreported: bool
    emptied: bool
    health_check: str
    health_interval: float
    shared_paths: str  # The pool's, as JSON text.
    pool_version_id: int | None  # The pool's, which may not be the worker's own.


def worker_revisions(worker_ids: list[int]) -> dict[int, WorkerRevision]:
    statement = """SELECT worker.id, epoch, revision + ends_reported, state, unreported, emptied,
            coalesce(version.health_check, pool.health_check), coalesce(version.health_interval, pool.health_interval),
            shared_paths, pool.version_id
        FROM pools_worker AS worker JOIN pools_pool AS pool ON pool.id = worker.pool_id
        LEFT JOIN pools_poolversion AS version ON version.id = worker.version_id WHERE worker.id IN %s"""
    return {row[0]: WorkerRevision(*row[1:]) for row in sql.values(statement, worker_ids)}


def workers_by_id(ids: Collection[int]) -> dict[int, Worker]:
    return sql.by_id(Worker, ids, defer=("gpus", "created_at", "offered_abilities", "full_infra", "join_wait_since"))


def allocations_by_id(ids: Collection[int]) -> dict[int, Allocation]:
    return sql.by_id(Allocation, ids)


def live_allocations(worker_ids: set[int]) -> list[Allocation]:
    return sql.select(Allocation, "observed IN %s AND worker_id IN %s ORDER BY id", LIVE, worker_ids)


def cancel_reasons(job_ids: set[int | None]) -> dict[int | None, str]:
    return dict(sql.values("SELECT id, cancel_reason FROM jobs_job WHERE id IN %s", job_ids)) if job_ids else {}


def tasks_with_related_rows(ids: Collection[int | None]) -> dict[int | None, Task]:
    """Loads each task with its `pool`, its `job`, the job's `submission` and the submission's `owner`."""
    tasks = sql.by_id(Task, ids)
    jobs = sql.by_id(Job, [task.job_id for task in tasks.values()])
    pools = sql.by_id(Pool, [task.pool_id for task in tasks.values()])
    submissions = sql.by_id(Submission, [job.submission_id for job in jobs.values()])
    owners = sql.by_id(User, [submission.owner_id for submission in submissions.values()])
    for submission in submissions.values():
        submission.owner = owners[submission.owner_id]
    for task in tasks.values():
        task.job, task.pool = jobs[task.job_id], pools[task.pool_id]
        task.job.submission = submissions[task.job.submission_id]
    return tasks


def attach_shapes(tasks: Sequence[Task]) -> None:
    sql.attach(tasks, "shape")


def tasks_of_job(job_id: int) -> list[Task]:
    """Loads the job's tasks in stage order, each with its `pool`."""
    tasks = sql.select(Task, "job_id = %s ORDER BY stage", job_id)
    sql.attach(tasks, "pool")
    return tasks


def pool_versions_by_id(ids: Collection[int | None]) -> dict[int | None, PoolVersion]:
    return sql.by_id(PoolVersion, ids, defer=("yaml",))


def shapes_of(tasks: Sequence[Task]) -> Collection[Shape]:
    return sql.by_id(Shape, [task.shape_id for task in tasks]).values()


def listening_beyond(moment: datetime) -> Listening | None:
    """Returns the `Listening` row if its `until` is later than `moment`."""
    return next(iter(sql.select(Listening, "until > %s", moment)), None)
