"""An Account holds the caps of one user or workspace, and counts the jobs and GPUs that it holds against them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from jobs.planner.request import Request
from pools.capacity import Need, Share

Payer = tuple[int, int]  # (user id, workspace id). A task counts against the accounts of both.


@dataclass
class Account:
    """One user's or workspace's caps and use. Caps apply across pools, so all plans in a pass share each Account."""

    name: str = ""  # How a job's wait reason refers to this account: "its owner" or "its workspace".
    weight: float = 1
    max_gpus: float = math.inf
    max_jobs: float = math.inf
    max_priority: float = math.inf
    gpus: float = 0
    jobs: set[int] = field(default_factory=set)
    awaits_workers: bool = False  # Whether `gpus` and `jobs` include tasks whose workers have yet to be created.

    @property
    def gpus_left(self) -> float:
        return max(0, self.max_gpus - self.gpus)

    def allows_job(self, job_id: int) -> bool:
        """Whether the job fits under `max_jobs`. A job that is already counted may start more of its tasks."""
        return len(self.jobs) < self.max_jobs or job_id in self.jobs

    def has_cap_for(self, request: Request) -> bool:
        """Whether any cap applies to the request. `max_gpus` does not apply to a request that can take no GPU."""
        needs = (need for part in request.parts for need in part.alternatives)
        by_gpus = self.max_gpus < math.inf and any(need.accelerator or need.whole_worker for need in needs)
        return by_gpus or self.max_jobs < math.inf

    def take(self, job_id: int, shares: Iterable[Share | Need]) -> None:
        self.jobs.add(job_id)
        self.gpus += sum(share.gpu_count for share in shares)
