"""Describes volumes to agents: an assignment's mounts, and what a removed worker held."""

from django.db.models import F, Q, QuerySet

from jobs.models import Allocation
from pools.models import Volume, Worker
from pools.volumes.rules import named_in
from skyweb import protocol
from skyweb.base.errors import Refused
from skyweb.spec.values import TaskSpec


def mounts_for(task: TaskSpec, workspace_id: int, allocation_id: int) -> list[protocol.Volume]:
    try:
        volumes = {volume.name: volume for volume in named_in(task, workspace_id)}
    except Refused as error:
        raise LookupError(error) from None
    mounts = []
    for number, mount in enumerate(task.volumes):
        sent = protocol.Volume(mount.name, mount.destination, f"{allocation_id}/volume-{number}", mount.sub_path, True)
        if volume := volumes.get(mount.name):
            sent.path, sent.shared = volume.path, volume.type == Volume.Type.SHARED
            sent.create = not has_been_mounted(volume)
            sent.erase = bool(volume.cleanup_job)  # While a volume is being deleted, only its cleanup job can mount it.
        mounts.append(sent)
    return mounts


def held_by(worker: Worker) -> list[protocol.HeldVolume]:
    """Returns the volumes that a removed worker's agent is to keep notes of."""
    if worker.infra:
        return []
    held = Volume.objects.filter(Q(worker=worker) | Q(worker=None), pool=worker.pool_id, removed_at=None)
    return [protocol.HeldVolume(volume.key, volume.path, has_been_mounted(volume)) for volume in held]


def has_been_mounted(volume: Volume) -> bool:
    return nodes_using(volume=volume).exclude(started_at=None).exists()


def nodes_using(**subject: object) -> QuerySet[Allocation]:
    """Returns the node allocations of every task that names the given `volume=` or `storage=`."""
    uses = {f"job__submission__uses__{name}": value for name, value in subject.items()}
    return Allocation.objects.filter(purpose="node", task__stage=F("job__submission__uses__stage"), **uses)
