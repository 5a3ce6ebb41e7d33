"""Which worker and which GPU a node should get: those that strand the least of what the pool's usual jobs could use."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pools.capacity import SLACK, Need, Room, Share, gpu_demand, gpu_matches
from skyweb.spec.values import Accelerator

MIX_SAMPLE_SIZE = 1000  # How many of a pool's latest jobs make its mix.
COMMONEST = 20  # Of the kinds of job in that mix, those that are weighed.

Mix = Mapping[tuple[Need, ...], int]  # A node's alternatives -> how often they were asked for.
Shares = Sequence[tuple[int, Share]]  # Each with its worker's id.
Gpus = tuple[tuple[float, int], ...]  # What is free of each GPU that is not full, and its model. Fullest first.
Demand = tuple[int, float, frozenset[int]]  # How many GPUs, how much of each, and of which models.
Cost = tuple[float, ...]
Ranked = tuple[float, float, float, float, Gpus, Gpus, int]  # A cost, the GPUs, those to take, and a place in `_seen`.
Kind = tuple[float, float, float, float, float]  # A weight, the mean CPUs and memory, and GPU per CPU and per GiB.


@dataclass(slots=True)
class EqualRooms:
    """The rooms that have the same left. Once there are none, it is never used again."""

    cpus: float
    memory: float
    gpus: Gpus
    is_idle: bool
    free: float
    moves: dict[Demand, list[tuple[Gpus, Gpus]]]  # Each way to meet a demand: what is taken, and what is left.
    worker_ids: list[int]
    usable: float | None = None


class RoomIndex:
    """A pool's rooms. Their scores are kept until they change, so every change goes through `take`."""

    def __init__(self, rooms: Iterable[Room], mix: Callable[[], Mix] = dict) -> None:
        self.rooms, self._mix = {room.worker_id: room for room in rooms}, mix
        models = Counter((gpu.name, gpu.memory) for room in self.rooms.values() for gpu in room.gpus)
        self._models, self._supply = {model: number for number, model in enumerate(models)}, list(models.values())
        self._filed: dict[int, EqualRooms] = {}  # By worker id.
        self._alike: dict[tuple[float, float, Gpus, bool], EqualRooms] = {}
        self._seen: list[EqualRooms] = []  # In order of appearance.
        self._rankings: dict[tuple[Need, bool], tuple[list[Ranked], int]] = {}  # With how much of `_seen` each covers.
        self._moves: defaultdict[Gpus, dict[Demand, list[tuple[Gpus, Gpus]]]] = defaultdict(dict)
        self._takers: dict[Gpus, list[tuple[float, Kind]]] = {}  # The kinds, with how much of the GPUs suits them.
        self._machines = defaultdict(list)
        for room in self.rooms.values():
            self._machines[id(room.used_gpus)].append(room.worker_id)
        self.housemates = len(self.rooms) - len(self._machines)  # Rooms that share the GPUs of another.
        self._changed = set(self.rooms)

    def take(self, shares: Iterable[tuple[int, Share]], times: int = 1) -> None:
        for worker_id, share in shares:
            if room := self.rooms.get(worker_id):
                room.take(share, times)
                self._changed.update(self._machines[id(room.used_gpus)])

    def without(self, shares: Iterable[tuple[int, Share]]) -> "RoomIndex":
        """A copy in which those shares are free."""
        gpus = {id(room.used_gpus): dict(room.used_gpus) for room in self.rooms.values()}
        room_index = RoomIndex(replace(room, used_gpus=gpus[id(room.used_gpus)]) for room in self.rooms.values())
        room_index.take(shares, -1)
        return room_index

    def only(self, worker_ids: Iterable[int]) -> "RoomIndex":
        """Some of the same rooms, to try things on. Leave them as they were."""
        return RoomIndex(self.rooms[worker_id] for worker_id in worker_ids if worker_id in self.rooms)

    def offers(self, need: Need, admits: Callable[[Room], bool], by_mix: bool) -> Iterator[tuple[Cost, Room, Share]]:
        """Every room that can meet the need now, best first. Stop reading before taking one."""
        self._file_changed()
        ranking, place = self._ranking(need, by_mix and not need.whole_worker), 0
        while place < len(ranking):
            ranked = ranking[place]
            taken, worker_ids = ranked[5], self._seen[ranked[6]].worker_ids
            if not worker_ids:
                del ranking[place]
                continue
            place += 1
            for room in map(self.rooms.__getitem__, worker_ids):
                if admits(room) and (share := room.offer(need)):
                    if len(taken) == 1:
                        share = replace(share, gpus=(next(index for index, gpu in self._gpus(room) if gpu in taken),))
                    yield ranked[:4], room, share

    def shortfalls(self, need: Need) -> dict[int, float]:
        """By worker id: the parts of the need's CPUs, memory and GPUs that are not free there, added up."""
        self._file_changed()
        count, fraction, _ = self._demand(need.accelerator)
        found = {}
        for alike in self._alike.values():
            short = 0.0
            if need.cpus > alike.cpus:
                short += 1 - alike.cpus / need.cpus
            if need.memory > alike.memory:
                short += 1 - alike.memory / need.memory
            if count:
                short += 1 - sum([min(free, fraction) for free, _ in alike.gpus[-count:]]) / (count * fraction)
            for worker_id in alike.worker_ids:
                found[worker_id] = short
        return found

    def _gpus(self, room: Room) -> list[tuple[int, tuple[float, int]]]:
        used, models = room.used_gpus, self._models
        return [(gpu.index, (round(1 - used.get(gpu.index, 0), 9), models[gpu.name, gpu.memory])) for gpu in room.gpus]

    def _file_changed(self) -> None:
        for worker_id in sorted(self._changed):
            room, old = self.rooms[worker_id], self._filed.get(worker_id)
            gpus = tuple(sorted([gpu for _, gpu in self._gpus(room) if gpu[0] > SLACK]))
            cpus, memory = round(room.cpus - room.used_cpus, 9), round(room.memory - room.used_memory, 9)
            left = max(0, cpus), max(0, memory), gpus, not room.occupants
            if not (alike := self._alike.get(left)):
                alike = self._alike[left] = EqualRooms(*left, sum(free for free, _ in gpus), self._moves[gpus], [])
                self._seen.append(alike)
            if alike is not old:
                self._filed[worker_id] = alike
                insort(alike.worker_ids, worker_id)
                if old:
                    old.worker_ids.remove(worker_id)
                    if not old.worker_ids:
                        del self._alike[old.cpus, old.memory, old.gpus, old.is_idle]
        self._changed.clear()

    def _ranking(self, need: Need, by_mix: bool) -> list[Ranked]:
        """Scores only what has appeared since this need was last asked for."""
        ranking, covered = self._rankings.get((need, by_mix), ([], 0))
        if covered == len(self._seen):
            return ranking
        self._rankings[need, by_mix] = ranking, len(self._seen)
        demand = self._demand(need.accelerator)
        wanted, least_cpus, least_memory = need.gpu_count, need.cpus - SLACK, need.memory - SLACK
        by_mix = by_mix and (demand[1] < 1 or self._has_choice)  # Reading the mix takes a query.
        for number, alike in enumerate(self._seen[covered:], covered):
            if not alike.worker_ids or alike.cpus < least_cpus or alike.memory < least_memory:
                continue
            if need.whole_worker and not alike.is_idle:
                continue
            if (moves := alike.moves.get(demand)) is None:
                moves = alike.moves[demand] = _moves(alike.gpus, *demand)
            if not moves:
                continue
            cpus, memory, gpus = alike.cpus - need.cpus, alike.memory - need.memory, alike.gpus
            lost, taken, kept = 0.0, moves[0][0], -1.0
            if by_mix and gpus:
                if alike.usable is None:
                    alike.usable = self._usable(alike.cpus, alike.memory, gpus)
                for some, left in moves:
                    if (usable := self._usable(cpus, memory, left) if left else 0) > kept:
                        lost, taken, kept = alike.usable - usable, some, usable
            # Among equals it is best fit, which keeps large workers whole and leaves idle ones free to be removed.
            insort(ranking, (round(lost / SLACK), alike.free - wanted, cpus, memory, gpus, taken, number))
        return ranking

    def _usable(self, cpus: float, memory: float, gpus: Gpus) -> float:
        """How much GPU each usual kind of job could put to work here, before CPUs or memory run out, by its weight."""
        if (takers := self._takers.get(gpus)) is None:
            takers = self._takers[gpus] = []
            for (count, fraction, models), kind in self._kinds.items():
                fitting = [free for free, model in gpus if free + SLACK >= fraction and model in models]
                if len(fitting) >= count:
                    takers.append((sum(fitting), kind))
        cpus, memory, usable = cpus + SLACK, memory + SLACK, 0.0
        for free, (weight, least_cpus, least_memory, per_cpu, per_gib) in takers:
            if least_cpus <= cpus and least_memory <= memory:
                fed = cpus * per_cpu if cpus * per_cpu < free else free  # Calling `min` would double the time.
                usable += weight * (memory * per_gib if memory * per_gib < fed else fed)
        return usable

    @cached_property
    def _has_choice(self) -> bool:
        return sum(bool(alike.gpus) for alike in self._filed.values()) > 1

    @cached_property
    def _kinds(self) -> dict[Demand, Kind]:
        """Jobs are of a kind if they want the same GPUs. It weighs more the commoner it is, and the scarcer those."""
        jobs: defaultdict[Demand, list[tuple[float, Need]]] = defaultdict(list)
        for alternatives, times in self._mix().items():
            sizes: dict[tuple[int, float], tuple[frozenset[int], Need]] = {}
            for need in alternatives:
                count, fraction, models = self._demand(need.accelerator)
                if models:
                    sizes[count, fraction] = models | sizes.get((count, fraction), (models, need))[0], need
            for (count, fraction), (models, need) in sizes.items():
                jobs[count, fraction, models].append((times / len(sizes), need))
        kinds = {}
        for demand, alike in jobs.items():
            total, gpus = sum(times for times, _ in alike), demand[0] * demand[1]
            cpus = sum(times * need.cpus for times, need in alike) / total
            memory = sum(times * need.memory for times, need in alike) / total
            weight = total / sum(self._supply[model] for model in demand[2])
            kinds[demand] = weight, cpus, memory, gpus / (cpus or SLACK**2), gpus / (memory or SLACK**2)
        return dict(sorted(kinds.items(), key=lambda item: -item[1][0])[:COMMONEST])

    def _demand(self, wanted: Accelerator | None) -> Demand:
        models = frozenset(number for model, number in self._models.items() if wanted and gpu_matches(wanted, *model))
        count, fraction = gpu_demand(wanted) if wanted else (0, 1)
        return count, fraction, models


def _moves(gpus: Gpus, count: int, fraction: float, models: frozenset[int]) -> list[tuple[Gpus, Gpus]]:
    fitting = [gpu for gpu in gpus if gpu[1] in models and gpu[0] + SLACK >= fraction]
    if len(fitting) < count:
        return []
    moves = []
    for taken in [[gpu] for gpu in dict.fromkeys(fitting)] if count == 1 else [fitting[:count]]:
        left = list(gpus)
        for free, model in taken:
            left.remove((free, model))
            if free > fraction + SLACK:
                insort(left, (round(free - fraction, 9), model))
        moves.append((tuple(taken), tuple(left)))
    return moves
