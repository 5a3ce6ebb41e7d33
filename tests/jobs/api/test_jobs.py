"""The job routes, as an outside script uses them."""

import pytest
from django.test import Client

from jobs import replies
from users.tokens.issue import issue_token

RESTARTING = "resources: {job_recovery: {recover_on_exit_codes: [9]}}\nrun: work"


@pytest.fixture
def api(world):
    return Client(headers={"Authorization": f"Bearer {issue_token(world.admin.user, 'script')}"})


def post(api, path, **body):
    return api.post(f"/api/v1{path}", body, content_type="application/json")


@pytest.mark.parametrize("body", [{"job_ids": [], "all": True}, {"name": "", "all_users": True}, {"job_ids": [True]}])
def test_a_muddled_cancel_is_refused(world, api, body):
    job_id = world.submit()
    assert post(api, "/jobs/cancel", **body).status_code in (400, 422)
    assert world.status(job_id) == "PENDING"


def test_null_is_the_same_as_leaving_a_field_out(api):
    optional = ["name", "pool", "num_jobs", "envs", "secrets", "priority", "after", "workspace"]
    assert post(api, "/jobs", yaml="run: work", **dict.fromkeys(optional)).status_code == 201


@pytest.mark.parametrize("query", ["fields=job_id,status", "fields=job_id&fields=status"])
def test_fields_may_be_listed_or_repeated(world, api, query):
    job_id = world.submit()
    assert api.get(f"/api/v1/jobs?{query}").json()["jobs"] == [{"job_id": job_id, "status": "PENDING"}]


def test_events_come_in_pages(world, api):
    worker, job_id = world.join("a"), world.submit()
    worker.end()
    first = api.get(f"/api/v1/jobs/{job_id}/events?limit=3").json()
    last = api.get(f"/api/v1/jobs/{job_id}/events?limit=3&cursor={first['next']}").json()
    assert [event["message"] for event in first["events"] + last["events"]] == world.events(job_id)
    assert (len(first["events"]), last["next"]) == (3, None)


def test_a_job_that_keeps_restarting_shows_its_latest_attempts(world, api, monkeypatch):
    monkeypatch.setattr(replies, "MAX_ATTEMPTS", 2)
    worker, job_id = world.join("a"), world.submit(RESTARTING)
    for _ in range(3):
        worker.end(exit_code=9)
        world.wait(5)
    job = api.get(f"/api/v1/jobs/{job_id}").json()
    assert (job["recovery_count"], [one["attempt"] for one in job["tasks"][0]["attempts"]]) == (3, [3, 4])
