"""skyweb's Python client, which the CLI also uses. It is documented in docs/reference/python.md.

The names in `__all__` are the public interface. The modules that define them may change.
"""

from typing import TYPE_CHECKING  # noqa: I001 (sorting would put each imported name on its own line)

from skyweb.client.client import Client, JobFilters, Target, Targets
from skyweb.client.errors import ApiError, ClientError, Unreachable
from skyweb.client.replies import (
    AppliedPool, Array, Attempt, Cancelled, Changed, Drain, DrainStatus, Event, Gpu, Job, JobList, JobSummary,
    JoinToken, LogChunk, Matched, Node, OutputFile, Outputs, OutputSource, Pool, PoolEvent, Progress, Schedule,
    ScheduledRun, ScheduleSummary, Snapshot, StatusUpdate, Submitted, Task, Waited, Worker,
)  # fmt: skip
from skyweb.client.task_file import TaskFile

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides, SpecError
else:

    def __getattr__(name: str) -> object:
        """Imports `Overrides` and `SpecError` on first use, so that commands with no task file start faster."""
        if name not in ("Overrides", "SpecError"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from skyweb.spec import values

        return getattr(values, name)


__all__ = [
    "ApiError", "AppliedPool", "Array", "Attempt", "Cancelled", "Changed", "Client", "ClientError", "Drain",
    "DrainStatus", "Event", "Gpu", "Job", "JobFilters", "JobList", "JobSummary", "JoinToken", "LogChunk", "Matched",
    "Node", "OutputFile", "OutputSource", "Outputs", "Overrides", "Pool", "PoolEvent", "Progress", "Schedule",
    "ScheduleSummary", "ScheduledRun", "Snapshot", "SpecError", "StatusUpdate", "Submitted", "Target", "Targets",
    "Task", "TaskFile", "Unreachable", "Waited", "Worker",
]  # fmt: skip
