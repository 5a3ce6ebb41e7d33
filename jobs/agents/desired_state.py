"""Builds the Desired messages, which tell each agent what it should be running."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jobs.agents.assignments import assignments_for
from jobs.agents.connection import AgentConnection
from jobs.logs import files as log_files
from jobs.models import Allocation
from pools.models import Worker
from skyweb import protocol
from skyweb.base.db import sql
from skyweb.protocol import LIVE, Desired, Phase, Refusal, Want, Wanted

WORKER_REVISIONS = """SELECT worker.id, epoch, revision, state, unreported, health_check, health_interval
    FROM pools_worker AS worker JOIN pools_pool AS pool ON pool.id = pool_id WHERE worker.id IN %s"""
CANCELS = "SELECT id, cancel_reason FROM jobs_job WHERE id IN %s"


def pending_messages(
    connections: Collection[AgentConnection],
) -> list[tuple[AgentConnection, Desired | Refusal | None]]:
    """What to send on each connection that is out of date. None means that a newer connection has replaced it."""
    workers = {
        row[0]: row[1:] for row in sql.values(WORKER_REVISIONS, [connection.worker_id for connection in connections])
    }
    replies: list[tuple[AgentConnection, Desired | Refusal | None]] = []
    stale = {}
    for connection in connections:
        epoch, revision, state, unreported, script, interval = workers[connection.worker_id]
        health = (script, interval) if script else None
        if state == Worker.State.GONE:
            replies.append((connection, Refusal("This worker has been removed from its pool.", removed=True)))
        elif epoch != connection.epoch:
            replies.append((connection, None))
        elif (revision, health) != (connection.revision, connection.health) and not unreported:
            stale[connection.worker_id] = connection, revision, health
    if not stale:
        return replies
    # Read after the revisions: a commit in between is sent now and again, never missed.
    live = sql.select(Allocation, "observed IN %s AND worker_id IN %s ORDER BY id", LIVE, stale)
    unsent = [one for one in live if one.id not in stale[one.worker_id or 0][0].allocations]
    assignments = assignments_for([one for one in unsent if not one.observed and one.desired != Want.STOP])
    stopped = {one.job_id for one in live if one.desired == Want.STOP and one.attempt_id}
    cancels = dict(sql.values(CANCELS, stopped)) if stopped else {}
    submissions: dict[int, str] = {}
    by_worker = defaultdict(list)
    for allocation in live:
        by_worker[allocation.worker_id].append(allocation)
    for worker_id, (connection, revision, health) in stale.items():
        connection.revision, connection.health = revision, health
        desired = _desired(connection, by_worker[worker_id], assignments, cancels)
        if connection.issuer:
            connection.issuer.add_to(
                desired, [one for one in by_worker[worker_id] if one.id in assignments], submissions
            )
        replies.append((connection, desired))
    return replies


def _desired(
    connection: AgentConnection,
    own: Sequence[Allocation],
    assignments: dict[int, protocol.Assignment],
    cancels: dict[int | None, str],
) -> Desired:
    connection.sent += 1
    desired = Desired(connection.sent, health=protocol.HealthCheck(*connection.health) if connection.health else None)
    for allocation in own:
        wanted = Wanted(allocation.id, Want(allocation.desired), Phase(allocation.observed), lane=allocation.lane or 0)
        wanted.log_size = 0 if allocation.id in connection.allocations else log_files.size_of(allocation.id)
        wanted.cancelled = cancels.get(allocation.job_id, "") if allocation.desired == Want.STOP else ""
        wanted.hosts = {
            f"{name}-{rank}": address
            for name, addresses in allocation.peers.items()
            for rank, address in enumerate(addresses)
        }
        desired.allocations.append(wanted)
        if allocation.id in assignments:
            desired.assignments.append(assignments[allocation.id])
    connection.allocations = frozenset(allocation.id for allocation in own)
    return desired
