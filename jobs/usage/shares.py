"""Pure functions that divide a worker's time and price among the jobs that ran on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

HOUR = 3600


@dataclass(frozen=True)
class Holding:
    """The resources that a job held on a worker between two Unix times."""

    job_id: int
    start: float
    end: float
    cpus: float
    memory: float
    gpus: float


@dataclass
class Amount:
    gpu_hours: float = 0
    cpu_hours: float = 0
    cost: float | None = None

    def add(self, gpu_hours: float, cpu_hours: float, cost: float | None) -> None:
        self.gpu_hours += gpu_hours
        self.cpu_hours += cpu_hours
        self.cost = self.cost if cost is None else (self.cost or 0) + cost


# By (Unix time of the hour's start, job id). The job id is None for idle time.
Amounts = dict[tuple[int, int | None], Amount]
Prices = Sequence[tuple[float, float | None]]  # (Unix time, hourly price) pairs, oldest first.


def held_since(lane: int | None, created: datetime, started: datetime | None, end: datetime) -> datetime:
    """Returns when an allocation began to hold its resources, which is normally when it was created.

    A prefetched allocation waits in a lane behind another, so it holds nothing until it starts.
    """
    return (started or end) if lane else created


def price_at(prices: Prices, at: float) -> float | None:
    return next((hourly for since, hourly in reversed(prices) if since <= at), None)


def divide(whole: Holding, holdings: Sequence[Holding], prices: Prices) -> Amounts:
    """Divides one worker's time and cost among jobs. `whole` gives its full resources and the period to divide.

    A job's share is the largest fraction that it holds of the CPUs, the memory or the GPUs. Shares that total more than
    1 are scaled down, and any remainder is idle, so the costs always add up to the price.
    """
    waiting = sorted(holdings, key=lambda one: -one.start)
    hours = range(int(whole.start // HOUR + 1) * HOUR, int(whole.end) + 1, HOUR)
    cuts = {*hours, *(since for since, _ in prices), *(edge for one in holdings for edge in (one.start, one.end))}
    edges = [whole.start, *sorted(cut for cut in cuts if whole.start < cut < whole.end), whole.end]
    amounts: Amounts = defaultdict(Amount)
    present: list[tuple[Holding, float]] = []
    for start, end in pairwise(edges):
        while waiting and waiting[-1].start <= start:
            one = waiting.pop()
            parts = ((one.cpus, whole.cpus), (one.memory, whole.memory), (one.gpus, whole.gpus))
            present.append((one, max((held / total for held, total in parts if total), default=0)))
        present = [(one, share) for one, share in present if one.end > start]
        hour, span = int(start // HOUR) * HOUR, (end - start) / HOUR
        price = price_at(prices, start)
        taken, gpus, cpus = sum(share for _, share in present), whole.gpus, whole.cpus
        for one, share in present:
            cost = None if price is None else price * span * share / max(taken, 1)
            amounts[hour, one.job_id].add(one.gpus * span, one.cpus * span, cost)
            gpus, cpus = gpus - one.gpus, cpus - one.cpus
        cost = None if price is None else price * span * max(0, 1 - taken)
        amounts[hour, None].add(max(0, gpus) * span, max(0, cpus) * span, cost)
    return amounts
