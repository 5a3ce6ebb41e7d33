"""Decides which infra-dependent keys of a task file (INFRA_DEPENDENT) have no effect, and warns about only those."""

from collections.abc import Iterable, Sequence

from pools.infra.offers import Source
from pools.providers.registry import class_of
from skyweb.spec.unsupported import INFRA_DEPENDENT
from skyweb.spec.values import Problem, Resources, TaskSpec

PIN = "pin"  # The key for a `resources.infra` that matches no infra of this server.


def ignored(task: TaskSpec, sources: Sequence[Source] = ()) -> set[str]:
    """The task's keys that have no effect on machines from `sources` or, with no sources, on existing workers."""
    if not sources:
        return {key for resources in task.resources for key in _used(task, resources)}
    keys = set()
    for source in sources:
        keys |= _used(task, task.resources[source.alternative]) - class_of(source.kind).honours
    # `config.KIND` needs no warning if any source is of that kind, although the other sources ignore it.
    return keys - {f"config.{source.kind}" for source in sources}


def update_warnings(warnings: Iterable[Problem], keys: set[str]) -> list[Problem]:
    """Returns `warnings`, changed so that of the infra-dependent keys, exactly the ignored `keys` have a warning.

    The parser's warning for a key is kept where there is one, because it has the key's line and column.
    """
    kept = [warning for warning in warnings if warning.key in keys or warning.key not in INFRA_DEPENDENT]
    return kept + [
        Problem(INFRA_DEPENDENT[key], field="resources.infra" if key == PIN else key, key=key)
        for key in sorted(keys - {warning.key for warning in kept})
    ]


def _used(task: TaskSpec, resources: Resources) -> set[str]:
    keys = {key for key in INFRA_DEPENDENT if getattr(resources, key.removeprefix("resources."), None)}
    return keys | {f"config.{kind}" for kind in task.provider_config}
