"""What the provisioner reads and writes in the database. Nothing here calls out to a provider's machines."""

import secrets
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from pools.infra import offers
from pools.models import LOCAL, Deployment, Infra, JoinToken, PoolEvent, Worker
from pools.providers.base import Machine, Offer, Order, Provider, ProviderError
from pools.providers.registry import class_of, provider_for
from pools.workers.join import IN_IMAGE, JOIN_TOKEN_LIFETIME, issue_join_token, job_pool_ability, printable
from skyweb.base.database import writing
from skyweb.base.db import sql
from skyweb.base.db.json_values import from_json, to_json

State, MachineState = Worker.State, Worker.MachineState

ENDING = (State.STOPPING, State.FAILED, State.GONE)
MAY_EXIST = (MachineState.ASKED, MachineState.UP)
PENDING_PATIENCE = timedelta(minutes=2)  # For a machine that waits for room, while another could be tried.
LISTED_WITHIN = timedelta(seconds=30)  # A list may lag behind the making of a machine.
MOST_OUTPUT_LINES = 20


def worker_row(worker_id: int) -> Worker:
    return Worker.objects.select_related("pool__workspace", "version__author").get(id=worker_id)


def load(worker_id: int) -> tuple[Worker, Provider, Order]:
    worker = worker_row(worker_id)
    return worker, provider_for(worker.infra), order_of(worker, machine_name_of(worker))


def order_of(worker: Worker, name: str) -> Order:
    assert worker.version
    task = worker.version.spec.tasks[0]
    order = Order(name, worker.host, worker.plan or {}, task.resources, task, pool=worker.pool.name)
    if not worker.offer:
        return order
    sources = from_json(list[offers.Source], worker.version.sources)
    mine = next((one for one in sources if (one.infra, one.alternative) == (worker.infra, worker.alternative)), None)
    resources = (mine or offers.Source(worker.infra, worker.alternative)).resources(task)
    return replace(order, alternatives=(resources,), offer=from_json(Offer, worker.offer))


def machine_names(**which: object) -> dict[str, int]:
    prefix, workers = name_prefix(), Worker.objects.filter(**which).values_list("id", "machine_name")
    return {name or f"{prefix}-{key}": key for key, name in workers}


def machine_name_of(worker: Worker) -> str:
    return worker.machine_name or f"{name_prefix()}-{worker.id}"  # The second is from before names were stored.


def new_name(worker: Worker) -> str:
    """A copy of this database may give the same id to another worker, and must not come to the same name."""
    return f"{name_prefix()}{secrets.token_hex(3)}-{worker.id}"


def name_prefix() -> str:
    """Every copy of this database shares it."""
    if not Deployment.get().key:
        with writing(wake=None):
            Deployment.objects.filter(key="").update(key=secrets.token_hex(4))
    return f"skyweb-{Deployment.get().key}"


def may_be_in_another_home(worker: Worker) -> bool:
    """A local agent's folder is in the home that made it, and outlives a restore into a new one."""
    restored_at = Deployment.get().restored_at
    return worker.infra == LOCAL and restored_at is not None and worker.created_at < restored_at


def needing_attention() -> list[tuple[Any, ...]]:
    """A fixed host's worker that is heard from needs none, so such a pool at rest costs no provider call."""
    return sql.values(
        "SELECT id, state, machine_state, infra, host, silent"
        " FROM (SELECT *, NOT connected OR last_seen < %s AS silent FROM pools_worker) AS worker"
        " WHERE infra != '' AND machine_state IN %s"
        " AND (machine_state != %s OR state IN %s OR silent OR offer IS NOT NULL) ORDER BY id",
        timezone.now() - timedelta(seconds=3 * settings.HEARTBEAT),
        ("", *MAY_EXIST),
        MachineState.UP,
        ENDING,
    )


def elastic_infra(which: Q) -> set[str]:
    return {str(row) for row in Infra.objects.filter(which) if class_of(row.kind).elastic}


def hosts_to_sweep() -> set[tuple[str, str]]:
    """Those that have had a worker, and all of each elastic infra."""
    used = _made().filter(Q(machine_state__in=MAY_EXIST) | Q(epoch__gt=0))
    removed = ~Q(on_server=True) & ~Q(infra__in=[str(infra) for infra in Infra.objects.all()])
    hosts = set(used.exclude(removed).values_list("infra", "host").distinct())
    for row in Infra.objects.all():
        if (provider := class_of(row.kind)(str(row), row.options)).elastic:
            hosts.update((provider.infra, host) for host in provider.hosts() or [provider.infra])
    return hosts


def _made() -> QuerySet[Worker]:
    return Worker.objects.exclude(infra="")


def apply_offer(worker: Worker, choice: offers.Choice) -> None:
    assert worker.version
    source, offer, provider = choice.source, choice.offer, provider_for(choice.source.infra)
    worker.infra, worker.alternative, worker.offer = source.infra, source.alternative, to_json(offer)
    worker.spot, worker.hourly_cost, worker.on_server = offer.spot, offer.hourly_cost, provider.as_server
    worker.abilities = list(offer.room.abilities)
    if "image" in provider.honours and source.resources(worker.version.spec.tasks[0]).image_id:
        worker.abilities.append(IN_IMAGE)
    if worker.pool.job_id:
        worker.abilities.append(job_pool_ability(worker.version.number, source.alternative))


def mark_requested(worker: Worker, order: Order) -> str:
    """From this commit on the machine may exist. Returns its join token."""
    with writing(wake=None):
        Worker.objects.filter(id=worker.id).update(plan=order.plan, machine_state=MachineState.ASKED)
        token = issue_join_token(worker.pool, worker=worker, on_server=worker.on_server)[1]
    worker.machine_state = MachineState.ASKED
    return token


def note_running(found: dict[int, Machine | None]) -> dict[int, Machine | None]:
    """Records what running machines wait for, and their notices. Returns those that need an errand."""
    now, troubled = timezone.now(), dict[int, Machine | None]()
    for worker in Worker.objects.filter(id__in=found):
        machine, age = found[worker.id], now - (worker.made_at or worker.created_at)
        if machine and machine.running:
            _note_news(worker, machine, now)
            if machine.queued and not worker.token_digest and age > PENDING_PATIENCE:
                troubled[worker.id] = machine
        elif machine or worker.token_digest or age > LISTED_WITHIN:
            troubled[worker.id] = machine
    return troubled


def _note_news(worker: Worker, machine: Machine, now: datetime) -> None:
    said = {"notice": printable(machine.why, 1000), "queued": machine.queued and not worker.token_digest}
    said_too = {"fault": machine.fault, "drain_at": machine.drain_at, "evict_at": machine.evict_at}
    news = {key: value for key, value in (said | said_too).items() if getattr(worker, key) != value}
    if worker.token_digest and (worker.fault or (worker.evict_at and not machine.evict_at)):
        return  # A notice is never taken back, and its agent may have heard of it first.
    if not worker.token_digest and (news or (machine.why and now > worker.last_seen + PENDING_PATIENCE)):
        news["last_seen"] = now  # Its time for joining has not begun.
    if news:
        with writing():
            Worker.objects.filter(id=worker.id).update(**news)
            JoinToken.objects.filter(worker=worker).update(expires_at=now + JOIN_TOKEN_LIFETIME)
            if news.get("notice"):
                PoolEvent.objects.create(
                    pool_id=worker.pool_id, worker=worker, message=f"Worker {worker}: {news['notice']}"
                )


def record_list_failure(worker_ids: list[int], error: ProviderError) -> None:
    """A machine that was waiting to start may still be, so its time for joining stands still."""
    waiting = Worker.objects.filter(id__in=worker_ids, state=State.PROVISIONING, token_digest=None, offer__isnull=False)
    if waiting.exists():
        with writing():
            waiting.update(notice=printable(str(error), 1000), last_seen=timezone.now())


def record(worker: Worker, error: ProviderError | None = None, **fields: Any) -> None:
    with writing():
        if error:
            fields["machine_error"] = printable(str(error), 1000)
        if error and error.fault and not worker.fault:
            fields["fault"] = error.fault
        if fields.get("machine_state") == MachineState.GONE:
            fields["gone_at"] = timezone.now()
        if error and not PoolEvent.objects.filter(worker=worker, message__contains=fields["machine_error"]).exists():
            output = [printable(line, 500) for line in error.output.strip().splitlines()[-MOST_OUTPUT_LINES:]]
            message = "\n".join([f"Worker {worker}: {fields['machine_error']}", *output])
            PoolEvent.objects.create(pool=worker.pool, worker=worker, message=message)
        Worker.objects.filter(id=worker.id).update(**fields)
