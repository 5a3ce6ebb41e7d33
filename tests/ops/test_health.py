"""The health route and the pages report whether the scheduler is alive."""

import time

import pytest

from skyweb.base import scheduler_status


@pytest.fixture(autouse=True)
def home(settings, tmp_path):
    settings.HOME = tmp_path


def test_health_says_whether_the_scheduler_is_alive_without_the_database(client, tmp_path, monkeypatch):
    def scheduler():
        reply = client.get("/api/v1/health")
        assert (reply.status_code, reply.json()["status"]) == (200, "healthy")
        return reply.json()["scheduler"]

    assert scheduler() == "down"
    (tmp_path / "pulse.json").write_text("")  # As after a power cut.
    assert scheduler() == "down"
    scheduler_status.SchedulerStatus().record_pass(0.01)
    assert scheduler() == "alive"
    monkeypatch.setattr(time, "time", lambda later=time.time() + scheduler_status.DOWN_AFTER: later)  # noqa: B008
    assert scheduler() == "down"


def test_pages_say_that_the_scheduler_is_down_to_those_signed_in(world, client):
    banner = b'id="scheduler-down" class="notice bad">'
    assert banner not in client.get("/login/").content
    client.force_login(world.admin.user)
    assert banner in client.get("/jobs/").content
    scheduler_status.SchedulerStatus().record_pass(0.01)
    assert banner not in client.get("/jobs/").content


def test_the_scheduler_is_alive_once_up_is_ready(server):
    assert server.api("GET", "/health")["scheduler"] == "alive"


def test_health_does_not_read_or_end_a_browsers_session(client, settings):
    client.cookies[settings.SESSION_COOKIE_NAME] = "a" * 32
    reply = client.get("/api/v1/health")
    assert reply.status_code == 200 and not reply.cookies
