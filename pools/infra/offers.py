"""Which infra a file's pins mean, and what the elastic ones offer for it, in the order of preference."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pools.models import Infra
from pools.providers.base import Offer, Provider, ProviderError
from pools.providers.registry import provider_of
from skyweb.base.errors import Refused
from skyweb.spec.containers import image_of
from skyweb.spec.values import Resources, TaskSpec


@dataclass(frozen=True)
class Source:
    """One of a file's alternatives on one infra. They are settled when the file is sent; the offers stay current."""

    infra: str
    alternative: int
    place: str = ""  # What its pin says beyond the infra.

    @property
    def kind(self) -> str:
        return self.infra.partition("/")[0]

    def resources(self, task: TaskSpec) -> Resources:
        written = task.resources[self.alternative]
        image = image_of(written)  # Which may depend on the pin.
        return replace(written, infra=self.place or None, image_id=f"docker:{image}" if image else written.image_id)


@dataclass(frozen=True)
class Choice:
    source: Source
    offer: Offer

    @property
    def site(self) -> tuple[str, str]:
        return self.source.infra, self.offer.place


def configured_providers() -> list[Provider]:
    """One whose credentials cannot be read is left out, and `infra check` says why."""
    providers = []
    for row in Infra.objects.order_by("name"):
        try:
            providers.append(provider_of(row))
        except Refused:
            continue
    return providers


def pinned_sources(providers: Iterable[Provider], task: TaskSpec) -> list[Source]:
    """For each pin, the infra that it means."""
    return [
        Source(provider.infra, index, place)
        for provider in providers
        for index, resources in enumerate(task.resources)
        if resources.infra
        and resources.infra.partition("/")[0] in ("*", provider.kind)
        and (place := provider.within(resources.infra.partition("/")[2])) is not None
    ]


def sources_on(providers: Sequence[Provider], task: TaskSpec, pinned: Sequence[Source]) -> list[Source]:
    """A pin that means nothing here counts as none, unless another alternative's pin can be honoured."""
    free = [index for index, resources in enumerate(task.resources) if not (resources.infra and pinned)]
    names = [provider.infra for provider in providers if provider.elastic]
    return [one for one in pinned if one.infra in names] + [Source(name, index) for name in names for index in free]


def choices(providers: Sequence[Provider], sources: Sequence[Source], task: TaskSpec) -> tuple[list[Choice], list[str]]:
    """The choices, and why the other sources have none."""
    by_name, lists, reasons = {provider.infra: provider for provider in providers}, [], []
    for source in sources:
        try:
            lists.append([Choice(source, offer) for offer in _offers(by_name[source.infra], source, task)])
        except (Refused, ProviderError) as error:
            reasons.append(str(error) if source.infra in str(error) else f"{source.infra}: {error}")
    # An instance type says what a file would otherwise say with sizes, so an infra that ignores it is a last resort.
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
    """The cheapest first, unless the file gives an order. Owned machines are free. Each list keeps its own order."""
    return list(
        heapq.merge(*lists, key=lambda one: (task.ordered * one.source.alternative, one.offer.hourly_cost or 0))
    )


def sources_of(found: Iterable[Choice]) -> list[Source]:
    return list(dict.fromkeys(choice.source for choice in found))
