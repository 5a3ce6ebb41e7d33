"""Which instances would do, and in what order to try them. Pure: plain values in, offers out."""

from collections import Counter
from collections.abc import Collection, Sequence

from pools.capacity import Room, need_of
from pools.providers.base import Offer
from pools.providers.ec2.api import region_of
from pools.providers.ec2.prices import InstanceType, PriceList
from skyweb.base.errors import Refused
from skyweb.protocol import Gpu
from skyweb.spec.values import Resources

ABILITIES = ("containers", "fuse", "git", "machine-image", "mounts", "rclone")  # As ec2_boot sets a machine up.
LEAST_MEMORY = 4  # GiB, unless a file asks for less.
TYPES_PER_ZONE = 3
# A shortage of one GPU is no reason to rent eight: a stand-in lists for at most this many times the cheapest type.
MOST_DEARER = 2


def fitting(lists: Sequence[PriceList], resources: Resources, place: str, spot: bool) -> list[Offer]:
    """The cheapest first. `place` is a zone, or empty."""
    need, named = need_of(resources), (resources.instance_type or "").strip().lower()

    def serves(kind: InstanceType) -> bool:
        by_size = kind.ordinary and bool(kind.gpus) == bool(need.accelerator)
        by_size = by_size and kind.memory >= (need.memory or LEAST_MEMORY)
        return (kind.name == named if named else by_size) and bool(_room(kind).offer(need))

    found = [
        (kind.price, offer)
        for prices in lists
        for kind in filter(serves, prices.types)
        for offer in offers_of(kind, prices, spot)
        if place in ("", offer.place)
    ]
    if not found:
        what = " with ".join(filter(None, [named, str(need)])) or "a CPU"
        raise Refused(
            f"EC2 has no {'spot' if spot else 'on-demand'} x86 instance in {place or 'its regions'} for {what}."
            " `skyweb gpus` lists its GPUs."
        )
    found.sort(key=lambda pair: pair[1].hourly_cost or 0)
    cheapest, most = found[0][1], resources.max_hourly_cost
    if most and (cheapest.hourly_cost or 0) > most:
        raise Refused(
            f"The cheapest instance that fits, {cheapest.instance_type}, costs ${cheapest.hourly_cost:g} an hour, and"
            f" max_hourly_cost is ${most:g}. Raise it, or ask for less."
        )
    offers, taken = [], Counter[str]()
    for listed_price, offer in found:
        affordable = listed_price <= MOST_DEARER * found[0][0] and (not most or (offer.hourly_cost or 0) <= most)
        if affordable and taken[offer.place] < TYPES_PER_ZONE:
            taken[offer.place] += 1
            offers.append(offer)
    return offers


def offers_of(kind: InstanceType, prices: PriceList, spot: bool) -> list[Offer]:
    by_zone = prices.spot.get(kind.name, {}) if spot else dict.fromkeys(kind.zones, kind.price)
    room, day = _room(kind), (prices.spot_at if spot else prices.listed_at).date()
    zones = [zone for zone in kind.zones if zone in by_zone]
    return [Offer(room, zone, kind.name, spot, by_zone[zone], day, region_of(zone)) for zone in zones]


def spread(offers: Sequence[Offer], occupied: Sequence[str], preempted: Collection[str]) -> list[Offer]:
    """Zones that have just taken a machine back come last. Before them the emptiest comes first, then the cheapest."""
    return sorted(offers, key=lambda offer: (offer.place in preempted, occupied.count(offer.place)))


def _room(kind: InstanceType) -> Room:
    gpus = [Gpu(index, kind.gpu, kind.gpu_memory) for index in range(kind.gpus)]
    return Room(0, kind.cpus, kind.memory, gpus, abilities=ABILITIES)
