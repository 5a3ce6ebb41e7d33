"""Estimates the GPUs and workers that a growing pool would add for a queued task, so that caps can count them.

A Growth describes how far one pool may grow, and the sizes of its workers. Given a Request, `demand` returns a
WorkerDemand. The Planner charges that to the task's accounts before any worker is created.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jobs.planner.placement import may_use
from jobs.planner.request import Part, Request
from pools.capacity import SLACK, Room
from pools.provisioning.sizing import nodes_per_worker


class WorkerDemand(NamedTuple):
    """What one task would hold on new workers. `workers` is a fraction if several such tasks share a worker."""

    gpus: float
    workers: float
    gpus_unknown: bool = False  # The task takes whole workers whose size is unknown, so `gpus` may be too low.


@dataclass
class Growth:
    max_workers: int
    # How many more workers may go to queued tasks: `max_workers`, less those that are busy or already allowed.
    spare_workers: float
    # An empty Room for each size of worker that the pool can get. There are none while no size is known.
    sizes: Sequence[Room] = ()
    # In a job pool, routing has set each Need's GPU count to that of the largest machine that may be rented for it.
    is_job_pool: bool = False
    _demands: dict[Request, WorkerDemand | None] = field(default_factory=dict)

    @property
    def may_add(self) -> bool:
        """Whether the pool may add a worker.

        A job pool always may, because a group's member can need a new machine while its job still counts as busy.
        """
        return self.spare_workers > SLACK or self.is_job_pool

    def demand(self, request: Request) -> WorkerDemand | None:
        """Returns what the request would hold on new workers, or None if it would not fit on them."""
        if request not in self._demands:
            # A size has the id of the worker that it was taken from, but stands for a new one.
            self._demands[request] = self._of_request(replace(request, excluded=frozenset()))
        return self._demands[request]

    def _of_request(self, request: Request) -> WorkerDemand | None:
        # A job pool's `max_workers` applies to each member of a group separately, so the largest member counts.
        if self.is_job_pool:
            return WorkerDemand(request.min_gpus, max(part.nodes for part in request.parts))
        parts = [demand for part in request.parts if (demand := self._of_part(request, part))]
        if len(parts) < len(request.parts):
            return None
        gpus, workers, unknown = zip(*parts, strict=True)
        return WorkerDemand(sum(gpus), sum(workers), any(unknown))

    def _of_part(self, request: Request, part: Part) -> WorkerDemand | None:
        if part.nodes > self.max_workers:
            return None
        if not self.sizes:
            return WorkerDemand(part.min_gpus, part.nodes, any(need.whole_worker for need in part.alternatives))
        sizes = [size for size in self.sizes if may_use(request, size)]
        if not (fitting := [need for need in part.alternatives if any(size.offer(need) for size in sizes)]):
            return None
        # The provisioner may rent any of the sizes, so assume the largest.
        largest = max(len(size.gpus) for size in sizes)
        gpus = min(largest if need.whole_worker else need.gpu_count for need in fitting)
        per_worker = max(nodes_per_worker(need, size) for need in fitting for size in sizes)
        return WorkerDemand(part.nodes * gpus, part.nodes / per_worker)
