"""Rules for spot pools: spreading workers over zones, the on-demand base, and the on-demand fallback.

A base worker is one of the `on_demand_base` workers that a spot pool always runs on demand. A fallback machine is an
on-demand machine that was rented because no spot machine was available.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.utils import timezone

from pools.models import Worker
from pools.providers.base import Machine, Offer, Order, Plan, placed_workers
from skyweb.spec.values import PoolSpec

AVOID_PREEMPTING_ZONE_FOR = timedelta(hours=1)
FALLBACK_LIFETIME = timedelta(hours=1)


def spread_over_zones(offers: Sequence[Offer], worker: Worker, infra: str) -> list[Offer]:
    """Sorts offers by how few of the pool's spot workers their zone has. Zones with a recent preemption go last.

    The sort is stable, so offers that tie stay cheapest first.
    """
    since = timezone.now() - AVOID_PREEMPTING_ZONE_FOR
    preempted = Worker.objects.preempted().active_since(since).filter(infra=infra)
    avoided = {other.offer["place"] for other in preempted if other.offer}
    occupied = [peer.offer["place"] for peer in _healthy_peers(worker) if peer.spot and peer.offer]
    return sorted(offers, key=lambda offer: (offer.place in avoided, occupied.count(offer.place)))


def needs_base_worker(worker: Worker) -> bool:
    """Whether this worker must be on demand: its pool has fewer than `on_demand_base` others that always are."""
    wanted = _pool_spec(worker).on_demand_base
    return wanted > 0 and sum(_is_base(peer.plan) for peer in _healthy_peers(worker)) < wanted


def base_plan(worker: Worker) -> Plan:
    """The `Worker.plan` entry that records whether the worker counts toward its pool's `on_demand_base`."""
    return {"base": needs_base_worker(worker)}


def allows_fallback(worker: Worker) -> bool:
    return _pool_spec(worker).on_demand_fallback


def is_fallback(order: Order) -> bool:
    """Whether the order is for an on-demand machine that is rented only because no spot machine was available.

    A provider marks such a machine when it creates it, so that `machines` can return `fallback_machine` for it.
    """
    assert order.offer
    return bool(order.resources.use_spot) and not order.offer.spot and not _is_base(order.plan)


def fallback_machine(launched_at: datetime) -> Machine:
    """The status of a running on-demand machine that was rented because no spot machine was available.

    It is drained after `FALLBACK_LIFETIME`, so that its replacement tries spot again.
    """
    drain_at = launched_at + FALLBACK_LIFETIME
    why = "It was rented on demand while no spot instance was available." if drain_at < timezone.now() else ""
    return Machine(True, why=why, drain_at=drain_at)


def _is_base(plan: Plan | None) -> bool:
    return bool(plan and plan.get("base"))


def _pool_spec(worker: Worker) -> PoolSpec:
    return (worker.version and worker.version.spec.pool) or PoolSpec()


def _healthy_peers(worker: Worker) -> list[Worker]:
    """The pool version's other workers that have a host, except those that failed or are about to be removed."""
    peers = placed_workers().filter(
        pool=worker.pool_id, version=worker.version_id, evict_at=None, agent_notice_at=None, removal_requested_at=None
    )
    return list(peers.exclude(id=worker.id).exclude(state__in=[Worker.State.FAILED, Worker.State.STOPPING]))
