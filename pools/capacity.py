"""What a node needs and what a worker has left, as plain values."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from pools.ports import MachinePorts, Ports, describe_ports
from skyweb.agent.runtime.sudo.calls import APT, SUDO
from skyweb.base.wording import count, listed
from skyweb.protocol import Gpu
from skyweb.spec.values import Accelerator, Resources

SLACK = 1e-6  # The tolerance for rounding errors: ten shares of 0.1 must fill exactly one GPU.
# The fraction by which a GPU's memory may differ from the size asked for: a "24GB" L4 reports 22.5 GiB.
GPU_MEMORY_TOLERANCE = 0.08
# A worker has these abilities unless it reports `no-sudo` or `no-apt`, so one that is only foreseen counts as able.
ASSUMED = (SUDO, APT)
# The words that messages use for each kind of ability, which is the part before the colon in `image:NAME`. The part
# after the colon is left out, because anyone with a job waiting in the pool can read these messages.
ABILITY_NAMES = {
    "containers": "a container runtime",
    "image": "a container runtime",
    "machine-image": "that machine image (only `infra: aws` starts one; for a container write docker:IMAGE)",
    "mounts": "mount namespaces",
    "fuse": "FUSE",
    "own": "the machine made for it",
    "volume": "the job's volume",
}


@dataclass(frozen=True)
class Need:
    """What one node asks for."""

    cpus: float = 0
    memory: float = 0
    accelerator: Accelerator | None = None
    whole_worker: bool = False
    requires: tuple[str, ...] = ()  # Abilities that its worker must have. Sorted, so that needs compare equal.
    ports: Ports = ()
    may_move_ports: bool = False  # It can run in a network of its own, with its ports published at other numbers.

    def __str__(self) -> str:
        amounts = [self.cpus and count(self.cpus, "CPU"), self.memory and f"{self.memory:g} GiB"]
        if gpu := self.accelerator:
            size = gpu.memory and f"{gpu.memory:g}GB{'+' if gpu.memory_or_more else ''}"
            amounts.append(f"{gpu.name or size or 'GPU'}:{gpu.count:g}")
        text = "a whole worker" if self.whole_worker else ", ".join(str(amount) for amount in amounts if amount)
        text += f", {describe_ports(self.ports)}" if self.ports else ""
        return f"{text} with {describe_abilities(self.requires)}" if self.requires else text

    @property
    def gpu_count(self) -> float:
        return math.prod(gpu_demand(self.accelerator)) if self.accelerator else 0


@dataclass(frozen=True)
class Share:
    """What one node is given."""

    cpus: float = 0
    memory: float = 0
    gpus: tuple[int, ...] = ()
    gpu_fraction: float = 1  # The fraction that the node gets of each GPU in `gpus`.
    whole_worker: bool = False
    ports: Ports = ()  # The machine's ports that it holds. A node with a network of its own holds none.
    owner: int = 0  # The id of the node's user. It is set only in a room that takes one user at a time.

    @property
    def gpu_count(self) -> float:
        return len(self.gpus) * self.gpu_fraction


@dataclass
class Room:
    """A worker's capacity, and how much of it is in use."""

    worker_id: int
    cpus: float
    memory: float
    gpus: list[Gpu] = field(default_factory=list)
    admins_only: bool = False
    abilities: tuple[str, ...] = ()  # Such as `containers`; see pools/workers/abilities.py.
    used_cpus: float = 0
    used_memory: float = 0
    # The fraction in use of each GPU, by GPU index. The rooms of workers on one machine share this dict.
    used_gpus: dict[int, float] = field(default_factory=dict)
    occupants: int = 0  # How many shares are taken.
    whole_occupants: int = 0  # How many of the shares in `occupants` take the whole worker.
    # These two are left out of the JSON of stored offers, which are compared with those that were stored earlier.
    used_ports: Annotated[MachinePorts, Field(exclude=True)] = field(default_factory=MachinePorts)
    # None if the worker keeps users apart. Otherwise it takes one user at a time, and this counts the allocations and
    # reservations of each, by user id. The rooms of such workers on one machine share this dict.
    users: Annotated[dict[int, int] | None, Field(exclude=True)] = None

    def __str__(self) -> str:
        names = [gpu.name for gpu in self.gpus]
        gpus = [f"{name}:{names.count(name)}" for name in dict.fromkeys(names)]
        return ", ".join([count(self.cpus, "CPU"), f"{self.memory:.4g} GiB", *gpus])

    @property
    def free_gpus(self) -> float:
        return sum(map(self.free_of, self.gpus))

    def free_of(self, gpu: Gpu) -> float:
        return max(0, 1 - self._used(gpu.index))

    def emptied(self, used_ports: MachinePorts | None = None) -> "Room":
        ports = used_ports or MachinePorts()
        return Room(
            self.worker_id, self.cpus, self.memory, self.gpus, self.admins_only, self.abilities, used_ports=ports
        )

    def others(self, owner: int) -> int:
        """How many allocations and reservations of other users keep this user out of the room."""
        return sum(held for user, held in self.users.items() if user != owner and held > 0) if self.users else 0

    def given_to(self, owner: int, share: Share) -> Share:
        """The share as the user would hold it here."""
        return share if self.users is None else replace(share, owner=owner)

    def hold_for(self, owner: int, times: int = 1) -> None:
        """Counts the user as present, with no share of the room."""
        if self.users is not None:
            self.users[owner] = self.users.get(owner, 0) + times

    def lacks(self, requires: Iterable[str]) -> list[str]:
        """The required abilities that the worker lacks. A worker with a container runtime can run every image."""
        missing = [word for word in requires if word not in self.abilities]
        missing = [word for word in missing if word not in ASSUMED or f"no-{word}" in self.abilities]
        return [word for word in missing if not (word.startswith("image:") and "containers" in self.abilities)]

    def missing(self, need: Need) -> list[str]:
        """The reasons why the need does not fit now, for users to read. Empty if it fits."""
        if lacking := self.lacks(need.requires):
            return [f"it lacks {describe_abilities(lacking)}"]
        if self.whole_occupants or (need.whole_worker and self.occupants):
            return ["it is in use, and a whole worker is not shared"]
        if need.ports:
            taken = self.blocked_ports(need)
            held = [f"another job on its machine holds {describe_ports(taken)}"] if taken else []
            return [*self.missing(replace(need, ports=())), *held]
        if need.whole_worker:
            return [] if self.offer(need) else ["a job on another worker of its machine holds one of its GPUs"]
        amounts = [
            (Need(cpus=need.cpus), self.cpus - self.used_cpus, self.cpus),
            (Need(memory=need.memory), self.memory - self.used_memory, self.memory),
        ]
        if need.accelerator:
            free = [1 - self._used(index) for index in self._matching(need.accelerator)]
            usable = max(free, default=0) if need.gpu_count < 1 else sum(one > 1 - SLACK for one in free)
            amounts.append((Need(accelerator=need.accelerator), usable, len(free)))
        short = [amount for amount in amounts if not self.offer(amount[0])]
        return [f"needs {one}, {max(0, round(left, 2)):g} of {round(total, 2):g} free" for one, left, total in short]

    def offer(self, need: Need) -> Share | None:
        """The share that would meet the need now, if there is one."""
        if need.ports:
            share = None if self.blocked_ports(need) else self.offer(replace(need, ports=()))
            return share and replace(share, ports=self._ports_for(need))
        if self.whole_occupants or (need.requires and self.lacks(need.requires)):
            return None
        if need.whole_worker:
            if self.occupants or any(self._used(gpu.index) > SLACK for gpu in self.gpus):
                return None
            return Share(self.cpus, self.memory, tuple(gpu.index for gpu in self.gpus), whole_worker=True)
        if need.cpus and need.cpus > self.cpus - self.used_cpus + SLACK:
            return None
        if need.memory and need.memory > self.memory - self.used_memory + SLACK:
            return None
        if not need.accelerator:
            return Share(need.cpus, need.memory)
        wanted, fraction = gpu_demand(need.accelerator)
        fitting = [index for index in self._matching(need.accelerator) if self._used(index) + fraction <= 1 + SLACK]
        # A fraction goes on the fullest GPU that holds it, to keep the other GPUs entirely free.
        taken = sorted(fitting, key=lambda index: -self._used(index))[:wanted]
        return Share(need.cpus, need.memory, tuple(sorted(taken)), fraction) if len(taken) == wanted else None

    def claim(self, need: Need) -> Share:
        """The share to reserve for a need that fits only after other nodes end. It may exceed what is free."""
        if need.ports:
            return replace(self.claim(replace(need, ports=())), ports=self._ports_for(need))
        if need.whole_worker:
            return Share(gpus=tuple(gpu.index for gpu in self.gpus), whole_worker=True)
        if not need.accelerator:
            return Share(need.cpus, need.memory)
        wanted, fraction = gpu_demand(need.accelerator)
        emptiest = sorted(self._matching(need.accelerator), key=self._used)
        return Share(need.cpus, need.memory, tuple(emptiest[:wanted]), fraction)

    def take(self, share: Share, times: int = 1) -> None:
        self.used_cpus += times * share.cpus
        self.used_memory += times * share.memory
        for index in share.gpus:
            self.used_gpus[index] = self._used(index) + times * share.gpu_fraction
        if share.ports:
            self.used_ports.take(share.ports, times)
        if share.owner:
            self.hold_for(share.owner, times)
        self.occupants += times
        self.whole_occupants += times * share.whole_worker

    def blocked_ports(self, need: Need) -> Ports:
        """The need's ports that keep it from starting here now."""
        return self.used_ports.taken(self._ports_for(need))

    def _ports_for(self, need: Need) -> Ports:
        """The machine's ports that the node would hold. It keeps the machine's network unless one of them is taken."""
        can_move = need.may_move_ports and "network" in self.abilities
        return () if can_move and self.used_ports.taken(need.ports) else need.ports

    def _used(self, index: int) -> float:
        return self.used_gpus.get(index, 0)

    def _matching(self, accelerator: Accelerator) -> list[int]:
        return [gpu.index for gpu in self.gpus if gpu_matches(accelerator, gpu.name, gpu.memory)]


def emptied(rooms: Iterable[Room]) -> list[Room]:
    """The rooms with nothing running in them. Those on one machine still share its ports."""
    ports = defaultdict[int, MachinePorts](MachinePorts)
    return [room.emptied(ports[id(room.used_ports)]) for room in rooms]


def copied(rooms: Collection[Room]) -> list[Room]:
    """Copies that can be changed freely. Those on one machine still share its GPUs, ports and users."""
    gpus = {id(room.used_gpus): dict(room.used_gpus) for room in rooms}
    ports = {id(room.used_ports): MachinePorts(dict(room.used_ports.declared)) for room in rooms}
    users = {id(room.users): dict(room.users) for room in rooms if room.users is not None}
    copies = [Room(**vars(room)) for room in rooms]  # This is several times faster than `replace`.
    for room in copies:
        room.used_gpus, room.used_ports = gpus[id(room.used_gpus)], ports[id(room.used_ports)]
        room.users = users.get(id(room.users))
    return copies


def need_of(resources: Resources) -> Need:
    """The need for these resources. Amounts are floats, or 1 and 1.0 would give equal needs different shapes."""
    return Need(float(resources.cpus or 0), float(resources.memory or 0), resources.accelerator)


def describe_abilities(words: Iterable[str]) -> str:
    kinds = dict.fromkeys(word.partition(":")[0] for word in words)
    return listed(ABILITY_NAMES.get(kind, kind) for kind in kinds)


def describe_rooms(rooms: list[Room], requires: Collection[str] = ()) -> str:
    """Describes workers for a message, as "2 workers with 4 CPUs, ...", naming any of `requires` that they lack."""
    lacking = [describe_abilities(room.lacks(requires)) for room in rooms]
    sizes = [f"{room} (without {lack})" if lack else str(room) for room, lack in zip(rooms, lacking, strict=True)]
    text = listed(f"{count(sizes.count(size), 'worker')} with {size}" for size in dict.fromkeys(sizes)) or "no workers"
    has_remedy = any(ABILITY_NAMES["mounts"] in lack or SUDO in lack for lack in lacking)
    return f"{text}; a worker's page names the setting that allows namespaces" if has_remedy else text


@lru_cache(maxsize=4096)
def gpu_matches(wanted: Accelerator, name: str, memory: float | None) -> bool:
    """Whether `wanted` (such as `h100`, `A100-80GB` or `24GB+`) matches a GPU with this name and GiB of memory.

    `name` is the driver's name for the GPU, such as `NVIDIA A100-SXM4-80GB`.
    """
    words = _words(name)
    memory = memory or next(filter(None, map(_gigabytes, words)), None)
    # Match whole words only, so that L4 does not match L40. Adjacent words may be joined, as in RTX4090.
    spellings = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}

    def has_memory(gigabytes: float | None, or_more: bool = False) -> bool:
        if not gigabytes or not memory:
            return False
        low, high = gigabytes * (1 - GPU_MEMORY_TOLERANCE), gigabytes * (1 + GPU_MEMORY_TOLERANCE)
        return memory >= low and (or_more or memory <= high)

    vendor = "AMD" if {"AMD", "INSTINCT", "RADEON"} & spellings else "NVIDIA"
    if wanted.vendor and wanted.vendor.upper() != vendor:
        return False
    if wanted.memory and not has_memory(wanted.memory, wanted.memory_or_more):
        return False
    asked = _words(wanted.name)
    return "".join(asked) in spellings or all(word in spellings or has_memory(_gigabytes(word)) for word in asked)


def gpu_demand(accelerator: Accelerator) -> tuple[int, float]:
    """How many GPUs a node takes, and what fraction of each. A count above 1 is rounded up to whole GPUs."""
    return math.ceil(accelerator.count), min(accelerator.count, 1)


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", name.upper())


def _gigabytes(word: str) -> float | None:
    return float(match[1]) if (match := re.fullmatch(r"([0-9]+)GB?", word)) else None
