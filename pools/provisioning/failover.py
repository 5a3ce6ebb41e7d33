"""Chooses each worker's infra and offer, away from those that have just let another worker down."""

from collections.abc import Hashable
from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from pools.infra import offers
from pools.infra.offers import Choice, Source
from pools.models import Worker
from pools.providers.base import Fault, NoPlace, Offer, Provider, ProviderError, holders
from pools.workers.rooms import load_rooms
from skyweb.base.database import writing
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import Refused
from skyweb.base.wording import count

SHUNNED_FOR = 300
TRADED_FOR = timedelta(days=1)
State = Worker.State


class Failover:
    """What it remembers only orders the choices, so nothing is lost with it."""

    def __init__(self) -> None:
        self._troubles: dict[Hashable, float] = {}

    def note(self, worker: Worker, now: float, only_offer: bool) -> None:
        """No room speaks against one offer. Any other trouble does against its region, or else the whole infra."""
        if worker.offer:
            self._troubles = {key: at for key, at in self._troubles.copy().items() if at > now - SHUNNED_FOR}
            offer = from_json(Offer, worker.offer)
            self._troubles[_key(worker.infra, offer) if only_offer else (worker.infra, offer.region)] = now

    def has_untried(self, worker: Worker, now: float) -> bool:
        """Whether there is somewhere else to try at once. A place in a queue is not traded twice for the same one."""
        choice = self._best(worker, now)[0]
        if self._failed_at(choice, now):
            return False
        traded = worker.pool.workers.filter(queued=True, last_seen__gt=timezone.now() - TRADED_FOR)
        return not worker.queued or _key(choice.source.infra, choice.offer) not in _keys_of(traded)

    def choose(self, worker: Worker, now: float) -> Choice:
        choice, left_behind = self._best(worker, now)
        if left_behind:
            with writing():
                leaving = Worker.objects.filter(id__in=[one.id for one in left_behind])
                leaving.update(removal_requested_at=timezone.now())
        return choice

    def _best(self, worker: Worker, now: float) -> tuple[Choice, list[Worker]]:
        """The best that is not shunned, else the one that failed longest ago, and the workers that must follow."""
        preempted = _just_preempted(worker)
        found = _choices(worker)
        found.sort(key=lambda one: (self._failed_at(one, now), _key(one.source.infra, one.offer) in preempted))
        assert worker.version
        spec = worker.version.spec
        if worker.pool.job_id is None or (spec.kind != "group" and spec.tasks[0].num_nodes == 1):
            return found[0], []
        # Nodes that talk to each other belong together, and those of a gang are alike.
        peers = list(holders().filter(pool=worker.pool, removal_requested_at=None).exclude(id=worker.id))
        peers = [peer for peer in peers if peer.offer and peer.state not in (State.FAILED, State.STOPPING)]
        gang = [peer for peer in peers if peer.version_id == worker.version_id]
        if not (mates := gang or (peers if spec.kind == "group" else [])):
            return found[0], []
        mate = mates[0]
        beside = [one for one in found if one.site == (mate.infra, from_json(Offer, mate.offer).place)]
        beside = [one for one in beside if not gang or one.source.alternative == mate.alternative]
        stays = self._failed_at(found[0], now) or any(room.occupants for room in load_rooms(mates).values())
        if beside and (stays or not self._failed_at(beside[0], now)):
            return beside[0], []
        return found[0], [] if stays else gang

    def _failed_at(self, choice: Choice, now: float) -> float:
        keys = ((choice.source.infra, choice.offer.region), _key(choice.source.infra, choice.offer))
        return max((at for key in keys if (at := self._troubles.get(key, 0)) > now - SHUNNED_FOR), default=0)


def usable_sources(worker: Worker) -> list[Source]:
    """Its version's sources. For a job's own machines, not those that have proved hopeless."""
    assert worker.version
    sources = from_json(list[Source], worker.version.sources)
    fatal = worker.version.workers.filter(fault=Fault.FATAL).exclude(pool__job_id=None)
    spent = set(fatal.values_list("infra", "alternative"))
    return [source for source in sources if (source.infra, source.alternative) not in spent]


def _just_preempted(worker: Worker) -> set[Hashable]:
    """The strategy FAILOVER asks for the same place first."""
    assert worker.version
    if worker.version.spec.tasks[0].recovery.strategy == "FAILOVER":
        return set()
    since = timezone.now() - timedelta(seconds=SHUNNED_FOR)
    return _keys_of(worker.pool.workers.filter(fault=Fault.PREEMPTED, last_seen__gt=since))


def _keys_of(workers: QuerySet[Worker]) -> set[Hashable]:
    return {_key(infra, from_json(Offer, offer)) for infra, offer in workers.values_list("infra", "offer") if offer}


def _choices(worker: Worker) -> list[Choice]:
    assert worker.version
    task, providers = (
        worker.version.spec.tasks[0],
        {provider.infra: provider for provider in offers.configured_providers()},
    )
    lists, reasons = [], []
    for source in usable_sources(worker):
        try:
            if source.infra not in providers or not worker.pool.workspace.allows_infra(source.infra):
                raise Refused(f"Workspace {worker.pool.workspace} can no longer use {source.infra}.")
            provider, resources = providers[source.infra], source.resources(task)
            _require_headroom(provider, worker)
            found = provider.arrange(worker, provider.offers(resources, task), resources)
            lists.append([Choice(source, offer) for offer in found])
        except (Refused, ProviderError) as error:
            reasons.append(str(error))
    if found_all := offers.merged(lists, task):
        return found_all
    raise NoPlace(" ".join(dict.fromkeys(reasons)) or "No machine of this kind is on offer now.")


def _require_headroom(provider: Provider, worker: Worker) -> None:
    """Those that wait for it and came first count too, or two gangs could each hold half of what one needs."""
    full = f"{provider.infra} is at its limit of {count(provider.max_workers, 'worker')}."
    ahead = Worker.objects.filter(state=State.PROVISIONING, host="", id__lt=worker.id, machine_error__contains=full)
    if holders().filter(infra=provider.infra).exclude(id=worker.id).count() + ahead.count() >= provider.max_workers:
        raise NoPlace(full)


def _key(infra: str, offer: Offer) -> Hashable:
    return infra, offer.place, offer.instance_type, offer.spot, str(offer.room)
