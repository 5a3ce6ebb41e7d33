"""The provisioner's database access. These functions run on its database thread, and make no slow provider call."""

import secrets
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from pools import hookspecs
from pools.infra import offers
from pools.models import LOCAL, Deployment, Infra, JoinToken, PoolEvent, Worker
from pools.providers.base import Machine, NoPlace, Offer, Order, Provider, ProviderError
from pools.providers.registry import class_of, provider_for
from pools.workers.abilities import IN_IMAGE, job_pool_ability
from pools.workers.join import JOIN_TOKEN_LIFETIME, issue_join_token, printable
from skyweb.base.database import writing
from skyweb.base.db import sql
from skyweb.base.db.json_values import from_json, to_json
from skyweb.protocol import MAX_MISSED_HEARTBEATS

State, MachineState = Worker.State, Worker.MachineState

ENDING = (State.STOPPING, State.FAILED, State.GONE)  # In these states, a worker's machine must be deleted.
MAY_EXIST = (MachineState.ASKED, MachineState.UP)
QUEUED_TIMEOUT = timedelta(minutes=2)  # How long a machine stays queued on its cluster before another offer is tried.
# How often a worker's deadline to join is extended while its machine is still pending.
EXTEND_JOIN_EVERY = timedelta(minutes=2)
MAX_LIST_LAG = timedelta(seconds=30)  # A new machine may be missing from its provider's list for this long.
MAX_MESSAGE = 1000
MAX_OUTPUT_LINES = 20
PLACEMENT_FIELDS = (
    *("infra", "alternative", "offer", "spot", "hourly_cost", "offered_abilities", "on_server"),
    *("host", "plan", "machine_name", "machine_error", "waiting_for", "full_infra", "join_wait_since"),
)


def get_worker(worker_id: int) -> Worker:
    return Worker.objects.select_related("pool__workspace", "version__author").get(id=worker_id)


def load_order(worker_id: int) -> tuple[Worker, Provider, Order]:
    worker = get_worker(worker_id)
    return worker, provider_for(worker.infra), order_of(worker, machine_name_of(worker))


def order_of(worker: Worker, name: str) -> Order:
    """Describes the worker's machine to its provider."""
    assert worker.version
    task = worker.version.spec.tasks[0]
    order = Order(name, worker.host, worker.plan or {}, task.resources, task, pool=worker.pool.name)
    if not worker.offer:
        return order
    sources = from_json(list[offers.Source], worker.version.sources)
    source = next((one for one in sources if (one.infra, one.alternative) == (worker.infra, worker.alternative)), None)
    resources = (source or offers.Source(worker.infra, worker.alternative)).resources(task)
    return replace(order, alternatives=(resources,), offer=from_json(Offer, worker.offer))


def machine_names(**filters: object) -> dict[str, int]:
    """Maps the machine name of each matching worker to the worker's id."""
    prefix, workers = name_prefix(), Worker.objects.filter(**filters).values_list("id", "machine_name")
    return {name or f"{prefix}-{worker_id}": worker_id for worker_id, name in workers}


def machine_name_of(worker: Worker) -> str:
    """The name of the worker's machine. Older releases stored no `machine_name`, and named machines PREFIX-ID."""
    return worker.machine_name or f"{name_prefix()}-{worker.id}"


def new_machine_name(worker: Worker) -> str:
    """The name has a random part, because a restored copy of this database may give another worker the same id."""
    return f"{name_prefix()}{secrets.token_hex(3)}-{worker.id}"


def name_prefix() -> str:
    """How the name of every machine of this deployment starts. Restored copies of the database use the same prefix."""
    if not Deployment.get().key:
        with writing(wake=None):
            Deployment.objects.filter(key="").update(key=secrets.token_hex(4))
    return f"skyweb-{Deployment.get().key}"


def may_be_in_another_home(worker: Worker) -> bool:
    """Whether this is a local worker from before a restore.

    Its folder may then be in the old $SKYWEB_HOME, so it can be running although the provider does not list it.
    """
    restored_at = Deployment.get().restored_at
    return worker.infra == LOCAL and restored_at is not None and worker.created_at < restored_at


def is_kept(worker: Worker) -> bool:
    """Whether the worker's machine must stay, because it holds an unsaved output."""
    until = hookspecs.workers_kept_until([worker.id]).get(worker.id)
    return until is not None and until > timezone.now()


def needing_attention() -> list[tuple[Any, ...]]:
    """The workers whose machines must be created, deleted or listed. The provisioner reads this after every wake-up.

    A worker on a fixed host is left out while it sends heartbeats, so a healthy pool there causes no provider calls.
    Each row's last value, `silent`, is true if the worker is disconnected or missing heartbeats.
    """
    return sql.values(
        "SELECT id, state, machine_state, infra, host, silent"
        " FROM (SELECT *, NOT connected OR last_seen < %s AS silent FROM pools_worker) AS worker"
        " WHERE infra != '' AND machine_state IN %s"
        " AND (machine_state != %s OR state IN %s OR silent OR offer IS NOT NULL) ORDER BY id",
        timezone.now() - timedelta(seconds=MAX_MISSED_HEARTBEATS * settings.HEARTBEAT),
        ("", *MAY_EXIST),
        MachineState.UP,
        ENDING,
    )


def elastic_infra(condition: Q) -> set[str]:
    return {str(row) for row in Infra.objects.filter(condition) if class_of(row.kind).elastic}


def hosts_to_sweep() -> set[tuple[str, str]]:
    """Each (infra, host) to search for orphans: fixed hosts that have had a worker, and every elastic infra's hosts."""
    used = Worker.objects.exclude(infra="").filter(Q(machine_state__in=MAY_EXIST) | Q(epoch__gt=0))
    infra_removed = ~Q(on_server=True) & ~Q(infra__in=[str(infra) for infra in Infra.objects.all()])
    hosts = set(used.exclude(infra_removed).values_list("infra", "host").distinct())
    for row in Infra.objects.all():
        if (provider := class_of(row.kind)(str(row), row.options)).elastic:
            hosts.update((provider.infra, host) for host in provider.hosts() or [provider.infra])
    return hosts


def apply_offer(worker: Worker, choice: offers.Choice) -> None:
    """Copies the chosen offer to `worker`, which `save_placement` then saves."""
    assert worker.version
    source, offer, provider = choice.source, choice.offer, provider_for(choice.source.infra)
    worker.infra, worker.alternative, worker.offer = source.infra, source.alternative, to_json(offer)
    worker.spot, worker.hourly_cost, worker.on_server = offer.spot, offer.hourly_cost, provider.as_server
    worker.offered_abilities = list(offer.room.abilities)
    if "image" in provider.honours and source.resources(worker.version.spec.tasks[0]).image_id:
        worker.offered_abilities.append(IN_IMAGE)
    if worker.pool.job_id:
        worker.offered_abilities.append(job_pool_ability(worker.version.number, source.alternative))


def save_placement(worker: Worker) -> None:
    """Saves the worker's offer, host and plan. Also clears `waiting_for`, and restarts the deadline to join."""
    worker.machine_error, worker.waiting_for, worker.full_infra = "", "", []
    worker.join_wait_since = timezone.now()
    with writing(wake=None):
        worker.save(update_fields=PLACEMENT_FIELDS)


def mark_requested(worker: Worker, order: Order) -> str:
    """Records that the machine may exist, before `create` is called. Returns the join token for its agent."""
    with writing(wake=None):
        Worker.objects.filter(id=worker.id).update(plan=order.plan, machine_state=MachineState.ASKED)
        token = issue_join_token(worker.pool, worker=worker, on_server=worker.on_server)[1]
    worker.machine_state = MachineState.ASKED
    return token


def record_listed(found: dict[int, Machine | None]) -> dict[int, Machine | None]:
    """Records the notices of running machines. Returns the entries that are stopped, missing or queued for too long.

    `found` maps a worker's id to its machine in an elastic provider's list, or to None if the list lacks it.
    """
    now, to_handle = timezone.now(), dict[int, Machine | None]()
    for worker in Worker.objects.filter(id__in=found):
        machine, age = found[worker.id], now - (worker.made_at or worker.created_at)
        if machine and machine.running:
            _record_notice(worker, machine, now)
            if machine.queued and not worker.token_digest and age > QUEUED_TIMEOUT:
                to_handle[worker.id] = machine
        elif machine or worker.token_digest or age > MAX_LIST_LAG:
            to_handle[worker.id] = machine
    return to_handle


def _record_notice(worker: Worker, machine: Machine, now: datetime) -> None:
    if worker.token_digest and (worker.effective_fault or (worker.evict_at and not machine.evict_at)):
        # Keep the worker's existing notice of its end: the provider's listing may lag behind the agent's warning.
        return
    text = printable(machine.why, MAX_MESSAGE)
    listed: dict[str, object] = {"fault": machine.fault, "drain_at": machine.drain_at, "evict_at": machine.evict_at}
    listed |= {"notice": text} if worker.token_digest else {"start_notice": text, "queued": machine.queued}
    changed = {name: value for name, value in listed.items() if getattr(worker, name) != value}
    if not worker.token_digest and (changed or (machine.why and now > worker.last_active_at + EXTEND_JOIN_EVERY)):
        changed["join_wait_since"] = now  # The machine is still pending, so its agent cannot have started.
    if changed:
        with writing():
            Worker.objects.filter(id=worker.id).update(**changed)
            JoinToken.objects.filter(worker=worker).update(expires_at=now + JOIN_TOKEN_LIFETIME)
            if changed.get("notice") or changed.get("start_notice"):
                _add_event(worker, text)


def record_list_failure(worker_ids: list[int], error: ProviderError) -> None:
    """Extends the join deadline of workers that have not joined, since their machines may still be pending."""
    waiting = Worker.objects.filter(id__in=worker_ids, state=State.PROVISIONING, token_digest=None, offer__isnull=False)
    if waiting.exists():
        with writing():
            waiting.update(start_notice=printable(str(error), MAX_MESSAGE), join_wait_since=timezone.now())


def record_no_place(worker: Worker, error: NoPlace, full_infra: list[str]) -> None:
    """Clears the worker's host and offer, and records why it waits. `full_infra` names each infra at `max_workers`."""
    unplaced = {"machine_state": "", "host": "", "plan": None, "offer": None, "hourly_cost": None}
    waiting_for = Worker.WaitingFor.LIMIT if full_infra else Worker.WaitingFor.CAPACITY
    record_result(worker, error, **unplaced, waiting_for=waiting_for, full_infra=full_infra)


def record_result(worker: Worker, error: ProviderError | None = None, **fields: Any) -> None:
    """Saves `fields` and a provider call's error. Each distinct error adds one event, however often it repeats."""
    with writing():
        if error:
            text = printable(str(error), MAX_MESSAGE)
            fields = {"machine_error": text, "waiting_for": "", "full_infra": []} | fields
            if error.fault and not worker.effective_fault:
                fields["fault"] = error.fault
            # Add no event for text that repeats the agent's notice, because the scheduler adds one for that.
            if text != worker.agent_notice and not worker.events.filter(key=PoolEvent.key_for(text)).exists():
                _add_event(worker, text, error.output)
        if fields.get("machine_state") == MachineState.GONE:
            fields["gone_at"] = timezone.now()
        Worker.objects.filter(id=worker.id).update(**fields)


def _add_event(worker: Worker, text: str, output: str = "") -> None:
    lines = [printable(line, 500) for line in output.strip().splitlines()[-MAX_OUTPUT_LINES:]]
    message = "\n".join([f"Worker {worker}: {text}", *lines])
    PoolEvent.objects.create(pool_id=worker.pool_id, worker=worker, message=message, key=PoolEvent.key_for(text))
