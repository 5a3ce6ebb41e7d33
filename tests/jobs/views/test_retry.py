"""Retrying from the dashboard."""

import pytest

from tests.jobs.actions.test_retry import PIPELINE, chain
from tests.support.outputs import save, start


@pytest.fixture
def box(world, client):
    client.force_login(world.admin.user)
    return world.join("box")


def test_the_page_of_a_retry_says_where_it_starts_and_where_stages_ran(world, box, client):
    box.end(first := world.submit(PIPELINE))
    box.end(first, 1)
    page = client.post("/jobs/retry/", {"job": first}, follow=True).text
    second = world.job(first)["latest_try"]
    assert f"Continues job {first} at task train" in page
    assert f'Ran in <a href="/jobs/{first}/">' in page
    assert f"Latest try: job {second}" in client.get(f"/jobs/{first}/").text
    assert f'the latest try, <a href="/jobs/{second}/">' in client.get(f"/jobs/{first}/retry/").text


def test_the_form_keeps_what_was_typed_until_the_user_has_chosen(world, box, client):
    early = save(first := world.submit(), {"step": "1"})
    save(first, {"step": "2"})
    box.end(first, 1)
    assert f'<option value="{early.id}" selected>' in client.get(f"/jobs/{first}/retry/?start={early.id}").text
    form = {"start": early.id, "memory": "8", "envs": "LR=2"}
    refused = client.post(f"/jobs/{first}/retry/", form).text
    assert "This changes envs.LR" in refused and "LR=2</textarea>" in refused
    assert "Use “Resume” to go on from it anyway, or “Start from” to start from nothing." in refused
    client.post(f"/jobs/{first}/retry/", form | {"resume": "on"})
    world.settle()
    assert (box.running[0].memory, box.running[0].env["LR"], start(box.job_ids[0])) == (8, "2", {"step": "1"})


def test_the_page_of_a_retry_brings_back_cancelled_dependents(world, box, client):
    first, second = chain(world, box, 2)
    reply = client.post("/jobs/retry/", {"job": first}, follow=True)
    assert reply.context["dependents"] == [second] and "Bring them back" in reply.text
    client.post("/jobs/retry/", {"job": second})
    assert "Bring them back" not in client.get(reply.request["PATH_INFO"]).text


def test_the_forms_set_keep_and_drop_no_cache(world, box, client):
    client.post("/launch/", {"yaml": "setup: build\nrun: work", "no_cache": "on"})
    world.settle()
    for ticked, posted in ((True, {"no_cache": "on"}), (True, {}), (False, {"no_cache": "on"})):
        box.end(job_id := box.job_ids[0], 1)
        for page in ("retry", "rerun"):
            assert client.get(f"/jobs/{job_id}/{page}/").context["form"]["no_cache"].value() == ticked
        client.post(f"/jobs/{job_id}/retry/", posted)
        world.settle()
    assert [one.no_cache for one in box.assignments.values()] == [True, True, False, True]
