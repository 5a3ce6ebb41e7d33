"""What `skyweb gpus` shows: the pools' GPUs, the clusters' nodes and partitions, and the machines for rent."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from datetime import date, datetime

from pools.access import visible_pools
from pools.capacity import gpu_matches
from pools.infra import stock
from pools.models import Infra, Worker, WorkerStatus
from pools.providers.base import Offer, ProviderError, Stock
from pools.providers.registry import provider_of
from pools.workers.rooms import load_rooms
from skyweb.base.errors import Refused
from skyweb.spec.values import Accelerator
from users.access import Caller, visible_workspaces


@dataclass(frozen=True)
class PoolGpus:
    pool: str
    gpu: str
    gpus: int
    free_gpus: float


@dataclass(frozen=True)
class Nodes(Stock):
    infra: str = ""
    counted_at: datetime | None = None


@dataclass(frozen=True)
class Rental:
    """An instance type, with its lowest prices on one infra in US dollars an hour."""

    infra: str
    gpu: str
    gpus: int
    instance_type: str
    cpus: float
    memory: float
    place: str
    hourly_cost: float | None
    spot_hourly_cost: float | None
    priced_on: date | None


@dataclass(frozen=True)
class Availability:
    pools: list[PoolGpus]
    nodes: list[Nodes] = field(default_factory=list)
    rentals: list[Rental] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # By infra name: why its stock or prices are stale or missing.


def visible_infra(caller: Caller) -> list[Infra]:
    workspaces = list(visible_workspaces(caller))
    rows = Infra.objects.order_by("name")
    return [row for row in rows if caller.is_admin or any(one.allows_infra(str(row)) for one in workspaces)]


def available(caller: Caller, gpu: str = "", refresh: bool = True) -> Availability:
    """The pools' GPUs, cluster nodes and rentable machines that the caller may use. `gpu` filters by GPU name."""

    def wanted(name: str) -> bool:
        return not gpu or gpu_matches(Accelerator(gpu), name, None)

    if refresh:
        stock.refresh(visible_infra(caller))
    found = Availability([one for one in _in_pools(caller) if wanted(one.gpu)])
    for row in visible_infra(caller):
        try:
            provider = provider_of(row)
            counted = (one for one in provider.stock or () if wanted(one.gpu))
            found.nodes.extend(Nodes(**asdict(one), infra=str(row), counted_at=row.stock_at) for one in counted)
            found.rentals.extend(one for one in _rentals(str(row), provider.catalogue()) if wanted(one.gpu))
        except (Refused, ProviderError) as error:
            found.errors[str(row)] = str(error)
        if row.stock_error:
            found.errors[str(row)] = row.stock_error
    found.rentals.sort(key=lambda one: (one.gpu, one.gpus, one.hourly_cost or one.spot_hourly_cost or 0))
    return found


def _in_pools(caller: Caller) -> list[PoolGpus]:
    workers = list(Worker.objects.exclude(state=Worker.State.GONE))
    rooms, pools = load_rooms(workers), {pool.id: pool.name for pool in visible_pools(caller)}
    free = defaultdict(list)
    for worker in workers:
        room = rooms[worker.id]
        for gpu in room.gpus if worker.pool_id in pools else ():
            free[pools[worker.pool_id], gpu.name].append(room.free_of(gpu) * (worker.status == WorkerStatus.READY))
    return [PoolGpus(pool, name, len(left), round(sum(left), 6)) for (pool, name), left in sorted(free.items())]


def _rentals(infra: str, offers: list[Offer]) -> list[Rental]:
    by_type = defaultdict(list)
    for offer in sorted(offers, key=lambda offer: (offer.spot, offer.hourly_cost or 0)):
        if offer.room.gpus:
            by_type[offer.instance_type].append(offer)
    rentals = []
    for name, (first, *others) in by_type.items():
        room, spot = first.room, next((one.hourly_cost for one in (first, *others) if one.spot), None)
        prices = None if first.spot else first.hourly_cost, spot, first.priced_on
        size = room.gpus[0].name, len(room.gpus), name, room.cpus, room.memory
        rentals.append(Rental(infra, *size, first.place, *prices))
    return rentals
