"""Creates and deletes the machines that the scheduler asks for, and detects machines that have died.

Each provider call runs on its own thread, so a dead host delays nothing else. All progress is stored in the worker's
row and every provider call is idempotent, so the process can be killed at any time.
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
from pools.provisioning.failover import AtLimit, Failover
from pools.provisioning.queries import ENDING, MAY_EXIST
from skyweb import backoff
from skyweb.base.database import reconnecting
from skyweb.base.db import wakeups
from skyweb.base.errors import Refused
from skyweb.spec.values import split_infra

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
State, MachineState = Worker.State, Worker.MachineState

# All times are in seconds.
MIN_POLL_INTERVAL = 0.1
FIRST_RETRY_DELAY, MAX_RETRY_DELAY = 1, 30
PURGED_RETRY_DELAY = 600  # The longest delay between tries to delete the machine of a purged worker.
SWEEP_INTERVAL = 600  # How often every host is listed to find orphaned machines, and every infra's stock is fetched.
NEW_WORK_INTERVAL = 5  # How often to check for new infra, and for requests to remove foreign machines.
# The longest delay between listings of an elastic infra's machines while one of its workers is disconnected or missing
# heartbeats.
SILENT_LIST_INTERVAL = 5
MAX_CALLS_PER_INFRA = 16  # Concurrent calls that create or delete machines, for each elastic infra.


@dataclass
class ProviderCall:
    """The retry state of the background work for one worker, host or infra."""

    method: object  # The Provisioner method that does the work. If another method is needed, the backoff resets.
    running: bool = False
    tries: int = 0
    not_before: float = 0
    # For a host: the ids of its workers that are disconnected or missing heartbeats. A new id resets the backoff.
    silent: frozenset[int] = frozenset()


def start() -> None:
    threading.Thread(target=Provisioner().run_forever, name="provisioner", daemon=True).start()


class Provisioner:
    def __init__(self) -> None:
        # All queries run on one thread, to use one connection and to place workers one at a time.
        self._db_thread = ThreadPoolExecutor(1, "provisioner-db")
        self._calls: dict[Hashable, ProviderCall] = {}  # By worker id, (infra, host) or infra.
        self._swept_at = self._checked_for_work_at = -float("inf")
        self._hosts_to_list: set[tuple[str, str]] = set()
        self._infra_to_restock: set[str] = set()
        self._failover = Failover()
        self._call_slots: defaultdict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(MAX_CALLS_PER_INFRA)
        )
        # By worker id: its machine's status from `Provider.machines`, or None if the machine was missing. An entry
        # stays until `_handle_listed` acts on it.
        self._listed: dict[int, Machine | None] = {}
        self._restarted_at_epoch: dict[int, int] = {}  # By worker id: its epoch when its agent was last restarted.

    def run_forever(self) -> None:
        listener = wakeups.listen("web")
        while True:
            try:
                self.poll()
            except Error as error:
                logger.warning("The provisioner cannot read the database: %s", str(error).strip())
            time.sleep(MIN_POLL_INTERVAL)
            listener.wait(wakeups.POLL_INTERVAL)

    def poll(self) -> None:
        """Starts each provider call that is due. A call that is still needed after it ends is repeated with backoff."""
        now = self.clock()
        self._queue_periodic_work(now)
        needed: dict[Hashable, partial[None]] = {
            infra: partial(self._restock, infra) for infra in set(self._infra_to_restock)
        }
        for worker_id in list(self._listed):
            needed[worker_id] = partial(self._handle_listed, worker_id)
        silent_by_host: dict[Hashable, set[int]] = {place: set() for place in set(self._hosts_to_list)}
        max_delays: dict[Hashable, float] = {}
        for worker_id, state, machine_state, infra, host, silent in self.on_db_thread(queries.needing_attention):
            if state in ENDING:
                needed[worker_id] = partial(self._remove, worker_id)
                max_delays[worker_id] = PURGED_RETRY_DELAY if state == State.GONE else MAX_RETRY_DELAY
            elif machine_state != MachineState.UP:
                needed[worker_id] = partial(self._create, worker_id)
            elif silent or _class_of(infra).watch_every:
                silent_by_host.setdefault((infra, host), set()).update([worker_id] if silent else [])
        for place, silent_ids in silent_by_host.items():
            assert isinstance(place, tuple)
            needed[place] = partial(self._inspect_host, *place)
            if (provider := _class_of(place[0])).elastic:
                max_delays[place] = SILENT_LIST_INTERVAL if silent_ids else provider.watch_every or MAX_RETRY_DELAY
        self._calls = {key: call for key, call in self._calls.items() if call.running or key in needed}
        for key, work in needed.items():
            call, silent_now = self._calls.get(key), frozenset(silent_by_host.get(key, ()))
            if call is None or (not call.running and (call.method != work.func or silent_now - call.silent)):
                call = self._calls[key] = ProviderCall(work.func)
            if not call.running:
                call.silent = silent_now
            if not call.running and call.not_before <= now:
                call.running = True
                self.in_background(partial(self._run, call, work, max_delays.get(key, MAX_RETRY_DELAY)))

    def clock(self) -> float:
        return time.monotonic()

    def in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()

    def on_db_thread(self, function: Callable[..., Result], *arguments: Any, **fields: Any) -> Result:
        return self._db_thread.submit(reconnecting, partial(function, *arguments, **fields)).result()

    def _queue_periodic_work(self, now: float) -> None:
        if now - self._swept_at > SWEEP_INTERVAL:
            self._infra_to_restock = self.on_db_thread(queries.elastic_infra, Q())
            self._hosts_to_list = self.on_db_thread(queries.hosts_to_sweep)
            self._swept_at = self._checked_for_work_at = now
        elif now - self._checked_for_work_at > NEW_WORK_INTERVAL:
            self._infra_to_restock |= self.on_db_thread(queries.elastic_infra, Q(stock_at=None, stock_error=""))
            self._hosts_to_list |= self.on_db_thread(foreign.hosts_with_removals)
            self._checked_for_work_at = now

    def _run(self, call: ProviderCall, work: Callable[[], None], max_delay: float) -> None:
        try:
            work()
        except (ProviderError, Refused, Error) as error:
            logger.info("A provider call will be retried: %s", error)
            max_delay = max(max_delay, MAX_RETRY_DELAY)
        except Exception:
            logger.exception("A provider call failed unexpectedly, and will be retried.")
        finally:
            call.not_before = self.clock() + backoff.delay(call.tries, first=FIRST_RETRY_DELAY, limit=max_delay)
            call.tries, call.running = call.tries + 1, False

    def _call(self, provider: Provider, method: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a provider's method, at most MAX_CALLS_PER_INFRA at once for an elastic infra.

        Any unexpected exception becomes a ProviderError.
        """
        with self._call_slots[provider.infra] if provider.elastic else nullcontext(), stock.wrap_errors(provider):
            return method(*arguments)

    def _create(self, worker_id: int) -> None:
        while self._try_to_create(worker_id):
            pass

    def _try_to_create(self, worker_id: int) -> bool:
        """Tries once to create the machine. Returns True if its offer had no capacity, but another is worth trying."""
        worker = self.on_db_thread(queries.get_worker, worker_id)
        # An agent that has joined proves that the machine was created, even if `create` raised an error.
        failed = worker.machine_error and not worker.waits_for_place and not worker.token_digest
        if worker.state in ENDING or failed or worker.machine_state not in ("", MachineState.ASKED):
            return False
        requested_before = bool(worker.machine_state)
        try:
            if worker.plan is None:
                self.on_db_thread(self.place, worker)
            worker, provider, order = self.on_db_thread(queries.load_order, worker_id)
            if not worker.machine_state:
                order = replace(order, plan=order.plan | self._call(provider, provider.survey, order))
            if not worker.token_digest:
                join_token = self.on_db_thread(queries.mark_requested, worker, order)
                try:
                    additions = self._call(provider, provider.create, order, join_token)
                except NoPlace:
                    if requested_before:  # An earlier try called `create` too, and may have left a machine.
                        self._call(provider, provider.remove, order)
                    raise
                order = replace(order, plan=order.plan | (additions or {}))
        except NoPlace as error:
            self.on_db_thread(queries.record_no_place, worker, error, error.infra if isinstance(error, AtLimit) else [])
            self._failover.record_failure(worker, self.clock(), only_offer=True)
            return self._could_go_elsewhere(worker)
        except (ProviderError, Refused) as error:
            cause = error if isinstance(error, ProviderError) else ProviderError(str(error))
            if cause.fault != Fault.FATAL:
                self._failover.record_failure(worker, self.clock(), only_offer=False)
            # A machine that was never requested needs no deleting.
            fields = {} if worker.machine_state else {"machine_state": MachineState.GONE}
            self.on_db_thread(queries.record_result, worker, cause, **fields)
        else:
            created = {"machine_state": MachineState.UP, "machine_error": "", "made_at": timezone.now()}
            self.on_db_thread(queries.record_result, worker, plan=order.plan, **created)
        return False

    def place(self, worker: Worker) -> None:
        """Chooses and saves the worker's offer, host and machine name. Run it on the database thread."""
        assert worker.version
        if worker.version.sources:
            queries.apply_offer(worker, self._failover.choose(worker, self.clock()))
        provider = provider_for(worker.infra)
        worker.host, worker.plan = provider.place(worker)
        worker.on_server |= provider.as_server
        worker.machine_name = worker.machine_name or queries.new_machine_name(worker)
        queries.save_placement(worker)

    def _could_go_elsewhere(self, worker: Worker) -> bool:
        try:
            return bool(worker.offer) and self.on_db_thread(self._failover.has_untried, worker, self.clock())
        except NoPlace:
            return False

    def _remove(self, worker_id: int) -> None:
        self._listed.pop(worker_id, None)
        self._restarted_at_epoch.pop(worker_id, None)
        worker = self.on_db_thread(queries.get_worker, worker_id)
        if worker.state == State.FAILED and self.on_db_thread(queries.is_kept, worker):
            return
        try:
            if worker.machine_state in MAY_EXIST:
                self._release_machine(*self.on_db_thread(queries.load_order, worker_id))
        except (ProviderError, Refused) as error:
            self.on_db_thread(queries.record_result, worker, ProviderError(str(error), getattr(error, "output", "")))
        else:
            self._record_gone(worker)

    def _release_machine(self, worker: Worker, provider: Provider, order: Order) -> None:
        """Deletes the machine or, if `worker.inherited`, only disconnects it: another copy of the server may use it."""
        self._call(provider, provider.disconnect if worker.inherited else provider.remove, order)

    def _record_gone(self, worker: Worker, cause: ProviderError | None = None) -> None:
        self.on_db_thread(queries.record_result, worker, cause, machine_state=MachineState.GONE)
        if worker.inherited and worker.host:
            self._hosts_to_list.add((worker.infra, worker.host))  # Listing the host records the machine as foreign.
        for call in list(self._calls.values()) if worker.host else ():
            if call.method == self._create:  # Retry waiting workers at once: one may fit in the freed capacity.
                call.not_before, call.tries = 0, 0

    def _inspect_host(self, infra: str, host: str) -> None:
        """Lists a host's machines. Queues those that stopped or vanished for `_handle_listed`, and deletes orphans.

        The database is read both before the provider's listing (`expected`) and after it (`known`), so a machine that
        is being created meanwhile counts as neither missing nor an orphan.
        """
        self._hosts_to_list.discard((infra, host))
        expected = self.on_db_thread(queries.machine_names, infra=infra, host=host, machine_state=MachineState.UP)
        provider = self.on_db_thread(provider_for, infra)
        try:
            machines = self._list_machines(provider, host)
        except ProviderError as error:
            self.on_db_thread(queries.record_list_failure, list(expected.values()), error)
            raise
        known = self.on_db_thread(queries.machine_names, machine_state__in=MAY_EXIST)
        found = {worker_id: machines.get(name) for name, worker_id in expected.items()}
        self._listed.update(self.on_db_thread(queries.record_listed, found) if provider.elastic else found)
        for name in self.on_db_thread(foreign.record_unused, infra, host, machines.keys() - known.keys()):
            self._call(provider, provider.remove, Order(name, host, {}))
            self.on_db_thread(foreign.record_removed, infra, host, name)

    def _list_machines(self, provider: Provider, host: str) -> dict[str, Machine]:
        prefix = self.on_db_thread(queries.name_prefix)
        with stock.wrap_errors(provider):
            return provider.machines(host, prefix)

    def _handle_listed(self, worker_id: int) -> None:
        """Acts on a worker's entry in `_listed`: reconnects the machine, restarts its agent, or deletes the machine."""
        machine = self._listed.pop(worker_id)
        worker, provider, order = self.on_db_thread(queries.load_order, worker_id)
        if worker.state in ENDING or worker.machine_state != MachineState.UP:
            return
        if not machine and self.on_db_thread(queries.may_be_in_another_home, worker):
            return
        if machine and not machine.running and not provider.elastic and self._restart_agent(worker, provider, order):
            return
        machine = machine or Machine(running=False, why="Its machine no longer exists." * provider.elastic)
        if machine.running and not provider.elastic:
            provider.reconnect(order)
            return
        if machine.running:  # The machine has been queued on its cluster for longer than QUEUED_TIMEOUT.
            self._failover.record_failure(worker, self.clock(), only_offer=True)
            if worker.token_digest or not self._could_go_elsewhere(worker):
                return
        # Delete the machine first. Its jobs will rerun elsewhere, and must not also keep running here.
        self._release_machine(worker, provider, order)
        last_line = (machine.output.splitlines() or ["nothing of it is left."])[-1]
        why = worker.effective_notice if worker.effective_fault else machine.why or f"Its agent has ended: {last_line}"
        self._record_gone(worker, ProviderError(why, machine.output, machine.fault))

    def _restart_agent(self, worker: Worker, provider: Provider, order: Order) -> bool:
        """Restarts a stopped agent on a fixed host, and returns whether the agent may still reconnect.

        A restart is tried once for each `Worker.epoch`. It is better than a new worker, because after a reboot the
        worker folder may hold the results of jobs. It is tried for as long as a drain or an unsaved output lasts.
        """
        if not worker.token_digest:
            return False
        is_first_try = self._restarted_at_epoch.get(worker.id) != worker.epoch
        if is_first_try or worker.drained_at or self.on_db_thread(queries.is_kept, worker):
            self._call(provider, provider.create, order, "")
            self._restarted_at_epoch[worker.id] = worker.epoch
            return True
        # List again: the listing that showed the agent as stopped may be from before the restart.
        machine = self._list_machines(provider, order.host).get(order.name)
        return bool(machine and machine.running)

    def _restock(self, infra: str) -> None:
        self._infra_to_restock.discard(infra)
        self.on_db_thread(stock.record, infra, stock.fetch(self.on_db_thread(provider_for, infra)))


def _class_of(infra: str) -> type[Provider]:
    return class_of(split_infra(infra).kind)
