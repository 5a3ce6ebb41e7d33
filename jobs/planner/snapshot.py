"""The planner's input: one pool at one moment, as plain values. jobs/scheduler/queue.py reads it from the database."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jobs.planner.accounts import Account, Payer
from jobs.planner.fairness import PoolCapacity, UsageHistory
from jobs.planner.growth import Growth
from jobs.planner.packing import Mix, RoomIndex, Shares
from jobs.planner.placement import would_take
from jobs.planner.request import Request
from pools.capacity import Room, Share


@dataclass(eq=False)
class RunningTask:
    """A task whose attempt holds shares of workers. The attempt may still be starting, or already stopping."""

    job_id: int
    stage: int
    payer: Payer
    shares: list[tuple[int, Share]]  # (worker id, share) for each node.
    since: float
    ends_by: float = math.inf  # The Unix time at which its time limit will stop it.
    priority: int = 0
    preemptible: bool = False
    stopping: bool = False


@dataclass
class PoolSnapshot:
    """One pool as the planner sees it. Times are Unix times. Callable fields may cost a query, so are called lazily."""

    pool: str
    rooms: Sequence[Room]  # The rooms of the workers that take new jobs now.
    now: float = 0
    preempts: bool = False
    history: UsageHistory = field(default_factory=UsageHistory)  # Covers only the attempts that have ended.
    # The previous plan's `promotions`: job id -> when the job goes first within its priority.
    promotions: Mapping[int, float] = field(default_factory=dict)
    # The previous plan's `reserved`: worker id -> the id of the job that the worker is reserved for.
    reserved: Mapping[int, int | None] = field(default_factory=dict)
    running: Callable[[], Sequence[RunningTask]] = list
    # A cheaper `running` that is enough for fair share: similar tasks are summed into one.
    running_grouped: Callable[[], Sequence[RunningTask]] | None = None
    # (worker id, user id) for each callback that runs, or that a worker is held for.
    callbacks: Callable[[], Iterable[tuple[int, int]]] = list
    mix: Callable[[], Mix] = dict
    warm_workers: Callable[[int], set[int]] = lambda key: set()  # The ids of the workers that are warm for a key.
    growth: Callable[[], Growth | None] = lambda: None  # Returns None if the pool adds no workers for queued tasks.
    accounts: Callable[[Payer], Sequence[Account]] = lambda payer: ()
    job_label: Callable[[int], str] = "job {}".format  # How a wait reason refers to the job with that id.

    @cached_property
    def capacity(self) -> PoolCapacity:
        return PoolCapacity.of(self.rooms)

    def allows_job(self, request: Request, job_id: int) -> bool:
        """Whether the job fits under the `max_jobs` caps of the request's owner and workspace."""
        return all(account.allows_job(job_id) for account in self.accounts(request.payer))

    def gpus_left(self, request: Request) -> float:
        """Returns how many more GPUs the caps of the request's owner and workspace allow."""
        return min((account.gpus_left for account in self.accounts(request.payer)), default=math.inf)

    def would_take(self, request: Request, index: RoomIndex) -> Shares:
        """Returns the shares that the request would get within its GPU caps, or [] if it does not fit."""
        return would_take(request, index, self.gpus_left(request))

    def running_on(self, worker_ids: Iterable[int]) -> list[RunningTask]:
        return list(dict.fromkeys(task for worker_id in worker_ids for task in self._by_worker[worker_id]))

    @cached_property
    def _by_worker(self) -> defaultdict[int, list[RunningTask]]:
        by_worker = defaultdict(list)
        for task in self.running():
            for worker_id, _ in task.shares:
                by_worker[worker_id].append(task)
        return by_worker
