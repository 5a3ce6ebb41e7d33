"""What a task or group asks of a pool: a Request has a Part for each task, and a Part has its alternative Needs.

A Shape stores its Request as JSON and is looked up by that JSON's hash. A new field must be left out of the JSON while
it has its default, or new tasks would not share a shape with identical tasks that are already queued.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field

from pools.capacity import Need
from skyweb.base.wording import listed

OMITTED_IF_EMPTY = Field(exclude_if=lambda value: not value)


@dataclass(frozen=True)
class Part:
    """One task's nodes. Each node goes on a different worker, and all get the same one of the `alternatives`."""

    alternatives: tuple[Need, ...]
    ordered: bool = False  # Whether to take the first alternative that fits, instead of the one that packs best.
    nodes: int = 1
    time_limit: float | None = None  # Seconds.
    preemptible: bool = False

    def __str__(self) -> str:
        needs = " or ".join(dict.fromkeys(map(str, self.alternatives)))
        return needs if self.nodes == 1 else f"{self.nodes} nodes of {needs}"

    @cached_property
    def min_gpus(self) -> float:
        return self.nodes * min(need.gpu_count for need in self.alternatives)


@dataclass(frozen=True)
class Request:
    """The nodes that must all start together: those of one task, or of every member of a group."""

    parts: tuple[Part, ...]
    by_admin: bool = False  # Whether the request may use workers that are for admins only.
    owner: int = 0
    workspace: int = 0
    # The number of the pool's newest version at the launch. See jobs/scheduler/exclusions/versions.py.
    min_version: Annotated[int, OMITTED_IF_EMPTY] = 0
    # (array number, stage) once the array has to keep off a worker. See jobs/scheduler/exclusions/suspects.py.
    array: Annotated[tuple[int, int] | None, OMITTED_IF_EMPTY] = None
    # Seconds of the time limit that earlier attempts have used. Only set before a drain; see `credit_time_used`.
    time_used: Annotated[int, OMITTED_IF_EMPTY] = 0
    # The ids of the workers that may not take it now. Each pass sets them; see jobs/scheduler/exclusions/.
    excluded: Annotated[frozenset[int], Field(exclude=True)] = frozenset()

    def __str__(self) -> str:
        return listed(self.parts)

    @property
    def requires(self) -> list[str]:
        """The abilities that any alternative of any part requires."""
        return sorted({ability for part in self.parts for need in part.alternatives for ability in need.requires})

    @property
    def payer(self) -> tuple[int, int]:
        return self.owner, self.workspace

    @property
    def min_gpus(self) -> float:
        """The fewest GPUs that the request can take, not counting the GPUs that come with a whole worker."""
        return sum(part.min_gpus for part in self.parts)

    @cached_property
    def needs(self) -> list[Need]:
        """The first alternative of each node, as an estimate of the request's size."""
        return [part.alternatives[0] for part in self.parts for _ in range(part.nodes)]

    @cached_property
    def time_limit(self) -> float:
        """The longest time limit of the parts, in seconds. It is infinite if any part has none."""
        return max(part.time_limit or math.inf for part in self.parts)
