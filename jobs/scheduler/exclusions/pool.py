"""Gathers one pool's exclusions. The planner, prefetch and `skyweb jobs why` all follow them."""

from dataclasses import replace

from jobs.models import Shape
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.exclusions.maintenance import MaintenanceExclusions
from jobs.scheduler.exclusions.suspects import SuspectExclusions
from jobs.scheduler.exclusions.versions import VersionExclusions
from jobs.scheduler.state import PassState
from pools.models import Pool


class PoolExclusions:
    """Create it after the pass has updated the pool's workers. Each source does its work at the first call."""

    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool = pool
        self._sources = MaintenanceExclusions(pool, pass_state), VersionExclusions(pool, pass_state)
        self.suspects = SuspectExclusions(pool, pass_state)

    def apply(self, shape: Shape) -> list[Exclusion]:
        """Returns the shape's exclusions, and sets `excluded` in its request for the rest of the pass."""
        exclusions = []
        # The suspects come last, because a worker that is excluded anyway cannot show whose fault a failure is.
        for source in (*self._sources, self.suspects):
            if found := source.of(shape.request):
                exclusions += found
                worker_ids = shape.request.excluded.union(*(exclusion.worker_ids for exclusion in found))
                shape.request = replace(shape.request, excluded=worker_ids)
        return exclusions
