"""Pools and workers as the API returns them. The pages show the same values."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from enum import StrEnum

from django.utils import timezone
from typing_extensions import TypedDict

from pools import hookspecs
from pools.capacity import Room
from pools.maintenance.coverage import Drains
from pools.maintenance.replies import DrainOut, drains_out, load_drains, why_rollout_waits
from pools.models import Pool, Worker, WorkerStatus
from pools.rollout_status import RolloutOut, rollouts_out
from pools.workers.rooms import load_rooms
from skyweb.spec.values import TaskSpec
from users.access import Caller

FAULTS_SHOWN_FOR, MAX_FAULTS = timedelta(days=1), 5


class PoolStatus(StrEnum):
    """What users see of a pool. It is derived from the pool's workers, and never stored."""

    EMPTY = "EMPTY"
    STARTING = "STARTING"
    READY = "READY"
    NOT_READY = "NOT_READY"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"
    FAILED = "FAILED"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    GONE = "GONE"


class GpuOut(TypedDict):
    index: int
    name: str
    memory: float | None
    free: float


class WorkerOut(TypedDict):
    name: str
    number: int
    status: str
    detail: str
    removal_problem: str  # The provider's error or notice for a SHUTTING_DOWN worker, or else empty.
    version: int | None
    used_by: list[int]
    held_for: int | None
    kept_until: datetime | None  # Set while the worker holds an unsaved output, for which it is not removed.
    cpus: float
    memory: float
    gpus: list[GpuOut]
    free_cpus: float
    free_memory: float
    free_gpus: float
    host: str
    address: str
    job_user: str
    limits: str
    sandbox: str  # What keeps jobs apart. Empty until the agent has joined, and for an agent that does not say.
    sandbox_advice: str  # Why the worker has nothing stronger, and what would do better.
    one_user_at_a_time: bool
    admins_only: bool  # Jobs here could read the server's files.
    limits_advice: str
    abilities: list[str]
    agent_version: str
    last_seen: datetime


class FaultOut(TypedDict):
    worker: str
    at: datetime
    gone: bool
    reason: str


class PoolOut(TypedDict):
    name: str
    status: str
    version: int | None
    serving_version: int | None
    rollout: RolloutOut | None
    workspace: str
    owner: str | None
    infra: str
    min_workers: int
    max_workers: int
    size: int
    health_check: str
    health_interval: float
    shared_paths: list[str]
    preemption: bool
    yaml: str | None
    envs: dict[str, str]  # The variables in force: the file's, and those that flags have set.
    secret_names: list[str] | None  # Null unless the caller may change the pool.
    drains: list[DrainOut]  # In force or scheduled: its workers', its own and that of every pool.
    faults: list[FaultOut]  # The workers that were lately found to be at fault, newest first.
    workers: list[WorkerOut]


def pools_out(caller: Caller, pools: Iterable[Pool]) -> list[PoolOut]:
    """The API's view of each pool. To avoid extra queries, load `pools` with `visible_pools`' `select_related`."""
    workers = list(Worker.objects.exclude(state=Worker.State.GONE).select_related("version").order_by("id"))
    rooms, used_by = load_rooms(workers), hookspecs.jobs_by_worker()
    kept = hookspecs.workers_kept_until()
    if not caller.is_admin:  # The pool `default` also runs the jobs of private workspaces, so hide their ids.
        named = {job_id for one in workers for job_id in (*used_by[one.id], one.held_for) if job_id}
        seen = hookspecs.visible_job_ids(caller, named)
        for worker in workers:
            used_by[worker.id] = [job_id for job_id in used_by[worker.id] if job_id in seen]
            worker.held_for = worker.held_for if worker.held_for in seen else None

    own = {pool: [one for one in workers if one.pool_id == pool.id] for pool in pools}
    rollouts, drains = rollouts_out(own), load_drains()
    for pool, rollout in rollouts.items() if drains.rows else ():
        if rollout["status"] == "IN_PROGRESS":
            rollout["detail"] = why_rollout_waits(pool, own[pool], drains) or rollout["detail"]

    def workers_of(pool: Pool) -> list[WorkerOut]:
        return [_worker_out(one, rooms[one.id], used_by[one.id], kept.get(one.id)) for one in own[pool]]

    faults = _faults(own)
    return [
        _pool_out(
            caller,
            pool,
            workers_of(pool),
            _status(pool, own[pool], drains),
            rollouts.get(pool),
            drains,
            faults[pool.id],
        )
        for pool in own
    ]


def _faults(pools: Iterable[Pool]) -> dict[int, list[FaultOut]]:
    """By pool id. It includes workers that are gone, since a replaced one would leave no sign for the pool's owner."""
    faults: dict[int, list[FaultOut]] = {pool.id: [] for pool in pools}
    blamed = Worker.objects.filter(pool__in=faults, blamed_at__gt=timezone.now() - FAULTS_SHOWN_FOR)
    for row in blamed.order_by("-blamed_at").values_list("pool", "name", "blamed_at", "state", "blame", named=True):
        if row.blamed_at and len(faults[row.pool]) < MAX_FAULTS:
            is_gone = row.state == Worker.State.GONE
            faults[row.pool].append({"worker": row.name, "at": row.blamed_at, "gone": is_gone, "reason": row.blame})
    return faults


def _pool_out(
    caller: Caller,
    pool: Pool,
    workers: list[WorkerOut],
    status: PoolStatus,
    rollout: RolloutOut | None,
    drains: Drains,
    faults: list[FaultOut],
) -> PoolOut:
    # A job pool's version has its job's variables, which are not the pool's.
    task = pool.version.spec.tasks[0] if pool.version and not pool.job_id else TaskSpec(pool.name)
    return {
        "name": pool.name,
        "status": status.value,
        "version": pool.version.number if pool.version else None,
        "serving_version": pool.serving_version.number if pool.serving_version else None,
        "rollout": rollout,
        "workspace": pool.workspace.name,
        "owner": pool.owner.username if pool.owner else None,
        "infra": pool.infra,
        "min_workers": pool.min_workers,
        "max_workers": pool.max_workers,
        "size": pool.size,
        "health_check": pool.health_check,
        "health_interval": pool.health_interval,
        "shared_paths": pool.shared_paths,
        "preemption": pool.preemption,
        "yaml": pool.version.yaml if pool.version else None,
        "envs": dict(sorted(task.envs.items())),
        "secret_names": sorted(task.secrets) if caller.may_change(pool.owner_id) else None,
        "drains": drains_out(drain for drain in drains.rows if drain.pool_id in (None, pool.id)),
        "faults": faults,
        "workers": workers,
    }


def _status(pool: Pool, rows: list[Worker], drains: Drains) -> PoolStatus:
    if pool.down_requested_at:
        return PoolStatus.GONE if pool.removed_at else PoolStatus.SHUTTING_DOWN
    if drains.closes(pool.id):
        return PoolStatus.DRAINED if all(worker.emptied for worker in rows) else PoolStatus.DRAINING
    workers = {worker.status for worker in rows}
    if WorkerStatus.READY in workers:
        return PoolStatus.READY
    is_about_to_grow = pool.infra and pool.min_workers and not workers
    if workers & {WorkerStatus.PROVISIONING, WorkerStatus.STARTING} or is_about_to_grow:
        return PoolStatus.STARTING
    if WorkerStatus.FAILED in workers:
        return PoolStatus.FAILED
    return PoolStatus.NOT_READY if workers else PoolStatus.EMPTY


def _worker_out(worker: Worker, room: Room, used_by: list[int], kept_until: datetime | None) -> WorkerOut:
    status, detail = worker.condition
    if worker.blame and not worker.broken:
        detail = "; ".join(filter(None, [detail, worker.blame]))
    if worker.drained_at:
        is_told = status in (WorkerStatus.DRAINING, WorkerStatus.DRAINED)
        drained = ": ".join(filter(None, ["drained", worker.drain_reason]))
        detail = drained if is_told else f"{detail.rstrip('.')}; {drained}"
    if kept_until and kept_until > timezone.now():
        detail = "; ".join(filter(None, [detail, f"kept for an unsaved output until {kept_until:%Y-%m-%d %H:%M} UTC"]))
    return {
        "name": worker.name,
        "number": worker.number,
        "status": status.value,
        "detail": detail or (f"reserved for job {worker.held_for}" if worker.held_for else ""),
        "removal_problem": worker.removal_problem if status == WorkerStatus.SHUTTING_DOWN else "",
        "version": worker.version.number if worker.version else None,
        "used_by": sorted(set(used_by)),
        "held_for": worker.held_for,
        "kept_until": kept_until,
        "cpus": worker.cpus,
        "memory": worker.memory,
        "gpus": [
            {"index": gpu.index, "name": gpu.name, "memory": gpu.memory, "free": round(room.free_of(gpu), 6)}
            for gpu in room.gpus
        ],
        "free_cpus": round(max(0, room.cpus - room.used_cpus), 6),
        "free_memory": round(max(0, room.memory - room.used_memory), 6),
        "free_gpus": round(room.free_gpus, 6),
        "host": worker.host,
        "address": worker.address,
        "job_user": worker.job_user,
        "limits": worker.limits,
        "sandbox": worker.sandbox,
        "sandbox_advice": worker.sandbox_advice,
        "one_user_at_a_time": worker.one_user_at_a_time,
        "admins_only": bool(worker.token_digest) and worker.admins_only,
        "limits_advice": worker.limits_advice,
        "abilities": worker.effective_abilities,
        "agent_version": worker.agent_version,
        "last_seen": worker.last_active_at,
    }
