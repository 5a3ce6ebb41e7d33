"""A pool at one moment, as the plain values that a plan is made from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jobs.planner.fairness import Account, Payer, PoolCapacity, UsageHistory
from jobs.planner.growth import Growth
from jobs.planner.packing import Mix, RoomIndex, Shares
from jobs.planner.placement import would_take
from jobs.planner.request import Request
from pools.capacity import Room, Share


@dataclass(eq=False)
class RunningTask:
    """A task that holds room."""

    job_id: int
    stage: int
    payer: Payer
    shares: list[tuple[int, Share]]  # With each node's worker.
    since: float
    ends_by: float = math.inf
    priority: int = 0
    preemptible: bool = False
    stopping: bool = False


@dataclass
class PoolSnapshot:
    """What is callable is read only if a decision depends on it."""

    pool: str
    rooms: Sequence[Room]
    now: float = 0
    preempts: bool = False
    history: UsageHistory = field(default_factory=UsageHistory)  # Of the attempts that have ended.
    turns: Mapping[int, float] = field(default_factory=dict)  # As the last plan left them.
    held: Mapping[int, int | None] = field(default_factory=dict)  # Likewise.
    running: Callable[[], Sequence[RunningTask]] = list
    running_grouped: Callable[[], Sequence[RunningTask]] | None = (
        None  # The same, with tasks that are alike rolled into one.
    )
    mix: Callable[[], Mix] = dict
    growth: Callable[[], Growth | None] = lambda: None  # None if waiting tasks do not make it grow.
    accounts: Callable[[Payer], Sequence[Account]] = lambda payer: ()
    name_of: Callable[[int], str] = "job {}".format

    @cached_property
    def capacity(self) -> PoolCapacity:
        return PoolCapacity.of(self.rooms)

    def admits(self, request: Request, job_id: int) -> bool:
        return all(account.admits(job_id) for account in self.accounts(request.payer))

    def gpus_left(self, request: Request) -> float:
        return min((account.gpus_left for account in self.accounts(request.payer)), default=math.inf)

    def would_take(self, request: Request, room_index: RoomIndex) -> Shares:
        """Within its caps."""
        return would_take(request, room_index, self.gpus_left(request))

    def running_on(self, worker_ids: Iterable[int]) -> list[RunningTask]:
        return list(dict.fromkeys(one for worker_id in worker_ids for one in self._by_worker[worker_id]))

    @cached_property
    def _by_worker(self) -> defaultdict[int, list[RunningTask]]:
        found = defaultdict(list)
        for one in self.running():
            for worker_id, _ in one.shares:
                found[worker_id].append(one)
        return found
