"""Keeps a job off the workers of a version that had been replaced when the job was launched.

It also keeps the nodes of a gang or group on one version, since they could otherwise have different packages.
"""

from collections import defaultdict
from functools import cached_property

from jobs.planner.packing import RoomIndex
from jobs.planner.placement import would_take
from jobs.planner.request import Request
from jobs.scheduler import rollout
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.state import PassState
from pools.capacity import emptied
from pools.models import Pool, PoolVersion


class VersionExclusions:
    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state
        self._indexes: dict[tuple[int | None, bool], RoomIndex] = {}

    def of(self, request: Request) -> list[Exclusion]:
        if not self.pool.version_id or self._workers.keys() <= {self.pool.version_id}:
            return []
        exclusions, allowed = [], [key for key in self._workers if self._may_serve(key, request)]
        if outdated := self._workers.keys() - allowed:
            exclusions.append(Exclusion(self._ids(outdated), self._note(request), "it runs an older version"))
        if len(allowed) > 1 and len(request.needs) > 1:
            others = set(allowed) - {self._version_for_gang(request, allowed)}
            note = "The pool is being updated, and all the job's nodes must be on one version."
            exclusions.append(Exclusion(self._ids(others), note, "the job's nodes must all be on one version"))
        return exclusions

    @cached_property
    def _workers(self) -> dict[int | None, list[int]]:
        """The ids of the workers that take jobs, by version id. It is empty if none of the pool's workers is old."""
        workers, by_version = self.pass_state.workers_of(self.pool.id), defaultdict(list)
        if any(worker.version_id != self.pool.version_id for worker in workers):
            for worker in filter(self.pass_state.takes_jobs, workers):
                by_version[worker.version_id].append(worker.id)
        return by_version

    @property
    def _target(self) -> PoolVersion:
        return self.pass_state.version(self.pool.version_id or 0)

    def _ids(self, versions: set[int | None]) -> frozenset[int]:
        return frozenset(worker_id for key in versions for worker_id in self._workers[key])

    def _may_serve(self, version_id: int | None, request: Request) -> bool:
        pool, target = self.pool, self._target
        if version_id == target.id or target.failures:
            return True
        # While new workers are held back, the serving version takes their jobs. With none, any old version does.
        is_blue_green = pool.infra and target.mode == PoolVersion.Mode.BLUE_GREEN
        if is_blue_green and pool.serving_version_id in (version_id, None):
            return True
        return rollout.serves(version_id, request.min_version, self.pass_state)

    def _note(self, request: Request) -> str:
        target = self._target
        if request.min_version >= target.number:
            return f"It was launched after {target} was applied, so it waits for a worker of that version."
        return f"The pool is being updated to {target}, and some of its old workers may not take this job."

    def _version_for_gang(self, request: Request, allowed: list[int | None]) -> int | None:
        """The newest version that has room for the request now, or else the newest that could have."""
        newest_first = sorted(allowed, key=lambda key: -(key or 0))
        fitting = (
            key for empty in (False, True) for key in newest_first if would_take(request, self._index(key, empty))
        )
        return next(fitting, newest_first[0])

    def _index(self, version_id: int | None, empty: bool) -> RoomIndex:
        if (version_id, empty) not in self._indexes:
            rooms = [self.pass_state.rooms[worker_id] for worker_id in self._workers[version_id]]
            self._indexes[version_id, empty] = RoomIndex(emptied(rooms) if empty else rooms)
        return self._indexes[version_id, empty]
