"""The one row that stands for an array, in the API and on the pages."""

import pytest
from django.test import Client

from jobs.actions.cancel import cancel
from jobs.listing import counts


@pytest.fixture
def client(world):
    client = Client()
    client.force_login(world.admin.user)
    return client


def array_row(client, **query):
    [row] = client.get("/api/v1/jobs", {"group_arrays": True, **query}).json()["jobs"]
    [on_page] = client.get("/jobs/").context["rows"]
    assert on_page["status"] == row["status"]
    return row


def members(client):
    return client.get("/api/v1/jobs").json()["jobs"][::-1]


def test_an_array_with_a_waiting_member_has_not_ended(world, client):
    agent, (first, second) = world.join("a"), world.submit("resources: {cpus: 4}\nrun: work", num_jobs=2)
    agent.end(first)
    assert array_row(client)["status"] == "RUNNING"

    agent.cut_off()
    world.wait(200)
    row, waiting = array_row(client), world.job(second)
    assert (row["status"], row["pending_reason"]) == ("RECOVERING", waiting["pending_reason"])
    assert (row["exit_code"], row["end_at"], row["start_at"]) == (None, None, members(client)[0]["start_at"])


@pytest.mark.parametrize("tallied", [False, True])
def test_an_array_with_a_failed_member_has_failed_and_says_why(world, client, tallied):
    agent, job_ids = world.join("a"), world.submit("resources: {cpus: 2}\nrun: work", num_jobs=3)
    for job_id, exit_code in zip(job_ids, [0, 7, 0], strict=True):
        world.wait(10)
        agent.end(job_id, exit_code=exit_code)
    if tallied:
        counts.advance()
    first, failed, last = members(client)

    row = array_row(client)
    assert (row["status"], row["exit_code"], row["failure_reason"]) == ("FAILED", 7, failed["failure_reason"])
    assert (row["start_at"], row["end_at"]) == (first["start_at"], last["end_at"])
    assert row["job_duration"] == pytest.approx(sum(job["job_duration"] for job in (first, failed, last)), abs=0.01)
    assert array_row(client, status="SUCCEEDED") == row
    assert array_row(client, fields="status") == {"status": "FAILED"}


def test_an_array_has_succeeded_only_if_every_member_has(world, client):
    agent, (first, second) = world.join("a"), world.submit("resources: {cpus: 1}\nrun: work", num_jobs=2)
    agent.end(first)
    agent.slow_stop = True
    cancel(world.admin, [second])
    world.settle()
    assert array_row(client)["status"] == "CANCELLING"

    agent.slow_stop = False
    agent.connect()
    world.settle()
    assert (array_row(client)["status"], array_row(client)["exit_code"]) == ("CANCELLED", None)
