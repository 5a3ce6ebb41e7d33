"""A client or an agent of another version is told which side to upgrade."""

import dataclasses

import pytest

from jobs.agents.admission import admit_agents
from pools.models import Worker
from skyweb import API_VERSION, OLDEST_API_VERSION, __version__, protocol
from skyweb.agent import bundle
from skyweb.client import ApiError, Client


@pytest.mark.parametrize(
    ("speaks", "advice"),
    [
        (OLDEST_API_VERSION - 1, f"skyweb {__version__}. Upgrade the client"),
        (API_VERSION + 1, f"skyweb {__version__}. Upgrade the server"),
        ("one", "must be a whole number"),
    ],
)
def test_a_client_of_another_version_is_refused_on_any_route(server, monkeypatch, speaks, advice):
    client = Client(server.url, server.token)
    with monkeypatch.context() as other:
        other.setattr("skyweb.client.connection.API_VERSION", speaks)
        for path in ("/pools", "/a-route-of-a-later-version"):
            with pytest.raises(ApiError, match=advice):
                client.request("POST", path, {"name": "never-made"})
    assert "never-made" not in [pool["name"] for pool in client.pools()]


@pytest.mark.parametrize(
    ("speaks", "advice"),
    [(protocol.OLDEST_VERSION - 1, "Upgrade the agent"), (protocol.VERSION + 1, "Upgrade the server")],
)
def test_an_agent_of_another_version_is_offered_the_servers_own(world, speaks, advice):
    agent = world.join("a")
    before = list(Worker.objects.values())
    [refusal] = admit_agents([dataclasses.replace(agent.hello, version=speaks)], world.now)
    assert advice in refusal.reason
    assert (refusal.removed, refusal.bundle_digest) == (False, bundle.digest())
    assert list(Worker.objects.values()) == before
