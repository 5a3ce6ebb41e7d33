"""Answers each agent's Hello: finds or creates its worker, or refuses it."""

from collections.abc import Sequence
from datetime import datetime

from jobs.agents.connection import AgentConnection
from jobs.agents.receipts import Issuer
from pools.models import Deployment, Worker
from pools.workers import join, receipts
from skyweb import protocol
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.protocol import Refusal

Admission = tuple[AgentConnection, Worker] | Refusal


def admit_agents(hellos: Sequence[protocol.Hello], now: datetime) -> list[Admission]:
    """One transaction for all, since after a restart a whole fleet comes at once."""
    greeted: list[Admission] = []
    with writing(wake=None):
        key = Deployment.get().receipt_key
        for hello in hellos:
            try:
                worker = join.admit(hello, now)
            except join.TurnedAway as error:
                greeted.append(error.refusal)
            else:
                issuer = Issuer(key) if hello.keeps_journal else None
                greeted.append((AgentConnection(worker.id, worker.epoch, now, issuer=issuer), worker))
        if not all(isinstance(one, Refusal) for one in greeted):
            wakeups.send("scheduler")
    keepers = dict(one for one in greeted if not isinstance(one, Refusal) and one[0].issuer)
    own = receipts.for_workers(key, list(keepers.values()))
    for connection in keepers:
        connection.receipt = own[connection.worker_id]
    return greeted
