"""What every provider must do, with a real server and real agents.

To run these tests on another provider, import `order` and the tests, and define a `provider` fixture.
"""

import os
import secrets
import signal
from contextlib import contextmanager
from dataclasses import replace

import pytest

from pools.apply import apply_pool
from pools.infra.actions import save_infra
from pools.providers.base import Order
from pools.providers.registry import provider_for
from pools.provisioning.provisioner import Provisioner
from pools.provisioning.queries import order_of
from tests.support.harness import eventually, is_running
from tests.support.live_files import command_lines
from tests.support.pooling import workers
from tests.support.ssh_hosts import Network, close_tunnels


@contextmanager
def local(world, home):
    yield "local"


@contextmanager
def ssh(world, home):
    with Network() as network:
        try:
            yield str(save_infra(world.admin, "ssh", "lab", network.options(network.add())))
        finally:
            close_tunnels(home)


@pytest.fixture(params=[local, pytest.param(ssh, marks=pytest.mark.slow)])
def provider(request, world, server, settings, tmp_path):
    settings.HOME, settings.LOCAL_URL = tmp_path, server.url
    with request.param(world, tmp_path) as infra:
        yield provider_for(infra)


@pytest.fixture
def order(world, provider):
    size = ", cpus: 0.1, memory: 0.5" * provider.elastic
    pool, _ = apply_pool(world.admin, "p", f"pool: {{workers: 1}}\nresources: {{infra: {provider.infra}{size}}}")
    world.settle()
    Provisioner().place(worker := pool.workers.get())
    placed = order_of(worker, f"skyweb-{secrets.token_hex(4)}-1")
    yield (surveyed := replace(placed, plan=placed.plan | provider.survey(placed)))
    provider.remove(surveyed)


def processes_with(text):
    lines = {int(path.parent.name): line.decode(errors="replace") for path, line in command_lines().items()}
    return {pid: line for pid, line in lines.items() if text in line}


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_machine_is_made_once_restarts_its_agent_and_is_removed_with_its_jobs(provider, order, server, request):
    pool, prefix, mark = order.name, order.name.removesuffix("1"), f"86400.{secrets.randbelow(10**9)}"
    server.api("POST", "/pools", {"name": pool})
    request.addfinalizer(lambda: server.api("DELETE", f"/pools/{pool}", force=True))
    token = server.api("POST", f"/pools/{pool}/tokens", {})["token"]
    assert all(finding.ok for finding in provider.check())
    provider.remove(order)
    assert provider.machines(order.host, prefix) == {}

    provider.create(order, token)
    provider.create(order, token)
    provider.reconnect(order)
    job_id = server.launch(f"run: exec sleep {mark}", pool=pool)
    [job] = eventually(lambda: processes_with(f"sleep\0{mark}"))
    assert len(workers(server, pool)) == 1
    assert {name: one.running for name, one in provider.machines(order.host, prefix).items()} == {order.name: True}
    assert provider.machines(order.host, "skyweb-another-") == {}
    assert not processes_with(token)

    [agent] = processes_with(f"{order.name}\0--url")
    os.kill(agent, signal.SIGKILL)
    eventually(lambda: processes_with(f"{order.name}\0--url").keys() - {agent})
    assert is_running(job)
    assert server.job(job_id)["recovery_count"] == 0

    provider.remove(Order(order.name, order.host, {}))
    assert provider.machines(order.host, prefix) == {}
    eventually(lambda: not is_running(job) and not processes_with(order.name))
    server.api("DELETE", f"/pools/{pool}/workers/1")


def test_a_machine_whose_agent_is_turned_away_is_listed_as_stopped(provider, order):
    provider.create(order, "not a token")
    eventually(lambda: not provider.machines(order.host, order.name)[order.name].running)
    assert "join token is wrong" in provider.machines(order.host, order.name)[order.name].output
