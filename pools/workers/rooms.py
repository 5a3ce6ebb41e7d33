"""Free capacity, derived from the allocations that have not ended. It is never stored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pools.capacity import Room, Share
from pools.models import Pool, PoolVersion, Worker
from pools.workers import queries
from pools.workers.abilities import volume_ability
from skyweb.base.db import sql
from skyweb.base.db.json_values import from_json
from skyweb.protocol import LIVE, Gpu
from skyweb.spec.limits import MAX_NODES

LATEST_WORKERS = 100  # Of all that a pool has had, those whose sizes are looked at.
LIVE_NODES = "jobs_allocation node WHERE observed IN %s AND purpose = 'node'"
SHARE = "node.cpus, node.memory, CAST(node.gpus AS text), node.gpu_fraction, node.whole_worker"
LANE = "coalesce(node.lane, node.id)"  # All the allocations of a lane hold one share.
LIVE_SHARES = f"SELECT worker_id, count(DISTINCT {LANE}), {SHARE} FROM {LIVE_NODES} GROUP BY worker_id, {SHARE}"


def share_of(cpus: float, memory: float, gpus: str, gpu_fraction: float, whole_worker: int) -> Share:
    """From the columns of SHARE."""
    return Share(cpus, memory, tuple(sql.decoded(gpus)), gpu_fraction, bool(whole_worker))


def empty_room(worker: Worker) -> Room:
    gpus = [Gpu(**gpu) for gpu in worker.gpus]
    abilities = (*worker.effective_abilities, *(() if worker.infra else (volume_ability(worker.id),)))
    return Room(worker.id, worker.cpus, worker.memory, gpus, worker.admins_only, abilities)


def possible_rooms(pool: Pool) -> list[Room]:
    """The empty rooms that a pool has, or may grow to have. There are none while no size is known."""
    rooms = [empty_room(worker) for worker in queries.hand_joined_workers(pool.id)]
    copies = max(1, min(pool.max_workers, MAX_NODES))
    return rooms + [kind.emptied() for kind in (worker_sizes(pool) if pool.infra else ()) for _ in range(copies)]


def worker_sizes(pool: Pool) -> list[Room]:
    """One empty room for each size of worker that the pool's version has had, or was foreseen to have."""
    known = pool.workers.filter(version=pool.version_id).exclude(infra="").exclude(token_digest=None).order_by("-id")
    foreseen = PoolVersion.objects.filter(id=pool.version_id or 0).values_list("foreseen_rooms", flat=True).first()
    latest = list(known[:LATEST_WORKERS])
    # What an offer has turned out to be beats what it promised, or a pool would pay for workers that a job cannot use.
    seen = [worker.offer["room"] for worker in latest if worker.offer]
    untried = [room for room in foreseen or () if room not in seen]
    return distinct_sizes([*from_json(list[Room], untried), *map(empty_room, latest)])


def distinct_sizes(rooms: Iterable[Room]) -> list[Room]:
    """The last of each size."""
    return list({(str(room), room.abilities): room for room in rooms}.values())


def load_rooms(workers: Sequence[Worker]) -> dict[int, Room]:
    """Pass every live worker, since those on one machine share it."""
    rooms = {worker.id: empty_room(worker) for worker in workers}
    housemates = _share_machines(workers, rooms)
    for worker_id, times, *columns in sql.values(LIVE_SHARES, LIVE):
        if worker_id in rooms:
            rooms[worker_id].take(share := share_of(*columns), times)
            for other in housemates[worker_id]:
                other.take(replace(share, gpus=()), times)
    return rooms


def jobs_by_worker() -> defaultdict[int, list[int]]:
    jobs = defaultdict(list)
    for worker_id, job_id in sql.values(f"SELECT worker_id, job_id FROM {LIVE_NODES}", LIVE):
        jobs[worker_id].append(job_id)
    return jobs


def _share_machines(workers: Sequence[Worker], rooms: dict[int, Room]) -> dict[int, list[Room]]:
    """Joins the accounts of the workers that we put on one machine, so that none of its GPUs is given twice.

    Returns, for each worker, the other rooms that count the same CPUs and memory: while a pool is updated, an SSH
    host carries a worker of each version. Local workers each have a slice of their own.
    """
    machines = defaultdict(list)
    for worker in workers:
        if (worker.on_server or worker.host) and not worker.offer:
            machines["" if worker.on_server else worker.host].append(worker)
    housemates = defaultdict(list)
    for neighbours in machines.values():
        used_gpus: dict[int, float] = {}
        pool_gpus = {gpu["index"] for worker in neighbours if worker.infra for gpu in worker.gpus}
        for worker in neighbours:
            room = rooms[worker.id]
            room.used_gpus = used_gpus
            if not worker.infra:  # A local pool's setup may keep a model on the GPUs that it took from this worker.
                room.gpus = [gpu for gpu in room.gpus if gpu.index not in pool_gpus]
            if not worker.on_server:
                housemates[worker.id] = [rooms[other.id] for other in neighbours if other is not worker]
    return housemates
