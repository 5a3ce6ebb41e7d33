"""Names and formats the parts of a node's time before `run`, for the job's page, the admin and the CLI."""

from collections.abc import Mapping
from typing import Any

from skyweb.durations import format_duration

# The keys of a node's `startup` in the API, in the order in which they pass.
LABELS = {
    "queue": "Queue",
    "machine": "Machine",
    "download": "Download",
    "files": "Files",
    "container": "Container",
    "setup": "Setup",
    "saving": "Saving",
    "other_nodes": "Other nodes",
}
SHORTEST = 0.05  # Seconds. Less would read as 0.0s.


def parts_of(startup: Mapping[str, Any]) -> dict[str, float]:
    """Returns the seconds by label, or nothing for a job that had nothing to prepare and started within a second."""
    parts = {label: startup[key] for key, label in LABELS.items() if (startup[key] or 0) >= SHORTEST}
    return parts if startup["setup"] is not None or sum(parts.values()) >= 1 else {}


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 59.95 else format_duration(round(seconds))
