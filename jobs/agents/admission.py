"""Answers each agent's Hello: finds or creates its worker, or refuses it."""

from collections.abc import Sequence
from datetime import datetime

from jobs.agents import unsaved
from jobs.agents.connection import AgentConnection
from jobs.agents.receipts import ReceiptIssuer
from pools.models import Deployment, Worker
from pools.workers import join, receipts
from skyweb import protocol
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.protocol import Refusal

Admission = tuple[AgentConnection, Worker] | Refusal


def admit_agents(hellos: Sequence[protocol.Hello], now: datetime) -> list[Admission]:
    """Returns one result for each Hello.

    The batch shares one transaction, to keep up when all agents reconnect at once after the server restarts.
    """
    admissions: list[Admission] = []
    held: dict[int, list[int]] = {}
    with writing(wake=None):
        key = Deployment.get().receipt_key
        for hello in hellos:
            try:
                worker = join.admit(hello, now)
            except join.JoinRefused as error:
                admissions.append(error.refusal)
            else:
                admissions.append((AgentConnection(worker.id, worker.epoch, now, ReceiptIssuer(key)), worker))
                if worker.epoch > 1:
                    held[worker.id] = hello.unsaved
        if held:
            unsaved.close_missing(held, now)
        if not all(isinstance(one, Refusal) for one in admissions):
            wakeups.send("scheduler")
    admitted = dict(one for one in admissions if not isinstance(one, Refusal))
    sealed = receipts.for_workers(key, list(admitted.values()))
    for connection in admitted:
        connection.receipt = sealed[connection.worker_id]
    return admissions
