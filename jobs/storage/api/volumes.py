"""The REST routes for volumes and named storage."""

from datetime import datetime
from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from typing_extensions import TypedDict

from jobs.models import Storage
from jobs.storage import actions as storage_actions
from jobs.storage import losses
from pools.api import LossesOut
from pools.models import Volume
from pools.removal.losses import of_replaced_machines
from pools.volumes import actions as volume_actions
from pools.volumes.rules import is_lost, location_of, way_back
from skyweb.base.web.fields import NO_NUL, Body, Name, Text
from skyweb.base.web.paging import Paging, list_of
from skyweb.spec.limits import MAX_LABELS, MAX_NUMBER, MAX_PATH_LENGTH
from users.access import Caller, caller_of

router = Router(tags=["volumes and storage"])


class VolumeIn(Body):
    name: Text
    type: Text | None = None
    workspace: Name | None = None
    pool: Name | None = None
    worker: Name | None = None
    path: Annotated[str, Field(max_length=MAX_PATH_LENGTH, pattern=NO_NUL)] | None = None
    infra: Text | None = None
    size: float | None = Field(None, gt=0, le=MAX_NUMBER, description="GiB.")
    use_existing: bool = False
    config: dict[Text, Text] = Field({}, max_length=20)
    labels: dict[Text, Text] = Field({}, max_length=MAX_LABELS)


class VolumeOrStorageOut(TypedDict):
    name: str
    workspace: str
    owner: str
    created_at: datetime
    status: str
    location: str
    used_by: list[int]
    cleanup_job: int | None
    error: str | None


class VolumeOut(VolumeOrStorageOut):
    type: str
    pool: str | None
    worker: str | None
    path: str | None
    size: float | None
    labels: dict[str, str]
    used_by_pools: list[str]
    way_back: str | None
    warnings: list[str]


class StorageOut(VolumeOrStorageOut):
    persistent: bool


class DeletionOut(TypedDict):
    detail: str
    job_id: int | None


def volume_or_storage_out(item: storage_actions.VolumeOrStorage) -> Any:
    jobs, pools = storage_actions.used_by(item)
    status = "DELETING" if item.cleanup_job else "IN_USE" if jobs or pools else "READY"
    shown = {"name": item.name, "workspace": item.workspace.name, "owner": item.owner.username, "status": status}
    state = {"created_at": item.created_at, "used_by": jobs, "cleanup_job": item.cleanup_job}
    common = shown | state | {"error": item.error or None}
    if isinstance(item, Storage):
        return common | {"location": item.url, "persistent": item.persistent}
    return common | {
        "status": "LOST" if is_lost(item) else status,
        "location": location_of(item),
        "type": item.type,
        "pool": item.pool and item.pool.name,
        "worker": item.worker and item.worker.name,
        "path": item.path if item.existing and item.pool else None,
        "size": item.size,
        "labels": item.labels,
        "used_by_pools": pools,
        "way_back": way_back(item) if is_lost(item) else None,
        "warnings": of_replaced_machines(item),
    }


def visible_out(caller: Caller, kind: type[storage_actions.VolumeOrStorage]) -> list[Any]:
    return [volume_or_storage_out(item) for item in storage_actions.visible(caller, kind)]


@router.get("/volumes", response=list_of("volumes", VolumeOut))
def list_volumes(request: HttpRequest, paging: Query[Paging]) -> object:
    """Lists volumes. `used_by` holds the first 100 unfinished jobs that use each volume."""
    return paging.page(
        "volumes",
        storage_actions.visible(caller_of(request), Volume),
        lambda page: list(map(volume_or_storage_out, page)),
    )


@router.post("/volumes", response={201: VolumeOut})
def create_volume(request: HttpRequest, body: VolumeIn) -> Status[VolumeOut]:
    new = volume_actions.NewVolume(**body.model_dump())
    return Status(201, volume_or_storage_out(volume_actions.create_volume(caller_of(request), new)))


@router.get("/volumes/{name}/losses", response=LossesOut)
def show_volume_losses(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """Says what deleting the volume would lose, or gives the refusal that deleting it would get."""
    return _losses(caller_of(request), Volume, name, workspace, purge)


@router.delete("/volumes/{name}", response=DeletionOut)
def delete_volume(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """`job_id`, if any, is the job that deletes the data. `purge` forgets the volume and leaves its data."""
    return _delete(caller_of(request), Volume, name, workspace, purge)


@router.get("/storage", response=list_of("storage", StorageOut))
def list_storage(request: HttpRequest, paging: Query[Paging]) -> object:
    """Lists named storage: the buckets to which task files have given a `name`."""
    return paging.page(
        "storage",
        storage_actions.visible(caller_of(request), Storage),
        lambda page: list(map(volume_or_storage_out, page)),
    )


@router.get("/storage/{name}/losses", response=LossesOut)
def show_storage_losses(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """Says what deleting the named storage would lose, or gives the refusal that deleting it would get."""
    return _losses(caller_of(request), Storage, name, workspace, purge)


@router.delete("/storage/{name}", response=DeletionOut)
def delete_storage(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """Deletes named storage, like a volume. A bucket that skyweb did not create is only forgotten, not deleted."""
    return _delete(caller_of(request), Storage, name, workspace, purge)


def _losses(
    caller: Caller, kind: type[storage_actions.VolumeOrStorage], name: str, workspace: str | None, purge: bool
) -> object:
    item = storage_actions.get(caller, kind, name, workspace)
    storage_actions.require_may_delete(caller, item)
    return {"warnings": losses.of_deletion(caller, item, purge)}


def _delete(
    caller: Caller, kind: type[storage_actions.VolumeOrStorage], name: str, workspace: str | None, purge: bool
) -> object:
    item = storage_actions.get(caller, kind, name, workspace)
    return {
        "detail": storage_actions.delete(caller, item, purge),
        "job_id": None if item.removed_at else item.cleanup_job,
    }
