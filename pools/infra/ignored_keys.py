"""The keys of skyweb.spec.unsupported.DEPENDS: a warning stays exactly where the key turns out to have no effect."""

from collections.abc import Iterable, Sequence

from pools.infra.offers import Source
from pools.providers.registry import class_of
from skyweb.spec.unsupported import DEPENDS
from skyweb.spec.values import Resources, TaskSpec

PIN = "pin"


def ignored(task: TaskSpec, sources: Sequence[Source] = ()) -> set[str]:
    """On machines made from these sources. With none, on workers that were not made for this file."""
    if not sources:
        return {key for resources in task.resources for key in _used(task, resources)}
    keys = set()
    for source in sources:
        keys |= _used(task, task.resources[source.alternative]) - class_of(source.kind).honours
    # One engine's settings are as they should be in a file that may go to several.
    return keys - {f"config.{source.kind}" for source in sources}


def settle(warnings: Iterable[str], keys: set[str]) -> list[str]:
    """The warnings, with those of DEPENDS for these keys only. The parser's are kept, as they say where the key is."""
    heeded = [message for key, message in DEPENDS.items() if key not in keys]
    kept = [warning for warning in warnings if not any(message in warning for message in heeded)]
    untold = [key for key in sorted(keys) if not any(DEPENDS[key] in warning for warning in kept)]
    return kept + [f"{'resources.infra' if key == PIN else key}: {DEPENDS[key]}" for key in untold]


def _used(task: TaskSpec, resources: Resources) -> set[str]:
    keys = {key for key in DEPENDS if getattr(resources, key.removeprefix("resources."), None)}
    return keys | {f"config.{kind}" for kind in task.provider_config}
