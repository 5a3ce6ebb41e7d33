"""`skyweb pool logs --controller`, which reads a pool's events page by page."""

import json
import re

import pytest
from click.testing import CliRunner
from django.test import Client
from django.utils import timezone

from pools.models import Pool, PoolEvent
from skyweb.cli import workers
from skyweb.client import client, connection
from users.tokens.issue import issue_token


@pytest.fixture
def pool_logs(world, monkeypatch):
    """Runs the command on a pool whose last events have the messages 0 to 6. The page size is 2."""
    web = Client(headers={"Authorization": f"Bearer {issue_token(world.admin.user, 'script')}"})

    def call(self, method, path, query, retry_for):
        return web.get(f"/api/v1{path}", {name: value for name, value in query.items() if value}).json()

    monkeypatch.setattr(connection.Connection, "call", call)
    monkeypatch.setattr("skyweb.client.base.PAGE_SIZE", 2)
    monkeypatch.setattr(workers, "connect", lambda: client.Client("http://testserver", "token"))
    PoolEvent.objects.all().delete()
    for number in range(7):
        PoolEvent.objects.create(pool=Pool.objects.get(), at=timezone.now(), message=f"event {number}")
    return lambda *flags: CliRunner().invoke(workers.logs, ["default", *flags], catch_exceptions=False).stdout


def numbers(text):
    return "".join(re.findall(r"event (\d)", text))


def test_the_tail_of_a_pools_events_is_the_newest_and_reads_as_a_log(pool_logs, tmp_path):
    assert numbers(pool_logs("--controller", "--tail=3")) == "456"
    assert numbers(pool_logs("--controller")) == numbers(pool_logs("--controller", "--tail=0")) == "0123456"
    pool_logs("--sync-down", "--tail=3", f"--dir={tmp_path}")
    assert numbers((tmp_path / "events.log").read_text()) == "456"


def test_as_json_they_come_in_the_order_of_the_api(pool_logs):
    events = json.loads(pool_logs("--controller", "--tail=3", "-ojson"))["events"]
    assert [event["message"] for event in events] == ["event 6", "event 5", "event 4"]
