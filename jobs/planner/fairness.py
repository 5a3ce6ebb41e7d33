"""The order of a pool's queued tasks, and the measures of usage that fair share is based on.

FairOrder takes a ShapeQueue for each shape and a usage score for each user, and merges the queues into one stream
of tasks. The Planner computes the scores from the pool's UsageHistory and its running tasks.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jobs.planner.accounts import Payer
from jobs.planner.request import Request
from pools.capacity import Need, Room, Share

HALF_LIFE = 24 * 3600  # Past usage counts half as much after this many seconds.
MIN_USAGE = 1e-6  # A payer whose usage has decayed below this is dropped from the history.


@dataclass(frozen=True)
class QueuedTask:
    job_id: int
    stage: int = 0
    priority: int = 0
    # By worker id: positive to avoid that worker, negative to prefer it. A worker that is not listed counts as 0.
    aversions: Mapping[int, int] = field(default_factory=dict)
    warmth_keys: tuple[int, ...] = ()  # For `PoolSnapshot.warm_workers`. The first matters most.


@dataclass(frozen=True)
class ShapeQueue:
    """The queued tasks of one shape, by priority and then by age. They have the same request, and so the same owner.

    `tasks` may be lazy. Once one task does not fit, no later one can, so the planner reads no further.
    """

    shape_id: int
    request: Request
    tasks: Iterable[QueuedTask]


class FairOrder:
    """Yields tasks in the order to start them. Only each queue's first task competes, until `advance` is called.

    A higher priority comes first. Within a priority, promoted jobs come first, in the order of their promotion. Then
    comes the user with the lowest usage score, and then the oldest job.
    """

    def __init__(
        self, queues: Iterable[ShapeQueue], usage_scores: Mapping[int, float], promoted_at: Mapping[int, float]
    ) -> None:
        """`usage_scores` is by user id, and `promoted_at` is by job id."""
        self._usage_scores, self._promoted_at = usage_scores, promoted_at
        self._heads: list[tuple[tuple[float, ...], QueuedTask, ShapeQueue]] = []  # A heap.
        self._unread: dict[int, Iterator[QueuedTask]] = {}  # By shape id.
        for queue in queues:
            self._unread[queue.shape_id] = iter(queue.tasks)
            self.advance(queue)

    def __iter__(self) -> Iterator[tuple[QueuedTask, ShapeQueue]]:
        """Yields (task, its queue), in order.

        The caller may raise usage scores while iterating, but not lower them: a task's position is recomputed only when
        it reaches the top of the heap, so it can move back but not forward.
        """
        while self._heads:
            old_key, task, queue = heapq.heappop(self._heads)
            if (new_key := self._sort_key(task, queue)) == old_key:
                yield task, queue
            else:
                heapq.heappush(self._heads, (new_key, task, queue))

    def advance(self, queue: ShapeQueue) -> None:
        """Adds the queue's next task to the order. A queue that is not advanced yields no more tasks."""
        if task := next(self._unread[queue.shape_id], None):
            heapq.heappush(self._heads, (self._sort_key(task, queue), task, queue))

    def _sort_key(self, task: QueuedTask, queue: ShapeQueue) -> tuple[float, ...]:
        score = round(self._usage_scores.get(queue.request.owner, 0), 9)
        return -task.priority, self._promoted_at.get(task.job_id, math.inf), score, task.job_id, task.stage


@dataclass(frozen=True)
class PoolCapacity:
    """A pool's total resources. A resource that the pool lacks is infinite, so any amount is 0% of it."""

    cpus: float
    memory: float
    gpus: float

    @classmethod
    def of(cls, rooms: Sequence[Room]) -> "PoolCapacity":
        sizes = [(room.cpus, room.memory, len(room.gpus)) for room in rooms]
        return cls(*(sum(size[column] for size in sizes) or math.inf for column in range(3)))

    def fraction(self, shares: Iterable[Share | Need]) -> float:
        """Returns the fraction of the pool that the shares take.

        Each share counts as the largest of its fractions of the pool's CPUs, memory and GPUs.
        """
        return sum(
            max(share.cpus / self.cpus, share.memory / self.memory, share.gpu_count / self.gpus) for share in shares
        )


@dataclass
class UsageHistory:
    """Each payer's past usage of a pool, which halves every HALF_LIFE. One unit is the whole pool for a second."""

    at: float = 0  # The Unix time up to which the decay has been applied.
    used: dict[Payer, float] = field(default_factory=dict)
    # The sum, over the recorded attempts, of the fraction of the pool that each held. It decays like `used`, and is the
    # divisor in `mean_duration`.
    fractions: float = 0

    @property
    def mean_duration(self) -> float:
        """The seconds that a typical attempt runs, weighted by the attempts' sizes."""
        return max(1, sum(self.used.values()) / self.fractions) if self.used else HALF_LIFE

    def decayed_to(self, now: float) -> "UsageHistory":
        factor = _decay(now - self.at)
        used = {payer: amount * factor for payer, amount in self.used.items() if amount * factor > MIN_USAGE}
        return UsageHistory(now, used, self.fractions * factor if used else 0)

    def add(self, payer: Payer, fraction: float, seconds: float) -> None:
        """Records an attempt that held `fraction` of the pool for the `seconds` before `at`."""
        if fraction:
            # Each second of the attempt has already decayed by its own age, so integrate the decay over `seconds`.
            self.used[payer] = self.used.get(payer, 0) + fraction * (1 - _decay(seconds)) * HALF_LIFE / math.log(2)
            self.fractions += fraction


def _decay(seconds: float) -> float:
    return 0.5 ** (max(0, seconds) / HALF_LIFE)
