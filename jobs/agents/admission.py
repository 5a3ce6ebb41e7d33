"""Answers each agent's Hello: finds or creates its worker, or refuses it."""

from collections.abc import Sequence
from datetime import datetime

from jobs.agents import unsaved
from jobs.agents.connection import AgentConnection
from jobs.agents.receipts import ReceiptIssuer
from jobs.storage.volumes import held_by
from pools.models import Deployment, Volume, Worker
from pools.removal import found_volumes
from pools.workers import join, receipts, server_files, server_machine
from skyweb import protocol
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.protocol import Refusal
from users.tokens.issue import digest_of

Admission = tuple[AgentConnection, Worker] | Refusal


def admit_agents(hellos: Sequence[protocol.Hello], now: datetime) -> list[Admission]:
    """Returns one result for each Hello.

    The batch shares one transaction, to keep up when all agents reconnect at once after the server restarts.
    """
    admissions: list[Admission] = []
    held: dict[int, list[int]] = {}
    with_volumes: list[tuple[Worker, list[str]]] = []
    # This comes before any agent gets a job, since even one that joined by hand may run as the server's user.
    leak = server_files.protect()
    with writing(wake=None):
        key = Deployment.get().receipt_key
        for hello in hellos:
            try:
                worker = join.admit(hello, now, leak)
            except join.JoinRefused as error:
                if error.refusal.removed:
                    error.refusal.volumes = held_by(Worker.objects.get(token_digest=digest_of(hello.token)))
                admissions.append(error.refusal)
            else:
                connection = AgentConnection(worker.id, worker.epoch, now, ReceiptIssuer(key), worker)
                connection.pool_version_id = worker.pool.version_id
                connection.may_check_health = server_machine.may_check_health(worker)
                admissions.append((connection, worker))
                if worker.epoch > 1:
                    held[worker.id] = hello.unsaved
                if hello.volumes:
                    with_volumes.append((worker, hello.volumes))
        if held:
            unsaved.close_missing(held, now)
            Volume.objects.filter(found_on__in=held).update(found_on=None)
        for worker, keys in with_volumes:
            found_volumes.record(worker, keys)
        if not all(isinstance(one, Refusal) for one in admissions):
            wakeups.send("scheduler")
    admitted = dict(one for one in admissions if not isinstance(one, Refusal))
    sealed = receipts.for_workers(key, list(admitted.values()))
    for connection in admitted:
        connection.receipt = sealed[connection.worker_id]
    return admissions
