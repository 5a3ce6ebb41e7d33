"""Which pools and workers a task can run on, given the volumes that it mounts."""

from collections.abc import Sequence

from pools.models import Pool, Volume, Worker
from pools.workers.abilities import volume_ability
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import TaskSpec
from users.access import Caller


def named_in(task: TaskSpec, workspace_id: int) -> list[Volume]:
    """The workspace's volumes that the task mounts by name. Raises Refused if one does not exist."""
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


def require_usable(volumes: Sequence[Volume]) -> None:
    for volume in volumes:
        if volume.cleanup_job:
            raise Conflict(f"volumes: {volume} is being deleted.")
        if is_lost(volume):
            raise Conflict(f"volumes: {volume} was on {location_of(volume)}, which is gone. {way_back(volume)}")


def required_abilities(volumes: Sequence[Volume]) -> tuple[str, ...]:
    """The ability that limits a task to the worker that holds its `folder` volumes. Empty if it mounts none."""
    pinned = [volume for volume in volumes if volume.worker_id]
    if len({volume.worker_id for volume in pinned}) > 1:
        raise Refused(f"volumes: {listed(pinned)} are on different workers, so no task can mount them together.")
    return tuple(volume_ability(volume.worker_id or 0) for volume in pinned[:1])


def pools_with(pools: Sequence[Pool], volumes: Sequence[Volume]) -> list[Pool]:
    """Those of `pools` that have all the volumes. Raises Refused if there are none.

    The exception is Kubernetes claims that are all on one cluster: a job pool can mount those, so the result may be
    empty.
    """
    require_usable(volumes)
    serving = [pool for pool in pools if all(_has_volume(pool, volume) for volume in volumes)]
    if serving or (len({volume.infra for volume in volumes}) == 1 and volumes[0].infra):
        return serving
    places = listed(f"{volume} is on {location_of(volume)}" for volume in volumes)
    raise Refused(f"volumes: no pool that this job may use has them all: {places}. Check --pool.")


def check_pool_file(pool: Pool, infra: str, task: TaskSpec) -> None:
    """Refuses a pool file that mounts named storage, or a volume that some worker of the pool would not have."""
    if named := next((bucket.name for bucket in task.buckets if bucket.name), None):
        raise Refused(f"file_mounts: a pool cannot make storage {named}. Let a job make it, and mount its URL here.")
    volumes = named_in(task, pool.workspace_id)
    require_usable(volumes)
    for volume in volumes:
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
    """Whether the pool or worker that held the volume has been removed."""
    return bool(
        (volume.pool and volume.pool.removed_at) or (volume.worker and volume.worker.state == Worker.State.GONE)
    )


def way_back(volume: Volume) -> str:
    """How to get a lost volume back."""
    if volume.worker_id:
        return f"It comes back when its machine joins pool {volume.pool} again, with the same worker folder."
    return f"Make pool {volume.pool} again on the same machines, or delete the volume and create it with the same path."


def may_name_path(caller: Caller, pool: Pool) -> bool:
    """The agent may run as root, so whoever names a volume's path could mount any folder of the machine into a job."""
    return caller.is_admin or (not pool.infra and not caller.job_workspace_id and pool.owner_id == caller.user.id)


def _has_volume(pool: Pool, volume: Volume) -> bool:
    return pool.infra == volume.infra and mounted_by(pool, volume) if volume.infra else pool.id == volume.pool_id
