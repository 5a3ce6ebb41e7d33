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
REMEMBER_QUEUED_FOR = timedelta(days=1)  # How long a pool remembers the offers that its machines were queued for.
State = Worker.State


class AtLimit(NoPlace):
    """There is no offer for a worker, and each infra in `infra` was left out for being at its `max_workers`."""

    def __init__(self, message: str, infra: list[str]) -> None:
        super().__init__(message)
        self.infra = infra


class Failover:
    """Remembers recent failures in memory. They only order the choices, so losing them in a restart is harmless."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, float] = {}  # When each offer, or each (infra, region), last failed.

    def record_failure(self, worker: Worker, now: float, only_offer: bool) -> None:
        """After a capacity error (`only_offer`) avoids that offer. After any other, avoids its region or its infra."""
        if worker.offer:
            self._failures = {key: at for key, at in self._failures.copy().items() if at > now - AVOID_FOR}
            offer = from_json(Offer, worker.offer)
            self._failures[_offer_key(worker.infra, offer) if only_offer else (worker.infra, offer.region)] = now

    def has_untried(self, worker: Worker, now: float) -> bool:
        """Whether there is an offer that has not recently failed, and so is worth trying at once.

        A queued machine does not give up its place for an offer that the pool has been queued for before. Otherwise
        it could alternate between two queues, and never reach the front of either.
        """
        choice = self._best(worker, now)[0]
        if self._failed_at(choice, now):
            return False
        recent = Worker.objects.active_since(timezone.now() - REMEMBER_QUEUED_FOR)
        queued = recent.filter(pool=worker.pool_id, queued=True, token_digest=None)
        return not worker.queued or _offer_key(choice.source.infra, choice.offer) not in _offer_keys(queued)

    def choose(self, worker: Worker, now: float) -> Choice:
        """Also requests the removal of the gang's other workers, if the gang has to move to another site."""
        choice, left_behind = self._best(worker, now)
        if left_behind:
            with writing():
                leaving = Worker.objects.filter(id__in=[one.id for one in left_behind])
                leaving.update(removal_requested_at=timezone.now())
        return choice

    def _best(self, worker: Worker, now: float) -> tuple[Choice, list[Worker]]:
        """Returns the best choice that has not recently failed, or else the choice that failed longest ago.

        Also returns the other workers of the gang if they are at another site, and so must be replaced.
        """
        preempted = _recently_preempted(worker)
        found = _choices(worker)
        found.sort(key=lambda one: (self._failed_at(one, now), _offer_key(one.source.infra, one.offer) in preempted))
        assert worker.version
        spec = worker.version.spec
        if worker.pool.job_id is None or (spec.kind != "group" and spec.tasks[0].num_nodes == 1):
            return found[0], []
        # The nodes of a gang or group talk to each other, so they share a site. A gang also shares its alternative.
        peers = list(placed_workers().filter(pool=worker.pool, removal_requested_at=None).exclude(id=worker.id))
        peers = [peer for peer in peers if peer.offer and peer.state not in (State.FAILED, State.STOPPING)]
        gang = [peer for peer in peers if peer.version_id == worker.version_id]
        if not (partners := gang or (peers if spec.kind == "group" else [])):
            return found[0], []
        partner = partners[0]
        same_site = [one for one in found if one.site == (partner.infra, from_json(Offer, partner.offer).place)]
        same_site = [one for one in same_site if not gang or one.source.alternative == partner.alternative]
        # The partners stay where they are if every choice has recently failed, or if they are running a job.
        stay = self._failed_at(found[0], now) or any(room.occupants for room in load_rooms(partners).values())
        if same_site and (stay or not self._failed_at(same_site[0], now)):
            return same_site[0], []
        return found[0], [] if stay else gang

    def _failed_at(self, choice: Choice, now: float) -> float:
        """When the choice's offer or region last failed, or 0 if neither did within AVOID_FOR."""
        keys = ((choice.source.infra, choice.offer.region), _offer_key(choice.source.infra, choice.offer))
        return max((at for key in keys if (at := self._failures.get(key, 0)) > now - AVOID_FOR), default=0)


def usable_sources(worker: Worker) -> list[Source]:
    """The sources of the worker's version. In a job pool, a source that has had a FATAL fault is left out."""
    assert worker.version
    sources = from_json(list[Source], worker.version.sources)
    fatal = worker.version.workers.filter(fault=Fault.FATAL).exclude(pool__job_id=None)
    unusable = set(fatal.values_list("infra", "alternative"))
    return [source for source in sources if (source.infra, source.alternative) not in unusable]


def _recently_preempted(worker: Worker) -> set[Hashable]:
    """The offers to try last. The FAILOVER recovery strategy has none, as it retries the same place first."""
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
    """Older workers that wait for this infra's limit count too, or two gangs could each get half of what one needs."""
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
