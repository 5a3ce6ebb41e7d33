"""Works out which drains cover a pool or a worker, and shows them in the worker's row."""

from collections.abc import Iterable

from pools.models import Drain, Pool, Worker

Scope = Worker | Pool | None  # None is everything.


class Drains:
    """All the drains, in force or scheduled, indexed by what they cover."""

    def __init__(self, rows: Iterable[Drain]) -> None:
        self.rows = list(rows)
        self._by_worker = {drain.worker_id: drain for drain in self.rows if drain.worker_id}
        self._by_host = {(drain.pool_id, drain.host): drain for drain in self.rows if drain.host}
        self._by_pool = {drain.pool_id: drain for drain in self.rows if not drain.worker_id}

    def own(self, scope: Scope) -> Drain | None:
        """The drain that was ordered for exactly this scope."""
        if isinstance(scope, Worker):
            return self._by_worker.get(scope.id) or self._by_host.get((scope.pool_id, scope.host))
        return self._by_pool.get(scope.id if scope else None)

    def covering(self, scope: Scope) -> list[Drain]:
        """The scope's own drain and those of the scopes around it, narrowest first."""
        if isinstance(scope, Worker):
            return [*filter(None, [self.own(scope)]), *self.of_pool(scope.pool_id)]
        return self.of_pool(scope.id if scope else None)

    def of_pool(self, pool_id: int | None) -> list[Drain]:
        """The drains that cover the whole pool, narrowest first."""
        return [self._by_pool[key] for key in dict.fromkeys((pool_id, None)) if key in self._by_pool]

    def closes(self, pool_id: int) -> bool:
        """Whether a drain of the whole pool is in force."""
        return any(drain.in_force for drain in self.of_pool(pool_id))

    def apply_to(self, worker: Worker) -> None:
        """Sets the worker's fields from the drains that are in force for it. It does not save them."""
        in_force = [drain for drain in self.covering(worker) if drain.in_force]
        worker.drained_at = min((drain.starts_at for drain in in_force), default=None)
        worker.drain_reason = next((drain.reason for drain in in_force if drain.reason), "")
        worker.evict = any(drain.evict for drain in in_force) or bool(worker.evict and worker.removal_requested_at)
        worker.emptied = worker.emptied and bool(in_force)
