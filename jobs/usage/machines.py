"""Counts a machine once, although several workers offer its GPUs and CPUs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise

from jobs.usage.shares import HOUR, Amount, Amounts, Holding, Prices, divide, price_at
from pools.models import LOCAL, Worker
from pools.providers.local import this_machine


@dataclass(frozen=True)
class Tenant:
    """One of a machine's workers, with the arguments of `divide` for its time that is not metered yet."""

    whole: Holding
    holdings: Sequence[Holding]
    prices: Prices
    gpu_indexes: frozenset[int]
    joined: float  # From this Unix time until `whole.start`, it has been metered already.
    is_joined_by_hand: bool


def by_machine(workers: Iterable[Worker]) -> list[list[Worker]]:
    """Groups the workers that offer the same hardware. Within a group, an earlier worker has the first claim to it.

    A provider's workers come before those that were joined by hand, as in scheduling, and then the smaller first.
    """
    group_of: dict[object, list[Worker]] = {}
    for worker in workers:
        groups = {id(group): group for key in _hardware(worker) if (group := group_of.get(key))}
        merged, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
        for member in [worker, *(one for group in others for one in group)]:
            merged.append(member)
            group_of |= dict.fromkeys(_hardware(member), merged)
    return [
        sorted(group, key=lambda one: (not one.infra, len(one.gpus), one.cpus, one.id))
        for group in {id(group): group for group in group_of.values()}.values()
    ]


def cpus_of(workers: Sequence[Worker]) -> float:
    """The CPUs of the machine that a group of `by_machine` shares."""
    sizes = [worker.cpus for worker in workers]
    # Local workers have slices of the machine, so only a worker that `skyweb up` started offers all of it.
    return max(*sizes, this_machine().cpus) if {worker.infra for worker in workers} == {LOCAL} else max(sizes)


def fit(total: float, uses: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Cuts the workers' (held, idle) amounts of one resource, so that together they are at most `total`.

    What no job holds is idle for the first workers that offer it. If the jobs hold too much, all are scaled down.
    """
    all_held = sum(held for held, _ in uses)
    scale, free = total / all_held if all_held > total else 1, max(0, total - all_held)
    fitted = []
    for held, idle in uses:
        fitted.append((held * scale, min(idle, free)))
        free -= min(idle, free)
    return fitted


def divide_machine(tenants: Sequence[Tenant], cpus: float) -> list[Amounts]:
    """Like `divide`, for each of the workers that share a machine with `cpus` CPUs."""
    last = max(one.whole.end for one in tenants)
    first = min((one.whole.start for one in tenants if one.whole.start < one.whole.end), default=last)
    cuts = {edge for one in tenants for edge in (one.joined, one.whole.start, one.whole.end)}
    cuts |= {since for one in tenants for since, _ in one.prices}
    cuts |= set(range(int(first // HOUR) * HOUR, int(last), HOUR))
    totals: list[Amounts] = [defaultdict(Amount) for _ in tenants]
    for start, end in pairwise(sorted(cut for cut in cuts if first <= cut <= last)):
        present = [pair for pair in zip(tenants, totals, strict=True) if pair[0].joined <= start < pair[0].whole.end]
        # A worker that was metered while another was lost has counted all that it offers, so it keeps the first claim.
        present.sort(key=lambda pair: pair[0].whole.start <= start)
        parts = _divide_period([tenant for tenant, _ in present], cpus, start, end)
        for (tenant, total), amounts in zip(present, parts, strict=True):
            for key, amount in amounts.items() if tenant.whole.start <= start else ():
                total[key].add(*astuple(amount))
    return totals


def _hardware(worker: Worker) -> list[object]:
    """Keys for what the worker offers. Workers with a key in common are on one machine, and overlap there."""
    if worker.offer or worker.hourly_cost is not None:  # A cloud or a cluster gives each worker hardware of its own.
        return [worker.id]
    place = ("server",) if worker.on_server else ("host", worker.host) if worker.host else worker.id
    return [place, *((worker.machine, gpu["index"]) for gpu in worker.gpus if worker.machine)]


def _divide_period(tenants: Sequence[Tenant], cpus: float, start: float, end: float) -> list[Amounts]:
    """Divides a period within one hour, in which no worker comes or goes and no price changes."""
    span, idle_key = (end - start) / HOUR, (int(start // HOUR) * HOUR, None)
    parts = []
    claimed: set[int] = set()
    gpu_uses, cpu_uses = [], []
    for tenant in tenants:
        holdings = [one for one in tenant.holdings if one.start < end and one.end > start]
        prices = [(start, _hourly_price(tenant, tenants, start))]
        parts.append(amounts := divide(replace(tenant.whole, start=start, end=end), holdings, prices))
        idle, jobs = amounts[idle_key], [amount for key, amount in amounts.items() if key != idle_key]
        unclaimed = len(tenant.gpu_indexes - claimed) * span
        gpu_uses.append((sum(job.gpu_hours for job in jobs), min(idle.gpu_hours, unclaimed)))
        cpu_uses.append((sum(job.cpu_hours for job in jobs), idle.cpu_hours))
        claimed |= tenant.gpu_indexes
    fitted = zip(fit(len(claimed) * span, gpu_uses), fit(cpus * span, cpu_uses), strict=True)
    for tenant, amounts, (gpu_use, cpu_use) in zip(tenants, parts, fitted, strict=True):
        idle, jobs = amounts[idle_key], [amount for key, amount in amounts.items() if key != idle_key]
        _scale(jobs, "gpu_hours", gpu_use[0])
        _scale(jobs, "cpu_hours", cpu_use[0])
        idle.gpu_hours, idle.cpu_hours = gpu_use[1], cpu_use[1]
        # A worker costs the fraction of its price that it counts of its GPUs or, if it has none, of its CPUs.
        counted, offered = (gpu_use, tenant.whole.gpus) if tenant.whole.gpus else (cpu_use, tenant.whole.cpus)
        if idle.cost is not None and offered:
            held = sum(job.cost or 0 for job in jobs)
            due = (held + idle.cost) * min(1, sum(counted) / (offered * span))
            _scale(jobs, "cost", min(held, due))
            idle.cost = max(0, due - held)
    return parts


def _hourly_price(tenant: Tenant, tenants: Sequence[Tenant], at: float) -> float | None:
    """A provider's worker that has no price pays for what it takes from a worker that was joined by hand.

    Otherwise, making a local pool would take its GPUs off the bill.
    """
    if (own := price_at(tenant.prices, at)) is not None or tenant.is_joined_by_hand:
        return own
    for host in tenants:
        if host.is_joined_by_hand and (price := price_at(host.prices, at)) is not None:
            if host.whole.gpus:
                return (
                    price * len(tenant.gpu_indexes & host.gpu_indexes) / host.whole.gpus if tenant.whole.gpus else None
                )
            return price * min(1, tenant.whole.cpus / host.whole.cpus) if host.whole.cpus else None
    return None


def _scale(amounts: Sequence[Amount], field: str, total: float) -> None:
    """Scales one field of the amounts down, so that they add up to `total`."""
    if (before := sum(getattr(amount, field) for amount in amounts)) > total:
        for amount in amounts:
            setattr(amount, field, getattr(amount, field) * total / before)
