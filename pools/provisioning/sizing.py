"""How many workers a pool should have, and how to get there from those it has. Pure: plain values in, moves out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol, TypeVar

from pools.capacity import Need, Room
from skyweb.spec.values import PoolSpec

DEFAULT_DOWNSCALE_DELAY = 300
MOST_PER_WORKER = 1000


@dataclass(frozen=True)
class Backlog:
    """Some equal waiting tasks."""

    alternatives: tuple[Need, ...]
    nodes: int
    tasks: int


@dataclass(frozen=True)
class Member:
    """A worker of the pool that is ready, or on its way to being so."""

    id: int
    version: int
    ready: bool = True
    idle: bool = True


@dataclass(frozen=True)
class Update:
    target: int  # The version last applied.
    serving: int | None = None  # The latest version that is known to work.
    blue_green: bool = False
    troubled: bool = False  # The target's workers fail, or take too long.
    backing_off: int = 0  # Failed workers whose replacements must still wait.


@dataclass
class Moves:
    create: list[int] = field(default_factory=list)  # A version for each new worker.
    retire: list[int] = field(default_factory=list)  # These take no new job.
    remove: list[int] = field(default_factory=list)  # All idle.
    proven: bool = False  # The target has become the serving version.


class _HasRetryTime(Protocol):
    @property
    def retry_at(self) -> datetime | None: ...


FailedWorker = TypeVar("FailedWorker", bound=_HasRetryTime)


def wanted_size(limits: PoolSpec, size: int, busy: int, backlog: Sequence[Backlog], kinds: Sequence[Room]) -> int:
    """Room for all that runs and waits, in one step. `kinds` is empty while the workers' size is unknown."""
    workers, largest_gang, waiting = 0.0, 0, 0
    for tasks in backlog:
        per_worker = max((nodes_per_worker(need, kind) for need in tasks.alternatives for kind in kinds), default=None)
        if per_worker == 0 or tasks.nodes > limits.max_workers:
            continue  # More workers would not help it.
        workers += tasks.tasks * tasks.nodes / (per_worker or 1)
        largest_gang, waiting = max(largest_gang, tasks.nodes), waiting + tasks.tasks
    wanted = busy + max(math.ceil(workers - 1e-9), largest_gang)
    if waiting and waiting <= (limits.queue_length_threshold or 0):
        wanted = min(wanted, max(size, largest_gang))
    return max(limits.min_workers, min(wanted, limits.max_workers))


def size_after_delay(limits: PoolSpec, size: int, wanted: int, wanted_for: float) -> int:
    """Moves to the wanted size once it has been wanted for long enough. An empty pool never makes a job wait."""
    down_delay = DEFAULT_DOWNSCALE_DELAY if limits.downscale_delay_seconds is None else limits.downscale_delay_seconds
    if wanted_for >= ((limits.upscale_delay_seconds or 0) if wanted > size else down_delay):
        size = wanted
    return max(limits.min_workers, min(wanted, 1), min(size, limits.max_workers))


def plan_moves(members: Sequence[Member], size: int, update: Update) -> Moves:
    """Rolling: new jobs go to the new version alone. One worker proves it, then a quarter are replaced at a time.

    Blue-green: the old version serves until a whole new set is ready. Either way, it serves while the new one fails.
    """
    new = [member for member in members if member.version == update.target]
    old = [member for member in members if member.version != update.target]
    ready = sum(member.ready for member in new)
    missing = size - len(new) - update.backing_off
    moves = Moves(proven=ready > 0 and (ready >= size or not update.blue_green or not old))
    fallback = update.serving if update.troubled and not moves.proven and update.serving != update.target else None
    if fallback:
        moves.create += [fallback] * (size - len(old) - max(0, update.backing_off - 1))
    if (old or fallback) and not update.blue_green:
        at_once = max(1, size // 4) if ready else 1 - update.backing_off
        missing = min(missing, at_once - (len(new) - ready))
    moves.create += [update.target] * missing

    _shed(new, size, moves)
    _shed(old, (0 if moves.proven else size) if update.blue_green else size - ready, moves)
    held: list[Member] = []
    if update.blue_green and old and not moves.proven:
        held = new
    elif not update.blue_green and not update.troubled:
        held = old
    moves.retire += [member.id for member in held if member.id not in moves.retire]
    return moves


def still_backing_off(failed: Sequence[FailedWorker], now: datetime) -> list[FailedWorker]:
    """Returns the failed workers that may not be replaced yet. Each still counts toward its pool's size."""
    return [worker for worker in failed if worker.retry_at and worker.retry_at > now]


def failed_to_remove(
    failed: Sequence[FailedWorker], backing_off: Sequence[FailedWorker], is_short: bool, keep_latest: int
) -> list[FailedWorker]:
    """Returns the failed workers that can be removed. `failed` is ordered oldest first.

    While the pool is short of ready workers, it keeps those that are backing off, to delay their replacements, and
    the latest few, whose errors and logs explain the shortage.
    """
    keep = [*failed[-keep_latest:], *backing_off] if is_short else []
    return [worker for worker in failed if worker not in keep]


def _shed(members: list[Member], keep: int, moves: Moves) -> None:
    by_worth = sorted(members, key=lambda member: (not member.ready, member.idle, -member.version, member.id))
    for member in by_worth[max(0, keep) :]:
        moves.retire.append(member.id)
        if member.idle:
            moves.remove.append(member.id)


def nodes_per_worker(need: Need, kind: Room) -> int:
    """How many such nodes one worker holds."""
    room = kind.emptied()
    while room.occupants < MOST_PER_WORKER and (share := room.offer(need)):
        room.take(share)
    return room.occupants
