"""Workers on the server's own machine, each with a slice of it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from django.conf import settings

from pools.access import LOCAL_IS_FOR_ADMINS
from pools.capacity import Room, Share
from pools.models import LOCAL, Pool, Worker
from pools.providers import host as agents
from pools.providers.base import (
    Finding,
    Machine,
    NoPlace,
    Order,
    Plan,
    Provider,
    ProviderError,
    placed_workers,
    run_check,
)
from pools.providers.fixed_hosts import describe_needs, first_fit, pools_of, require_local_server
from pools.workers.abilities import is_granted
from pools.workers.rooms import distinct_sizes, empty_room
from skyweb.agent import bundle
from skyweb.agent.system import machine
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import count
from skyweb.spec.values import Resources
from users.access import Caller

MOST_WORKERS = 100  # In one pool. Each is an agent process.
LIKELY = ("containers", "fuse", "git", "mounts", "rclone")  # Its abilities, while no agent here has reported.


class LocalProvider(Provider):
    def hosts(self) -> list[str]:
        return [LOCAL]

    def foresee(self, alternatives: Sequence[Resources]) -> list[Room]:
        room = this_machine()
        abilities = tuple(word for word in room.abilities if not is_granted(word)) if _own_worker() else LIKELY
        room = replace(room, admins_only=not jobs_use_separate_user(), abilities=abilities)
        return distinct_sizes(_cut(room, share) for share in _slices(alternatives, room, [], MOST_WORKERS))

    def admit(self, caller: Caller, pool: Pool, alternatives: Sequence[Resources], workers: int) -> list[str]:
        if not caller.is_admin and not jobs_use_separate_user():
            raise Forbidden(LOCAL_IS_FOR_ADMINS)
        if workers > MOST_WORKERS:
            raise Refused(f"A local pool has at most {MOST_WORKERS} workers. Several jobs can share one.")
        room = this_machine()
        shares = _slices(alternatives, room, [], max(workers, 1))
        if len(shares) < max(workers, 1):
            raise Refused(
                f"The server's machine has {room}, which is too little for {count(max(workers, 1), 'worker')} with"
                f" {describe_needs(alternatives)}. Ask for less, or choose other machines with `infra`."
            )
        warnings = []
        if sum(share.cpus for share in shares) > room.cpus or sum(share.memory for share in shares) > room.memory:
            warnings.append(f"Together, {count(workers, 'worker')} ask for more than the machine's {room}.")
        others = [worker for worker in _neighbours() if worker.pool_id != pool.id]
        if len(_slices(alternatives, room, others, workers)) < workers:
            warnings.append(f"{_held_by(others, pool)}, so some workers will wait until they are given up.")
        return warnings

    def place(self, worker: Worker) -> tuple[str, Plan]:
        version, room = worker.version, this_machine()
        assert version
        if not jobs_use_separate_user() and not Caller(version.author).is_admin:
            raise ProviderError(LOCAL_IS_FOR_ADMINS)
        owner = worker.pool.owner
        if not jobs_use_separate_user() and worker.pool.health_check and owner and not Caller(owner).is_admin:
            raise ProviderError("The pool's owner is no admin, so its health check may not run as the server's user.")
        alternatives = version.spec.tasks[0].resources
        neighbours = _neighbours()
        # A pool's versions may overlap during an update; the scheduler keeps their jobs apart.
        rivals = [other for other in neighbours if other.pool_id != worker.pool_id or other.version_id == version.id]
        shares = _slices(alternatives, room, neighbours, 1) or _slices(alternatives, room, rivals, 1)
        if not shares and first_fit(alternatives, room):
            raise NoPlace(f"Waiting for {describe_needs(alternatives)}: {_held_by(rivals, worker.pool)}.")
        if not shares:
            raise ProviderError(f"The server's machine has {room}, and a worker needs {describe_needs(alternatives)}.")
        own = _cut(room, shares[0])
        gpus = [asdict(gpu) for gpu in own.gpus]
        return LOCAL, {"cpus": own.cpus, "memory": own.memory, "gpus": gpus, "job_user": _job_user()}

    def survey(self, order: Order) -> Plan:
        require_local_server()
        return {}

    def create(self, order: Order, join_token: str) -> None:
        plan, gpus = order.plan, order.plan["gpus"]
        flags = [f"--url={settings.LOCAL_URL}", "--allow-http", f"--cpus={plan['cpus']}", f"--memory={plan['memory']}"]
        flags.append("--gpu-indexes=" + ",".join(str(gpu["index"]) for gpu in gpus))
        if any(gpu["memory"] is None for gpu in gpus):  # Named by `skyweb up --gpus`, not by the driver.
            flags.append("--gpus=" + ",".join(f"{gpu['name']}:1" for gpu in gpus))
        if plan["job_user"]:
            flags.append(f"--job-user={plan['job_user']}")
        with _explained("start its agent"):
            agents.start_agent(_root() / order.name, bundle.build(), flags, join_token)

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        with _explained("list the agents"):
            return {name: Machine(*found) for name, found in agents.list_agents(_root(), prefix).items()}

    def remove(self, order: Order) -> None:
        with _explained("stop its agent"):
            agents.remove_agent(_root() / order.name)

    def reconnect(self, order: Order) -> None:
        if agents.is_loop_running(_root() / order.name):
            self.create(order, "")

    def check(self) -> list[Finding]:
        def look() -> str:
            require_local_server()
            return str(this_machine())

        return [run_check(LOCAL, look)]


def this_machine() -> Room:
    """As the worker of `skyweb up` has it, since that knows the capacity flags."""
    worker = _own_worker()
    return empty_room(worker) if worker else _detected().emptied()


def _own_worker() -> Worker | None:
    return Worker.objects.filter(on_server=True, infra="").order_by("-last_seen").first()


@cache
def _detected() -> Room:
    return Room(0, *machine.resources(), machine.gpus(None, None))


def _job_user() -> str:
    """What `skyweb up --job-user` chose. Empty leaves it to the agent."""
    worker = _own_worker()
    chosen = worker and os.geteuid() == 0 and (worker.separate_user or worker.job_user == "root")
    return worker.job_user if worker and chosen else ""


def jobs_use_separate_user() -> bool:
    return os.geteuid() == 0 and _job_user() != "root"


def _neighbours() -> list[Worker]:
    return [worker for worker in placed_workers().filter(infra=LOCAL) if _gpus_of(worker)]


def _gpus_of(worker: Worker) -> list[int]:
    return [gpu["index"] for gpu in (worker.plan or {}).get("gpus", ())]


def _held_by(workers: Sequence[Worker], told: Pool) -> str:
    return f"GPUs of the server's machine are held by {pools_of(workers, told)}"


def _slices(alternatives: Sequence[Resources], room: Room, rivals: Sequence[Worker], most: int) -> list[Share]:
    """Up to so many workers' shares. GPUs go whole to one worker; CPUs and memory may be promised twice."""
    taken = {index for worker in rivals for index in _gpus_of(worker)}
    shares: list[Share] = []
    while len(shares) < most:
        share = first_fit(alternatives, replace(room, gpus=[gpu for gpu in room.gpus if gpu.index not in taken]))
        if not share:
            break
        shares.append(share)
        taken.update(share.gpus)
    return shares


def _cut(room: Room, share: Share) -> Room:
    gpus = [gpu for gpu in room.gpus if gpu.index in share.gpus]
    return replace(room, cpus=share.cpus or room.cpus, memory=share.memory or room.memory, gpus=gpus)


def _root() -> Path:
    return Path(settings.HOME) / "pools"


@contextmanager
def _explained(attempt: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProviderError(f"Cannot {attempt} on the server's machine: {error}") from None
