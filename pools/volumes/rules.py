"""Where a task's volumes let it run."""

from collections.abc import Sequence

from pools.models import Pool, Volume, Worker
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import TaskSpec


def named_in(task: TaskSpec, workspace_id: int) -> list[Volume]:
    if not (names := {mount.name for mount in task.volumes if mount.name}):
        return []
    live = Volume.objects.filter(workspace=workspace_id, removed_at=None, name__in=names)
    found = list(live.select_related("pool", "worker").order_by("id"))
    if missing := names - {volume.name for volume in found}:
        raise Refused(
            f"volumes: this workspace has no volume {min(missing)!r}. Make it with `skyweb volumes create`,"
            " or see `skyweb volumes`."
        )
    return found


def require_usable(wanted: Sequence[Volume]) -> None:
    for volume in wanted:
        if volume.cleanup_job:
            raise Conflict(f"volumes: {volume} is being deleted.")
        if is_lost(volume):
            raise Conflict(f"volumes: {volume} was on {location_of(volume)}, which is gone.")


def required_abilities(wanted: Sequence[Volume]) -> tuple[str, ...]:
    """Each worker that was joined by hand has this word for itself."""
    pinned = [volume for volume in wanted if volume.worker_id]
    if len({volume.worker_id for volume in pinned}) > 1:
        raise Refused(f"volumes: {listed(pinned)} are on different workers, so no task can mount them together.")
    return tuple(f"volume:{volume.worker_id}" for volume in pinned[:1])


def pools_with(pools: Sequence[Pool], wanted: Sequence[Volume]) -> list[Pool]:
    """Those that have all the volumes. For Kubernetes claims alone there may be none: new machines mount them."""
    require_usable(wanted)
    serving = [pool for pool in pools if all(_has(pool, volume) for volume in wanted)]
    if serving or (len({volume.infra for volume in wanted}) == 1 and wanted[0].infra):
        return serving
    places = listed(f"{volume} is on {location_of(volume)}" for volume in wanted)
    raise Refused(f"volumes: no pool that this job may use has them all: {places}. Check --pool.")


def check_pool_file(pool: Pool, infra: str, task: TaskSpec) -> None:
    if named := next((bucket.name for bucket in task.buckets if bucket.name), None):
        raise Refused(f"file_mounts: a pool cannot make storage {named}. Let a job make it, and mount its URL here.")
    wanted = named_in(task, pool.workspace_id)
    require_usable(wanted)
    for volume in wanted:
        if volume.worker_id or not (volume.infra == infra if volume.infra else volume.pool_id == pool.pk):
            raise Refused(
                f"volumes: {volume} is on {location_of(volume)}, so not every worker of {pool} would have it."
            )


def mounted_by(pool: Pool, volume: Volume) -> bool:
    versions = [version for version in (pool.version, pool.serving_version) if version]
    names = {mount.name for version in versions for mount in version.spec.tasks[0].volumes}
    return pool.workspace_id == volume.workspace_id and volume.name in names


def location_of(volume: Volume) -> str:
    if volume.worker:
        return f"worker {volume.worker} of pool {volume.pool}"
    return volume.infra or f"pool {volume.pool}"


def is_lost(volume: Volume) -> bool:
    return bool(
        (volume.pool and volume.pool.removed_at) or (volume.worker and volume.worker.state == Worker.State.GONE)
    )


def _has(pool: Pool, volume: Volume) -> bool:
    return pool.infra == volume.infra and mounted_by(pool, volume) if volume.infra else pool.id == volume.pool_id
