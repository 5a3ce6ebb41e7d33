"""What `pools` needs to know about the jobs on its workers. jobs/hooks.py implements these hooks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from enum import StrEnum

from pools.capacity import Share
from pools.models import Pool, Worker
from skyweb.base.hooks import Hook
from users.access import Caller
from users.models import Workspace


class Work(StrEnum):
    """What a reboot of a worker would harm."""

    JOB = "node"
    CALLBACK = "callback"
    SETUP = "pool_setup"
    UNSAVED = "unsaved"


@Hook
def work_on(worker_ids: Collection[int]) -> list[tuple[int, Work, int | None]]:
    """All that is unfinished on those workers, as (worker id, kind of work, job id)."""
    raise NotImplementedError


@Hook
def shares_in_use() -> Iterable[tuple[int, Share, int, str]]:
    """The shares that unfinished nodes hold, on all workers.

    Each row is (worker id, share, number of such shares, their nodes' master ports with commas between).
    """
    raise NotImplementedError


@Hook
def users_on(worker_ids: Collection[int]) -> Iterable[tuple[int, int, int]]:
    """Whose unfinished nodes and callbacks are on those workers, as (worker id, user id, number of allocations)."""
    raise NotImplementedError


@Hook
def jobs_by_worker() -> defaultdict[int, list[int]]:
    """Maps a worker's id to the job id of each unfinished node on the worker."""
    raise NotImplementedError


@Hook
def unfinished_job_ids(pool: Pool) -> list[int]:
    """The sorted ids of the jobs that have an unfinished task in the pool and are not being cancelled."""
    raise NotImplementedError


@Hook
def latest_setups(
    worker_ids: Collection[int], version_ids: Collection[int]
) -> dict[int, tuple[str, datetime | None, list[str]]]:
    """For each version, the latest run of its setup on those workers, as (worker's name, start, its last lines)."""
    raise NotImplementedError


@Hook
def same_files(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Whether two maps of local paths to uploads differ at most in their files' times."""
    raise NotImplementedError


@Hook
def workers_kept_until(worker_ids: Collection[int] | None = None) -> dict[int, datetime]:
    """Maps the id of each worker that holds an unsaved output to the time until which it must not be removed."""
    raise NotImplementedError


@Hook
def unsaved_outputs(workers: Collection[Worker]) -> list[tuple[int, int]]:
    """The outputs that are only on these workers, as (job id, bytes)."""
    raise NotImplementedError


@Hook
def discard_unsaved_outputs(caller: Caller, workers: Collection[Worker]) -> None:
    raise NotImplementedError


@Hook
def visible_job_ids(caller: Caller, job_ids: Collection[int]) -> set[int]:
    """Those of `job_ids` that are in a workspace which the caller may see."""
    raise NotImplementedError


@Hook
def forget_suspicions(worker: Worker) -> None:
    """Lets every array that keeps off the worker use it again."""
    raise NotImplementedError


@Hook
def require_destinations(names: Collection[str], workspace: Workspace) -> None:
    """Raises Refused unless the workspace may notify each of these destinations."""
    raise NotImplementedError
