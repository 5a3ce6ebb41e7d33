"""Queries on the job tables that several features run on their hot paths."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime

from django.db.models import QuerySet

from jobs.models import Task
from jobs.states import TaskState
from pools.capacity import Share
from pools.hookspecs import Work
from skyweb.base.db import sql
from skyweb.protocol import LIVE, Phase, Want

# SQL fragments for queries in which jobs_allocation has the alias `node`.
SIZE = "node.cpus, node.memory, CAST(node.gpus AS text), node.gpu_fraction, node.whole_worker"
SHARE = f"{SIZE}, CAST(node.ports AS text)"
# The id of a node's lane, or its own id if it has none. Count distinct values of this, because all the allocations of a
# lane together hold one share.
LANE = "coalesce(node.lane, node.id)"
_LIVE_NODES = "jobs_allocation node WHERE observed IN %s AND purpose = 'node'"


def mark_due(job_ids: Iterable[int | None], now: datetime) -> None:
    """Makes the scheduler load these jobs in its next pass, unless they have ended.

    Call it inside the `writing()` transaction that makes the change, so that no pass can clear `due_at` without seeing
    the change.
    """
    if ids := {job_id for job_id in job_ids if job_id is not None}:
        sql.values("UPDATE jobs_job SET due_at = %s WHERE id IN %s AND ended_at IS NULL", now, ids)


def unfinished_tasks(pool_id: int) -> QuerySet[Task]:
    return Task.objects.filter(pool=pool_id, state__in=[state for state in TaskState if state != TaskState.ENDED])


def share_of(cpus: float, memory: float, gpus: str, gpu_fraction: float, whole_worker: int, ports: str = "[]") -> Share:
    """Builds a Share from the columns that SHARE or SIZE selects."""
    held = () if ports == "[]" else tuple(map(tuple, sql.decode_json(ports)))
    return Share(cpus, memory, tuple(sql.decode_json(gpus)), gpu_fraction, bool(whole_worker), held)


def shares_in_use() -> list[tuple[int, Share, int, str]]:
    statement = f"""SELECT worker_id, count(DISTINCT {LANE}), {sql.joined("node.master_port")}, {SHARE}
        FROM {_LIVE_NODES} GROUP BY worker_id, {SHARE}"""
    rows = sql.values(statement, LIVE)
    return [(worker_id, share_of(*share), times, master_ports) for worker_id, times, master_ports, *share in rows]


def users_on(worker_ids: Collection[int]) -> list[tuple[int, int, int]]:
    statement = """SELECT node.worker_id, job.owner_id, count(*) FROM jobs_allocation node
        JOIN jobs_job job ON job.id = node.job_id WHERE node.observed IN %s GROUP BY node.worker_id, job.owner_id"""
    return [row for row in sql.values(statement, LIVE) if row[0] in worker_ids]


def work_on(worker_ids: Collection[int]) -> list[tuple[int, Work, int | None]]:
    # A setup that has finished stays live, to hold the processes that it left in the background.
    statement = """SELECT worker_id, purpose, job_id FROM jobs_allocation WHERE observed IN %s AND worker_id IN %s
        AND NOT (purpose = 'pool_setup' AND observed = %s AND desired <> %s)
        UNION ALL SELECT worker_id, 'unsaved', job_id FROM jobs_unsavedoutput WHERE outcome = '' AND worker_id IN %s"""
    rows = sql.values(statement, LIVE, worker_ids, Phase.READY.value, Want.STOP.value, worker_ids)
    return [(worker_id, Work(work), job_id) for worker_id, work, job_id in rows]


def jobs_by_worker() -> defaultdict[int, list[int]]:
    jobs = defaultdict(list)
    for worker_id, job_id in sql.values(f"SELECT worker_id, job_id FROM {_LIVE_NODES}", LIVE):
        jobs[worker_id].append(job_id)
    return jobs
