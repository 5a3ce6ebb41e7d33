"""A Limit as the API and the pages show it."""

from typing_extensions import TypedDict

from jobs.models import Limit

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
    },
)


def limit_out(limit: Limit) -> LimitOut:
    return {
        "for": str(limit),
        "user": limit.user.username if limit.user else None,
        "workspace": limit.workspace.name if limit.workspace else None,
        "weight": limit.weight,
        "max_gpus": limit.max_gpus,
        "max_jobs": limit.max_jobs,
        "max_priority": limit.max_priority,
        "max_output_gib": limit.max_output_gib,
    }
