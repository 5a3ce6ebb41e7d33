"""Pure functions that decide how many workers a pool should have, and which workers to create, retire or remove."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol, TypeVar

from pools.capacity import Need, Room
from skyweb.spec.values import PoolSpec

DEFAULT_DOWNSCALE_DELAY = 300
MAX_NODES_PER_WORKER = 1000


@dataclass(frozen=True)
class Backlog:
    """A number of waiting tasks that have the same needs."""

    alternatives: tuple[Need, ...]
    nodes: int
    tasks: int
    # The user's id if workers take one user at a time, and otherwise 0. Different owners need different workers.
    owner: int = 0


@dataclass(frozen=True)
class Member:
    """A worker of the pool that is provisioning, starting or ready."""

    id: int
    version: int
    ready: bool = True
    idle: bool = True
    kept: bool = False  # It holds an unsaved output, so retiring it would free no machine.
    retiring: bool = False  # An earlier pass retired it.
    usable: bool = True  # It is not drained, unhealthy or disconnected.
    displaced: bool = False  # A ready worker of the target version has the same host or GPUs.
    abandoned: bool = False  # The pool was rolled back from its version.


@dataclass(frozen=True)
class Update:
    """The state of a pool's rollout of its latest version."""

    target: int  # The id of the pool version that was applied last.
    serving: int | None = None  # The id of the latest version that is known to work.
    blue_green: bool = False
    failing: bool = False  # The target version's workers have failed, or are slow while jobs wait for the serving one.
    backing_off: int = 0  # How many failed workers are still waiting for their `retry_at` before being replaced.
    blocked: int = 0  # How many new workers cannot be made until an old one frees its place under an infra's limit.


@dataclass
class Moves:
    """What the scheduler should do to the pool's workers."""

    create: list[int] = field(default_factory=list)  # The version id of each worker to create.
    retire: list[int] = field(default_factory=list)  # The ids of workers that must take no new job.
    remove: list[int] = field(default_factory=list)  # The ids of workers to remove now. All are idle.
    proven: bool = False  # True if the target version works, and should become the pool's `serving_version`.


class _HasRetryTime(Protocol):
    @property
    def retry_at(self) -> datetime | None: ...


FailedWorker = TypeVar("FailedWorker", bound=_HasRetryTime)


def wanted_size(
    limits: PoolSpec, size: int, busy: int, backlog: Sequence[Backlog], worker_sizes: Sequence[Room]
) -> int:
    """The number of workers that would fit all running and waiting tasks at once, within the pool's limits.

    `busy` counts the workers that are in use. If no worker size is known yet, each node is taken to need one worker.
    """
    workers, largest_gang, waiting = defaultdict[int, float](float), 0, 0
    for tasks in backlog:
        per_worker = max(
            (nodes_per_worker(need, worker_size) for need in tasks.alternatives for worker_size in worker_sizes),
            default=None,
        )
        if per_worker == 0 or tasks.nodes > limits.max_workers:
            continue  # These tasks would not fit however far the pool grew.
        workers[tasks.owner] += tasks.tasks * tasks.nodes / (per_worker or 1)
        largest_gang, waiting = max(largest_gang, tasks.nodes), waiting + tasks.tasks
    wanted = busy + max(sum(math.ceil(part - 1e-9) for part in workers.values()), largest_gang)
    if waiting and waiting <= (limits.queue_length_threshold or 0):
        wanted = min(wanted, max(size, largest_gang))
    return max(limits.min_workers, min(wanted, limits.max_workers))


def size_after_delay(limits: PoolSpec, size: int, wanted: int, wanted_for: float) -> int:
    """The pool's next size: `wanted`, once `wanted_for` (seconds) reaches the upscale or downscale delay.

    Until then the size stays, except that an empty pool that wants workers gets one at once.
    """
    down_delay = DEFAULT_DOWNSCALE_DELAY if limits.downscale_delay_seconds is None else limits.downscale_delay_seconds
    if wanted_for >= ((limits.upscale_delay_seconds or 0) if wanted > size else down_delay):
        size = wanted
    return max(limits.min_workers, min(wanted, 1), min(size, limits.max_workers))


def plan_moves(members: Sequence[Member], size: int, update: Update) -> Moves:
    """Plans the next step towards `size` workers of the target version.

    Rolling: one worker tests the target version, and then a quarter are added at a time. Each one that becomes ready
    retires an old worker. Blue-green: the new workers are held back until a full set of them is ready.
    In both modes, the serving version is kept at full size while the target's workers fail.
    """
    new = [member for member in members if member.version == update.target]
    old = [member for member in members if member.version != update.target and not member.abandoned]
    ready = sum(member.ready for member in new)
    has_served = update.serving == update.target
    blue_green = update.blue_green and not has_served
    moves = Moves(proven=has_served or (ready > 0 and (ready >= size or not blue_green or not old)))
    making_room = 0 if blue_green else min(update.blocked, in_place_at_once(size))

    missing = size - len(new) - update.backing_off
    fallback = update.serving if update.failing and not moves.proven else None
    if fallback:
        moves.create += [fallback] * (size - len(old) - making_room - max(0, update.backing_off - 1))
    if (old or fallback) and not blue_green:
        unfilled = size - ready - sum(member.ready for member in old)
        at_once = max(1, size // 4, unfilled) if moves.proven else 1 - update.backing_off
        missing = min(missing, at_once - (len(new) - ready))
    moves.create += [update.target] * missing

    _retire([member for member in members if member.abandoned], moves)
    _retire(sorted(new, key=_surplus_last)[size:], moves)
    keep = (0 if moves.proven else size) if blue_green else size - ready - making_room
    _retire(sorted(old, key=_replaced_last)[max(0, keep) :], moves)
    if blue_green and old and not moves.proven:
        moves.retire += [member.id for member in new if member.id not in moves.retire]
    return moves


def in_place_at_once(size: int) -> int:
    """How many workers an update may take out of service before their replacements are ready. It leaves 80%."""
    return max(1, size // 5)


def still_backing_off(failed: Sequence[FailedWorker], now: datetime) -> list[FailedWorker]:
    """Returns the failed workers that may not be replaced yet. Each still counts toward its pool's size."""
    return [worker for worker in failed if worker.retry_at and worker.retry_at > now]


def failed_to_remove(
    failed: Sequence[FailedWorker], backing_off: Sequence[FailedWorker], is_short: bool, keep_latest: int
) -> list[FailedWorker]:
    """Returns the failed workers that can be removed. `failed` is ordered oldest first.

    While the pool lacks ready workers (`is_short`), two kinds are kept: those in `backing_off`, to delay their
    replacements, and the last `keep_latest`, whose errors and logs explain the shortage.
    """
    keep = [*failed[-keep_latest:], *backing_off] if is_short else []
    return [worker for worker in failed if worker not in keep]


def _retire(members: list[Member], moves: Moves) -> None:
    moves.retire += [member.id for member in members]
    moves.remove += [member.id for member in members if member.idle]


def _surplus_last(one: Member) -> tuple[int, ...]:
    """Sorts first the workers that are most worth keeping: ready ones, and then busy ones."""
    return not one.ready, one.idle, not one.kept, one.id


def _replaced_last(one: Member) -> tuple[int, ...]:
    """Like `_surplus_last`, for old workers. One that is retiring stays last, so that it empties."""
    return not one.ready, one.retiring, one.displaced, not one.usable, -one.version, one.idle, not one.kept, one.id


def nodes_per_worker(need: Need, worker_size: Room) -> int:
    """How many nodes with this need fit on one worker of this size."""
    room = worker_size.emptied()
    while room.occupants < MAX_NODES_PER_WORKER and (share := room.offer(need)):
        room.take(share)
    return room.occupants
