"""Finds a worker and a share for every node of one request, or for none of them.

`place` takes a Request and a RoomIndex, and returns a Placement for each node. It is greedy: the largest part goes
first, and each part takes the best rooms that the index offers for one of its alternatives. `would_take` and
`could_fit` ask the same question without using up the rooms.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from jobs.planner.packing import Cost, RoomIndex, Shares
from jobs.planner.request import Part, Request
from pools.capacity import SLACK, Room, Share

# Reservations and preemption search a shortlist of workers, so that their cost does not grow with the pool. The
# shortlist has one worker for each node of the request, plus this many.
SHORTLIST_EXTRA = 8
ANYONE = -1  # As a request's owner, it asks where the request would fit if all workers could mix users.


@dataclass(frozen=True)
class Placement:
    room: Room
    share: Share
    alternative: int  # The position of the chosen Need in the part's `alternatives`.
    # For a prefetched job, the id of the lane that it waits in. See jobs/scheduler/prefetch.py.
    lane: int | None = None


class Candidate(NamedTuple):
    aversion: float
    cost: Cost
    placement: Placement

    @property
    def worker_id(self) -> int:
        return self.placement.room.worker_id


def place(
    request: Request,
    index: RoomIndex,
    aversions: Mapping[int, float],
    max_gpus: float = math.inf,
    warm: Iterable[set[int]] | None = None,
) -> list[list[Placement]] | None:
    """Takes a share from the index for every node, and returns the placements by part and then by rank.

    If any node does not fit, it takes nothing and returns None. Workers with a lower aversion are preferred.
    `warm` has sets of worker ids, warmest first, and is read only once the request is known to fit.
    """
    parts = request.parts
    if len(parts) > 1 or len(index.rooms) == 1:  # A group's member could take the only room that a later one fits.
        warm = None
    placements: list[list[Placement]] = [[] for _ in parts]
    # The GPUs that remain under `max_gpus` after subtracting the minimum for each part that has yet to be placed.
    spare_gpus = max_gpus - request.min_gpus if max_gpus < math.inf else max_gpus
    # The largest part goes first, so that a small part does not take the only worker that a large part fits.
    for position in sorted(range(len(parts)), key=lambda position: _size(parts[position]), reverse=True):
        spare_gpus += parts[position].min_gpus
        placements[position] = _place_part(request, parts[position], index, aversions, spare_gpus, warm)
        if not placements[position]:
            index.take(shares_of(placements), -1)
            return None
        spare_gpus -= sum(placement.share.gpu_count for placement in placements[position])
    return placements


def would_take(request: Request, index: RoomIndex, max_gpus: float = math.inf) -> Shares:
    """Returns the shares that `place` would take, or [] if the request does not fit. The index is left unchanged."""
    shares = shares_of(place(request, index, {}, max_gpus) or [])
    index.take(shares, -1)
    return shares


def could_fit(request: Request, rooms: Sequence[Room], max_gpus: float = math.inf) -> bool:
    """Whether the request would fit if the rooms were empty."""
    # Give each room its own worker id. Rooms that stand for a pool's future workers all have the same id, and the index
    # would keep only one of them.
    index = RoomIndex(replace(room.emptied(), worker_id=number) for number, room in enumerate(rooms))
    return place(request, index, {}, max_gpus) is not None


def may_use(request: Request, room: Room) -> bool:
    if room.worker_id in request.excluded:
        return False
    if room.users and request.owner != ANYONE and room.others(request.owner):
        return False
    return request.by_admin or not room.admins_only


def fits_a_node(request: Request, room: Room) -> bool:
    """Whether any one node of the request could start in the room now."""
    return may_use(request, room) and any(room.offer(need) for part in request.parts for need in part.alternatives)


def shortlist(request: Request, rooms: Iterable[Room]) -> list[int]:
    """Returns the worker ids of the first rooms that fit a node of the request: one per node, plus SHORTLIST_EXTRA."""
    worker_ids: dict[int, None] = {}
    for room in rooms:
        if room.worker_id not in worker_ids and fits_a_node(request, room):
            worker_ids[room.worker_id] = None
            if len(worker_ids) == len(request.needs) + SHORTLIST_EXTRA:
                break
    return list(worker_ids)


def shares_of(placements: Iterable[Iterable[Placement]]) -> Shares:
    return [(placement.room.worker_id, placement.share) for part in placements for placement in part]


def _place_part(
    request: Request,
    part: Part,
    index: RoomIndex,
    aversions: Mapping[int, float],
    max_gpus: float,
    warm: Iterable[set[int]] | None,
) -> list[Placement]:
    """Takes a share for each of the part's nodes, all for the same alternative. Returns [] if no alternative fits."""
    # A group of tasks is placed without regard to the pool's mix, as routing does in `could_fit`. If the rooms were
    # ranked differently here, a group that routing accepted might not fit even in an empty pool.
    by_mix, max_gpus_per_node = len(request.parts) == 1, max_gpus / part.nodes + SLACK

    def candidates_for(alternative: int, with_aversion: bool, among: set[int] | None = None) -> Iterator[Candidate]:
        def accepts(room: Room) -> bool:
            return (room.worker_id in aversions) == with_aversion and may_use(request, room)

        for cost, room, share in index.candidates(part.alternatives[alternative], accepts, by_mix, among):
            if share.gpu_count <= max_gpus_per_node:
                yield Candidate(aversions.get(room.worker_id, 0), cost, Placement(room, share, alternative))

    # Collect the best rooms for each alternative. A multi-node part collects extra rooms if workers share a machine,
    # because two of those rooms may offer the same GPU.
    options = []
    for alternative in range(len(part.alternatives)):
        wanted = 1 if part.nodes == 1 else part.nodes + index.shared_rooms
        candidates = list(islice(candidates_for(alternative, False), wanted))
        if aversions:
            candidates += islice(candidates_for(alternative, True), len(aversions))
            candidates.sort(key=lambda candidate: candidate[:2])
        if len(candidates) >= part.nodes:
            options.append(candidates)
    if not part.ordered:  # Compare the alternatives by the worst of the rooms that each would need.
        options.sort(key=lambda candidates: candidates[part.nodes - 1][:2])
    if warm and options:
        # The first choice stays among the options, in case the warm rooms share a GPU that several nodes would need.
        search = partial(candidates_for, options[0][0].placement.alternative, False)
        options.insert(0, _warmer(options[0][: part.nodes], warm, search))
    for candidates in options:
        placements: list[Placement] = []
        machines = set()
        for *_, candidate in candidates:
            room, need = candidate.room, part.alternatives[candidate.alternative]
            # If an earlier node went to the same machine, it may have taken this candidate's GPU, so get a new share.
            # A task's nodes may share its ports, since often only one of them listens.
            if share := room.offer(replace(need, ports=())) if id(room.used_gpus) in machines else candidate.share:
                share = replace(share, ports=candidate.share.ports) if need.ports else share
                share = room.given_to(request.owner, share)
                index.take([(room.worker_id, share)])
                machines.add(id(room.used_gpus))
                placements.append(Placement(room, share, candidate.alternative))
            if len(placements) == part.nodes:
                return placements
        index.take(shares_of([placements]), -1)
    return []


def _warmer(
    chosen: list[Candidate], warm: Iterable[set[int]], search: Callable[[set[int]], Iterator[Candidate]]
) -> list[Candidate]:
    """Replaces each of the chosen rooms with a warmer one, if there is one that packs as well.

    `search` yields the candidates among some workers, best first. A room with an aversion is never replaced.
    """
    kept = [one for one in chosen if one.aversion]
    cold = [one for one in chosen if not one.aversion]
    for worker_ids in warm:
        kept += [one for one in cold if one.worker_id in worker_ids]
        cold = [one for one in cold if one.worker_id not in worker_ids]
        if cold and (others := worker_ids - {one.worker_id for one in kept}):
            for candidate in islice(search(others), len(cold) + SHORTLIST_EXTRA):
                if replaced := next((one for one in reversed(cold) if _packs_as_well(candidate, one)), None):
                    kept.append(candidate)
                    cold.remove(replaced)
                if not cold or candidate.cost[0] > cold[-1].cost[0]:
                    break
        if not cold:
            break
    return kept + cold


def _packs_as_well(warm: Candidate, cold: Candidate) -> bool:
    """Whether the warm room strands no more GPU, breaks up no larger set of free GPUs, and shuts no more users out."""
    (drop, gpus_left, *_), (cold_drop, cold_gpus_left, *_) = warm.cost, cold.cost
    room = warm.placement.room
    if drop > cold_drop or (_would_shut_out(room) and not _would_shut_out(cold.placement.room)):
        return False
    joins_gpu_jobs = warm.placement.share.gpus and any(used > SLACK for used in room.used_gpus.values())
    return bool(joins_gpu_jobs) or gpus_left <= cold_gpus_left + SLACK


def _would_shut_out(room: Room) -> bool:
    """Whether the room takes one user at a time, and has none now."""
    return room.users is not None and not any(room.users.values())


def _size(part: Part) -> tuple[float, ...]:
    need = part.alternatives[0]
    return need.whole_worker, need.accelerator.count if need.accelerator else 0, need.cpus, need.memory, part.nodes
