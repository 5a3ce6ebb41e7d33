"""Gathers one pool's exclusions. The planner, prefetch and `skyweb jobs why` all follow them."""

from dataclasses import replace

from jobs.models import Shape
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.exclusions.maintenance import MaintenanceExclusions
from jobs.scheduler.exclusions.versions import VersionExclusions
from jobs.scheduler.state import PassState
from pools.models import Pool


class PoolExclusions:
    """Create it after the pass has updated the pool's workers. Each source does its work at the first call."""

    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool = pool
        self._sources = MaintenanceExclusions(pool, pass_state), VersionExclusions(pool, pass_state)

    def of(self, shape: Shape) -> list[Exclusion]:
        return [exclusion for source in self._sources for exclusion in source.of(shape.request)]

    def apply(self, shape: Shape) -> list[Exclusion]:
        """Like `of`, and also sets `excluded` in the shape's request for the rest of the pass."""
        if exclusions := self.of(shape):
            worker_ids = frozenset[int]().union(*(exclusion.worker_ids for exclusion in exclusions))
            shape.request = replace(shape.request, excluded=worker_ids)
        return exclusions
