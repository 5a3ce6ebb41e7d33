"""Drains through the API, the pages, Django admin and the command line, and those of an earlier release."""

import json
from datetime import UTC, datetime, timedelta
from importlib import import_module
from zoneinfo import ZoneInfo

import pytest
from django.apps import apps

from pools.actions import create_pool
from pools.maintenance.actions import drain, undrain
from pools.models import Drain, Pool, Worker
from skyweb.moments import parse_moment
from tests.support.pages import agree, form_with
from users.models import Workspace

PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture
def browser(world, client):
    client.force_login(world.admin.user)
    return client


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("22:00", "30 21:00"),
        ("9:30", "31 07:30"),  # Tomorrow, when summer time has begun.
        ("22:00 UTC", "30 22:00"),
        ("+2h", "30 14:00"),
        ("1h30m", "30 13:30"),
        ("-1h", "30 11:00"),
        ("2030-03-30 22:00", "30 21:00"),
        ("2030-03-30T22:00-05:00", "31 03:00"),
    ],
)
def test_times_as_people_type_them(text, expected):
    assert f"{parse_moment(text, PARIS, datetime(2030, 3, 30, 12, tzinfo=UTC)):%d %H:%M}" == expected


@pytest.mark.parametrize("text", ["", "2200", "25:00", "soon", "+", "+99999999999w", "0001-01-01T00:00+05:00"])
def test_what_is_no_time_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="Write one such as 22:00"):
        parse_moment(text)


def test_the_api_drains_and_says_when_it_is_safe(world, browser):
    def post(path, **body):
        return browser.post(f"/api/v1{path}", json.dumps(body), content_type="application/json")

    world.join("a")
    refusal = post("/pools/default/drain", at=(world.now - timedelta(hours=1)).isoformat())
    assert refusal.status_code == 400 and "in the past" in refusal.json()["detail"]
    assert "timezone" in post("/drain", at="2030-01-01T00:00").json()["detail"]
    pool = post("/pools/default/drain", reason="new disks").json()
    assert (pool["status"], [one["reason"] for one in pool["drains"]]) == ("DRAINING", ["new disks"])
    world.settle()
    for path, safe in [("/pools/default/drain", True), ("/pools/default/workers/a/drain", True), ("/drain", False)]:
        assert browser.get(f"/api/v1{path}").json()["safe"] is safe
    assert 'skyweb_workers{pool="default",status="DRAINED"} 1' in browser.get("/metrics").text
    assert post("/pools/default/undrain").json()["status"] == "READY"


def test_the_page_schedules_in_the_browsers_zone_and_refuses_the_past(world, browser):
    browser.cookies["skyweb_zone"] = "Europe/Paris"
    form = {"form": "drain", "reason": "<b>disks</b>", "at": "22:00"}
    assert "is in the past" in browser.post("/pools/default/drain/", form | {"at": "-1h"}).text
    assert "is not a time" in browser.post("/pools/default/drain/", form | {"at": "soon"}).text
    browser.post("/pools/default/drain/", form)
    assert Drain.objects.get().starts_at.astimezone(PARIS).hour == 22
    world.join("a")
    for path in ("/jobs/", "/pools/", "/pools/default/", "/pools/default/workers/a/"):
        text = browser.get(path).text
        assert "Pool default will be drained on" in text and "&lt;b&gt;disks" in text and "<b>disks" not in text
    browser.post("/pools/default/undrain/")
    assert not Drain.objects.exists()


def test_a_banner_is_only_for_those_who_can_see_the_pool(world, client):
    Workspace.objects.create(name="lab", private=True)
    drain(world.admin, create_pool(world.admin, "hidden", "lab"), reason="secret work")
    drain(world.admin, None, reason="power cut")
    client.force_login(world.user("outsider").user)
    for path in ("/jobs/", "/pools/"):
        text = client.get(path).text
        assert "power cut" in text and "secret work" not in text and "Undrain" not in text


def test_admin_drains_a_pool_and_everything_and_lifts_them(world, browser):
    agree(form_with(browser, "/admin/pools/drain/add/", "Drain every pool").send(reason="power", at="+2h"))
    form_with(browser, f"/admin/pools/drain/{Drain.objects.get().id}/change/", "Save the drain").send()
    agree(browser.post("/admin/pools/pool/", {"action": "drain", "_selected_action": Pool.objects.get().id}))
    assert [(one.subject, one.in_force) for one in Drain.objects.order_by("id")] == [
        ("every pool", False),
        ("pool default", True),
    ]
    browser.post("/admin/pools/drain/", {"action": "lift", "_selected_action": [one.id for one in Drain.objects.all()]})
    assert not Drain.objects.exists()


def test_a_worker_that_the_release_drained_stays_drained_until_it_is_undrained(world):
    agent = world.join("a")
    job_id = world.submit()
    Worker.objects.update(drained_at=world.now)
    import_module("pools.migrations.0007_maintenance").fill(apps, None)
    world.settle()
    assert (world.status(job_id), agent.row.status) == ("RUNNING", "DRAINING")
    undrain(world.admin, agent.row)
    assert agent.row.status == "READY"


@pytest.mark.slow
def test_the_command_waits_until_a_real_job_has_finished(server):
    server.api("POST", "/pools", {"name": "rack"})
    server.agent("rack-1", pool="rack")
    job_id = server.launch("run: sleep 600", pool="rack")
    server.until(job_id, "RUNNING")
    assert "in the past" in server.cli("pool", "drain", "rack", "--at", "-1h").stderr
    early = server.cli("pool", "drain", "rack", "--no-evict", "--reason", "new disks", "--wait", "--timeout", "1s")
    assert early.returncode == 101 and f"waiting for job {job_id} to end" in early.stderr
    assert "new disks" in server.cli("pool", "status", "rack", check=True).stdout
    pool = json.loads(server.cli("pool", "drain", "rack", "--wait", "-o", "json", check=True).stdout)
    assert (pool["status"], pool["workers"][0]["status"]) == ("DRAINED", "DRAINED")
    assert "back in service" in server.cli("pool", "undrain", "rack", check=True).stderr
    server.api("DELETE", "/pools/rack", force=True)
