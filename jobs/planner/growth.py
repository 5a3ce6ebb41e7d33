"""The workers that a pool would make for its waiting tasks, as caps count them. Pure: plain values in and out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jobs.planner.placement import allowed
from jobs.planner.request import Part, Request
from pools.capacity import SLACK, Room
from pools.provisioning.sizing import nodes_per_worker


class Demand(NamedTuple):
    """What one task would hold on new workers."""

    gpus: float
    workers: float
    is_guess: bool = False  # It takes whole workers, whose GPUs nobody knows yet.


@dataclass
class Growth:
    max_workers: int
    spare: float  # How many of them neither run a job nor are counted for a waiting one.
    kinds: Sequence[Room] = ()  # Empty while the workers' size is unknown.
    is_private: bool = False  # A job's own machines, whose needs state the most GPUs that they may have.
    _demands: dict[Request, Demand | None] = field(default_factory=dict)

    @property
    def may_add(self) -> bool:
        """A member of a group may need a machine again while its job counts as busy."""
        return self.spare > SLACK or self.is_private

    def demand(self, request: Request) -> Demand | None:
        """None if more workers would not help it."""
        if request not in self._demands:
            self._demands[request] = self._of_request(request)
        return self._demands[request]

    def _of_request(self, request: Request) -> Demand | None:
        if self.is_private:  # Its `max_workers` is for each member of a group.
            return Demand(request.min_gpus, max(part.nodes for part in request.parts))
        parts = [demand for part in request.parts if (demand := self._of_part(request, part))]
        if len(parts) < len(request.parts):
            return None
        gpus, workers, guesses = zip(*parts, strict=True)
        return Demand(sum(gpus), sum(workers), any(guesses))

    def _of_part(self, request: Request, part: Part) -> Demand | None:
        if part.nodes > self.max_workers:
            return None
        if not self.kinds:
            return Demand(part.min_gpus, part.nodes, any(need.whole_worker for need in part.alternatives))
        kinds = [kind for kind in self.kinds if allowed(request, kind)]
        if not (fitting := [need for need in part.alternatives if any(kind.offer(need) for kind in kinds)]):
            return None
        largest = max(len(kind.gpus) for kind in kinds)  # The provisioner may rent any of them.
        gpus = min(largest if need.whole_worker else need.gpu_count for need in fitting)
        return Demand(
            part.nodes * gpus, part.nodes / max(nodes_per_worker(need, kind) for need in fitting for kind in kinds)
        )
