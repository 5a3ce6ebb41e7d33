"""Configuring and listing infra, through the API, the page and the command line."""

import threading
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from jobs.models import Job
from pools.infra import stock
from pools.models import Infra, Pool
from pools.providers.base import ProviderError
from pools.providers.registry import provider_for
from skyweb.cli import skyweb
from skyweb.client import Client, ClientError
from tests.pools.clouds import Cloud
from tests.support.pages import form_with, question_of
from users.models import Workspace
from users.tokens.issue import issue_token

KEY = "a-credential-7f3a"


@pytest.fixture
def cli(world, sky, client, monkeypatch, tmp_path):
    """Runs the real CLI, and sends its requests to Django's test client."""
    headers = {"Authorization": f"Bearer {issue_token(world.admin.user, 'test')}"}

    def request(self, method, path, body=None, **query):
        given = {key: value for key, value in query.items() if value is not None}
        sent = {} if method == "GET" else {"data": body, "content_type": "application/json"}
        reply = getattr(client, method.lower())(f"/api/v1{path}", query_params=given, headers=headers, **sent)
        if reply.status_code >= 400:
            raise ClientError(reply.json()["detail"])
        return reply.json()

    monkeypatch.setattr(Client, "request", request)
    monkeypatch.setenv("SKYWEB_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("SKYWEB_TOKEN", "unused")
    monkeypatch.chdir(tmp_path)
    return lambda *words: " ".join(CliRunner().invoke(skyweb, words, catch_exceptions=False).output.split())


def test_a_kinds_options_become_flags_and_its_credentials_are_never_shown(cli, tmp_path):
    (tmp_path / "key").write_text(f"\ufeff{KEY}\r\n")
    (tmp_path / "tags.yaml").write_text("team: ml")
    assert "--zones TEXT Where. Repeatable." in cli("infra", "add", "aws", "--help")
    flags = ["--key", "key", "--zones", "x", "--zones", "y", "--tags", "tags.yaml", "--allow-http", "--price", "2"]
    assert KEY not in cli("infra", "add", "aws", "--name", "main", *flags, "-o", "json") + cli(
        "infra", "list", "-o", "json"
    )
    assert KEY not in str(list(Infra.objects.values()))
    options = {"key": KEY, "zones": ["x", "y"], "tags": {"team": "ml"}, "allow_http": True, "price": 2}
    assert provider_for("aws/main").options == options
    with pytest.raises(ClientError, match="aws/main exists"):
        cli("infra", "add", "aws", "--name", "main")
    cli("infra", "add", "aws", "--name", "main", "--replace")
    assert provider_for("aws/main").options == {"key": KEY}
    with pytest.raises(ClientError, match="max_workers: Input should be greater"):
        cli("infra", "add", "aws", "--name", "other", "--max-workers", "0")


def test_help_needs_no_server(cli, monkeypatch):
    monkeypatch.setattr(Client, "request", Mock(side_effect=ClientError("It is down.")))
    assert "could not be fetched from the server. It is down." in cli("infra", "add", "aws", "--help")


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(Cloud, "library", "no_such_library")
    with pytest.raises(ClientError, match=r"pip install '\.\[kubernetes\]'"):
        cli("infra", "add", "k8s", "--name", "lab")


def test_gpus_lists_pools_nodes_and_prices_and_keeps_the_last_count_through_an_outage(world, sky, cli):
    world.join("here", gpus=["A100"] * 2)
    world.submit(gpus="A100")
    sky.add("aws/main", price=2)
    sky.add("kubernetes/lab")
    rows = ["default A100 1 of 2", "kubernetes/lab node-1 L4 1 of 2 6 of 8 20 of 32"]
    rows.append("L4:1 aws/main box 4 16 $2.000/h $1.000/h 2026-01-02")
    assert [row in cli("gpus") for row in rows] == [True] * 3
    assert [row in cli("gpus", "l4") for row in rows] == [False, True, True]
    assert sky.calls == 2
    sky.errors = {"kubernetes/lab": ProviderError("It does not answer.")}
    Infra.objects.update(stock_at=None)
    assert all(text in cli("gpus") for text in ("kubernetes/lab: It does not answer.", rows[1]))
    with pytest.raises(ClientError, match="check of kubernetes/lab failed"):
        cli("infra", "check", "lab")


def test_an_infra_that_hangs_is_asked_once_and_not_waited_for(sky, cli, monkeypatch):
    release, calls = threading.Event(), []
    monkeypatch.setattr(Cloud, "take_stock", lambda self: calls.append(1) or (release.wait(60) and []))
    monkeypatch.setattr(stock, "REFRESH_TIMEOUT", 0)
    monkeypatch.setattr(stock, "_pending", {})
    sky.add("kubernetes/lab")
    assert all("has not answered" in cli("gpus") for _ in range(3))
    release.set()
    stock._pending["kubernetes/lab"].result(30)
    assert calls == [1]


def test_a_dry_run_gives_the_place_and_the_price_and_makes_nothing(world, sky, cli, tmp_path):
    world.join("here")
    sky.add("aws/main", price=0.1)
    (tmp_path / "t.yaml").write_text("run: work\nworkdir: .")
    assert "t pool default" in cli("jobs", "launch", "t.yaml", "--dry-run")
    said = cli("jobs", "launch", "t.yaml", "--dry-run", "--gpus", "L4", "--num-nodes", "2", "--use-spot")
    assert "t aws/main a box spot 2 x 1 CPU, 2 GiB, L4:1 $1.100/h 2026-01-02 or else aws/main b" in said
    assert ("Warning" in said, Job.objects.count(), Pool.objects.count(), sky.calls) == (False, 0, 1, 0)


def test_the_page_adds_edits_and_maps_and_shows_members_only_their_infra(world, sky, client):
    client.force_login(world.admin.user)
    add = form_with(client, "/infra/_add/aws/", "Save")
    refused = add.send(name="main", key_option=KEY, price="much").text
    assert ('price_error">Input should be a valid number' in refused, KEY in refused) == (True, False)
    add.send(name="main", key_option=KEY, price="3", zones="x", tags="a: b")
    assert "There is an infra aws/main already" in add.send(name="main").text
    first, stale = (form_with(client, "/infra/main/edit/", "Save") for _ in range(2))
    assert KEY not in str(first.fields)
    first.send(price="2")
    assert question_of(stale.send(price="4")).losses == ["“Price” is now “2.0”. Your edit replaces that."]
    stale.send(zones="x\r\n y\r\n")
    assert provider_for("aws/main").options == {"key": KEY, "price": 2, "zones": ["x", "y"], "tags": {"a": "b"}}
    form_with(client, "/infra/", "Save").send(names="K8s, A100")
    assert Pool.objects.get().stands_for == ["a100", "kubernetes"]

    client.force_login(world.user("member").user)
    assert "$2.000" in client.get("/infra/").text
    Workspace.objects.update(allowed_infra=["local"])
    assert "aws/main" not in client.get("/infra/").text
