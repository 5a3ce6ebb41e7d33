"""Decides where a lost volume may come back. jobs/routing/lost_volumes.py moves it there."""

import re
from collections.abc import Iterable
from copy import copy

from pools.models import Pool, PoolEvent, Volume, Worker
from pools.removal.losses import has_disposable_machines
from pools.volumes.rules import may_name_path
from users.access import Caller

MAX_REPORTED = 10_000


def record(worker: Worker, keys: Iterable[str]) -> None:
    """Records which other workers' or pools' volumes a worker has the files of, by the keys that its agent reports."""
    valid = [key for key in keys if re.fullmatch("[0-9a-f]{32}", key)][:MAX_REPORTED]
    if worker.infra or worker.pool.infra or not valid:
        return
    reported = Volume.objects.filter(key__in=valid, removed_at=None).exclude(worker=worker)
    elsewhere = reported.exclude(worker=None, pool=worker.pool).select_related("pool", "owner")
    found = [volume.id for volume in elsewhere if _may_hold(worker.pool, volume)]
    Volume.objects.filter(id__in=found).update(found_on=worker)


def inherit_shared(pool: Pool, infra: str) -> None:
    """Gives a new pool the shared volumes of the pool that it replaces on the same infra, if its machines remain."""
    if has_disposable_machines(infra):
        return
    applied = copy(pool)
    applied.infra = infra
    lost = Volume.objects.filter(removed_at=None, pool__name=pool.name, pool__infra=infra, worker=None)
    for volume in lost.select_related("pool", "owner"):
        if _may_hold(applied, volume):
            move(volume, pool, None)


def move(volume: Volume, pool: Pool, worker: Worker | None) -> None:
    volume.pool, volume.worker, volume.found_on = pool, worker, None
    volume.redirected_up_to = 0 if worker else None
    volume.save()
    # Every workspace sees the events of the pool `default`.
    subject = "A volume" if volume.workspace.private and volume.workspace != pool.workspace else f"Volume {volume}"
    message = f"{subject} is back{f', on worker {worker}' if worker else ''}."
    PoolEvent.objects.create(pool=pool, worker=worker, message=message)


def _may_hold(pool: Pool, volume: Volume) -> bool:
    """Whether the pool is the volume's own, or replaces that and is as trusted.

    A reported key alone is not enough: any job that mounts the volume can learn it, and a pool's owner can read the
    code, secrets and data of the jobs that follow the volume there.
    """
    earlier = volume.pool
    if not earlier or (earlier.name, earlier.workspace_id) != (pool.name, pool.workspace_id):
        return False
    is_trusted = pool.owner_id == earlier.owner_id or bool(pool.owner and Caller(pool.owner).is_admin)
    return is_trusted and (not volume.existing or may_name_path(Caller(volume.owner), pool))
