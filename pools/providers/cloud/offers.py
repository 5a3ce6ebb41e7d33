"""Pure functions that turn price lists into the offers that fit a task's resources, cheapest first."""

from collections import Counter
from collections.abc import Mapping

from pools.capacity import Room, need_of
from pools.providers.base import Offer
from pools.providers.cloud.boot import ABILITIES
from pools.providers.cloud.prices import InstanceType, PriceList
from skyweb.base.errors import Refused
from skyweb.protocol import Gpu
from skyweb.spec.values import Resources

DEFAULT_MIN_MEMORY = 4  # GiB, for a task file that sets no `memory`.
MAX_TYPES_PER_ZONE = 3
# An offer's on-demand price may be at most this many times that of the cheapest offer. Otherwise a shortage of 1-GPU
# machines could lead to renting an 8-GPU machine.
MAX_PRICE_RATIO = 2


def fitting_offers(by_region: Mapping[str, PriceList], resources: Resources, zone: str, spot: bool) -> list[Offer]:
    """Returns the offers that fit, cheapest first, within MAX_PRICE_RATIO and MAX_TYPES_PER_ZONE.

    An empty `zone` means any zone. Returns an empty list if no instance type fits. Raises Refused if all that fit cost
    more than `max_hourly_cost`.
    """
    need, named_type = need_of(resources), named_instance_type(resources)

    def fits(instance_type: InstanceType) -> bool:
        if named_type:
            eligible = instance_type.name == named_type
        else:
            eligible = instance_type.ordinary and bool(instance_type.gpus) == bool(need.accelerator)
            eligible = eligible and instance_type.memory >= (need.memory or DEFAULT_MIN_MEMORY)
        return eligible and bool(_room_of(instance_type).offer(need))

    candidates = [
        (instance_type.price, offer)
        for region, prices in by_region.items()
        for instance_type in filter(fits, prices.types)
        for offer in _offers_by_zone(instance_type, region, prices, spot)
        if zone in ("", offer.place)
    ]
    if not candidates:
        return []
    candidates.sort(key=lambda candidate: _cost(candidate[1]))
    (base_price, cheapest), max_cost = candidates[0], resources.max_hourly_cost
    if max_cost and _cost(cheapest) > max_cost:
        raise Refused(
            f"The cheapest instance that fits, {cheapest.instance_type}, costs ${cheapest.hourly_cost:g} an hour, and"
            f" max_hourly_cost is ${max_cost:g}. Raise it, or ask for less."
        )
    offers, per_zone = [], Counter[str]()
    for on_demand_price, offer in candidates:
        affordable = on_demand_price <= MAX_PRICE_RATIO * base_price and (not max_cost or _cost(offer) <= max_cost)
        if affordable and per_zone[offer.place] < MAX_TYPES_PER_ZONE:
            per_zone[offer.place] += 1
            offers.append(offer)
    return offers


def gpu_offers(by_region: Mapping[str, PriceList]) -> list[Offer]:
    """Returns the cheapest on-demand offer and the cheapest spot offer of each GPU instance type in each region."""
    groups = (
        _offers_by_zone(instance_type, region, prices, spot)
        for region, prices in by_region.items()
        for instance_type in prices.types
        if instance_type.gpus and instance_type.ordinary
        for spot in (False, True)
    )
    return [min(offers, key=_cost) for offers in groups if offers]


def named_instance_type(resources: Resources) -> str:
    return (resources.instance_type or "").strip().lower()


def _offers_by_zone(instance_type: InstanceType, region: str, prices: PriceList, spot: bool) -> list[Offer]:
    name, zones = instance_type.name, instance_type.zones
    costs = prices.spot.get(name, {}) if spot else dict.fromkeys(zones, instance_type.price)
    room, priced_on = _room_of(instance_type), (prices.spot_at if spot else prices.listed_at).date()
    return [Offer(room, zone, name, spot, costs[zone], priced_on, region) for zone in zones if zone in costs]


def _room_of(instance_type: InstanceType) -> Room:
    gpus = [Gpu(index, instance_type.gpu, instance_type.gpu_memory) for index in range(instance_type.gpus)]
    return Room(0, instance_type.cpus, instance_type.memory, gpus, abilities=ABILITIES)


def _cost(offer: Offer) -> float:
    return offer.hourly_cost or 0
