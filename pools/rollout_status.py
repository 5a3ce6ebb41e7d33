"""How far a pool is from having all its workers ready on its version. It is derived, and never stored."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum

from typing_extensions import TypedDict

from pools import hookspecs
from pools.models import Pool, Worker

State = Worker.State


class RolloutStatus(StrEnum):
    IN_PROGRESS = "IN_PROGRESS"
    FAILED = "FAILED"  # A worker of the version has failed. A later try can still make it DONE.
    DONE = "DONE"


class SetupOut(TypedDict):
    worker: str
    started_at: datetime | None
    last_lines: list[str]


class RolloutOut(TypedDict):
    status: str
    ready: int  # How many of `total` are ready on the pool's version.
    total: int
    old: int  # The workers of other versions that are still there.
    detail: str  # Why a worker failed, or what the first unfinished one is doing.
    setup: SetupOut | None  # The `setup` that failed, or else the one that has run longest.


def rollouts_out(pools: Mapping[Pool, list[Worker]]) -> dict[Pool, RolloutOut]:
    """Takes each pool's workers that are not gone. A pool that has no file, or is going down, is left out."""
    found = {pool: _progress(pool, own) for pool, own in pools.items() if pool.version and not pool.down_requested_at}
    if worker_ids := [worker.id for _, shown in found.values() for worker in shown]:
        by_version = {pool.version_id or 0: rollout for pool, (rollout, _) in found.items()}
        for version_id, (worker, started_at, lines) in hookspecs.latest_setups(worker_ids, by_version).items():
            by_version[version_id]["setup"] = {"worker": worker, "started_at": started_at, "last_lines": lines}
    return {pool: rollout for pool, (rollout, _) in found.items()}


def _progress(pool: Pool, workers: list[Worker]) -> tuple[RolloutOut, list[Worker]]:
    """Returns the rollout without its `setup`, and the workers on which to look for that."""
    assert pool.version
    members = [one for one in workers if not (one.lost_at or one.removal_requested_at or one.state == State.STOPPING)]
    new = [one for one in members if one.version_id == pool.version_id]
    old = [one for one in members if one.version_id != pool.version_id and one.state != State.FAILED]
    # The scheduler may not have seen a new size yet.
    size = max(pool.min_workers, min(pool.size, pool.max_workers))
    provisioned = [bool(one.infra) for one in new if one.state == State.READY]
    ready = min(size, sum(provisioned)) + provisioned.count(False)
    total = size + sum(not one.infra for one in members)
    failed = [one for one in new if one.state == State.FAILED]
    starting = [one for one in new if one.state in (State.PROVISIONING, State.STARTING)]
    status, detail, shown = RolloutStatus.IN_PROGRESS, "", []
    if ready >= total:
        status = RolloutStatus.DONE
    elif failed:
        status, detail, shown = RolloutStatus.FAILED, failed[-1].failure, failed[-1:]
    elif pool.version.failures:  # A worker that joined by hand goes back to the serving version when it fails.
        status, detail, shown = RolloutStatus.FAILED, pool.version.last_failure, [one for one in old if not one.infra]
    elif starting:
        detail, shown = f"Worker {starting[0]}: {starting[0].condition[1]}", starting[:1]
    elif any(not one.infra for one in old):
        detail = "Waiting for an old worker to be connected and idle."
    return RolloutOut(status=status.value, ready=ready, total=total, old=len(old), detail=detail, setup=None), shown
