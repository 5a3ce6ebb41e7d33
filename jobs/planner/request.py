"""What a task asks for. A Shape stores these values as JSON and hashes them, so their fields cannot change."""

import math
from dataclasses import dataclass
from functools import cached_property

from pools.capacity import Need
from skyweb.base.wording import listed


@dataclass(frozen=True)
class Part:
    """One task's nodes. Each goes on a different worker."""

    alternatives: tuple[Need, ...]
    ordered: bool = False
    nodes: int = 1
    time_limit: float | None = None
    preemptible: bool = False

    def __str__(self) -> str:
        needs = " or ".join(dict.fromkeys(map(str, self.alternatives)))
        return needs if self.nodes == 1 else f"{self.nodes} nodes of {needs}"

    @cached_property
    def min_gpus(self) -> float:
        return self.nodes * min(need.gpu_count for need in self.alternatives)


@dataclass(frozen=True)
class Request:
    """What must start together or not at all: one task, or every member of a group."""

    parts: tuple[Part, ...]
    by_admin: bool = False
    owner: int = 0
    workspace: int = 0

    def __str__(self) -> str:
        return listed(self.parts)

    @property
    def requires(self) -> list[str]:
        return sorted({word for part in self.parts for need in part.alternatives for word in need.requires})

    @property
    def payer(self) -> tuple[int, int]:
        return self.owner, self.workspace

    @property
    def min_gpus(self) -> float:
        """Not counting those that come with a whole worker."""
        return sum(part.min_gpus for part in self.parts)

    @cached_property
    def needs(self) -> list[Need]:
        """Each node's first choice."""
        return [part.alternatives[0] for part in self.parts for _ in range(part.nodes)]

    @cached_property
    def time_limit(self) -> float:
        return max(part.time_limit or math.inf for part in self.parts)
