"""The wait reason of a task that would not fit even if every usable worker of its pool were idle."""

from dataclasses import replace
from functools import cache, cached_property

from jobs.planner.packing import RoomIndex
from jobs.planner.placement import would_take
from jobs.planner.request import Request
from jobs.scheduler.state import PassState
from pools.capacity import describe_rooms, emptied
from pools.models import Pool, Worker
from pools.workers.abilities import holder_of
from skyweb.base.wording import listed


class NoWorkerReason:
    """Words the wait reason for one pool: it has no workers, none that is ready, or none that is large enough."""

    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state
        self._sizes, self._worker = cache(self._describe_sizes), cache(pass_state.worker)

    def explain(self, request: Request) -> str:
        pool = self.pool
        if reason := self._explain_volume(request):
            return reason
        if not self._empty.rooms:
            how = "it has none yet" if pool.infra else f"it has none; `skyweb pool token {pool}` lets a machine join"
            return f"Waiting for a worker in pool {pool}: {how}."
        causes, is_size_unknown = self._unusable
        if is_size_unknown or would_take(request, self._empty):
            return f"Waiting for a worker in pool {pool} to be ready: {causes}."
        if request.excluded and would_take(replace(request, excluded=frozenset()), self._empty):
            return f"Waiting for a worker in pool {pool} that may take it."
        sizes = self._sizes(request.by_admin, tuple(request.requires))
        return f"Waiting for more or larger workers: it needs {request}, and pool {pool} offers {sizes}."

    def _explain_volume(self, request: Request) -> str:
        """Returns an empty string unless a worker that holds one of the task's volumes takes no jobs."""
        for worker in map(self._worker, filter(None, map(holder_of, request.requires))):
            if worker.state == Worker.State.GONE:
                return (
                    f"Waiting for a volume that was lost when worker {worker} was removed. It comes back when that"
                    f" machine joins pool {self.pool} again with the files."
                )
            if not self.pass_state.takes_jobs(worker):
                return f"Waiting for worker {worker}, which holds its volume: {_why_unusable(worker)}."
        return ""

    def _describe_sizes(self, by_admin: bool, requires: tuple[str, ...]) -> str:
        return describe_rooms(
            [room for room in self._empty.rooms.values() if by_admin or not room.admins_only], requires
        )

    @cached_property
    def _empty(self) -> RoomIndex:
        return RoomIndex(
            emptied(self.pass_state.rooms[worker.id] for worker in self.pass_state.workers_of(self.pool.id))
        )

    @cached_property
    def _unusable(self) -> tuple[str, bool]:
        """Why some workers take no jobs, and whether any of them has yet to join and report its size."""
        workers = [
            worker for worker in self.pass_state.workers_of(self.pool.id) if not self.pass_state.takes_jobs(worker)
        ]
        causes = (f"{worker} ({_why_unusable(worker)})" for worker in workers)
        return listed(causes, 3), any(not worker.token_digest for worker in workers)


def _why_unusable(worker: Worker) -> str:
    return worker.condition[1].rstrip(".") or "not answering"
