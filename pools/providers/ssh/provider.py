"""Runs workers on hosts that the server reaches over SSH. Each worker gets a whole host."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.utils import timezone

from pools.capacity import Room
from pools.models import Pool, Worker
from pools.providers.base import (
    Finding,
    Machine,
    NoPlace,
    Order,
    Plan,
    Provider,
    ProviderError,
    placed_workers,
    run_check,
)
from pools.providers.fixed_hosts import describe_needs, describe_pools, first_fit, require_local_server
from pools.providers.ssh import options as ssh_options
from pools.providers.ssh.connection import Connection, close_tunnel, encoded_bundle
from skyweb import protocol
from skyweb.addresses import is_loopback
from skyweb.base.errors import Refused
from skyweb.base.wording import count
from skyweb.spec.values import Resources
from users.access import Caller

AVOID_FAILED_HOST_FOR = timedelta(days=1)
MAX_PARALLEL_CHECKS = 32


@dataclass(frozen=True)
class HostSurvey:
    """What a host reports about itself: the reply of `_survey` in pools/providers/host.py."""

    cpus: float
    memory: float
    gpus: list[protocol.Gpu]
    python: str
    address: str
    free_port: int
    reaches_server: bool


class SshProvider(Provider):
    declared = ssh_options.SshOptions

    @classmethod
    def clean(cls, options: dict[str, Any]) -> dict[str, Any]:
        return ssh_options.clean(options)

    def hosts(self) -> list[str]:
        return list(self._connections)

    def admit(self, caller: Caller, pool: Pool, alternatives: Sequence[Resources], workers: int) -> list[str]:
        hosts = self.hosts()
        if workers > len(hosts):
            raise Refused(
                f"Infra {self.infra} has {count(len(hosts), 'host')}, and each carries one worker, so it cannot hold"
                f" {workers}. Ask for fewer: several jobs can share a worker."
            )
        others = [worker for worker in self._workers_on_hosts() if worker.pool_id != pool.id]
        if workers > len(set(hosts) - {worker.host for worker in others}):
            return [f"Hosts of {self.infra} carry {describe_pools(others, pool)}, so some workers will wait for them."]
        return []

    def place(self, worker: Worker) -> tuple[str, Plan]:
        placed = self._workers_on_hosts()
        # A worker may share a host with a worker of another version of its own pool. Otherwise a pool that fills every
        # host could never be updated. A drained worker's host is being worked on, so it is not shared.
        competitors = [
            other
            for other in placed
            if other.pool_id != worker.pool_id or other.version_id == worker.version_id or other.drained_at
        ]
        failed = self._latest_failures()
        free = [host for host in self.hosts() if host not in {other.host for other in competitors}]
        if not free:
            raise NoPlace(
                f"Waiting for a host: all of {self.infra} carry workers of {describe_pools(competitors, worker.pool)}."
            )
        # Prefer a host with no recent failure, then the one that failed longest ago, then the emptiest.
        return min(free, key=lambda host: (failed.get(host, 0), sum(one.host == host for one in placed))), {}

    def survey(self, order: Order) -> Plan:
        room, plan, _ = self._survey_host(order.host)
        if not first_fit(order.alternatives, room):
            needs = describe_needs(order.alternatives)
            raise ProviderError(f"Host {order.host} has {room}, and a worker needs {needs}.")
        return plan

    def create(self, order: Order, join_token: str) -> None:
        self.reconnect(order)
        flags = [f"--url={order.plan['url']}", f"--address={order.plan['address']}"]
        flags += ["--allow-http"] if order.plan["url"].startswith("http:") else []
        request = {"name": order.name, "flags": flags, "join_token": join_token, "bundle": encoded_bundle()}
        self._connection_to(order.host).call("create", dict, **request)

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        found = self._connection_to(host).call("list", dict[str, tuple[bool, str]], prefix=prefix)
        # Keep only names of the form that skyweb generates. Jobs on the host could forge the reply, and `remove` uses a
        # name as a folder name on the server.
        return {name: Machine(*found[name]) for name in found if re.fullmatch(f"{re.escape(prefix)}[0-9a-f-]*", name)}

    def remove(self, order: Order) -> None:
        self.disconnect(order)
        self._connection_to(order.host).call("remove", dict, name=order.name)

    def reconnect(self, order: Order) -> None:
        if port := order.plan["tunnel_port"]:
            self._connection_to(order.host).open_tunnel(_tunnel_folder(order.name), port, _tunnel_target())

    def disconnect(self, order: Order) -> None:
        close_tunnel(_tunnel_folder(order.name))

    def check(self) -> list[Finding]:
        with ThreadPoolExecutor(MAX_PARALLEL_CHECKS) as threads:
            return list(threads.map(lambda host: run_check(host, lambda: self._check_host(host)), self.hosts()))

    @cached_property
    def _connections(self) -> dict[str, Connection]:
        options = ssh_options.SshOptions.model_validate(self.options)
        return {label: Connection(host, options.ssh_config) for label, host in options.by_label().items()}

    def _connection_to(self, host: str) -> Connection:
        if host not in self._connections:
            raise ProviderError(f"Host {host} is no longer part of infra {self.infra}.")
        return self._connections[host]

    def _workers_on_hosts(self) -> list[Worker]:
        """The workers on this infra's hosts, including those of other infras, which may list the same hosts."""
        return list(placed_workers().filter(host__in=self.hosts(), on_server=False))

    def _latest_failures(self) -> dict[str, int]:
        """Maps each recently used host to its latest worker's id if that worker failed or was lost, and else to 0.

        Ids rise over time, so a higher value means a more recent failure.
        """
        recent = Worker.objects.active_since(timezone.now() - AVOID_FAILED_HOST_FOR).filter(infra=self.infra)
        rows = recent.order_by("id").values_list("host", "id", "machine_error", "failure", "lost_at")
        return {host: worker_id if any(errors) else 0 for host, worker_id, *errors in rows}

    def _survey_host(self, host: str) -> tuple[Room, Plan, str]:
        """Returns the host's size, a plan for reaching the server directly or by tunnel, and its Python version."""
        direct = settings.PUBLIC_URL or settings.LOCAL_URL
        usable = not is_loopback(direct) and (direct.startswith("https:") or self.options.get("allow_http"))
        bundle_url = direct + protocol.AGENT_BUNDLE if usable else ""
        found = self._connection_to(host).call("survey", HostSurvey, bundle=encoded_bundle(), bundle_url=bundle_url)
        plan: Plan = {"url": direct, "address": found.address, "tunnel_port": None}
        if not found.reaches_server:
            _tunnel_target()  # Raises if no tunnel is possible.
            require_local_server()
            plan |= {"url": f"http://127.0.0.1:{found.free_port}", "tunnel_port": found.free_port}
        return Room(0, found.cpus, found.memory, found.gpus), plan, found.python

    def _check_host(self, host: str) -> str:
        room, plan, python = self._survey_host(host)
        if port := plan["tunnel_port"]:
            self._connection_to(host).try_tunnel(port, _tunnel_target())
        route = "through a tunnel" if port else f"at {plan['url']}"
        return f"{room}; Python {python}; will reach the server {route}"


def _tunnel_folder(name: str) -> Path:
    return Path(settings.HOME) / "tunnels" / name


def _tunnel_target() -> str:
    url = urlsplit(settings.LOCAL_URL)
    if url.scheme != "http" or url.path:
        raise ProviderError("A tunnel needs SKYWEB_LOCAL_URL to be the web server's own http://HOST:PORT.")
    return url.netloc if url.port else f"{url.netloc}:80"
