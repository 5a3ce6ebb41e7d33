"""The REST API for pools, their workers and their join tokens."""

from datetime import datetime, timedelta
from typing import Literal

from django.http import HttpRequest
from ninja import Field, Query, Router, Schema, Status

from pools import actions, apply
from pools.access import get_pool, get_worker, require_pool_owner, visible_pools
from pools.infra import api as infra_api
from pools.maintenance import api as maintenance_api
from pools.removal import losses
from pools.replies import PoolOut, PoolStatus, pools_out
from pools.workers.join import JOIN_TOKEN_LIFETIME
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Body, Id, LongText, Name, Text
from skyweb.base.web.pages import server_url
from skyweb.base.web.paging import Paging, list_of
from skyweb.base.web.task_input import FileInput
from skyweb.spec.limits import MAX_NUMBER
from users.access import caller_of

router = Router(tags=["pools"])
router.add_router("", infra_api.router)
router.add_router("", maintenance_api.router)


class PoolIn(Body):
    name: Text
    workspace: Name | None = None


class ApplyIn(FileInput):
    yaml: str | None = None
    file_name: Text = Field("pool.yaml", description="The name that errors and warnings use for the file.")
    mode: Literal["rolling", "blue_green"] = "rolling"
    workers: int | None = Field(
        None, ge=0, le=MAX_NUMBER, description="A fixed size. Without `yaml`, resizes the pool."
    )


class RollbackIn(Body):
    to: int | None = Field(None, ge=1, le=MAX_NUMBER, description="An earlier version. Default: the last that served.")


class AppliedPool(PoolOut):
    warnings: list[str]


class JoinTokenIn(Body):
    expires_in: float = Field(JOIN_TOKEN_LIFETIME.total_seconds(), ge=1, le=366 * 86400, description="Seconds.")


class HealthIn(Body):
    script: LongText = Field(description="An empty script removes the check.")
    interval: float | None = Field(None, ge=1, le=86400, description="Seconds. Left out, it stays as it is.")


class SharedPathsIn(Body):
    paths: list[LongText] = Field(description="Each is PATH, or PATH:ro if read-only. They replace the pool's list.")


class LossesOut(Schema):
    warnings: list[str]


class JoinTokenOut(Schema):
    id: int
    created_at: datetime
    expires_at: datetime
    revoked_at: datetime | None


class PoolEventOut(Schema):
    at: datetime
    actor: str
    worker: str | None
    message: str


@router.get("/pools", response=list_of("pools", PoolOut))
def list_pools(request: HttpRequest, paging: Query[Paging]) -> object:
    caller = caller_of(request)
    return paging.page("pools", visible_pools(caller), lambda page: pools_out(caller, page))


@router.post("/pools", response={201: PoolOut})
def create_pool(request: HttpRequest, body: PoolIn) -> Status[PoolOut]:
    """Creates an empty pool, which machines join by hand."""
    caller = caller_of(request)
    return Status(201, pools_out(caller, [actions.create_pool(caller, body.name, body.workspace)])[0])


@router.get("/pools/{pool}", response=PoolOut)
def show_pool(request: HttpRequest, pool: Text) -> PoolOut:
    return pools_out(caller_of(request), [get_pool(caller_of(request), pool)])[0]


@router.put("/pools/{pool}", response=AppliedPool)
def apply_pool(request: HttpRequest, pool: Text, body: ApplyIn) -> dict[str, object]:
    """Returns before the workers are updated. A file that changes nothing on the workers keeps the current version."""
    caller = caller_of(request)
    if body.yaml is not None:
        _, warnings = apply.apply_pool(
            caller,
            pool,
            body.yaml,
            body.file_name,
            body.overrides(),
            body.uploads,
            body.mode,
            body.workspace,
            body.workers,
        )
    elif body.workers is not None and set(body.model_dump(exclude_defaults=True)) == {"workers"}:
        warnings = apply.resize_pool(caller, get_pool(caller, pool), body.workers)
    else:
        raise Refused("Give `yaml`, a pool's file; or `workers` and nothing else, to resize the pool.")
    return {**show_pool(request, pool), "warnings": [str(warning) for warning in warnings]}


@router.post("/pools/{pool}/rollback", response=AppliedPool)
def rollback_pool(request: HttpRequest, pool: Text, body: RollbackIn | None = None) -> dict[str, object]:
    """Goes back to an earlier version at once. The workers of the later ones finish their jobs, and take no more."""
    warnings = apply.rollback(caller_of(request), get_pool(caller_of(request), pool), body.to if body else None)
    return {**show_pool(request, pool), "warnings": [str(warning) for warning in warnings]}


@router.get("/pools/{pool}/losses", response=LossesOut)
def show_pool_losses(request: HttpRequest, pool: Text) -> object:
    """Says what bringing the pool down would lose."""
    require_pool_owner(caller_of(request), found := get_pool(caller_of(request), pool))
    return {"warnings": losses.of_pool(caller_of(request), found)}


@router.delete("/pools/{pool}", response=PoolOut)
def down_pool(
    request: HttpRequest, pool: Text, force: bool = False, purge: bool = False, discard_unsaved: bool = False
) -> PoolOut:
    """The pool is SHUTTING_DOWN until its machines are gone.

    Refused while it has jobs, without `force`, and while its workers hold unsaved outputs, without `discard_unsaved`.
    """
    found = get_pool(caller_of(request), pool)
    actions.bring_down(caller_of(request), found, force, purge, discard_unsaved)
    return pools_out(caller_of(request), [found])[0] | {"status": PoolStatus.SHUTTING_DOWN.value}


@router.put("/pools/{pool}/health-check", response=PoolOut)
def set_health_check(request: HttpRequest, pool: Text, body: HealthIn) -> PoolOut:
    found = get_pool(caller_of(request), pool)
    actions.set_health_check(caller_of(request), found, body.script, body.interval or found.health_interval)
    return show_pool(request, pool)


@router.put("/pools/{pool}/shared-paths", response=PoolOut)
def set_shared_paths(request: HttpRequest, pool: Text, body: SharedPathsIn) -> PoolOut:
    """Sets the paths of the workers that the pool's jobs can reach from their sandbox. For admins only."""
    actions.set_shared_paths(caller_of(request), get_pool(caller_of(request), pool), body.paths)
    return show_pool(request, pool)


@router.get("/pools/{pool}/events", response=list_of("events", PoolEventOut))
def list_pool_events(request: HttpRequest, pool: Text, paging: Query[Paging], worker: Text | None = None) -> object:
    """The events of the pool or of one worker, newest first. An error includes the provider's output."""
    found = get_pool(caller_of(request), pool)
    events = (get_worker(found, worker) if worker else found).events.order_by("-id")
    rows = events.values_list("id", "at", "actor", "worker__name", "message", named=True)
    return paging.page("events", rows, lambda page: [row._asdict() | {"worker": row.worker__name} for row in page])


@router.post("/pools/{pool}/tokens", response={201: actions.Invitation})
def create_join_token(request: HttpRequest, pool: Text, body: JoinTokenIn | None = None) -> Status[actions.Invitation]:
    caller, lifetime = caller_of(request), timedelta(seconds=body.expires_in) if body else JOIN_TOKEN_LIFETIME
    return Status(201, actions.create_join_token(caller, get_pool(caller, pool), server_url(request), lifetime))


@router.get("/pools/{pool}/tokens", response=list_of("tokens", JoinTokenOut))
def list_join_tokens(request: HttpRequest, pool: Text, paging: Query[Paging]) -> object:
    found = get_pool(caller_of(request), pool)
    require_pool_owner(caller_of(request), found)
    return paging.page("tokens", found.join_tokens.exclude(created_by=None).order_by("id"))


@router.delete("/pools/{pool}/tokens/{int:token_id}", response={204: None})
def revoke_join_token(request: HttpRequest, pool: Text, token_id: Id) -> Status[None]:
    actions.revoke_join_token(caller_of(request), get_pool(caller_of(request), pool), token_id)
    return Status(204, None)


@router.get("/pools/{pool}/workers/{worker}/losses", response=LossesOut)
def show_worker_losses(request: HttpRequest, pool: Text, worker: Text) -> object:
    """Says what removing the worker would lose."""
    require_pool_owner(caller_of(request), found := get_pool(caller_of(request), pool))
    return {"warnings": losses.of_workers(caller_of(request), [get_worker(found, worker)])}


@router.delete("/pools/{pool}/workers/{worker}", response=PoolOut)
def remove_worker(request: HttpRequest, pool: Text, worker: Text, discard_unsaved: bool = False) -> PoolOut:
    """Refused while the worker holds an unsaved output, without `discard_unsaved`."""
    actions.remove_worker(caller_of(request), get_worker(get_pool(caller_of(request), pool), worker), discard_unsaved)
    return show_pool(request, pool)
