"""Decides which of a pool's queued tasks start now, and why the others wait.

`make_plan` takes a PoolSnapshot and a ShapeQueue for each shape, and returns a Plan for the scheduler to carry out.
It visits the tasks in fair-share order (fairness.py), and does the first of these that applies to each:

1. Start the task, if it fits (placement.py) and its caps allow it (accounts.py).
2. Evict tasks of lower priority for it (preemption.py), and reserve their shares.
3. Leave it blocked, with a wait reason. The tasks behind it in its queue ask for the same, so they wait too.

Each user's first blocked task gets a reservation, if it would fit in the empty pool. Later tasks can use the reserved
shares only if their time limit ends before the reservation could start (backfill), so small tasks cannot starve a
large one. Reservations are not stored: each plan makes them again.

Some workers take one user at a time. A reservation there keeps all other users out, so the worker empties for it. A
task that only this rule holds back is promoted at once, because the worker's user may hold little of it, and so never
fall behind in the fair-share order.

A pool that grows is billed for new workers before their tasks start. For a shape that has caps, the plan therefore
also says how many of its tasks the pool may add workers for (growth.py).
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from jobs.planner.accounts import Payer
from jobs.planner.fairness import FairOrder, QueuedTask, ShapeQueue
from jobs.planner.growth import Growth, WorkerDemand
from jobs.planner.packing import RoomIndex, Shares
from jobs.planner.placement import ANYONE, Placement, fits_a_node, may_use, place, shares_of, shortlist, would_take
from jobs.planner.preemption import Preemption
from jobs.planner.request import Request
from jobs.planner.snapshot import PoolSnapshot, RunningTask
from pools.capacity import SLACK, Need, Share, emptied
from skyweb.base.wording import count
from skyweb.spec.limits import MAX_PRIORITY

STARVATION_TIMEOUT = 24 * 3600  # A task that stays blocked for this many seconds is promoted. See `Plan.promotions`.
ONE_USER_AT_A_TIME = (
    "Waiting for another user's jobs to end: the workers with room in pool {0} take one user at a time."
    " `skyweb pool status -v {0}` says what would let them take more."
)


@dataclass
class Plan:
    # Each task to start, with its placements by part and then by rank.
    starts: list[tuple[QueuedTask, list[list[Placement]]]] = field(default_factory=list)
    # Each task to evict, with the id of the job that it is evicted for.
    evictions: list[tuple[RunningTask, int]] = field(default_factory=list)
    # Shape id -> why its tasks wait. "" means that they would not fit even if the pool were idle; the scheduler then
    # writes the reason (jobs/scheduler/no_worker.py).
    wait_reasons: dict[int, str] = field(default_factory=dict)
    # Shape id -> how many of its tasks the pool may add workers for. A shape that has no cap is not listed.
    allowances: dict[int, int] = field(default_factory=dict)
    # Worker id -> the id of the first job that has a reservation there.
    reserved: dict[int, int] = field(default_factory=dict)
    # Job id -> the Unix time from which the job goes first within its priority, however much its owner has used.
    promotions: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Reservation:
    job_id: int
    request: Request
    # Running tasks may still hold some of these, so reserving them can make a room's use exceed its capacity.
    shares: Shares
    # The Unix time by which the reserved task can start, or -inf if that is unknown. A task whose time limit ends
    # before then may use the shares meanwhile.
    starts_by: float
    priority: int

    def overlaps(self, shares: Shares) -> bool:
        """Whether any of the shares is on one of the reservation's workers."""
        return not dict(self.shares).keys().isdisjoint(dict(shares))


def make_plan(snapshot: PoolSnapshot, queues: Sequence[ShapeQueue], max_starts: int) -> Plan:
    """Plans one pool. It also updates the snapshot's rooms and accounts to include the tasks that start."""
    return Planner(snapshot, queues).make_plan(max_starts)


class Planner:
    """The working state of one plan. Call either `make_plan` or `queue_order`, once."""

    def __init__(self, snapshot: PoolSnapshot, queues: Sequence[ShapeQueue]) -> None:
        self.snapshot, self.queues, self.plan = snapshot, queues, Plan()
        self.index = RoomIndex(snapshot.rooms, snapshot.mix)  # Reserved shares count as used here.
        # `index`, and the what-if copies of it that backfill and preemption append. Every start updates them all.
        self.indexes = [self.index]
        self.preemption = Preemption(snapshot, self.indexes, self.plan.evictions)
        # A copy of `index` in which reserved shares count as free. `_unreserved` creates it on first use.
        self.unreserved: RoomIndex | None = None
        self.reservations: list[Reservation] = []
        # For each machine that takes one user at a time, was empty, and got a task in this plan: that task's user. The
        # key is the id of the machine's `Room.users`.
        self.turns: dict[int, int] = {}
        self.started_with_limit: list[RunningTask] = []  # The tasks that this plan starts and that have a time limit.
        self.owners = {queue.request.owner for queue in queues}
        self._mean_duration = snapshot.history.mean_duration
        self.usage_scores = self._usage_scores() if len(self.owners) > 1 else {}
        promoted_at = {job_id: at for job_id, at in snapshot.promotions.items() if at <= snapshot.now}
        self.order = FairOrder(queues, self.usage_scores, promoted_at)

    def make_plan(self, max_starts: int) -> Plan:
        for queue in self.queues:
            if any(account.has_cap_for(queue.request) for account in self.snapshot.accounts(queue.request.payer)):
                self.plan.allowances[queue.shape_id] = 0
        for task, queue in self.order:
            if len(self.plan.starts) >= max_starts:
                break
            if self.plan.allowances.get(queue.shape_id):  # An earlier task of this queue waits for a new worker.
                visit_next = self._try_allow_workers(task, queue)
            elif self._try_start(task, queue.request) or (
                len(self.reservations) < max_starts and self._try_preempt(task, queue)
            ):
                visit_next = True
            else:
                visit_next = self._block(task, queue)
            if visit_next:
                self.order.advance(queue)
        self.index.take(_shares(self.reservations), -1)
        return self.plan

    def queue_order(self) -> Iterable[QueuedTask]:
        """Yields the tasks in the order in which they would start if the pool had room for them all."""
        for task, queue in self.order:
            yield task
            self._charge(queue.request, queue.request.needs)
            self.order.advance(queue)

    def _try_start(self, task: QueuedTask, request: Request) -> bool:
        if not self.snapshot.allows_job(request, task.job_id):
            return False
        ends_by = self.snapshot.now + request.time_limit
        backfilled = self._backfillable(request, ends_by) if ends_by < math.inf else []
        borrowed = _shares(backfilled)
        if self.turns and self.reservations:
            borrowed = [*borrowed, *self._reserved_during_turn(task, request, backfilled)]
        self.index.take(borrowed, -1)
        warm = map(self.snapshot.warm_workers, task.warmth_keys) if task.warmth_keys else None
        placements = place(request, self.index, task.aversions, self.snapshot.gpus_left(request), warm)
        self.index.take(borrowed)
        if not placements:
            return False
        self.plan.starts.append((task, placements))
        shares = list(shares_of(placements))
        if self.index.has_one_user_workers:
            self._note_turns(request, shares)
        for index in self.indexes[1:]:
            index.take(shares)
        for account in self.snapshot.accounts(request.payer):
            account.take(task.job_id, (share for _, share in shares))
        self._charge(request, (share for _, share in shares))
        if ends_by < math.inf:
            started = RunningTask(task.job_id, task.stage, request.payer, shares, self.snapshot.now, ends_by)
            self.started_with_limit.append(started)
        return True

    def _try_preempt(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        request, snapshot = queue.request, self.snapshot
        # A priority above MAX_PRIORITY marks a task that is queued again with RESTART_PRIORITY. It goes first in the
        # queue, but may not evict other tasks.
        if not snapshot.preempts or task.priority > MAX_PRIORITY or not snapshot.allows_job(request, task.job_id):
            return False
        if not (shares := self.preemption.make_room(task, request)):
            return False
        self._reserve(task, request, shares, -math.inf)
        self._charge(request, [share for _, share in shares])
        reason = f"Waiting for room in pool {snapshot.pool}, where other jobs are being stopped."
        self.plan.wait_reasons[queue.shape_id] = reason
        return True

    def _block(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        """Records why a queue's first blocked task waits, and may give it a reservation and an allowance.

        Returns whether to visit the queue's next task, which cannot start either but may also get an allowance.
        """
        request, accounts = queue.request, self.snapshot.accounts(queue.request.payer)
        could_fit, demand = self._could_fit(request), self._worker_demand(queue)
        if reason := self._wait_for_cap(task, request, could_fit, demand):
            self.plan.wait_reasons.setdefault(queue.shape_id, reason)
            return False
        gpus_before, gpus_left = [account.gpus for account in accounts], self.snapshot.gpus_left(request)
        self.plan.wait_reasons.setdefault(queue.shape_id, self._wait_for_room(task, request) if could_fit else "")
        if not (demand and self._growth and self._growth.may_add) or demand.gpus > gpus_left + SLACK:
            return False
        # The task will use its reservation or a new worker, but not both, so the caps must not count both.
        for account, before in zip(accounts, gpus_before, strict=True):
            account.gpus -= min(account.gpus - before, demand.gpus)
        self._allow_workers(task, queue, demand)
        # Under a GPU cap, if the new workers' GPU count is unknown, allow workers for this one task only. The count
        # becomes known when those workers join.
        return not (demand.gpus_unknown and gpus_left < math.inf)

    def _wait_for_room(self, task: QueuedTask, request: Request) -> str:
        """Returns the wait reason of a task that would fit in the empty pool.

        It also gives the task a reservation, unless its owner already has one.
        """
        reason, pool = self._shortage_reason(request), self.snapshot.pool
        if self.reservations and (shares := self.snapshot.would_take(request, self._unreserved())):
            ahead = [other for other in self.reservations if other.overlaps(shares)] or self.reservations
            holder = self.snapshot.job_label(ahead[0].job_id)
            reason = f"Waiting behind {holder}: the free capacity in pool {pool} is reserved for that job."
            # This task would fit, but the capacity is kept idle for the jobs in `ahead`. Promote those jobs now.
            # Otherwise a change in usage scores could put them behind this task, and the idle time would be wasted.
            # Promote only other users' jobs that compete with this task: both need GPUs, or neither does, or the
            # worker takes one user at a time.
            for reservation in ahead:
                rival = reservation.request
                competes = bool(rival.min_gpus) == bool(request.min_gpus)
                if rival.owner != request.owner and (competes or any(share.owner for _, share in reservation.shares)):
                    self._promote(reservation.job_id, self.snapshot.now)
        elif self.index.has_one_user_workers and would_take(
            replace(request, owner=ANYONE), self.index, self.snapshot.gpus_left(request)
        ):
            reason = ONE_USER_AT_A_TIME.format(pool)
            self._promote(task.job_id, self.snapshot.now)
        if all(reservation.request.owner != request.owner for reservation in self.reservations):
            nearest = self._nearest_workers(request)
            shares, starts_by = self._soonest_shares(task, request, nearest) or self._nearest_shares(request, nearest)
            self._reserve(task, request, shares, starts_by)
        return reason

    def _wait_for_cap(self, task: QueuedTask, request: Request, could_fit: bool, demand: WorkerDemand | None) -> str:
        """Returns the wait reason if a cap blocks the task, or else ""."""
        accounts = self.snapshot.accounts(request.payer)

        def needs_more_than(gpus: float) -> bool:
            if gpus == math.inf:
                return False
            if could_fit:
                return request.min_gpus > gpus + SLACK or not self._could_fit(request, gpus)
            return (demand.gpus if demand else request.min_gpus) > gpus + SLACK

        for account in accounts:
            if needs_more_than(account.max_gpus):
                cap = count(account.max_gpus, "GPU")
                return f"Waiting for an admin: the job needs more than the cap of {cap} on {account.name}."
        for account in accounts:
            if not account.allows_job(task.job_id):
                cap = count(account.max_jobs, "running job")
            elif needs_more_than(account.gpus_left):
                cap = count(account.max_gpus, "GPU")
                if could_fit or demand:
                    # Count the GPU cap as used up for the rest of this pass. Otherwise the account's smaller tasks
                    # would take each GPU as soon as it was freed, and this task would never start.
                    account.gpus = account.max_gpus
                    self._promote(task.job_id, self.snapshot.now + STARVATION_TIMEOUT)
            else:
                continue
            return f"Waiting for the cap of {cap} on {account.name}: jobs that are running or ahead of it count first."
        return ""

    def _shortage_reason(self, request: Request) -> str:
        part, pool = request.parts[0], self.snapshot.pool
        if len(request.parts) > 1:
            return f"Waiting for room in pool {pool} to start the whole group together: {request}."
        if part.nodes == 1:
            return f"Waiting for {part} to be free in pool {pool}."
        accepts = partial(may_use, request)
        ready = max(len(list(self.index.candidates(need, accepts, by_mix=False))) for need in part.alternatives)
        return f"Waiting for {part} in pool {pool}, which start together; there is room on {count(ready, 'worker')}."

    def _could_fit(self, request: Request, max_gpus: float = math.inf) -> bool:
        return bool(would_take(request, self._empty, max_gpus))

    @cached_property
    def _empty(self) -> RoomIndex:
        """The pool's rooms with nothing running in them."""
        return RoomIndex(emptied(self.snapshot.rooms))

    # Allowances. A new worker is billed before its task starts, so a task counts against its caps as soon as the pool
    # may add workers for it.

    @cached_property
    def _growth(self) -> Growth | None:
        return self.snapshot.growth()

    def _worker_demand(self, queue: ShapeQueue) -> WorkerDemand | None:
        """Returns what one of the queue's tasks would hold on new workers.

        Returns None if the shape has no cap, the pool does not grow, or the task would not fit on new workers.
        """
        return self._growth.demand(queue.request) if queue.shape_id in self.plan.allowances and self._growth else None

    def _try_allow_workers(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        demand, request = self._worker_demand(queue), queue.request
        assert demand and self._growth
        is_allowed = (
            demand.workers <= self._growth.spare_workers + SLACK
            and demand.gpus <= self.snapshot.gpus_left(request) + SLACK
            and self.snapshot.allows_job(request, task.job_id)
        )
        if is_allowed:
            self._allow_workers(task, queue, demand)
        return is_allowed

    def _allow_workers(self, task: QueuedTask, queue: ShapeQueue, demand: WorkerDemand) -> None:
        assert self._growth
        self._growth.spare_workers -= demand.workers
        self.plan.allowances[queue.shape_id] += 1
        for account in self.snapshot.accounts(queue.request.payer):
            account.jobs.add(task.job_id)
            account.gpus, account.awaits_workers = account.gpus + demand.gpus, True

    # Reservations and backfill

    def _reserve(self, task: QueuedTask, request: Request, shares: Shares, starts_by: float) -> None:
        self.reservations.append(Reservation(task.job_id, request, shares, starts_by, task.priority))
        for index in self.indexes:
            if index is not self.unreserved:
                index.take(shares)
        for worker_id, _ in shares:
            self.plan.reserved.setdefault(worker_id, task.job_id)
        for account in self.snapshot.accounts(request.payer):
            account.take(task.job_id, (share for _, share in shares))
        self._promote(task.job_id, self.snapshot.now + STARVATION_TIMEOUT)

    def _promote(self, job_id: int, at: float) -> None:
        """Puts the job first within its priority from Unix time `at`, unless it already has an earlier such time."""
        # The user who holds a worker may have nothing queued between two jobs, and must not go first with the next.
        if len(self.owners) > 1 or self.index.has_one_user_workers:
            promotions = self.plan.promotions
            promotions[job_id] = min(at, self.snapshot.promotions.get(job_id, at), promotions.get(job_id, at))

    def _unreserved(self) -> RoomIndex:
        """Returns a copy of the rooms in which reserved shares count as free."""
        if not self.unreserved:
            self.unreserved = self.index.without(_shares(self.reservations))
            self.indexes.append(self.unreserved)
        return self.unreserved

    def _backfillable(self, request: Request, ends_by: float) -> list[Reservation]:
        """Returns the reservations that start after `ends_by` and are on a worker that the request could use."""
        later = [reservation for reservation in self.reservations if ends_by < reservation.starts_by]
        if not later or not self.snapshot.would_take(request, index := self._unreserved()):
            return []
        return [
            reservation
            for reservation in later
            if any(fits_a_node(request, index.rooms[worker_id]) for worker_id, _ in reservation.shares)
        ]

    def _nearest_workers(self, request: Request) -> list[int]:
        """Returns the ids of the few workers that lack the least for the request's largest node.

        A reserved worker lacks less and less as its tasks end, so the next plan tends to reserve the same worker.
        """
        largest = max(request.needs, key=lambda need: (need.gpu_count, need.cpus, need.memory))
        shortfalls = self.index.shortfalls(largest)
        rooms = sorted(
            self.snapshot.rooms,
            key=lambda room: (shortfalls[room.worker_id], room.others(request.owner), room.occupants),
        )
        return shortlist(request, (self._empty.rooms[room.worker_id] for room in rooms))

    @cached_property
    def _has_time_limits(self) -> bool:
        return any(queue.request.time_limit < math.inf for queue in self.queues)

    def _soonest_shares(self, task: QueuedTask, request: Request, nearest: list[int]) -> tuple[Shares, float] | None:
        """Returns the shares that the request can get soonest as running tasks reach their time limits, and when.

        Returns None if the time limits do not free enough, or if no queued task has a time limit, as none could then be
        backfilled.
        """
        if not self._has_time_limits:
            return None
        # Include the workers that the last plan reserved for this job. Backfill may have filled them, and if the
        # reservation moved away each time, the job would never start.
        previous = (worker_id for worker_id, job_id in self.snapshot.reserved.items() if job_id == task.job_id)
        index = self.index.subset([*nearest, *previous])
        running = (*self.snapshot.running_on(index.rooms), *self.started_with_limit)
        timed = sorted((other for other in running if other.ends_by < math.inf), key=lambda other: other.ends_by)

        freed = 0  # The shares of timed[:freed] are currently free in `index`.

        def shares_after(ended: int) -> Shares:
            """Returns the shares that the request would get once the first `ended` tasks of `timed` have ended."""
            nonlocal freed
            index.take(_shares(timed[min(freed, ended) : max(freed, ended)]), -1 if ended > freed else 1)
            freed = ended
            return self.snapshot.would_take(request, index)

        needed = bisect_left(range(len(timed) + 1), True, lo=1, key=lambda ended: bool(shares_after(ended)))
        soonest = (shares_after(needed), timed[needed - 1].ends_by) if needed <= len(timed) else None
        index.take(_shares(timed[:freed]))
        return soonest

    def _nearest_shares(self, request: Request, nearest: list[int]) -> tuple[Shares, float]:
        """Returns shares on the workers that the request would get in the empty pool, preferring the `nearest`.

        Also returns the earliest `starts_by` of the other reservations on those workers, as this request cannot start
        sooner, or -inf if there are none.
        """
        index, max_gpus = self._empty.subset(nearest), self.snapshot.gpus_left(request)
        ranks = {worker_id: rank for rank, worker_id in enumerate(nearest)}
        ideal = place(request, index, ranks, max_gpus) or place(request, index := self._empty, {}, max_gpus) or []
        index.take(shares_of(ideal), -1)
        shares = []
        for part, placements in zip(request.parts, ideal, strict=False):
            for placement in placements:
                room = self.index.rooms[placement.room.worker_id]
                claim = room.claim(part.alternatives[placement.alternative])
                shares.append((room.worker_id, room.given_to(request.owner, claim)))
                # Take the share until the loop ends, so that the next node claims other GPUs.
                self.index.take(shares[-1:])
        self.index.take(shares, -1)
        overlapping = (reservation for reservation in self.reservations if reservation.overlaps(shares))
        return shares, min((reservation.starts_by for reservation in overlapping), default=-math.inf)

    # Workers that take one user at a time

    def _note_turns(self, request: Request, shares: Shares) -> None:
        """Records the machines that had no user until the shares were taken."""
        machines = [users for worker_id, _ in shares if (users := self.index.rooms[worker_id].users)]
        for users in machines:
            if sum(users.values()) == sum(other is users for other in machines):
                self.turns[id(users)] = request.owner

    def _reserved_during_turn(self, task: QueuedTask, request: Request, backfilled: list[Reservation]) -> Shares:
        """Returns the shares that other users have reserved on the machines that this plan gave to the task's user.

        The task may use them. Otherwise users with equal usage would take turns with one task each, on an idle worker.
        """
        return [
            (worker_id, share)
            for reservation in self.reservations
            if reservation.request.owner != request.owner and reservation.priority <= task.priority
            if reservation not in backfilled
            for worker_id, share in reservation.shares
            if self.turns.get(id(self.index.rooms[worker_id].users)) == request.owner
        ]

    # Fair share

    def _usage_scores(self) -> dict[int, float]:
        """Returns each user's past usage plus the expected usage of their running tasks, divided by their weight."""
        history, held = self.snapshot.history.decayed_to(self.snapshot.now), defaultdict[Payer, float](float)
        for task in (self.snapshot.running_grouped or self.snapshot.running)():
            fraction = self.snapshot.capacity.fraction([share for _, share in task.shares])
            history.add(task.payer, fraction, self.snapshot.now - task.since)
            held[task.payer] += fraction
        scores = defaultdict[int, float](float)
        for payer, used in history.used.items():
            scores[payer[0]] += used / self._weight(payer) + self._expected_usage(payer, held[payer])
        return scores

    def _charge(self, request: Request, shares: Iterable[Share | Need]) -> None:
        """Raises the owner's usage score for a task that this plan starts, so that users take turns within a plan."""
        if len(self.owners) > 1:
            fraction = self.snapshot.capacity.fraction(shares)
            self.usage_scores[request.owner] += self._expected_usage(request.payer, fraction)

    def _expected_usage(self, payer: Payer, fraction: float) -> float:
        """Returns the usage score for holding that fraction of the pool for half of a typical attempt's duration."""
        return fraction * self._mean_duration / 2 / self._weight(payer)

    def _weight(self, payer: Payer) -> float:
        return math.prod(account.weight for account in self.snapshot.accounts(payer))


def _shares(holders: Iterable[RunningTask | Reservation]) -> Shares:
    return [share for holder in holders for share in holder.shares]
