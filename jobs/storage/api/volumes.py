from datetime import datetime
from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Field, Query, Router, Status
from typing_extensions import TypedDict

from jobs.models import Storage
from jobs.storage import actions as storage_actions
from pools.models import Volume
from pools.volumes import actions as volume_actions
from pools.volumes.rules import is_lost, location_of
from skyweb.base.web.fields import NO_NUL, Body, Text
from skyweb.base.web.paging import Paging, list_of
from skyweb.spec.limits import MAX_LABELS, MAX_NUMBER, MAX_PATH_LENGTH
from users.access import Caller, caller_of

router = Router(tags=["volumes and storage"])


class VolumeIn(Body):
    name: Text
    type: Text | None = None
    workspace: Text | None = None
    pool: Text | None = None
    worker: Text | None = None
    path: Annotated[str, Field(max_length=MAX_PATH_LENGTH, pattern=NO_NUL)] | None = None
    infra: Text | None = None
    size: float | None = Field(None, gt=0, le=MAX_NUMBER, description="GiB.")
    use_existing: bool = False
    config: dict[Text, Text] = Field({}, max_length=20)
    labels: dict[Text, Text] = Field({}, max_length=MAX_LABELS)


class KeptOut(TypedDict):
    name: str
    workspace: str
    owner: str
    created_at: datetime
    status: str
    location: str
    used_by: list[int]
    cleanup_job: int | None
    error: str | None


class VolumeOut(KeptOut):
    type: str
    pool: str | None
    worker: str | None
    path: str | None
    size: float | None
    labels: dict[str, str]
    used_by_pools: list[str]


class StorageOut(KeptOut):
    persistent: bool


class DeletionOut(TypedDict):
    detail: str
    job_id: int | None


def volume_or_storage_out(kept: storage_actions.Kept) -> Any:
    jobs, pools = storage_actions.used_by(kept)
    status = "DELETING" if kept.cleanup_job else "IN_USE" if jobs or pools else "READY"
    shown = {"name": kept.name, "workspace": kept.workspace.name, "owner": kept.owner.username, "status": status}
    state = {"created_at": kept.created_at, "used_by": jobs, "cleanup_job": kept.cleanup_job}
    common = shown | state | {"error": kept.error or None}
    if isinstance(kept, Storage):
        return common | {"location": kept.url, "persistent": kept.persistent}
    return common | {
        "status": "LOST" if is_lost(kept) else status,
        "location": location_of(kept),
        "type": kept.type,
        "pool": kept.pool and kept.pool.name,
        "worker": kept.worker and kept.worker.name,
        "path": kept.path if kept.existing and kept.pool else None,
        "size": kept.size,
        "labels": kept.labels,
        "used_by_pools": pools,
    }


def visible_out(caller: Caller, kind: type[storage_actions.Kept]) -> list[Any]:
    return [volume_or_storage_out(kept) for kept in storage_actions.visible(caller, kind)]


@router.get("/volumes", response=list_of("volumes", VolumeOut))
def list_volumes(request: HttpRequest, paging: Query[Paging]) -> object:
    """`used_by` has the first 100 unfinished jobs that name each."""
    return paging.page(
        "volumes",
        storage_actions.visible(caller_of(request), Volume),
        lambda page: list(map(volume_or_storage_out, page)),
    )


@router.post("/volumes", response={201: VolumeOut})
def create_volume(request: HttpRequest, body: VolumeIn) -> Status[VolumeOut]:
    new = volume_actions.NewVolume(**body.model_dump())
    return Status(201, volume_or_storage_out(volume_actions.create_volume(caller_of(request), new)))


@router.delete("/volumes/{name}", response=DeletionOut)
def delete_volume(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """`job_id`, if any, is the job that deletes the data. `purge` forgets the volume and leaves its data."""
    return _delete(caller_of(request), Volume, name, workspace, purge)


@router.get("/storage", response=list_of("storage", StorageOut))
def list_storage(request: HttpRequest, paging: Query[Paging]) -> object:
    """The buckets that task files have given a `name`."""
    return paging.page(
        "storage",
        storage_actions.visible(caller_of(request), Storage),
        lambda page: list(map(volume_or_storage_out, page)),
    )


@router.delete("/storage/{name}", response=DeletionOut)
def delete_storage(request: HttpRequest, name: Text, workspace: Text | None = None, purge: bool = False) -> object:
    """As for a volume. A bucket that skyweb did not create is only forgotten."""
    return _delete(caller_of(request), Storage, name, workspace, purge)


def _delete(caller: Caller, kind: type[storage_actions.Kept], name: str, workspace: str | None, purge: bool) -> object:
    kept = storage_actions.get(caller, kind, name, workspace)
    return {
        "detail": storage_actions.delete(caller, kept, purge),
        "job_id": None if kept.removed_at else kept.cleanup_job,
    }
