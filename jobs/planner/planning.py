"""Which waiting tasks start, and which keep room. Pure: plain values in, a plan out."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from jobs.planner.fairness import FairOrder, Payer, QueuedTask, ShapeQueue
from jobs.planner.growth import Demand, Growth
from jobs.planner.packing import RoomIndex, Shares
from jobs.planner.placement import Placement, allowed, place, shares_of, shortlist, suits, would_take
from jobs.planner.preemption import Preemption
from jobs.planner.request import Request
from jobs.planner.snapshot import PoolSnapshot, RunningTask
from pools.capacity import SLACK, Need, Share
from skyweb.base.wording import count
from skyweb.spec.limits import MAX_PRIORITY

STARVATION_TIMEOUT = 24 * 3600  # A blocked task is promised its turn after this long, whatever its owner has used.


@dataclass
class Plan:
    starts: list[tuple[QueuedTask, list[list[Placement]]]] = field(default_factory=list)  # Seats by part, then by rank.
    evictions: list[tuple[RunningTask, int]] = field(default_factory=list)  # With the job that each makes way for.
    wait_reasons: dict[int, str] = field(default_factory=dict)  # By line.
    allowances: dict[int, int] = field(default_factory=dict)  # By capped line: the tasks that workers may be made for.
    held: dict[int, int] = field(default_factory=dict)  # Worker id -> the job that it is kept for.
    turns: dict[int, float] = field(default_factory=dict)  # Job id -> from when it goes first within its priority.


@dataclass(frozen=True)
class Reservation:
    job_id: int
    request: Request
    shares: Shares  # They overdraw their rooms.
    starts_by: float  # What ends sooner may use them. It is in the past when nobody can tell.

    def meets(self, shares: Shares) -> bool:
        return not dict(self.shares).keys().isdisjoint(dict(shares))


def make_plan(snapshot: PoolSnapshot, queues: Sequence[ShapeQueue], most: int) -> Plan:
    """Starts up to `most` tasks in turn, using up the rooms and the accounts.

    Each user's first task that does not fit, but could, keeps what it needs. Later tasks get only what is left
    beyond that, or what they will have given back in time, so nothing waits for ever.
    """
    return Planner(snapshot, queues).plan_for(most)


class Planner:
    def __init__(self, snapshot: PoolSnapshot, queues: Sequence[ShapeQueue]) -> None:
        self.snapshot, self.queues, self.plan = snapshot, queues, Plan()
        self.room_index = RoomIndex(snapshot.rooms, snapshot.mix)
        self.room_indexes = [self.room_index]  # Then its copies, each made on first use and kept in step from then on.
        self.preemption = Preemption(snapshot, self.room_indexes, self.plan.evictions)
        self.unreserved: RoomIndex | None = None  # A copy without the reservations, once there are any.
        self.reservations: list[Reservation] = []
        self.started: list[RunningTask] = []  # In this plan, with a time limit.
        self.owners = {queue.request.owner for queue in queues}
        self._usual_length = snapshot.history.usual_length
        self.standing = self._standings() if len(self.owners) > 1 else {}
        self.turns = FairOrder(
            queues, self.standing, {job: at for job, at in snapshot.turns.items() if at <= snapshot.now}
        )

    def plan_for(self, most: int) -> Plan:
        for queue in self.queues:
            if any(account.binds(queue.request) for account in self.snapshot.accounts(queue.request.payer)):
                self.plan.allowances[queue.key] = 0
        for task, queue in self.turns:
            if len(self.plan.starts) >= most:
                break
            if self.plan.allowances.get(queue.key):
                goes_on = self._allow_another(task, queue)
            elif self._start(task, queue.request) or (len(self.reservations) < most and self._preempt(task, queue)):
                goes_on = True
            else:
                goes_on = self._block(task, queue)
            if goes_on:
                self.turns.advance(queue)
        self.room_index.take(_shares(self.reservations), -1)
        return self.plan

    def order(self) -> Iterable[QueuedTask]:
        """The order in which the tasks would start, if room were no object."""
        for task, queue in self.turns:
            yield task
            self._charge(queue.request, queue.request.needs)
            self.turns.advance(queue)

    def _start(self, task: QueuedTask, request: Request) -> bool:
        if not self.snapshot.admits(request, task.job_id):
            return False
        ends_by = self.snapshot.now + request.time_limit
        lent = _shares(self._lent(request, ends_by)) if ends_by < math.inf else []
        self.room_index.take(lent, -1)
        placements = place(request, self.room_index, task.aversions, self.snapshot.gpus_left(request))
        self.room_index.take(lent)
        if not placements:
            return False
        self.plan.starts.append((task, placements))
        shares = list(shares_of(placements))
        for room_index in self.room_indexes[1:]:
            room_index.take(shares)
        for account in self.snapshot.accounts(request.payer):
            account.take(task.job_id, (share for _, share in shares))
        self._charge(request, (share for _, share in shares))
        if ends_by < math.inf:
            self.started.append(RunningTask(task.job_id, task.stage, request.payer, shares, self.snapshot.now, ends_by))
        return True

    def _preempt(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        """Above MAX_PRIORITY are only a group's members that start again, and they evict nobody."""
        request, snapshot = queue.request, self.snapshot
        if not snapshot.preempts or task.priority > MAX_PRIORITY or not snapshot.admits(request, task.job_id):
            return False
        if not (shares := self.preemption.room_for(task, request)):
            return False
        self._keep(task, request, shares, -math.inf)
        self._charge(request, [share for _, share in shares])
        self.plan.wait_reasons[queue.key] = (
            f"Waiting for room in pool {snapshot.pool}, where other jobs are being stopped."
        )
        return True

    def _block(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        """For a line's first task that cannot start. Returns whether workers may be made for those behind it too."""
        request, accounts = queue.request, self.snapshot.accounts(queue.request.payer)
        could_fit, demand = self._could_fit(request), self._demand(queue)
        if reason := self._cap_in_the_way(task, request, could_fit, demand):
            self.plan.wait_reasons.setdefault(queue.key, reason)
            return False
        held, left = [account.gpus for account in accounts], self.snapshot.gpus_left(request)
        # With no reason, the caller knows which workers are missing, and why.
        self.plan.wait_reasons.setdefault(queue.key, self._wait(task, request) if could_fit else "")
        if not (demand and self._growth and self._growth.may_add) or demand.gpus > left + SLACK:
            return False
        for account, before in zip(accounts, held, strict=True):  # Its reservation must not count on top.
            account.gpus -= min(account.gpus - before, demand.gpus)
        self._allow(task, queue, demand)
        return not (demand.is_guess and left < math.inf)  # One worker shows the size of the rest.

    def _wait(self, task: QueuedTask, request: Request) -> str:
        reason, pool = self._shortage(request), self.snapshot.pool
        if self.reservations and (shares := self.snapshot.would_take(request, self._unreserved())):
            ahead = [kept for kept in self.reservations if kept.meets(shares)] or self.reservations
            holder = self.snapshot.name_of(ahead[0].job_id)
            reason = f"Waiting behind {holder}: what is free in pool {pool} is kept for it."
            for kept in ahead:  # Room has stood idle for it, which a change of standings must not waste.
                rival = kept.request
                if rival.owner != request.owner and bool(rival.min_gpus) == bool(request.min_gpus):
                    self._promise(kept.job_id, self.snapshot.now)
        if all(kept.request.owner != request.owner for kept in self.reservations):
            nearest = self._nearest(request)
            self._keep(task, request, *(self._soonest(task, request, nearest) or self._claim(request, nearest)))
        return reason

    def _cap_in_the_way(self, task: QueuedTask, request: Request, could_fit: bool, demand: Demand | None) -> str:
        accounts = self.snapshot.accounts(request.payer)

        def exceeds(gpus: float) -> bool:
            if gpus == math.inf:
                return False
            if could_fit:
                return request.min_gpus > gpus + SLACK or not self._could_fit(request, gpus)
            return (demand.gpus if demand else request.min_gpus) > gpus + SLACK

        for account in accounts:
            if exceeds(account.max_gpus):
                cap = count(account.max_gpus, "GPU")
                return f"Waiting for an admin: it needs more than the cap of {cap} on {account.name}."
        for account in accounts:
            if not account.admits(task.job_id):
                cap = count(account.max_jobs, "running job")
            elif exceeds(account.gpus_left):
                cap = count(account.max_gpus, "GPU")
                if could_fit or demand:  # Or smaller tasks would take each GPU as it comes back.
                    account.gpus = account.max_gpus
                    self._promise(task.job_id, self.snapshot.now + STARVATION_TIMEOUT)
            else:
                continue
            return f"Waiting for the cap of {cap} on {account.name}, which other jobs use or are ahead for."
        return ""

    def _shortage(self, request: Request) -> str:
        part, pool = request.parts[0], self.snapshot.pool
        if len(request.parts) > 1:
            return f"Waiting for room in pool {pool} to start the whole group together: {request}."
        if part.nodes == 1:
            return f"Waiting for {part} to be free in pool {pool}."
        ready = max(
            len(list(self.room_index.offers(need, partial(allowed, request), False))) for need in part.alternatives
        )
        return f"Waiting for {part} in pool {pool}, which start together; there is room on {count(ready, 'worker')}."

    def _could_fit(self, request: Request, gpus: float = math.inf) -> bool:
        return bool(would_take(request, self._empty, gpus))

    @cached_property
    def _has_time_limits(self) -> bool:
        return any(queue.request.time_limit < math.inf for queue in self.queues)

    @cached_property
    def _empty(self) -> RoomIndex:
        return RoomIndex(room.emptied() for room in self.snapshot.rooms)

    # Workers that are yet to be made. They are paid for before their tasks start, so the caps count them at once.

    @cached_property
    def _growth(self) -> Growth | None:
        return self.snapshot.growth()

    def _demand(self, queue: ShapeQueue) -> Demand | None:
        return self._growth.demand(queue.request) if queue.key in self.plan.allowances and self._growth else None

    def _allow_another(self, task: QueuedTask, queue: ShapeQueue) -> bool:
        demand, request = self._demand(queue), queue.request
        assert demand and self._growth
        has_room = (
            demand.workers <= self._growth.spare + SLACK and demand.gpus <= self.snapshot.gpus_left(request) + SLACK
        )
        if is_allowed := has_room and self.snapshot.admits(request, task.job_id):
            self._allow(task, queue, demand)
        return is_allowed

    def _allow(self, task: QueuedTask, queue: ShapeQueue, demand: Demand) -> None:
        assert self._growth
        self._growth.spare -= demand.workers
        self.plan.allowances[queue.key] += 1
        for account in self.snapshot.accounts(queue.request.payer):
            account.jobs.add(task.job_id)
            account.gpus, account.awaits_workers = account.gpus + demand.gpus, True

    # Reservations

    def _keep(self, task: QueuedTask, request: Request, shares: Shares, starts_by: float) -> None:
        self.reservations.append(Reservation(task.job_id, request, shares, starts_by))
        for room_index in self.room_indexes:
            if room_index is not self.unreserved:
                room_index.take(shares)
        for worker_id, _ in shares:
            self.plan.held.setdefault(worker_id, task.job_id)
        for account in self.snapshot.accounts(request.payer):
            account.take(task.job_id, (share for _, share in shares))
        self._promise(task.job_id, self.snapshot.now + STARVATION_TIMEOUT)

    def _promise(self, job_id: int, at: float) -> None:
        if len(self.owners) > 1:
            self.plan.turns[job_id] = min(at, self.snapshot.turns.get(job_id, at), self.plan.turns.get(job_id, at))

    def _unreserved(self) -> RoomIndex:
        if not self.unreserved:
            self.unreserved = self.room_index.without(_shares(self.reservations))
            self.room_indexes.append(self.unreserved)
        return self.unreserved

    def _lent(self, request: Request, ends_by: float) -> list[Reservation]:
        """Those that it could use, and would give back in time."""
        later = [kept for kept in self.reservations if ends_by < kept.starts_by]
        if not later or not self.snapshot.would_take(request, room_index := self._unreserved()):
            return []
        return [
            kept for kept in later if any(suits(request, room_index.rooms[worker_id]) for worker_id, _ in kept.shares)
        ]

    def _nearest(self, request: Request) -> list[int]:
        """The workers that lack the least of what it needs. What is kept only adds to that lead, so it stays put."""
        short = self.room_index.shortfalls(
            max(request.needs, key=lambda need: (need.gpu_count, need.cpus, need.memory))
        )
        rooms = sorted(self.snapshot.rooms, key=lambda room: (short[room.worker_id], room.occupants))
        return shortlist(request, (self._empty.rooms[room.worker_id] for room in rooms))

    def _soonest(self, task: QueuedTask, request: Request, nearest: list[int]) -> tuple[Shares, float] | None:
        """Where time limits are sure to make room first, and when. That matters only if something could backfill."""
        if not self._has_time_limits:
            return None
        # Those that it had stay in the running, or backfill could put its start off for ever.
        room_index = self.room_index.only(
            [*nearest, *(one for one, job_id in self.snapshot.held.items() if job_id == task.job_id)]
        )
        timed = [one for one in (*self.snapshot.running_on(room_index.rooms), *self.started) if one.ends_by < math.inf]
        timed.sort(key=lambda one: one.ends_by)

        gone = 0

        def after(ends: int) -> Shares:
            nonlocal gone
            room_index.take(_shares(timed[min(gone, ends) : max(gone, ends)]), -1 if ends > gone else 1)
            gone = ends
            return self.snapshot.would_take(request, room_index)

        ends = bisect_left(range(len(timed) + 1), True, lo=1, key=lambda ends: bool(after(ends)))
        found = (after(ends), timed[ends - 1].ends_by) if ends <= len(timed) else None
        room_index.take(_shares(timed[:gone]))
        return found

    def _claim(self, request: Request, nearest: list[int]) -> tuple[Shares, float]:
        """Finds where the request would go if all were empty, favouring the nearest."""
        room_index, gpus = self._empty.only(nearest), self.snapshot.gpus_left(request)
        ranks = {worker_id: rank for rank, worker_id in enumerate(nearest)}
        ideal = place(request, room_index, ranks, gpus) or place(request, room_index := self._empty, {}, gpus) or []
        room_index.take(shares_of(ideal), -1)
        shares = []
        for part, placements in zip(request.parts, ideal, strict=False):
            for one in placements:
                room = self.room_index.rooms[one.room.worker_id]
                shares.append((room.worker_id, room.claim(part.alternatives[one.alternative])))
                self.room_index.take(shares[-1:])
        self.room_index.take(shares, -1)
        return shares, min((kept.starts_by for kept in self.reservations if kept.meets(shares)), default=-math.inf)

    # Fair share

    def _standings(self) -> dict[int, float]:
        """By user; the lowest goes next. It is what they have used, and what they hold for half a usual job more."""
        history, held = self.snapshot.history.until(self.snapshot.now), defaultdict[Payer, float](float)
        for one in (self.snapshot.running_grouped or self.snapshot.running)():
            size = self.snapshot.capacity.part([share for _, share in one.shares])
            history.add(one.payer, size, self.snapshot.now - one.since)
            held[one.payer] += size
        standing = defaultdict[int, float](float)
        for payer, used in history.used.items():
            standing[payer[0]] += used / self._weight(payer) + self._cost(payer, held[payer])
        return standing

    def _charge(self, request: Request, shares: Iterable[Share | Need]) -> None:
        if len(self.owners) > 1:
            self.standing[request.owner] += self._cost(request.payer, self.snapshot.capacity.part(shares))

    def _cost(self, payer: Payer, size: float) -> float:
        return size * self._usual_length / 2 / self._weight(payer)

    def _weight(self, payer: Payer) -> float:
        return math.prod(account.weight for account in self.snapshot.accounts(payer))


def _shares(holders: Iterable[RunningTask | Reservation]) -> Shares:
    return [share for one in holders for share in one.shares]
