"""The wait reason of a task that would not fit even if every usable worker of its pool were idle."""

from dataclasses import replace
from functools import cache, cached_property

from jobs.planner.packing import RoomIndex
from jobs.planner.placement import would_take
from jobs.planner.request import Request
from jobs.scheduler.state import PassState
from pools.capacity import describe_rooms, emptied
from pools.models import Pool
from skyweb.base.wording import listed


class NoWorkerReason:
    """Words the wait reason for one pool: it has no workers, none that is ready, or none that is large enough."""

    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state
        self._sizes = cache(self._describe_sizes)

    def explain(self, request: Request) -> str:
        pool = self.pool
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
        causes = (f"{worker} ({worker.condition[1].rstrip('.') or 'not answering'})" for worker in workers)
        return listed(causes, 3), any(not worker.token_digest for worker in workers)
