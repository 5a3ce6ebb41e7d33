"""What a task asks for, and the seats that meet it. Pure: plain values in, seats out."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from jobs.planner.packing import Cost, RoomIndex, Shares
from jobs.planner.request import Part, Request
from pools.capacity import SLACK, Room, Share

SHORTLIST = 8  # Room is kept or made among so many workers more than a task has nodes, however large the pool.


@dataclass(frozen=True)
class Placement:
    room: Room
    share: Share
    alternative: int
    lane: int | None = None  # See jobs/scheduler/prefetch.py.


def place(
    request: Request, room_index: RoomIndex, aversions: Mapping[int, float], max_gpus: float = math.inf
) -> list[list[Placement]] | None:
    """Takes a seat for every node, or for none."""
    parts = request.parts
    placements: list[list[Placement]] = [[] for _ in parts]
    spare_gpus = max_gpus - request.min_gpus if max_gpus < math.inf else max_gpus
    # The choosiest go first, so that a small member does not take the one worker that a large one fits.
    for index in sorted(range(len(parts)), key=lambda index: _size(parts[index]), reverse=True):
        spare_gpus += parts[index].min_gpus
        placements[index] = _place_part(request, parts[index], room_index, aversions, spare_gpus)
        if not placements[index]:
            room_index.take(shares_of(placements), -1)
            return None
        spare_gpus -= sum(one.share.gpu_count for one in placements[index])
    return placements


def would_take(request: Request, room_index: RoomIndex, max_gpus: float = math.inf) -> Shares:
    """Empty if it does not fit. The floor is left as it was."""
    shares = shares_of(place(request, room_index, {}, max_gpus) or [])
    room_index.take(shares, -1)
    return shares


def could_fit(request: Request, rooms: Sequence[Room], max_gpus: float = math.inf) -> bool:
    """The rooms may be copies of one, for workers that a pool could grow."""
    room_index = RoomIndex(replace(room.emptied(), worker_id=number) for number, room in enumerate(rooms))
    return place(request, room_index, {}, max_gpus) is not None


def allowed(request: Request, room: Room) -> bool:
    return request.by_admin or not room.admins_only


def suits(request: Request, room: Room) -> bool:
    """Whether one of its nodes could start there now."""
    return allowed(request, room) and any(room.offer(need) for part in request.parts for need in part.alternatives)


def shortlist(request: Request, rooms: Iterable[Room]) -> list[int]:
    """The first few of those rooms that suit it."""
    found: dict[int, None] = {}
    for room in rooms:
        if room.worker_id not in found and suits(request, room):
            found[room.worker_id] = None
            if len(found) == len(request.needs) + SHORTLIST:
                break
    return list(found)


def shares_of(placements: Iterable[Iterable[Placement]]) -> Shares:
    return [(one.room.worker_id, one.share) for part in placements for one in part]


def _place_part(
    request: Request, part: Part, room_index: RoomIndex, aversions: Mapping[int, float], max_gpus: float
) -> list[Placement]:
    # A group goes by best fit alone, as in `could_fit`: any other way might fail to seat it in an empty pool.
    by_mix, most = len(request.parts) == 1, max_gpus / part.nodes + SLACK

    def found(index: int, marked: bool) -> Iterator[tuple[float, Cost, Placement]]:
        def admits(room: Room) -> bool:
            return (room.worker_id in aversions) == marked and allowed(request, room)

        for cost, room, share in room_index.offers(part.alternatives[index], admits, by_mix):
            if share.gpu_count <= most:
                yield aversions.get(room.worker_id, 0), cost, Placement(room, share, index)

    # All of a task's nodes get the same alternative.
    choices = []
    for index in range(len(part.alternatives)):
        offers = list(islice(found(index, False), 1 if part.nodes == 1 else part.nodes + room_index.housemates))
        if aversions:
            offers = sorted([*offers, *islice(found(index, True), len(aversions))], key=lambda offer: offer[:2])
        if len(offers) >= part.nodes:
            choices.append(offers)
    if not part.ordered:
        choices.sort(key=lambda offers: offers[part.nodes - 1][:2])
    for offers in choices:
        placements: list[Placement] = []
        machines = set()
        for *_, offer in offers:
            room, need = offer.room, part.alternatives[offer.alternative]
            # Asked again, because workers on one machine share its GPUs.
            if share := room.offer(need) if id(room.used_gpus) in machines else offer.share:
                room_index.take([(room.worker_id, share)])
                machines.add(id(room.used_gpus))
                placements.append(Placement(room, share, offer.alternative))
            if len(placements) == part.nodes:
                return placements
        room_index.take(shares_of([placements]), -1)
    return []


def _size(part: Part) -> tuple[float, ...]:
    need = part.alternatives[0]
    return need.whole_worker, need.accelerator.count if need.accelerator else 0, need.cpus, need.memory, part.nodes
