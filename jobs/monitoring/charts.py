"""The data for the job page's charts of CPU, memory and GPU use. skyweb/static/skyweb/charts.js draws them."""

import json
import math
from dataclasses import dataclass

from jobs.models import Allocation
from jobs.monitoring import samples

# The most points in a chart. A longer run is averaged down to this many, since each page refresh fetches them all.
MAX_POINTS = 150


@dataclass(frozen=True)
class Chart:
    metric: str  # A field of `samples.Point`.
    title: str
    unit: str  # Appended directly to a value, so it starts with a space if it needs one: " GiB", but "%".
    latest: float
    peak: float  # The highest stored sample. It may exceed all of `values`, which are averages.
    limit: float | None  # How much of the resource the allocation was given.
    times: list[float]
    values: list[float]

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0]

    @property
    def series_json(self) -> str:
        series = {"times": self.times, "values": self.values, "unit": self.unit, "limit": self.limit}
        return json.dumps(series, separators=(",", ":"))


def resource_charts(node: Allocation) -> list[Chart]:
    """One chart for each metric that has at least one reading."""
    points = samples.read(node.id)
    gpus = [gpu for gpu in node.worker.gpus if gpu["index"] in node.gpus] if node.worker else []
    metrics = [
        ("cpus", "CPU", " cores", node.cpus),
        ("memory", "Memory", " GiB", node.memory),
        ("gpu_use", "GPU use", "%", None),
        ("gpu_memory", "GPU memory", " GiB", sum(gpu["memory"] or 0 for gpu in gpus)),
    ]
    averaged, charts = samples.downsample(points, MAX_POINTS), []
    for metric, title, unit, limit in metrics:
        if not (line := _readings(averaged, metric)):
            continue
        exact = [value for _, value in _readings(points, metric)]
        scale, unit = (1024, " MiB") if unit == " GiB" and max(exact) < 1 else (1, unit)
        chart = Chart(
            metric,
            title,
            unit,
            latest=_round(exact[-1] * scale),
            peak=_round(max(exact) * scale),
            limit=limit * scale if limit else None,
            times=[round(at, 1) for at, _ in line],
            values=[_round(value * scale) for _, value in line],
        )
        charts.append(chart)
    return charts


def _readings(points: list[samples.Point], metric: str) -> list[tuple[float, float]]:
    return [(point.at, value) for point in points if not math.isnan(value := getattr(point, metric))]


def _round(value: float) -> float:
    """Rounds to three significant digits."""
    return float(f"{value:.3g}")
