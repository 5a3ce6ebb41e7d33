"""What a task asks for, and the seats that meet it. Pure: plain values in, seats out."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from jobs.planner.packing import Cost, Floor, Shares
from pools.capacity import SLACK, Need, Room, Share
from skyweb.base.wording import listed

SHORTLIST = 8  # Room is kept or made among so many workers more than a task has nodes, however large the pool.


@dataclass(frozen=True)
class Part:
    """One task's nodes. Each goes on a different worker."""

    alternatives: tuple[Need, ...]
    ordered: bool = False
    nodes: int = 1
    time_limit: float | None = None
    preemptible: bool = False

    def __str__(self) -> str:
        needs = " or ".join(dict.fromkeys(map(str, self.alternatives)))
        return needs if self.nodes == 1 else f"{self.nodes} nodes of {needs}"

    @cached_property
    def least_gpus(self) -> float:
        return self.nodes * min(need.gpu_count for need in self.alternatives)


@dataclass(frozen=True)
class Request:
    """What must start together or not at all: one task, or every member of a group."""

    parts: tuple[Part, ...]
    by_admin: bool = False
    owner: int = 0
    workspace: int = 0

    def __str__(self) -> str:
        return listed(self.parts)

    @property
    def requires(self) -> list[str]:
        return sorted({word for part in self.parts for need in part.alternatives for word in need.requires})

    @property
    def payer(self) -> tuple[int, int]:
        return self.owner, self.workspace

    @property
    def least_gpus(self) -> float:
        """Not counting those that come with a whole worker."""
        return sum(part.least_gpus for part in self.parts)

    @cached_property
    def needs(self) -> list[Need]:
        """Each node's first choice."""
        return [part.alternatives[0] for part in self.parts for _ in range(part.nodes)]

    @cached_property
    def time_limit(self) -> float:
        return max(part.time_limit or math.inf for part in self.parts)


@dataclass(frozen=True)
class Seat:
    room: Room
    share: Share
    alternative: int
    lane: int | None = None  # See jobs/scheduler/prefetch.py.


def seat(
    request: Request, floor: Floor, aversions: Mapping[int, float], most_gpus: float = math.inf
) -> list[list[Seat]] | None:
    """Takes a seat for every node, or for none."""
    parts = request.parts
    seats: list[list[Seat]] = [[] for _ in parts]
    spare_gpus = most_gpus - request.least_gpus if most_gpus < math.inf else most_gpus
    # The choosiest go first, so that a small member does not take the one worker that a large one fits.
    for index in sorted(range(len(parts)), key=lambda index: _size(parts[index]), reverse=True):
        spare_gpus += parts[index].least_gpus
        seats[index] = _seat_part(request, parts[index], floor, aversions, spare_gpus)
        if not seats[index]:
            floor.take(shares_of(seats), -1)
            return None
        spare_gpus -= sum(one.share.gpu_count for one in seats[index])
    return seats


def would_take(request: Request, floor: Floor, most_gpus: float = math.inf) -> Shares:
    """Empty if it does not fit. The floor is left as it was."""
    shares = shares_of(seat(request, floor, {}, most_gpus) or [])
    floor.take(shares, -1)
    return shares


def could_fit(request: Request, rooms: Sequence[Room], most_gpus: float = math.inf) -> bool:
    """The rooms may be copies of one, for workers that a pool could grow."""
    floor = Floor(replace(room.emptied(), worker_id=number) for number, room in enumerate(rooms))
    return seat(request, floor, {}, most_gpus) is not None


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


def shares_of(seats: Iterable[Iterable[Seat]]) -> Shares:
    return [(one.room.worker_id, one.share) for part in seats for one in part]


def _seat_part(
    request: Request, part: Part, floor: Floor, aversions: Mapping[int, float], most_gpus: float
) -> list[Seat]:
    # A group goes by best fit alone, as in `could_fit`: any other way might fail to seat it in an empty pool.
    by_mix, most = len(request.parts) == 1, most_gpus / part.nodes + SLACK

    def found(index: int, marked: bool) -> Iterator[tuple[float, Cost, Seat]]:
        def admits(room: Room) -> bool:
            return (room.worker_id in aversions) == marked and allowed(request, room)

        for cost, room, share in floor.offers(part.alternatives[index], admits, by_mix):
            if share.gpu_count <= most:
                yield aversions.get(room.worker_id, 0), cost, Seat(room, share, index)

    # All of a task's nodes get the same alternative.
    choices = []
    for index in range(len(part.alternatives)):
        offers = list(islice(found(index, False), 1 if part.nodes == 1 else part.nodes + floor.housemates))
        if aversions:
            offers = sorted([*offers, *islice(found(index, True), len(aversions))], key=lambda offer: offer[:2])
        if len(offers) >= part.nodes:
            choices.append(offers)
    if not part.ordered:
        choices.sort(key=lambda offers: offers[part.nodes - 1][:2])
    for offers in choices:
        seats: list[Seat] = []
        machines = set()
        for *_, offer in offers:
            room, need = offer.room, part.alternatives[offer.alternative]
            # Asked again, because workers on one machine share its GPUs.
            if share := room.offer(need) if id(room.used_gpus) in machines else offer.share:
                floor.take([(room.worker_id, share)])
                machines.add(id(room.used_gpus))
                seats.append(Seat(room, share, offer.alternative))
            if len(seats) == part.nodes:
                return seats
        floor.take(shares_of([seats]), -1)
    return []


def _size(part: Part) -> tuple[float, ...]:
    need = part.alternatives[0]
    return need.whole_worker, need.accelerator.count if need.accelerator else 0, need.cpus, need.memory, part.nodes
