"""The `sky` fixture: fake clouds, with the real provisioner."""

from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from pools.provisioning import failover, provisioner
from pools.provisioning import queries as provisioning_queries
from skyweb.base import plugins
from tests.pools.clouds import Cloud, Sky


@pytest.fixture
def sky(world, monkeypatch, settings):
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 50, 400  # Time passes in fewer steps.
    for module in (provisioning_queries, failover, provisioner):
        monkeypatch.setattr(module, "timezone", SimpleNamespace(now=lambda: world.now))
    for kind in ("aws", "kubernetes", "nimbus"):
        monkeypatch.setitem(plugins.discover("provider"), kind, [EntryPoint(kind, "tests.pools.clouds:Cloud", "")])
    monkeypatch.setattr(Cloud, "sky", Sky(world), raising=False)
    return Cloud.sky
