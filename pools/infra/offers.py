"""Matches a task's `resources.infra` pins to configured infra, and lists their offers in order of preference."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pools.models import Infra
from pools.providers.base import Offer, Provider, ProviderError
from pools.providers.registry import provider_of
from skyweb.base.errors import Refused
from skyweb.spec.containers import image_of
from skyweb.spec.values import Resources, TaskSpec, split_infra


@dataclass(frozen=True)
class Source:
    """One of a task's `resources` alternatives on one infra.

    Sources are stored in `PoolVersion.sources` when a task is launched or a pool file is applied. Offers are not stored
    with them, but computed again for each new worker.
    """

    infra: str
    alternative: int
    place: str = ""  # The region, zone or partition that the pin names, if any.

    @property
    def kind(self) -> str:
        return split_infra(self.infra).kind

    def resources(self, task: TaskSpec) -> Resources:
        """The task's `resources` alternative for this source, with its `infra` replaced by `place` for the provider."""
        written = task.resources[self.alternative]
        image = image_of(written)  # Resolved before `infra` is replaced, since the image may depend on the pin.
        return replace(written, infra=self.place or None, image_id=f"docker:{image}" if image else written.image_id)


@dataclass(frozen=True)
class Choice:
    """An offer, with the source that it is for."""

    source: Source
    offer: Offer

    @property
    def site(self) -> tuple[str, str]:
        return self.source.infra, self.offer.place


def configured_providers() -> list[Provider]:
    """A provider for each infra. An infra whose credentials cannot be decrypted is skipped; `infra check` says why."""
    providers = []
    for row in Infra.objects.order_by("name"):
        try:
            providers.append(provider_of(row))
        except Refused:
            continue
    return providers


def pinned_sources(providers: Iterable[Provider], task: TaskSpec) -> list[Source]:
    """A source for each pinned alternative on each infra that its pin matches."""
    return [
        Source(provider.infra, index, place)
        for provider in providers
        for index, resources in enumerate(task.resources)
        if resources.infra
        and split_infra(resources.infra).kind in ("*", provider.kind)
        and (place := provider.within(split_infra(resources.infra).name)) is not None
    ]


def sources_on(providers: Sequence[Provider], task: TaskSpec, pinned: Sequence[Source]) -> list[Source]:
    """The task's sources on the elastic ones of `providers`.

    They are those of `pinned` that are on these providers, plus a source on every provider for each unpinned
    alternative.

    If no pin of the task matches any infra (`pinned` is empty), all its alternatives count as unpinned.
    """
    unpinned = [index for index, resources in enumerate(task.resources) if not (resources.infra and pinned)]
    names = [provider.infra for provider in providers if provider.elastic]
    return [one for one in pinned if one.infra in names] + [Source(name, index) for name in names for index in unpinned]


def choices(providers: Sequence[Provider], sources: Sequence[Source], task: TaskSpec) -> tuple[list[Choice], list[str]]:
    """Returns the sources' offers, best first, and the reasons why some sources have none."""
    by_name, lists, reasons = {provider.infra: provider for provider in providers}, [], []
    for source in sources:
        try:
            lists.append([Choice(source, offer) for offer in _offers(by_name[source.infra], source, task)])
        except (Refused, ProviderError) as error:
            reasons.append(str(error) if source.infra in str(error) else f"{source.infra}: {error}")
    # If the task names an `instance_type`, use an infra that ignores it only when no other has offers. Such a task
    # often gives no CPUs or memory, so that infra would create too small a machine.
    typed = [each for each in lists if each[0].offer.instance_type or not each[0].source.resources(task).instance_type]
    return merge_by_preference(typed or lists, task), list(dict.fromkeys(reasons))


def _offers(provider: Provider, source: Source, task: TaskSpec) -> list[Offer]:
    resources = source.resources(task)
    if not (found := provider.offers(resources, task)):
        raise Refused("it has no such machine.")
    if image_of(resources):
        if "image" not in provider.honours and "containers" not in found[0].room.abilities:
            raise Refused("its machines cannot run a container image.")
    elif resources.image_id and "machine image" not in provider.honours:
        raise Refused("it cannot make a machine from that image_id. For a container, write docker:IMAGE.")
    return found


def merge_by_preference(lists: Iterable[list[Choice]], task: TaskSpec) -> list[Choice]:
    """Merges lists of choices, cheapest first. A machine with no price counts as free.

    If the task's resources are `ordered`, the order of its alternatives comes before price.
    """
    return list(
        heapq.merge(*lists, key=lambda one: (task.ordered * one.source.alternative, one.offer.hourly_cost or 0))
    )


def sources_of(found: Iterable[Choice]) -> list[Source]:
    return list(dict.fromkeys(choice.source for choice in found))
