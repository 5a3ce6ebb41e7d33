"""Which running tasks make way for one of a higher priority: those that lose the least work. Pure, like planning."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from jobs.planner.fairness import QueuedTask
from jobs.planner.packing import RoomIndex, Shares
from jobs.planner.placement import shortlist
from jobs.planner.request import Request
from jobs.planner.snapshot import PoolSnapshot, RunningTask

MAX_EVICTIONS_PER_PLAN = 16  # For one plan. Searching is dear, and the next plan carries on.


class Preemption:
    def __init__(
        self, snapshot: PoolSnapshot, room_indexes: list[RoomIndex], evictions: list[tuple[RunningTask, int]]
    ) -> None:
        """The lists are the planner's. It keeps each copy that is added to `floors` in step with the first."""
        self.snapshot, self.room_indexes, self.evictions = snapshot, room_indexes, evictions

    def room_for(self, task: QueuedTask, request: Request) -> Shares:
        """Uses room that is being vacated, and evicts only for what that does not cover."""
        return self.snapshot.would_take(request, self._vacated) or self._evict_for(task, request)

    def _evict_for(self, task: QueuedTask, request: Request) -> Shares:
        if len(self.evictions) >= MAX_EVICTIONS_PER_PLAN or not self._evictable:
            return []
        cleared = self._cleared
        while self._evictable and self._evictable[-1].priority >= task.priority:  # Turns come by falling priority.
            cleared.take(self._evictable.pop().shares)
        if not (possible := self.snapshot.would_take(request, cleared)):
            return []

        def may_evict(one: RunningTask) -> bool:
            return one.preemptible and not one.stopping and one.priority < task.priority

        # The cheapest job loses the least if one is enough, and the least busy worker if all of them must go.
        cheapest = (worker_id for one in self._work if may_evict(one) for worker_id, _ in one.shares)
        worker_ids = list(dict(possible))
        for order in (cheapest, self._by_work):
            worker_ids += shortlist(request, (cleared.rooms[one] for one in order if one in cleared.rooms))
        room_index = self._vacated.only(worker_ids)
        victims, shares = self._least_work(
            request, room_index, list(filter(may_evict, self.snapshot.running_on(room_index.rooms)))
        )
        for victim in victims:
            victim.stopping = True
            self._vacated.take(victim.shares, -1)
            self._evictable.remove(victim)
            self.evictions.append((victim, task.job_id))
        return shares

    def _least_work(
        self, request: Request, room_index: RoomIndex, lower: list[RunningTask]
    ) -> tuple[list[RunningTask], Shares]:
        """Spares the dearest first, by two measures, on all those workers together and on each alone."""
        work = {one: self._work[one] for one in lower}
        best: tuple[list[RunningTask], Shares] = [], []
        least = math.inf
        alone = [
            [one for one in self.snapshot.running_on([worker_id]) if one in work] for worker_id in room_index.rooms
        ]
        for some in filter(None, (lower, *alone)):
            for dearness in (work.__getitem__, lambda one: -one.since):
                if min(work[one] for one in some) < least:
                    victims, shares = self._spare(request, room_index, sorted(some, key=dearness, reverse=True))
                    if shares and (lost := sum(work[one] for one in victims)) < least:
                        best, least = (victims, shares), lost
        return best

    def _spare(
        self, request: Request, room_index: RoomIndex, candidates: list[RunningTask]
    ) -> tuple[list[RunningTask], Shares]:
        room_index.take(_shares(candidates), -1)
        shares = self.snapshot.would_take(request, room_index)
        victims = [] if shares else candidates
        for one in candidates if shares else ():
            room_index.take(one.shares)
            if not room_index.housemates and dict(shares).keys().isdisjoint(dict(one.shares)):
                continue
            if still := self.snapshot.would_take(request, room_index):
                shares = still
            else:
                room_index.take(one.shares, -1)
                victims.append(one)
        room_index.take(_shares(victims))
        return victims, shares

    @cached_property
    def _vacated(self) -> RoomIndex:
        """As it will be once what is stopping has gone."""
        self.room_indexes.append(
            self.room_indexes[0].without(_shares(one for one in self.snapshot.running() if one.stopping))
        )
        return self.room_indexes[-1]

    @cached_property
    def _cleared(self) -> RoomIndex:
        """As it would be if all that is evictable went too."""
        self.room_indexes.append(self._vacated.without(_shares(self._evictable)))
        return self.room_indexes[-1]

    @cached_property
    def _evictable(self) -> list[RunningTask]:
        return sorted(self._work, key=lambda one: one.priority)

    @cached_property
    def _work(self) -> dict[RunningTask, float]:
        """What each preemptible task would lose, the least first."""
        work = {
            one: self.snapshot.capacity.part([share for _, share in one.shares]) * max(1, self.snapshot.now - one.since)
            for one in self.snapshot.running()
            if one.preemptible and not one.stopping
        }
        return {one: work[one] for one in sorted(work, key=work.__getitem__)}

    @cached_property
    def _by_work(self) -> list[int]:
        """The workers, by the evictable work on them."""
        work = defaultdict[int, float](float)
        for one in self._evictable:
            for worker_id, _ in one.shares:
                work[worker_id] += self._work[one]
        return sorted(work, key=work.__getitem__)


def _shares(tasks: Iterable[RunningTask]) -> Shares:
    return [share for one in tasks for share in one.shares]
