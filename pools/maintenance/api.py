"""The REST API for draining a worker, a pool or everything."""

from django.http import HttpRequest
from ninja import Field, Router
from pydantic import AwareDatetime

from pools.access import get_pool, get_worker
from pools.maintenance import actions
from pools.maintenance.coverage import Scope
from pools.maintenance.replies import DrainStatus, drain_status
from pools.models import Pool
from pools.models.drains import MAX_REASON
from pools.replies import PoolOut, pools_out
from skyweb.base.web.fields import Body, LongText, Text
from users.access import caller_of

router = Router(tags=["pools"])


class DrainIn(Body):
    evict: bool = Field(True, description="If false, running jobs finish where they are.")
    reason: LongText = Field("", description=f"Users see it in why their jobs wait. At most {MAX_REASON} characters.")
    at: AwareDatetime | None = Field(None, description="When the drain starts, with a time zone. Default: now.")


@router.post("/drain", response=DrainStatus)
def drain_all(request: HttpRequest, body: DrainIn | None = None) -> DrainStatus:
    """Drains every pool, including those that are created later. For admins only."""
    _drain(request, None, body)
    return show_drain_of_all(request)


@router.post("/undrain", response=DrainStatus)
def undrain_all(request: HttpRequest) -> DrainStatus:
    """Lifts or cancels the drain of every pool. Drains of single pools and workers stay. For admins only."""
    actions.undrain(caller_of(request), None)
    return show_drain_of_all(request)


@router.get("/drain", response=DrainStatus)
def show_drain_of_all(request: HttpRequest) -> DrainStatus:
    """Whether every machine is safe to reboot. For admins only, because it names the workers of all pools."""
    caller_of(request).require_admin("see the workers of every pool")
    return drain_status(caller_of(request), None)


@router.post("/pools/{pool}/drain", response=PoolOut)
def drain_pool(request: HttpRequest, pool: Text, body: DrainIn | None = None) -> PoolOut:
    _drain(request, found := get_pool(caller_of(request), pool), body)
    return _pool_out(request, found)


@router.post("/pools/{pool}/undrain", response=PoolOut)
def undrain_pool(request: HttpRequest, pool: Text) -> PoolOut:
    """Lifts or cancels the pool's drain. Drains of single workers stay."""
    actions.undrain(caller_of(request), found := get_pool(caller_of(request), pool))
    return _pool_out(request, found)


@router.get("/pools/{pool}/drain", response=DrainStatus)
def show_drain_of_pool(request: HttpRequest, pool: Text) -> DrainStatus:
    """Whether the pool's machines are safe to reboot."""
    return drain_status(caller_of(request), get_pool(caller_of(request), pool))


@router.post("/pools/{pool}/workers/{worker}/drain", response=PoolOut)
def drain_worker(request: HttpRequest, pool: Text, worker: Text, body: DrainIn | None = None) -> PoolOut:
    _drain(request, get_worker(found := get_pool(caller_of(request), pool), worker), body)
    return _pool_out(request, found)


@router.post("/pools/{pool}/workers/{worker}/undrain", response=PoolOut)
def undrain_worker(request: HttpRequest, pool: Text, worker: Text) -> PoolOut:
    """Puts a drained, set-aside or unhealthy worker back into service, or cancels its scheduled drain."""
    actions.undrain(caller_of(request), get_worker(found := get_pool(caller_of(request), pool), worker))
    return _pool_out(request, found)


@router.get("/pools/{pool}/workers/{worker}/drain", response=DrainStatus)
def show_drain_of_worker(request: HttpRequest, pool: Text, worker: Text) -> DrainStatus:
    """Whether the worker's machine is safe to reboot."""
    return drain_status(caller_of(request), get_worker(get_pool(caller_of(request), pool), worker))


def _drain(request: HttpRequest, scope: Scope, body: DrainIn | None) -> None:
    actions.drain(caller_of(request), scope, **(body.model_dump() if body else {}))


def _pool_out(request: HttpRequest, pool: Pool) -> PoolOut:
    return pools_out(caller_of(request), [pool])[0]
