"""Prices that admins set for machines. A cloud machine has the price that its provider recorded instead."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from django.db.models import Q
from django.utils import timezone
from ninja import Field
from typing_extensions import TypedDict

from jobs.models import Price
from pools.access import get_pool, get_worker, visible_pools
from pools.infra.actions import get_infra
from pools.infra.availability import visible_infra
from pools.models import LOCAL, Worker
from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Body, Name, Text
from users import audit
from users.access import Caller

MAX_HOURLY = 100_000


class PriceIn(Body):
    hourly: Annotated[float, Field(ge=0, le=MAX_HOURLY)] | None = Field(description="US dollars; null for no price.")
    per_gpu: bool = Field(False, description="Charge per GPU instead of per worker.")
    infra: Text | None = None
    pool: Text | None = None
    worker: Name | None = Field(None, description="A worker in `pool`.")


class PriceOut(TypedDict):
    applies_to: str
    hourly: float | None
    per_gpu: bool
    since: datetime


def set_price(caller: Caller, new: PriceIn) -> PriceOut:
    caller.require_admin("set prices")
    if bool(new.infra) == bool(new.pool) or (new.worker and not new.pool):
        raise Refused("Say what the price applies to: an infra, a pool, or a pool and one of its workers.")
    with writing(wake=None):
        price = Price(hourly=new.hourly, per_gpu=new.per_gpu, since=timezone.now())
        if new.infra:
            price.infra = LOCAL if new.infra == LOCAL else str(get_infra(new.infra))
        elif new.worker:
            price.worker = get_worker(get_pool(caller, new.pool or ""), new.worker)
        else:
            price.pool = get_pool(caller, new.pool or "")
        price.save()
        unit = "GPU" if new.per_gpu else "worker"
        amount = "none" if new.hourly is None else f"${new.hourly:g} per {unit}-hour"
        audit.record(caller, "price.set", f"{price}: {amount}")
    return _out(price)


def current_prices(caller: Caller) -> list[PriceOut]:
    pools = visible_pools(caller)
    of_workers = Q(worker__pool__in=pools) & ~Q(worker__state=Worker.State.GONE)
    rows = Price.objects.filter(Q(infra__in=[LOCAL, *map(str, visible_infra(caller))]) | Q(pool__in=pools) | of_workers)
    latest = {str(price): price for price in rows.select_related("pool", "worker__pool").order_by("id")}
    return [_out(price) for _, price in sorted(latest.items()) if price.hourly is not None]


def timeline(worker: Worker, prices: Sequence[Price]) -> list[tuple[float, float | None]]:
    """Returns the worker's price history as (Unix time, hourly price) pairs.

    The most specific price applies: the worker's own, then its pool's, then its infra's.
    """
    if worker.hourly_cost is not None:
        return [(0, worker.hourly_cost)]
    # The hourly prices set for the worker, its pool and its infra, in that order.
    levels: list[float | None] = [None] * 3
    changes = []
    for price in prices:
        applies = [price.worker_id == worker.id, price.pool_id == worker.pool_id, "" != price.infra == worker.infra]
        if any(applies):
            levels[applies.index(True)] = price.hourly and price.hourly * (len(worker.gpus) if price.per_gpu else 1)
            changes.append((price.since.timestamp(), next((one for one in levels if one is not None), None)))
    return changes


def _out(price: Price) -> PriceOut:
    return {"applies_to": str(price), "hourly": price.hourly, "per_gpu": price.per_gpu, "since": price.since}
