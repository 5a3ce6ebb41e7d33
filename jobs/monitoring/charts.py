"""An allocation's samples as lines in a box 100 wide and 100 high. The page draws them with no script."""

import math
from dataclasses import dataclass

from jobs.models import Allocation
from jobs.monitoring import samples

MOST_POINTS = 150
HEADROOM = 1.1


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    latest: float
    peak: float
    given: float | None
    points: str
    given_y: float
    seconds: float


def charts_of(node: Allocation) -> list[Chart]:
    points = samples.read(node.id)
    gpus = [gpu for gpu in node.worker.gpus if gpu["index"] in node.gpus] if node.worker else []
    kinds = [
        ("cpus", "CPU", " cores", node.cpus),
        ("memory", "Memory", " GiB", node.memory),
        ("gpu_use", "GPU use", "%", 100),
        ("gpu_memory", "GPU memory", " GiB", sum(gpu["memory"] or 0 for gpu in gpus)),
    ]
    thinned, charts = samples.thinned(points, MOST_POINTS), []
    for name, title, unit, given in kinds:
        if not (line := _readings(thinned, name)):
            continue
        exact = [value for _, value in _readings(points, name)]
        scale, unit = (1024, " MiB") if unit == " GiB" and max(exact) < 1 else (1, unit)
        start, end, top = line[0][0], line[-1][0], (max(*exact, given) or 1) * HEADROOM
        placed = [(100 * (at - start) / (end - start or 1), 100 - 100 * value / top) for at, value in line]
        placed.append((100, placed[-1][1]))  # One sample is still a line.
        drawn = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        limit = given * scale if given and unit != "%" else None
        latest, peak = _rounded(exact[-1] * scale), _rounded(max(exact) * scale)
        charts.append(Chart(title, unit, latest, peak, limit, drawn, 100 - 100 * given / top, end - start))
    return charts


def _readings(points: list[samples.Point], name: str) -> list[tuple[float, float]]:
    return [(point.at, value) for point in points if not math.isnan(value := getattr(point, name))]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
