"""Chooses each new worker's infra and offer, and avoids those that have recently failed."""

from collections.abc import Hashable
from datetime import timedelta

from django.db.models import Count, QuerySet
from django.utils import timezone

from pools.infra import offers
from pools.infra.offers import Choice, Source
from pools.models import Worker
from pools.providers.base import Fault, NoPlace, Offer, Provider, ProviderError, placed_workers
from pools.workers.rooms import load_rooms
from skyweb.base.database import writing
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import Refused
from skyweb.base.wording import count

AVOID_FOR = 300  # Seconds for which an offer or a region is avoided after a failure or a preemption.
# For this long after a pool's machine waited in a cluster's queue for an offer, the pool's other queued machines do not
# switch to that offer.
REMEMBER_QUEUED_FOR = timedelta(days=1)
State = Worker.State


class AtLimit(NoPlace):
    """No offer was found for a worker. `infra` names those that were skipped for being at their `max_workers`."""

    def __init__(self, message: str, infra: list[str]) -> None:
        super().__init__(message)
        self.infra = infra


class Failover:
    """Chooses offers for workers, trying those that failed recently last.

    Failures are kept only in memory. They affect only the order of offers, so losing them in a restart is harmless.
    """

    def __init__(self) -> None:
        self._failures: dict[Hashable, float] = {}  # When each offer, or each (infra, region), last failed.

    def record_failure(self, worker: Worker, now: float, only_offer: bool) -> None:
        """Makes the worker's offer a last resort for AVOID_FOR seconds.

        Pass `only_offer` after a capacity error. Without it, the offer's whole region is avoided, or its whole infra if
        that has no regions.
        """
        if worker.offer:
            self._failures = {key: at for key, at in self._failures.copy().items() if at > now - AVOID_FOR}
            offer = from_json(Offer, worker.offer)
            self._failures[_offer_key(worker.infra, offer) if only_offer else (worker.infra, offer.region)] = now

    def has_untried(self, worker: Worker, now: float) -> bool:
        """Whether there is an offer that has not recently failed, and so is worth trying at once.

        If the worker's machine is in a cluster's queue, the answer is False when the best offer is one that the pool
        has recently queued for. Otherwise the worker could alternate between two queues, and never reach the front of
        either.
        """
        choice = self._best(worker, now)[0]
        if self._failed_at(choice, now):
            return False
        recent = Worker.objects.active_since(timezone.now() - REMEMBER_QUEUED_FOR)
        queued = recent.filter(pool=worker.pool_id, queued=True, token_digest=None)
        return not worker.queued or _offer_key(choice.source.infra, choice.offer) not in _offer_keys(queued)

    def choose(self, worker: Worker, now: float) -> Choice:
        """Returns the offer to try for the worker.

        A gang's workers must share an infra and a zone or partition. If the offer is elsewhere, this also requests the
        removal of the gang's other workers.
        """
        choice, left_behind = self._best(worker, now)
        if left_behind:
            with writing():
                leaving = Worker.objects.filter(id__in=[one.id for one in left_behind])
                leaving.update(removal_requested_at=timezone.now())
        return choice

    def _best(self, worker: Worker, now: float) -> tuple[Choice, list[Worker]]:
        """Returns the best choice that has not recently failed, or else the choice that failed longest ago.

        Also returns the gang's other workers if they must be replaced, because the choice is not in their infra and
        zone or partition.
        """
        preempted = _recently_preempted(worker)
        found = _choices(worker)
        found.sort(key=lambda one: (self._failed_at(one, now), _offer_key(one.source.infra, one.offer) in preempted))
        assert worker.version
        spec = worker.version.spec
        if worker.pool.job_id is None or (spec.kind != "group" and spec.tasks[0].num_nodes == 1):
            return found[0], []
        # The nodes of a gang or group talk to each other, so they share a site: one infra, and one zone or partition. A
        # gang's nodes also use the same `resources` alternative.
        peers = list(placed_workers().filter(pool=worker.pool, removal_requested_at=None).exclude(id=worker.id))
        peers = [peer for peer in peers if peer.offer and peer.state not in (State.FAILED, State.STOPPING)]
        gang = [peer for peer in peers if peer.version_id == worker.version_id]
        if not (partners := gang or (peers if spec.kind == "group" else [])):
            return found[0], []
        partner = partners[0]
        same_site = [one for one in found if one.site == (partner.infra, from_json(Offer, partner.offer).place)]
        same_site = [one for one in same_site if not gang or one.source.alternative == partner.alternative]
        # The other workers of the gang or group stay where they are if every choice has recently failed, or if any of
        # them is running a job.
        stay = self._failed_at(found[0], now) or any(room.occupants for room in load_rooms(partners).values())
        if same_site and (stay or not self._failed_at(same_site[0], now)):
            return same_site[0], []
        return found[0], [] if stay else gang

    def _failed_at(self, choice: Choice, now: float) -> float:
        """When the choice's offer or region last failed, or 0 if neither did within AVOID_FOR."""
        keys = ((choice.source.infra, choice.offer.region), _offer_key(choice.source.infra, choice.offer))
        return max((at for key in keys if (at := self._failures.get(key, 0)) > now - AVOID_FOR), default=0)


def usable_sources(worker: Worker) -> list[Source]:
    """The `sources` of the worker's pool version. In a job pool, any where a worker had a FATAL fault is left out."""
    assert worker.version
    sources = from_json(list[Source], worker.version.sources)
    fatal = worker.version.workers.filter(fault=Fault.FATAL).exclude(pool__job_id=None)
    unusable = set(fatal.values_list("infra", "alternative"))
    return [source for source in sources if (source.infra, source.alternative) not in unusable]


def _recently_preempted(worker: Worker) -> set[Hashable]:
    """The keys of the offers on which the worker's pool was preempted within AVOID_FOR, which are tried last.

    Empty if the task's recovery strategy is FAILOVER, which retries the same place first.
    """
    assert worker.version
    if worker.version.spec.tasks[0].recovery.strategy == "FAILOVER":
        return set()
    since = timezone.now() - timedelta(seconds=AVOID_FOR)
    return _offer_keys(Worker.objects.preempted().active_since(since).filter(pool=worker.pool_id))


def _choices(worker: Worker) -> list[Choice]:
    """Every current offer for the worker, best first. Raises NoPlace if there is none."""
    assert worker.version
    task, providers = worker.version.spec.tasks[0], {one.infra: one for one in offers.configured_providers()}
    lists, reasons, full_infra = [], [], set()
    for source in usable_sources(worker):
        try:
            if source.infra not in providers or not worker.pool.workspace.allows_infra(source.infra):
                raise Refused(f"Workspace {worker.pool.workspace} can no longer use {source.infra}.")
            provider, resources = providers[source.infra], source.resources(task)
            if _is_at_limit(provider, worker):
                full_infra.add(provider.infra)
                raise NoPlace(f"{provider.infra} is at its limit of {count(provider.max_workers, 'worker')}.")
            found = provider.arrange(worker, provider.offers(resources, task), resources)
            lists.append([Choice(source, offer) for offer in found])
        except (Refused, ProviderError) as error:
            reasons.append(str(error))
    if choices := offers.merge_by_preference(lists, task):
        return choices
    message = " ".join(dict.fromkeys(reasons)) or "No machine of this kind is on offer now."
    raise AtLimit(message, sorted(full_infra)) if full_infra else NoPlace(message)


def _is_at_limit(provider: Provider, worker: Worker) -> bool:
    """Whether the infra is at its `max_workers`, counting older workers that are waiting for room under that limit.

    Without them, two gangs could each get half of the machines that they need, and neither would start.
    """
    older = Worker.objects.filter(state=State.PROVISIONING, waiting_for=Worker.WaitingFor.LIMIT, id__lt=worker.id)
    groups = older.values_list("full_infra").annotate(Count("id"))
    ahead = sum(workers for full_infra, workers in groups if provider.infra in full_infra)
    return placed_workers().filter(infra=provider.infra).exclude(id=worker.id).count() + ahead >= provider.max_workers


def _offer_keys(workers: QuerySet[Worker]) -> set[Hashable]:
    rows = workers.values_list("infra", "offer")
    return {_offer_key(infra, from_json(Offer, offer)) for infra, offer in rows if offer}


def _offer_key(infra: str, offer: Offer) -> Hashable:
    """Identifies an offer regardless of its price."""
    return infra, offer.place, offer.instance_type, offer.spot, str(offer.room)
