"""Builds the Desired messages, which tell each agent what it should be running."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence

from jobs.agents import queries, unsaved
from jobs.agents.assignments import assignments_for, paths_open_in
from jobs.agents.connection import AgentConnection
from jobs.logs import files as log_files
from jobs.models import Allocation
from jobs.storage.volumes import held_by
from pools.models import Deployment, Worker
from pools.workers.receipts import for_workers
from skyweb.protocol import Assignment, Desired, HealthCheck, Phase, Refusal, Want, Wanted


def pending_messages(
    connections: Collection[AgentConnection],
) -> list[tuple[AgentConnection, Desired | Refusal | None]]:
    """Returns a message for each agent that needs one, and records on its `AgentConnection` what a Desired holds.

    None in place of a message means that the worker has a newer connection, so this one should be closed.
    """
    workers = queries.worker_revisions([connection.worker_id for connection in connections])
    messages: list[tuple[AgentConnection, Desired | Refusal | None]] = []
    stale = {}
    held = {one: ids for one in connections if (ids := one.unsaved - one.released)}
    released = unsaved.released([one.worker_id for one in held], set[int]().union(*held.values()))
    for connection in connections:
        worker = workers[connection.worker_id]
        # A health script checks what the setup starts, so it would fail until the setup has ended. On an emptied
        # worker, it could be using the GPU whose driver is being replaced.
        may_check = connection.may_check_health and worker.state != Worker.State.STARTING and not worker.emptied
        health_check = _health_check_of(worker) if worker.health_check and may_check else None
        has_changed = (worker.revision, health_check) != (connection.worker_revision, connection.health_check)
        has_changed |= not released.isdisjoint(held.get(connection, ()))
        has_changed |= worker.pool_version_id != connection.pool_version_id
        if worker.state == Worker.State.GONE:
            volumes = held_by(connection.worker)
            messages.append((connection, Refusal("This worker has been removed from its pool.", True, volumes=volumes)))
        elif worker.epoch != connection.epoch:
            messages.append((connection, None))
        elif has_changed and not worker.unreported:
            stale[connection.worker_id] = connection, worker.revision, health_check
    if not stale:
        return messages
    # Read the allocations after the workers' revisions. A change that is committed between the two reads is then sent
    # twice, whereas in the other order it would be missed.
    live = queries.live_allocations(set(stale))
    unsent = [one for one in live if one.id not in stale[one.worker_id or 0][0].allocations]
    for allocation in unsent:
        allocation.worker = stale[allocation.worker_id or 0][0].worker
    assignments = assignments_for([one for one in unsent if not one.observed and one.desired != Want.STOP])
    cancel_reasons = queries.cancel_reasons({one.job_id for one in live if one.desired == Want.STOP and one.attempt_id})
    receipts = _renew_receipts([connection for connection, _, _ in stale.values()], workers)
    sealed_submissions: dict[int, str] = {}
    by_worker = defaultdict(list)
    for allocation in live:
        by_worker[allocation.worker_id].append(allocation)
    for worker_id, (connection, revision, health_check) in stale.items():
        connection.worker_revision, connection.health_check = revision, health_check
        desired = _build_desired(connection, by_worker[worker_id], assignments, cancel_reasons)
        desired.receipt = receipts.get(worker_id, "")
        desired.release = sorted(released.intersection(held.get(connection, ())))
        connection.released |= set(desired.release)
        assigned = [one for one in by_worker[worker_id] if one.id in assignments]
        connection.issuer.add_receipts(desired, assigned, sealed_submissions)
        messages.append((connection, desired))
    return messages


def _renew_receipts(connections: list[AgentConnection], workers: dict[int, queries.WorkerRevision]) -> dict[int, str]:
    """Returns receipts for the workers whose pool has changed its version, so that a restore cannot undo that."""
    outdated = [one for one in connections if one.pool_version_id != workers[one.worker_id].pool_version_id]
    if not outdated:
        return {}
    for connection in outdated:
        connection.pool_version_id = workers[connection.worker_id].pool_version_id
    rows = Worker.objects.filter(id__in=[one.worker_id for one in outdated]).select_related("pool")
    return for_workers(Deployment.get().receipt_key, list(rows))


def _health_check_of(worker: queries.WorkerRevision) -> HealthCheck:
    return HealthCheck(worker.health_check, worker.health_interval, paths_open_in(json.loads(worker.shared_paths)))


def _build_desired(
    connection: AgentConnection,
    allocations: Sequence[Allocation],
    assignments: dict[int, Assignment],
    cancel_reasons: dict[int | None, str],
) -> Desired:
    connection.desired_count += 1
    desired = Desired(connection.desired_count, health=connection.health_check)
    for allocation in allocations:
        wanted = Wanted(allocation.id, Want(allocation.desired), Phase(allocation.observed), lane=allocation.lane or 0)
        wanted.log_size = 0 if allocation.id in connection.allocations else log_files.size_of(allocation.id)
        wanted.cancelled = cancel_reasons.get(allocation.job_id, "") if allocation.desired == Want.STOP else ""
        wanted.hosts = {
            f"{name}-{rank}": address
            for name, addresses in allocation.peers.items()
            for rank, address in enumerate(addresses)
        }
        desired.allocations.append(wanted)
        if allocation.id in assignments:
            desired.assignments.append(assignments[allocation.id])
    connection.allocations = frozenset(allocation.id for allocation in allocations)
    return desired
