"""A Limit as the API and the pages show it."""

from typing_extensions import TypedDict

from jobs.models import Limit
from jobs.outputs import limits as output_limits
from users.access import Caller

LimitOut = TypedDict(
    "LimitOut",
    {
        "for": str,
        "user": str | None,
        "workspace": str | None,
        "weight": float | None,
        "max_gpus": float | None,
        "max_jobs": int | None,
        "max_priority": int | None,
        "max_output_gib": float | None,
        "output_bytes": int | None,  # What counts against `max_output_gib`. For the defaults, it is the caller's.
    },
)


def limit_out(limit: Limit, caller: Caller) -> LimitOut:
    return {
        "for": str(limit),
        "user": limit.user.username if limit.user else None,
        "workspace": limit.workspace.name if limit.workspace else None,
        "weight": limit.weight,
        "max_gpus": limit.max_gpus,
        "max_jobs": limit.max_jobs,
        "max_priority": limit.max_priority,
        "max_output_gib": limit.max_output_gib,
        "output_bytes": output_limits.used(limit, caller.user),
    }
