"""Ranks the workers and GPUs that could run one node, so that as little GPU as possible is stranded.

A RoomIndex takes a pool's rooms and its mix, which counts what the pool's recent jobs asked for. Given a Need,
`candidates` yields each room that can meet it, best first, with the share to take.

A room's score is how much of its free GPU the jobs of the mix could use. Half a GPU is worth nothing if every job
wants a whole one, and nor is a GPU whose worker has no CPU left. The best room is the one whose score drops the least
when the node is added. Ties go to the tightest fit. A worker that takes one user at a time goes first among those ties
if it already runs that user's jobs, since nobody else can use what it has left. If it is empty, it goes after an equal
worker that can mix users.

To stay fast in a large pool, rooms with equal free resources are scored once, as one EqualRooms. Each Need's ranking is
cached, and only the EqualRooms that are new since its last use are added to it. The hot loops use plain tuples.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pools.capacity import SLACK, Need, Room, Share, copied, gpu_demand, gpu_matches
from skyweb.spec.values import Accelerator

MIX_SAMPLE_SIZE = 1000  # A pool's mix is counted over this many of its latest jobs.
MAX_JOB_KINDS = 20  # A room's score considers at most this many JobKinds: those with the highest weights.
# A room that takes one user at a time is ranked as if it had this many more CPUs left: when in use, and when empty.
IN_USE_BIAS, EMPTY_BIAS = -1e6, SLACK

Mix = Mapping[tuple[Need, ...], int]  # A node's alternatives -> how many recent nodes asked for them.
Shares = Sequence[tuple[int, Share]]  # (worker id, share)
# (free fraction, model number) for each GPU that is not fully used, least free first. A model number is the number that
# a RoomIndex gives to one GPU name and memory size.
FreeGpus = tuple[tuple[float, int], ...]
GpuDemand = tuple[int, float, frozenset[int]]  # (number of GPUs, fraction of each, acceptable model numbers)
GpuChoice = tuple[FreeGpus, FreeGpus]  # One way to meet a GpuDemand: (the GPUs to use, what is free afterwards)
# The cost of putting a node in a room: (drop in the room's score, GPUs left, CPUs left, GiB left). Lower is better.
Cost = tuple[float, ...]
# One EqualRooms in a Need's ranking: (the four numbers of a Cost, its free GPUs, the GPUs that the node would use, its
# position in `RoomIndex._all_groups`)
Ranked = tuple[float, float, float, float, FreeGpus, FreeGpus, int]
# A summary of the mix's nodes that have the same GpuDemand:
# (weight in a room's score, mean CPUs, mean GiB of memory, GPUs per CPU, GPUs per GiB)
JobKind = tuple[float, float, float, float, float]


@dataclass(slots=True)
class EqualRooms:
    """Rooms with the same free resources. An emptied EqualRooms is never reused, so rankings may drop it."""

    cpus: float
    memory: float
    gpus: FreeGpus
    is_idle: bool
    bias: float
    free_gpus: float
    # Caches the results of `_gpu_choices`. All EqualRooms with the same `gpus` share this dict.
    gpu_choices: dict[GpuDemand, list[GpuChoice]]
    worker_ids: list[int]
    score: float | None = None  # How much of the free GPU the pool's mix could use. Computed on first use.


class RoomIndex:
    """A pool's rooms, indexed by their free resources. Change a room only through `take`, or the index goes stale."""

    def __init__(self, rooms: Iterable[Room], mix: Callable[[], Mix] = dict) -> None:
        self.rooms, self._mix = {room.worker_id: room for room in rooms}, mix
        models = Counter((gpu.name, gpu.memory) for room in self.rooms.values() for gpu in room.gpus)
        self._model_numbers = {model: number for number, model in enumerate(models)}
        self._model_counts = list(models.values())  # How many GPUs the pool has, by model number.
        self._group_by_worker: dict[int, EqualRooms] = {}
        # The EqualRooms that still have rooms, by (free CPUs, free memory, free GPUs, whether idle, bias).
        self._groups: dict[tuple[float, float, FreeGpus, bool, float], EqualRooms] = {}
        # Every EqualRooms so far, even if now empty. Rankings refer to them by position, so only append.
        self._all_groups: list[EqualRooms] = []
        # (need, by_mix) -> (the EqualRooms that fit the need, best first; how many of `_all_groups` have been checked)
        self._rankings: dict[tuple[Need, bool], tuple[list[Ranked], int]] = {}
        self._gpu_choices: defaultdict[FreeGpus, dict[GpuDemand, list[GpuChoice]]] = defaultdict(dict)
        # A room's free GPUs -> [(how many of them a JobKind could use, that JobKind)], for each JobKind that fits.
        self._fitting_kinds: dict[FreeGpus, list[tuple[float, JobKind]]] = {}
        # The rooms of workers on one machine have the same `used_gpus` dict, so its id stands for the machine.
        self._workers_by_machine = defaultdict(list)
        for room in self.rooms.values():
            self._workers_by_machine[id(room.used_gpus)].append(room.worker_id)
        # How many rooms there are beyond the first on each machine. It is 0 if no workers share GPUs.
        self.shared_rooms = len(self.rooms) - len(self._workers_by_machine)
        self._changed = set(self.rooms)  # The ids of the workers whose rooms may have to move to another EqualRooms.

    def take(self, shares: Iterable[tuple[int, Share]], times: int = 1) -> None:
        """Marks the shares as used, or with `times=-1` as free again. Workers outside this index are skipped."""
        for worker_id, share in shares:
            if room := self.rooms.get(worker_id):
                room.take(share, times)
                self._changed.update(self._workers_by_machine[id(room.used_gpus)])

    def without(self, shares: Iterable[tuple[int, Share]]) -> "RoomIndex":
        """Returns a new index with copies of the rooms, in which `shares` are marked as free."""
        index = RoomIndex(copied(self.rooms.values()))
        index.take(shares, -1)
        return index

    def subset(self, worker_ids: Iterable[int]) -> "RoomIndex":
        """Returns an index of some of the rooms. They are not copied, so the caller must undo each `take` on it."""
        return RoomIndex(self.rooms[worker_id] for worker_id in worker_ids if worker_id in self.rooms)

    def candidates(
        self, need: Need, accepts: Callable[[Room], bool], by_mix: bool, among: set[int] | None = None
    ) -> Iterator[tuple[Cost, Room, Share]]:
        """Yields each room that passes `accepts` and can meet the need now, best first.

        Without `by_mix`, the rooms are ranked only by how tightly the need fits. `among` limits the search to some
        worker ids, faster than `accepts` can. Stop iterating before calling `take`, which makes the ranking stale.
        """
        self._regroup_changed()
        ranking, position = self._ranking(need, by_mix and not need.whole_worker), 0
        while position < len(ranking):
            ranked = ranking[position]
            chosen, worker_ids = ranked[5], self._all_groups[ranked[6]].worker_ids
            if not worker_ids:
                del ranking[position]
                continue
            position += 1
            if among is not None:
                worker_ids = sorted(among.intersection(worker_ids))
            for room in map(self.rooms.__getitem__, worker_ids):
                if accepts(room) and (share := room.offer(need)):
                    if len(chosen) == 1:  # Use the GPU that the ranking chose, which `offer` may not have picked.
                        gpu_index = next(number for number, gpu in self._gpus(room) if gpu in chosen)
                        share = replace(share, gpus=(gpu_index,))
                    yield ranked[:4], room, share

    def shortfalls(self, need: Need) -> dict[int, float]:
        """Returns how far each worker is from fitting the need, by worker id.

        The measure is the sum of the fractions of the need's CPUs, memory and GPUs that are not free there, plus 1 if
        one of its ports is not.
        """
        self._regroup_changed()
        count, fraction, _ = self._gpu_demand(need.accelerator)
        shortfalls = {}
        for group in self._groups.values():
            shortfall = 0.0
            if need.cpus > group.cpus:
                shortfall += 1 - group.cpus / need.cpus
            if need.memory > group.memory:
                shortfall += 1 - group.memory / need.memory
            if count:
                shortfall += 1 - sum([min(free, fraction) for free, _ in group.gpus[-count:]]) / (count * fraction)
            for worker_id in group.worker_ids:
                shortfalls[worker_id] = shortfall
        for room in self.rooms.values() if need.ports else ():
            shortfalls[room.worker_id] += bool(room.blocked_ports(need))
        return shortfalls

    def _gpus(self, room: Room) -> list[tuple[int, tuple[float, int]]]:
        """Returns (GPU index, (free fraction, model number)) for each of the room's GPUs."""
        used, models = room.used_gpus, self._model_numbers
        return [(gpu.index, (round(1 - used.get(gpu.index, 0), 9), models[gpu.name, gpu.memory])) for gpu in room.gpus]

    def _regroup_changed(self) -> None:
        """Moves each room that `take` has changed to the EqualRooms that matches its free resources."""
        for worker_id in sorted(self._changed):
            room, old = self.rooms[worker_id], self._group_by_worker.get(worker_id)
            gpus = tuple(sorted([gpu for _, gpu in self._gpus(room) if gpu[0] > SLACK])) if room.gpus else ()
            cpus, memory = round(room.cpus - room.used_cpus, 9), round(room.memory - room.used_memory, 9)
            bias = 0 if room.users is None else IN_USE_BIAS if any(room.users.values()) else EMPTY_BIAS
            key = max(0, cpus), max(0, memory), gpus, not room.occupants, bias
            if not (group := self._groups.get(key)):
                group = self._groups[key] = EqualRooms(*key, sum(free for free, _ in gpus), self._gpu_choices[gpus], [])
                self._all_groups.append(group)
            if group is not old:
                self._group_by_worker[worker_id] = group
                insort(group.worker_ids, worker_id)
                if old:
                    old.worker_ids.remove(worker_id)
                    if not old.worker_ids:
                        del self._groups[old.cpus, old.memory, old.gpus, old.is_idle, old.bias]
        self._changed.clear()

    def _ranking(self, need: Need, by_mix: bool) -> list[Ranked]:
        """Returns the EqualRooms that fit the need, best first. It scores only those added since the last call."""
        ranking, considered = self._rankings.get((need, by_mix), ([], 0))
        if considered == len(self._all_groups):
            return ranking
        self._rankings[need, by_mix] = ranking, len(self._all_groups)
        demand = self._gpu_demand(need.accelerator)
        gpu_count, min_cpus, min_memory = need.gpu_count, need.cpus - SLACK, need.memory - SLACK
        # Reading the mix costs a query, so skip it when it cannot affect the choice: the need takes no fraction of a
        # GPU, and at most one worker has free GPUs.
        by_mix = by_mix and (demand[1] < 1 or self._several_have_gpus)
        for position, group in enumerate(self._all_groups[considered:], considered):
            if not group.worker_ids or group.cpus < min_cpus or group.memory < min_memory:
                continue
            if need.whole_worker and not group.is_idle:
                continue
            if (choices := group.gpu_choices.get(demand)) is None:
                choices = group.gpu_choices[demand] = _gpu_choices(group.gpus, *demand)
            if not choices:
                continue
            cpus, memory, gpus = group.cpus - need.cpus, group.memory - need.memory, group.gpus
            drop, chosen, best_score = 0.0, choices[0][0], -1.0
            if by_mix and gpus:
                if group.score is None:
                    group.score = self._score(group.cpus, group.memory, gpus)
                for used, left in choices:
                    if (score := self._score(cpus, memory, left) if left else 0) > best_score:
                        drop, chosen, best_score = group.score - score, used, score
            # Ties go to the tightest fit. That saves large workers for large jobs, and lets idle ones be removed.
            cpus += group.bias
            insort(ranking, (round(drop / SLACK), group.free_gpus - gpu_count, cpus, memory, gpus, chosen, position))
        return ranking

    def _score(self, cpus: float, memory: float, gpus: FreeGpus) -> float:
        """Scores a room that has these resources free.

        For each JobKind, it takes how many of the GPUs such jobs could use before the CPUs or memory ran out. The score
        is the weighted sum of those amounts.
        """
        if (kinds := self._fitting_kinds.get(gpus)) is None:
            kinds = self._fitting_kinds[gpus] = []
            for (count, fraction, models), kind in self._job_kinds.items():
                fitting = [free for free, model in gpus if free + SLACK >= fraction and model in models]
                if len(fitting) >= count:
                    kinds.append((sum(fitting), kind))
        cpus, memory, score = cpus + SLACK, memory + SLACK, 0.0
        for free, (weight, mean_cpus, mean_memory, per_cpu, per_gib) in kinds:
            if mean_cpus <= cpus and mean_memory <= memory:
                # This is min(free, cpus * per_cpu, memory * per_gib), written out because `min` takes twice as long.
                usable = cpus * per_cpu if cpus * per_cpu < free else free
                score += weight * (memory * per_gib if memory * per_gib < usable else usable)
        return score

    @cached_property
    def has_one_user_workers(self) -> bool:
        """Whether any room takes one user at a time."""
        return any(room.users is not None for room in self.rooms.values())

    @cached_property
    def _several_have_gpus(self) -> bool:
        return sum(bool(group.gpus) for group in self._group_by_worker.values()) > 1

    @cached_property
    def _job_kinds(self) -> dict[GpuDemand, JobKind]:
        """The mix, grouped by GPU demand. A kind's weight is its node count divided by how many GPUs it can use."""
        by_demand: defaultdict[GpuDemand, list[tuple[float, Need]]] = defaultdict(list)
        for alternatives, times in self._mix().items():
            # Alternatives that differ only in the GPU's model merge into one demand, which accepts any of the models.
            sizes: dict[tuple[int, float], tuple[frozenset[int], Need]] = {}
            for need in alternatives:
                count, fraction, models = self._gpu_demand(need.accelerator)
                if models:
                    sizes[count, fraction] = models | sizes.get((count, fraction), (models, need))[0], need
            for (count, fraction), (models, need) in sizes.items():
                by_demand[count, fraction, models].append((times / len(sizes), need))
        kinds = {}
        for demand, needs in by_demand.items():
            total, gpus = sum(times for times, _ in needs), demand[0] * demand[1]
            cpus = sum(times * need.cpus for times, need in needs) / total
            memory = sum(times * need.memory for times, need in needs) / total
            weight = total / sum(self._model_counts[model] for model in demand[2])
            kinds[demand] = weight, cpus, memory, gpus / (cpus or SLACK**2), gpus / (memory or SLACK**2)
        return dict(sorted(kinds.items(), key=lambda item: -item[1][0])[:MAX_JOB_KINDS])

    def _gpu_demand(self, wanted: Accelerator | None) -> GpuDemand:
        numbers = self._model_numbers
        models = frozenset(number for model, number in numbers.items() if wanted and gpu_matches(wanted, *model))
        count, fraction = gpu_demand(wanted) if wanted else (0, 1)
        return count, fraction, models


def _gpu_choices(gpus: FreeGpus, count: int, fraction: float, models: frozenset[int]) -> list[GpuChoice]:
    """Returns the ways to take `count` of the free `gpus`, with `fraction` of each.

    If `count` is 1, each distinct GPU that fits is a choice. Otherwise the only choice is the first `count` that fit.
    """
    fitting = [gpu for gpu in gpus if gpu[1] in models and gpu[0] + SLACK >= fraction]
    if len(fitting) < count:
        return []
    choices = []
    for used in [[gpu] for gpu in dict.fromkeys(fitting)] if count == 1 else [fitting[:count]]:
        left = list(gpus)
        for free, model in used:
            left.remove((free, model))
            if free > fraction + SLACK:
                insort(left, (round(free - fraction, 9), model))
        choices.append((tuple(used), tuple(left)))
    return choices
