"""The job list and its buttons."""

import re
from datetime import timedelta
from urllib.parse import quote

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.actions.retry import retry
from jobs.models import Job
from tests.support.history import seed_history
from tests.support.pages import agree
from users.access import Caller
from users.models import Role, User, Workspace

# A list that is empty or has no array needs a query or two fewer. A list with sparse matches needs up to four more.
MAX_QUERIES = {
    "/": 49,
    "/jobs/": 18,
    "/jobs/?status=failed&user=user-3": 19,
    "/jobs/?search=absent": 10,
    "/jobs/?search=llama-1": 22,
    "/jobs/?label=team=nlp": 18,
    "/api/v1/jobs": 13,
    "/api/v1/jobs?user=user-3&group_arrays=true&limit=50": 20,
    "/pools/": 14,
    "/pools/default/": 16,
}
MAX_STEPS = 100  # Reading 100,000 jobs even once would take more.


def targets(client, query=""):
    return [row["target"] for row in client.get(f"/jobs/{query}").context["rows"]]


def cost_of(client, path):
    """The page's query count, and its SQLite VM steps in thousands. Unlike a timing, the steps never vary."""
    steps, watch = [], getattr(connection.connection, "set_progress_handler", lambda *_: None)
    watch(lambda: steps.append(1), 1000)
    with CaptureQueriesContext(connection) as captured:
        status = client.get(path).status_code
    watch(None, 0)
    assert status == 200
    return len(captured), len(steps)


@pytest.mark.parametrize("size", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_list_pages_make_a_fixed_number_of_queries(world, signed_in, size):
    """With a long history of finished jobs, the first page and a filter by user and state fetch one page of it."""
    seed_history(world, size)
    client = signed_in(Caller(User.objects.get(username="user-3")))
    for path, most in MAX_QUERIES.items():
        queries, steps = cost_of(client, path)
        assert (queries <= most, steps <= MAX_STEPS) == (True, True), (path, queries, steps)
    assert len(targets(client)) == 50


def test_an_array_is_one_row_and_one_cancel_stops_the_rest(world, signed_in):
    """A hundred indices show as one row with counts by state, and one cancel stops all that remain."""
    agent, client = world.join("box"), signed_in()
    first, second, *_ = world.submit(num_jobs=100)
    world.wait(2)
    agent.end(first)
    agent.end(second, exit_code=1)
    [array] = targets(client)
    assert "1 succeeded · 1 failed · 4 running · 94 waiting" in client.get("/jobs/").text
    assert len(targets(client, f"?array={array}")) == 50
    agree(client.post("/jobs/cancel/", {"job": array}))
    world.settle()
    assert "1 succeeded · 1 failed · 98 cancelled" in client.get(f"/jobs/{array}/", follow=True).text


def test_an_array_opens_to_its_sweep_and_a_pipeline_to_its_stages(world, signed_in):
    world.submit(sweep={"LR": "0.1,0.2"})
    world.submit("name: both\n---\nname: prepare\nrun: a\n---\nname: train\nrun: b")
    client = signed_in()
    pipeline, array = targets(client)
    assert "LR=0.2" not in client.get("/jobs/").text
    assert "LR=0.2" in client.get(f"/jobs/?open={array}").text
    assert re.search(r"prepare.*train", client.get(f"/jobs/?open={pipeline}").text)


def test_each_filter_narrows_the_list(world, signed_in):
    agent, client = world.join("box"), signed_in()
    Workspace.objects.create(name="lab")
    old = world.submit("name: ancient\nrun: a")
    agent.end(old, exit_code=1)
    Job.objects.filter(id=old).update(submitted_at=world.now - timedelta(days=2))
    new = world.submit("run: a\nresources: {labels: {team: nlp}}\nconfig: {active_workspace: lab}", world.user("owner"))
    for query in ("status=running", "status=RUNNING", "user=owner", "workspace=lab", "label=team%3Dnlp", "since=24h"):
        assert targets(client, f"?{query}") == [str(new)], query
    for query in ("status=failed", "search=+CIEN+", f"search={old}", "user=admin&pool=default"):
        assert targets(client, f"?{query}") == [str(old)], query
    assert "No job matches" in client.get("/jobs/?pool=absent").text


def test_a_search_finds_an_array_or_a_job_by_its_id(world, signed_in):
    box, client = world.join("box"), signed_in()
    job_ids = world.submit(num_jobs=3)
    box.end(job_ids[0], 1)
    [retried] = retry(world.admin, job_ids[:1]).job_ids
    array, single = world.job(retried)["array"], world.submit()
    named = world.submit(name=f"on-{array.lower()}")

    def found(text):
        api = [row["job_id"] for row in client.get("/api/v1/jobs", {"search": text}).json()["jobs"]]
        admin = [job.id for job in client.get("/admin/jobs/job/", {"q": text}).context["cl"].result_list]
        return targets(client, f"?search={quote(text)}"), api, admin

    members = [retried, job_ids[2], job_ids[1]]
    assert (
        found(array) == found(array.lower()) == ([str(named), array], [named, *members], [named, *members, job_ids[0]])
    )
    for job_id in (single, job_ids[1]):
        assert found(f"#{job_id}") == ([str(job_id)], [job_id], [job_id])
    assert found(f"A{Job.objects.get(id=single).submission_id}") == ([], [], [])
    assert client.get("/admin/jobs/submission/", {"q": array}).context["cl"].result_count == 2


def test_long_sweep_values_keep_what_tells_them_apart(world, signed_in):
    path = "/data/experiments/2026/imagenet/shard-{}-of-0100.preprocessed.tar"
    job_ids = world.submit(sweep={"SHARD": ",".join(map(path.format, ("0007", "0008"))), "LR": "0.1"})
    page = signed_in().get(f"/jobs/?array={world.job(job_ids[0])['array']}").text
    assert [page.count(f"SHARD=…/shard-000{digit}-of-0100.p…") for digit in "78"] == [2, 2]


def test_paging_shows_every_row_once(world, signed_in, monkeypatch):
    monkeypatch.setattr("jobs.views.job_list.PAGE_SIZE", 2)
    for members in (None, 3, None, 2, None):
        world.submit(num_jobs=members)
    client, seen, cursor = signed_in(), [], ""
    while cursor is not None:
        page = client.get("/jobs/", {"cursor": cursor}).context
        seen, cursor = seen + [row["target"] for row in page["rows"]], page["next"]
    assert len(seen) == len(set(seen)) == 5


@pytest.mark.parametrize(
    ("query", "status", "says"),
    [
        ("status=finished", 400, "is not one of"),
        ("since=ever", 400, "Since: Select a valid choice"),
        ("cursor=x", 400, "cursor"),
        ("search=%00", 400, "Null characters"),
        ("user=" + "x" * 300, 400, "at most 255"),
        ("array=A9999", 404, "There is no array A9999"),
        ("array=x", 400, "neither a job"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_address_is_explained(signed_in, query, status, says):
    reply = signed_in().get(f"/jobs/?{query}")
    assert (reply.status_code, says in reply.text) == (status, True)


def test_a_private_workspace_shows_on_no_page(world, signed_in):
    Workspace.objects.create(name="closed", private=True)
    world.join("box", gpus=["L4"])
    file = "name: confidential\nrun: a\nresources: {accelerators: L4}\nconfig: {active_workspace: closed}"
    running, _ = world.submit(file), world.submit(file)
    outsider = signed_in(world.user("outsider"))
    for path in ("/", "/jobs/", "/pools/", "/pools/default/", "/pools/default/workers/box/"):
        assert "confidential" in signed_in().get(path).text
        assert "confidential" not in outsider.get(path).text
    for path in (f"/jobs/{running}/", f"/jobs/{running}/rerun/", f"/api/v1/jobs/{running}/logs/range"):
        assert outsider.get(path).status_code == 404


@pytest.mark.parametrize("role", [Role.USER, Role.VIEWER])
def test_others_get_no_buttons_and_are_refused(world, signed_in, role):
    job_id, client = world.submit(), signed_in(world.user("teammate", role))
    assert 'name="job"' not in client.get("/jobs/").text + client.get(f"/jobs/{job_id}/").text
    assert client.get(f"/jobs/{job_id}/rerun/").status_code == 403
    for action in ("cancel", "retry"):
        assert client.post(f"/jobs/{action}/", {"job": job_id}).status_code == 403
    assert world.status(job_id) == "PENDING"


def test_a_refused_button_is_a_message_on_the_page_that_it_was_on(world, signed_in):
    job_id, client = world.submit(), signed_in()
    reply = client.post("/jobs/retry/", {"job": job_id}, headers={"Referer": "http://testserver/jobs/?since=1h"})
    assert reply.url == "http://testserver/jobs/?since=1h"
    assert "is not failed" not in client.get("/", headers={"HX-Request": "true"}).text  # Another tab's refresh.
    assert f"job {job_id} is not failed or cancelled. Its status is Pending." in client.get(reply.url).text


def test_a_refresh_after_signing_out_reloads_the_page(db, client):
    assert client.get("/jobs/", headers={"HX-Request": "true"})["HX-Refresh"] == "true"


def test_a_double_click_retries_once(world, signed_in):
    agent, client, job_id = world.join("box"), signed_in(), world.submit()
    agent.end(exit_code=1)
    assert [client.post("/jobs/retry/", {"job": job_id}).status_code for _ in range(2)] == [302, 409]
    assert Job.objects.count() == 2


def test_rows_and_tiles_link_to_their_jobs(world, signed_in):
    single = world.submit()
    world.submit(num_jobs=2)
    client, member = signed_in(), Job.objects.latest("id")
    page, array_url = client.get("/jobs/").text, f"/jobs/?array={member.submission.array_id}"
    assert f'href="/jobs/{single}/"' in page and f'href="{array_url}"' in page
    # Each member of the array has a row and a tile.
    assert client.get(array_url).text.count(f'href="/jobs/{member.id}/"') == 2
