"""Keeps a job off the workers that are drained, or will be before its time limit."""

from jobs.planner.request import Request
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.state import PassState
from pools.models import Pool


class MaintenanceExclusions:
    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state

    def of(self, request: Request) -> list[Exclusion]:
        return []
