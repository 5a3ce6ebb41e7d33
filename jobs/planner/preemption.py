"""Which running tasks make way for one of a higher priority: those that lose the least work. Pure, like planning."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from jobs.planner.fairness import Waiting
from jobs.planner.packing import Floor, Shares
from jobs.planner.placement import Request, shortlist
from jobs.planner.snapshot import Running, Scene

ENOUGH_EVICTIONS = 16  # For one plan. Searching is dear, and the next plan carries on.


class Preemption:
    def __init__(self, scene: Scene, floors: list[Floor], evictions: list[tuple[Running, int]]) -> None:
        """The lists are the planner's. It keeps each copy that is added to `floors` in step with the first."""
        self.scene, self.floors, self.evictions = scene, floors, evictions

    def room_for(self, task: Waiting, request: Request) -> Shares:
        """Uses room that is being vacated, and evicts only for what that does not cover."""
        return self.scene.would_take(request, self._vacated) or self._evict_for(task, request)

    def _evict_for(self, task: Waiting, request: Request) -> Shares:
        if len(self.evictions) >= ENOUGH_EVICTIONS or not self._evictable:
            return []
        cleared = self._cleared
        while self._evictable and self._evictable[-1].priority >= task.priority:  # Turns come by falling priority.
            cleared.take(self._evictable.pop().shares)
        if not (possible := self.scene.would_take(request, cleared)):
            return []

        def may_evict(one: Running) -> bool:
            return one.preemptible and not one.stopping and one.priority < task.priority

        # The cheapest job loses the least if one is enough, and the least busy worker if all of them must go.
        cheapest = (worker_id for one in self._work if may_evict(one) for worker_id, _ in one.shares)
        worker_ids = list(dict(possible))
        for order in (cheapest, self._by_work):
            worker_ids += shortlist(request, (cleared.rooms[one] for one in order if one in cleared.rooms))
        floor = self._vacated.only(worker_ids)
        victims, shares = self._least_work(request, floor, list(filter(may_evict, self.scene.running_on(floor.rooms))))
        for victim in victims:
            victim.stopping = True
            self._vacated.take(victim.shares, -1)
            self._evictable.remove(victim)
            self.evictions.append((victim, task.job_id))
        return shares

    def _least_work(self, request: Request, floor: Floor, lower: list[Running]) -> tuple[list[Running], Shares]:
        """Spares the dearest first, by two measures, on all those workers together and on each alone."""
        work = {one: self._work[one] for one in lower}
        best: tuple[list[Running], Shares] = [], []
        least = math.inf
        alone = [[one for one in self.scene.running_on([worker_id]) if one in work] for worker_id in floor.rooms]
        for some in filter(None, (lower, *alone)):
            for dearness in (work.__getitem__, lambda one: -one.since):
                if min(work[one] for one in some) < least:
                    victims, shares = self._spare(request, floor, sorted(some, key=dearness, reverse=True))
                    if shares and (lost := sum(work[one] for one in victims)) < least:
                        best, least = (victims, shares), lost
        return best

    def _spare(self, request: Request, floor: Floor, candidates: list[Running]) -> tuple[list[Running], Shares]:
        floor.take(_shares(candidates), -1)
        shares = self.scene.would_take(request, floor)
        victims = [] if shares else candidates
        for one in candidates if shares else ():
            floor.take(one.shares)
            if not floor.housemates and dict(shares).keys().isdisjoint(dict(one.shares)):
                continue
            if still := self.scene.would_take(request, floor):
                shares = still
            else:
                floor.take(one.shares, -1)
                victims.append(one)
        floor.take(_shares(victims))
        return victims, shares

    @cached_property
    def _vacated(self) -> Floor:
        """As it will be once what is stopping has gone."""
        self.floors.append(self.floors[0].without(_shares(one for one in self.scene.running() if one.stopping)))
        return self.floors[-1]

    @cached_property
    def _cleared(self) -> Floor:
        """As it would be if all that is evictable went too."""
        self.floors.append(self._vacated.without(_shares(self._evictable)))
        return self.floors[-1]

    @cached_property
    def _evictable(self) -> list[Running]:
        return sorted(self._work, key=lambda one: one.priority)

    @cached_property
    def _work(self) -> dict[Running, float]:
        """What each preemptible task would lose, the least first."""
        work = {
            one: self.scene.capacity.part([share for _, share in one.shares]) * max(1, self.scene.now - one.since)
            for one in self.scene.running()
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


def _shares(tasks: Iterable[Running]) -> Shares:
    return [share for one in tasks for share in one.shares]
