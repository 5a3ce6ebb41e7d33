"""Whose turn it is, and what caps leave them. Pure: plain values in, an order out."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jobs.planner.request import Request
from pools.capacity import Need, Room, Share

HALF_LIFE = 24 * 3600
FORGOTTEN = 1e-6

Payer = tuple[int, int]  # A user's id and a workspace's.


@dataclass
class Account:
    """A user's or a workspace's terms, and what it holds in all pools."""

    name: str = ""
    weight: float = 1
    max_gpus: float = math.inf
    max_jobs: float = math.inf
    max_priority: float = math.inf
    gpus: float = 0
    jobs: set[int] = field(default_factory=set)
    awaits_workers: bool = False  # Some of what it holds is for workers that are yet to be made.

    @property
    def gpus_left(self) -> float:
        return max(0, self.max_gpus - self.gpus)

    def admits(self, job_id: int) -> bool:
        return len(self.jobs) < self.max_jobs or job_id in self.jobs

    def binds(self, request: Request) -> bool:
        """Whether a cap could stop such a task."""
        needs = (need for part in request.parts for need in part.alternatives)
        by_gpus = self.max_gpus < math.inf and any(need.accelerator or need.whole_worker for need in needs)
        return by_gpus or self.max_jobs < math.inf

    def take(self, job_id: int, shares: Iterable[Share | Need]) -> None:
        self.jobs.add(job_id)
        self.gpus += sum(share.gpu_count for share in shares)


@dataclass(frozen=True)
class QueuedTask:
    job_id: int
    stage: int = 0
    priority: int = 0
    aversions: Mapping[int, int] = field(default_factory=dict)  # By worker id. Lower is better, and 0 is neutral.


@dataclass(frozen=True)
class ShapeQueue:
    """One owner's tasks that ask for the same thing, best first. They are read only until one does not fit."""

    key: int
    request: Request
    tasks: Iterable[QueuedTask]


@dataclass(frozen=True)
class PoolCapacity:
    cpus: float
    memory: float
    gpus: float

    @classmethod
    def of(cls, rooms: Sequence[Room]) -> "PoolCapacity":
        sizes = [(room.cpus, room.memory, len(room.gpus)) for room in rooms]
        return cls(*(sum(size[column] for size in sizes) or math.inf for column in range(3)))

    def part(self, shares: Iterable[Share | Need]) -> float:
        """How much of the pool they are: each counts by the resource that it has most of."""
        return sum(max(one.cpus / self.cpus, one.memory / self.memory, one.gpu_count / self.gpus) for one in shares)


@dataclass
class UsageHistory:
    """How much of a pool each payer has had, in seconds of the whole pool that fade with age."""

    at: float = 0
    used: dict[Payer, float] = field(default_factory=dict)
    parts: float = 0  # The sizes of the attempts in it, faded alike.

    @property
    def usual_length(self) -> float:
        return max(1, sum(self.used.values()) / self.parts) if self.used else HALF_LIFE

    def until(self, now: float) -> "UsageHistory":
        left = _fade(now - self.at)
        used = {payer: amount * left for payer, amount in self.used.items() if amount * left > FORGOTTEN}
        return UsageHistory(now, used, self.parts * left if used else 0)

    def add(self, payer: Payer, part: float, seconds: float) -> None:
        """For an attempt that has held that part of the pool for the last so many seconds."""
        if part:
            self.used[payer] = self.used.get(payer, 0) + part * (1 - _fade(seconds)) * HALF_LIFE / math.log(2)
            self.parts += part


def _fade(seconds: float) -> float:
    return 0.5 ** (max(0, seconds) / HALF_LIFE)


class FairOrder:
    """The heads of the lines: by priority, then those promised their turn, then by standing, then by age."""

    def __init__(
        self, queues: Iterable[ShapeQueue], standing: Mapping[int, float], promised: Mapping[int, float]
    ) -> None:
        self._standing, self._promised = standing, promised
        self._heads: list[tuple[tuple[float, ...], QueuedTask, ShapeQueue]] = []
        self._rests: dict[int, Iterator[QueuedTask]] = {}
        for queue in queues:
            self._rests[queue.key] = iter(queue.tasks)
            self.advance(queue)

    def __iter__(self) -> Iterator[tuple[QueuedTask, ShapeQueue]]:
        """A standing may rise meanwhile, and never fall."""
        while self._heads:
            old, task, queue = heapq.heappop(self._heads)
            if (new := self._key(task, queue)) == old:
                yield task, queue
            else:
                heapq.heappush(self._heads, (new, task, queue))

    def advance(self, queue: ShapeQueue) -> None:
        """Without this, the rest of a line stays behind the task that was last given."""
        if task := next(self._rests[queue.key], None):
            heapq.heappush(self._heads, (self._key(task, queue), task, queue))

    def _key(self, task: QueuedTask, queue: ShapeQueue) -> tuple[float, ...]:
        standing = round(self._standing.get(queue.request.owner, 0), 9)
        return -task.priority, self._promised.get(task.job_id, math.inf), standing, task.job_id, task.stage
