"""Makes and removes the machines that the scheduler asks for, and notices those that have died.

Each errand has a thread of its own, so a dead host holds up nothing else. All progress is in the worker's row and
every provider call is idempotent, so the process can be killed at any instant.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from django.db import Error
from django.db.models import Q
from django.utils import timezone

from pools.infra import stock
from pools.models import Worker
from pools.providers.base import Fault, Machine, NoPlace, Order, Provider, ProviderError
from pools.providers.registry import class_of, provider_for
from pools.provisioning import foreign, queries
from pools.provisioning.failover import Failover
from pools.provisioning.queries import ENDING, MAY_EXIST
from skyweb.base import backoff
from skyweb.base.database import reconnecting, writing
from skyweb.base.db import wakeups
from skyweb.base.errors import Refused

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
State, MachineState = Worker.State, Worker.MachineState

QUICKEST_LOOK = 0.1
FIRST_PAUSE, MAX_RETRY_DELAY = 1, 30
PURGED_PAUSE = SWEEP_EVERY = 600
SILENT_PAUSE = 5  # The longest between two lists of an elastic infra, while one of its workers is not heard from.
MOST_AT_ONCE = 16  # Calls that make or remove machines, for each elastic infra.
PLACED = (
    *("infra", "alternative", "offer", "spot", "hourly_cost", "abilities", "on_server"),
    *("host", "plan", "machine_name", "machine_error", "last_seen"),
)


@dataclass
class ProviderCall:
    purpose: object
    running: bool = False
    tries: int = 0
    not_before: float = 0
    silent: frozenset[int] = frozenset()  # The workers that a list is for.


def start() -> None:
    threading.Thread(target=Provisioner().run_forever, name="provisioner", daemon=True).start()


class Provisioner:
    def __init__(self) -> None:
        # One thread keeps the books: one connection for any number of hosts, and no two placements at once.
        self._db_thread = ThreadPoolExecutor(1, "books")
        self._calls: dict[Hashable, ProviderCall] = {}
        self._swept_at = self._sought_at = -float("inf")
        self._unswept: set[tuple[str, str]] = set()
        self._unstocked: set[str] = set()
        self._failover = Failover()
        self._turns: defaultdict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(MOST_AT_ONCE))
        self._listed: dict[int, Machine | None] = {}  # By worker, until its own errand has dealt with it.
        self._restarted: dict[int, int] = {}  # By worker: its epoch when its agent was last started again.

    def run_forever(self) -> None:
        listener = wakeups.listen("web")
        while True:
            try:
                self.poll()
            except Error as error:
                logger.warning("The provisioner cannot read the database: %s", str(error).strip())
            time.sleep(QUICKEST_LOOK)
            listener.wait(wakeups.SWEEP)

    def poll(self) -> None:
        """Starts each errand that is due. One that is still wanted when it ends is repeated, ever more slowly."""
        now = self.clock()
        if now - self._swept_at > SWEEP_EVERY:
            self._unstocked = self.on_db_thread(queries.elastic_infra, Q())
            self._unswept = self.on_db_thread(queries.hosts_to_sweep)
            self._swept_at = self._sought_at = now
        elif now - self._sought_at > SILENT_PAUSE:  # For infra that has just been added.
            self._unstocked |= self.on_db_thread(queries.elastic_infra, Q(stock_at=None, stock_error=""))
            self._unswept |= self.on_db_thread(foreign.hosts_with_removals)
            self._sought_at = now
        wanted: dict[Hashable, partial[None]] = {infra: partial(self._restock, infra) for infra in set(self._unstocked)}
        for worker_id in list(self._listed):
            wanted[worker_id] = partial(self._handle_listed, worker_id)
        hosts: dict[Hashable, set[int]] = {place: set() for place in set(self._unswept)}
        pauses: dict[Hashable, float] = {}
        for worker_id, state, machine_state, infra, host, silent in self.on_db_thread(queries.needing_attention):
            if state in ENDING:
                wanted[worker_id] = partial(self._remove, worker_id)
                pauses[worker_id] = PURGED_PAUSE if state == State.GONE else MAX_RETRY_DELAY
            elif machine_state != MachineState.UP:
                wanted[worker_id] = partial(self._create, worker_id)
            elif silent or _class_of(infra).watch_every:
                hosts.setdefault((infra, host), set()).update([worker_id] * silent)
        for place, unheard in hosts.items():
            assert isinstance(place, tuple)
            wanted[place] = partial(self._inspect, *place)
            if _class_of(place[0]).elastic:
                pauses[place] = SILENT_PAUSE if unheard else _class_of(place[0]).watch_every or MAX_RETRY_DELAY
        self._calls = {key: errand for key, errand in self._calls.items() if errand.running or key in wanted}
        for key, work in wanted.items():
            errand, missed = self._calls.get(key), frozenset(hosts.get(key, ()))
            if errand is None or (not errand.running and (errand.purpose != work.func or missed - errand.silent)):
                errand = self._calls[key] = ProviderCall(work.func)
            if not errand.running:
                errand.silent = missed
            if not errand.running and errand.not_before <= now:
                errand.running = True
                self.in_background(partial(self._run, errand, work, pauses.get(key, MAX_RETRY_DELAY)))

    def clock(self) -> float:
        return time.monotonic()

    def in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()

    def on_db_thread(self, function: Callable[..., Result], *arguments: Any, **fields: Any) -> Result:
        return self._db_thread.submit(reconnecting, partial(function, *arguments, **fields)).result()

    def _run(self, errand: ProviderCall, work: Callable[[], None], longest_pause: float) -> None:
        try:
            work()
        except (ProviderError, Refused, Error) as error:
            logger.info("To be tried again: %s", error)
            longest_pause = max(longest_pause, MAX_RETRY_DELAY)
        except Exception:
            logger.exception("A provider's errand failed, and will be tried again.")
        finally:
            errand.not_before = self.clock() + backoff.delay(errand.tries, first=FIRST_PAUSE, limit=longest_pause)
            errand.tries, errand.running = errand.tries + 1, False

    def _call(self, provider: Provider, method: Callable[..., Result], *arguments: Any) -> Result:
        """Whatever a provider's library raises becomes a sentence, so no worker waits without a reason."""
        with self._turns[provider.infra] if provider.elastic else nullcontext(), stock.explained(provider):
            return method(*arguments)

    def _create(self, worker_id: int) -> None:
        while self._try_to_create(worker_id):
            pass

    def _try_to_create(self, worker_id: int) -> bool:
        """Returns whether there was no room, and another offer is worth trying at once."""
        worker = self.on_db_thread(queries.worker_row, worker_id)
        failed = worker.machine_error and not worker.waits_for_place
        if worker.state in ENDING or failed or worker.machine_state not in ("", MachineState.ASKED):
            return False
        asked_before = bool(worker.machine_state)
        try:
            if worker.plan is None:
                self.on_db_thread(self.place, worker)
            worker, provider, order = self.on_db_thread(queries.load, worker_id)
            if not worker.machine_state:
                order = replace(order, plan=order.plan | self._call(provider, provider.survey, order))
            if not worker.token_digest:
                try:
                    more = self._call(
                        provider, provider.create, order, self.on_db_thread(queries.mark_requested, worker, order)
                    )
                except NoPlace:
                    if asked_before:  # That call may have made it.
                        self._call(provider, provider.remove, order)
                    raise
                order = replace(order, plan=order.plan | (more or {}))
        except NoPlace as error:
            unplaced = {"machine_state": "", "host": "", "plan": None, "offer": None, "hourly_cost": None}
            self.on_db_thread(queries.record, worker, error, **unplaced)
            self._failover.note(worker, self.clock(), only_offer=True)
            return self._could_go_elsewhere(worker)
        except (ProviderError, Refused) as error:
            cause = error if isinstance(error, ProviderError) else ProviderError(str(error))
            if cause.fault != Fault.FATAL:
                self._failover.note(worker, self.clock(), only_offer=False)
            self.on_db_thread(
                queries.record, worker, cause, **({} if worker.machine_state else {"machine_state": MachineState.GONE})
            )
        else:
            self.on_db_thread(
                queries.record, worker, machine_state=MachineState.UP, plan=order.plan, made_at=timezone.now()
            )
        return False

    def place(self, worker: Worker) -> None:
        assert worker.version
        if worker.version.sources:
            queries.apply_offer(worker, self._failover.choose(worker, self.clock()))
        provider = provider_for(worker.infra)
        worker.host, worker.plan = provider.place(worker)
        worker.on_server |= provider.as_server
        worker.machine_name = worker.machine_name or queries.new_name(worker)
        worker.machine_error, worker.last_seen = "", timezone.now()  # The time that it has for joining starts now.
        with writing(wake=None):
            worker.save(update_fields=PLACED)

    def _could_go_elsewhere(self, worker: Worker) -> bool:
        try:
            return bool(worker.offer) and self.on_db_thread(self._failover.has_untried, worker, self.clock())
        except NoPlace:
            return False

    def _remove(self, worker_id: int) -> None:
        self._listed.pop(worker_id, None)
        self._restarted.pop(worker_id, None)
        worker = self.on_db_thread(queries.worker_row, worker_id)
        try:
            if worker.machine_state in MAY_EXIST:
                self._give_up(*self.on_db_thread(queries.load, worker_id))
        except (ProviderError, Refused) as error:
            self.on_db_thread(queries.record, worker, ProviderError(str(error), getattr(error, "output", "")))
        else:
            self._record_gone(worker)

    def _give_up(self, worker: Worker, provider: Provider, order: Order) -> None:
        """An inherited machine looks lost from here while it serves the server that was backed up."""
        self._call(provider, provider.disconnect if worker.inherited else provider.remove, order)

    def _record_gone(self, worker: Worker, cause: ProviderError | None = None) -> None:
        self.on_db_thread(queries.record, worker, cause, machine_state=MachineState.GONE)
        if worker.inherited and worker.host:
            self._unswept.add((worker.infra, worker.host))  # So that it is soon shown as foreign.
        for errand in list(self._calls.values()) if worker.host else ():
            if errand.purpose == self._create:  # It may be waiting for this very place.
                errand.not_before, errand.tries = 0, 0

    def _inspect(self, infra: str, host: str) -> None:
        """Only what was up before the list can be missing from it, and only what is unknown after it is an orphan."""
        self._unswept.discard((infra, host))
        expected = self.on_db_thread(queries.machine_names, infra=infra, host=host, machine_state=MachineState.UP)
        provider = self.on_db_thread(provider_for, infra)
        try:
            machines = self._list(provider, host)
        except ProviderError as error:
            self.on_db_thread(queries.record_list_failure, list(expected.values()), error)
            raise
        known = self.on_db_thread(queries.machine_names, machine_state__in=MAY_EXIST)
        found = {worker_id: machines.get(name) for name, worker_id in expected.items()}
        self._listed.update(self.on_db_thread(queries.note_running, found) if provider.elastic else found)
        for name in self.on_db_thread(foreign.sort_out, infra, host, machines.keys() - known.keys()):
            self._call(provider, provider.remove, Order(name, host, {}))
            self.on_db_thread(foreign.note_removed, infra, host, name)

    def _list(self, provider: Provider, host: str) -> dict[str, Machine]:
        prefix = self.on_db_thread(queries.name_prefix)
        with stock.explained(provider):
            return provider.machines(host, prefix)

    def _handle_listed(self, worker_id: int) -> None:
        machine = self._listed.pop(worker_id)
        worker, provider, order = self.on_db_thread(queries.load, worker_id)
        if worker.state in ENDING or worker.machine_state != MachineState.UP:
            return
        if not machine and self.on_db_thread(queries.may_be_in_another_home, worker):
            return
        if machine and not machine.running and not provider.elastic and self._restart(worker, provider, order):
            return
        machine = machine or Machine(running=False, why="Its machine no longer exists." * provider.elastic)
        if machine.running and not provider.elastic:
            provider.reconnect(order)
            return
        if machine.running:  # It has been waiting for room for too long.
            self._failover.note(worker, self.clock(), only_offer=True)
            if worker.token_digest or not self._could_go_elsewhere(worker):
                return
        self._give_up(worker, provider, order)  # Its jobs are about to run elsewhere, so none may live on here.
        last_words = (machine.output.splitlines() or ["nothing of it is left."])[-1]
        why = worker.notice if worker.fault else machine.why or f"Its agent has ended: {last_words}"
        self._record_gone(worker, ProviderError(why, machine.output, machine.fault))

    def _restart(self, worker: Worker, provider: Provider, order: Order) -> bool:
        """Its folder may hold the results of jobs, as after a reboot. Returns whether it still has a chance."""
        if not worker.token_digest:
            return False
        if self._restarted.get(worker.id) != worker.epoch:
            self._call(provider, provider.create, order, "")
            self._restarted[worker.id] = worker.epoch
            return True
        machine = self._list(provider, order.host).get(order.name)  # The last list may be older than that start.
        return bool(machine and machine.running)

    def _restock(self, infra: str) -> None:
        self._unstocked.discard(infra)
        self.on_db_thread(stock.record, infra, stock.take(self.on_db_thread(provider_for, infra)))


def _class_of(infra: str) -> type[Provider]:
    return class_of(infra.partition("/")[0])
