"""Providers from plugins, with fake entry points. tests/browser/test_example_plugin.py installs a real one."""

from importlib.metadata import EntryPoint

import pytest

from pools.apply import apply_pool
from pools.infra import actions as infra_actions
from pools.infra.api import listing
from pools.models import Worker
from pools.providers.registry import kinds
from skyweb.base import plugins
from skyweb.base.errors import Refused
from tests.pools.clouds import Cloud
from users.workspaces.actions import create_workspace

POOL = "pool: {workers: 1}\nresources: {infra: %s}"


class Rack(Cloud):
    elastic, as_server = False, True

    def create(self, order, join_token):
        pass


def test_a_kind_with_fixed_machines_takes_pools_and_pins(world, sky, monkeypatch):
    monkeypatch.setitem(plugins.discover("provider"), "rack", [EntryPoint("rack", "unused:Rack", "")])
    monkeypatch.setattr(
        EntryPoint, "load", lambda point, load=EntryPoint.load: Rack if point.name == "rack" else load(point)
    )
    sky.add("rack/r1"), sky.add("nimbus/main"), world.join("w")
    pool, warnings = apply_pool(world.admin, "p", POOL % "rack")
    assert (pool.infra, warnings) == ("rack/r1", [])
    world.settle()
    sky.provisioner.place(worker := pool.workers.get())
    assert Worker.objects.get(id=worker.id).on_server
    world.join(worker.name, worker=worker)
    job = world.job(world.submit("run: work\nresources: {infra: rack/r1}"))
    assert (job["pool"], job["warnings"]) == ("p", [])


def test_infra_whose_plugin_has_gone_stops_nothing_else(world, sky, monkeypatch):
    sky.add("nimbus/main"), sky.add("aws/other")
    running = sky.submit("infra: nimbus")
    assert (world.status(running), sky.sites) == ("RUNNING", ["nimbus/main/a"])

    monkeypatch.delitem(plugins.discover("provider"), "nimbus")
    sky.provisioner = type(sky.provisioner)(world)
    assert world.status(running, sky.submit("infra: aws")) == ["RUNNING", "RUNNING"]
    assert "nimbus" not in kinds() and "nimbus/main" in [one.infra for one in listing(world.admin).infra]
    [finding] = infra_actions.check_infra(world.admin, "main")
    assert not finding.ok and finding.detail.startswith("No provider named 'nimbus' is installed.")
    with pytest.raises(Refused, match="'nimbus' is not a kind of infra"):
        sky.add("nimbus/more")
    sky.finish()
    assert world.status(running) == "SUCCEEDED"


def test_a_workspace_can_be_limited_to_a_plugins_kind(world, sky):
    workspace = create_workspace(world.admin, "lab", allowed_infra=["nimbus/main"])
    assert [workspace.allows_infra(infra) for infra in ("nimbus/main", "nimbus/other", "local")] == [True, False, False]
