"""Says what deleting a volume or named storage would lose. Every interface shows the same sentences."""

from jobs.models import Storage
from jobs.storage.volumes import nodes_using
from pools.models import Volume
from pools.volumes.rules import is_lost, location_of
from users.access import Caller
from users.hookspecs import schedules_using


def of_deletion(caller: Caller, item: Volume | Storage, purge: bool) -> list[str]:
    noun = type(item).__name__.lower()
    fate = _fate_of_files(item, purge) if isinstance(item, Volume) else _fate_of_bucket(item, purge)
    return [" ".join([fate, *schedules_using(caller, noun, item.name, item.workspace)])]


def _fate_of_files(volume: Volume, purge: bool) -> str:
    place = f"in {volume.path}, on" if volume.existing and volume.pool_id else "on"
    files = f"of volume {volume} {place} {location_of(volume)}"
    if is_lost(volume):
        return f"The files {files} are left as they are. The volume will no longer come back with its machine."
    if volume.existing:
        return f"The files {files} are left as they are, because skyweb did not create the folder or claim."
    if purge:
        stopped = " Its deletion is stopped, but may have destroyed some already." * bool(volume.cleanup_job)
        return f"The files {files} are left, and jobs can no longer mount them.{stopped}"
    if volume.infra or nodes_using(volume=volume).exists():
        return f"All files {files} will be destroyed. This cannot be undone."
    return f"Volume {volume} has no files, because no job has mounted it."


def _fate_of_bucket(storage: Storage, purge: bool) -> str:
    if purge:
        stopped = " Its deletion is stopped, but may have destroyed some files already." * bool(storage.cleanup_job)
        return f"The bucket {storage.url} is left, and skyweb will never delete it.{stopped}"
    if nodes_using(storage=storage).filter(job__owner=storage.owner_id).exists():
        return f"If skyweb created {storage.url}, it will be destroyed with all its files. This cannot be undone."
    return f"The bucket {storage.url} is left as it is, because no job of its owner has reached a worker."
