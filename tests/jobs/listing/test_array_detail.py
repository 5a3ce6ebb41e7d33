"""An array's progress, its failures in groups, the retry of one worker's, and its pool versions."""

from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from jobs.actions.cancel import cancel
from jobs.actions.retry import Retry, retry
from jobs.listing import counts, failures
from jobs.listing.array_detail import array_detail
from jobs.listing.arrays import summaries
from jobs.listing.error_keys import key_of
from jobs.listing.progress import JobSet, progress_of
from jobs.models import Allocation, Job
from jobs.queue.actions import set_held
from pools.actions import remove_worker
from pools.models import PoolVersion
from skyweb.base.errors import Conflict
from skyweb.cli import formatting

ONE_AT_A_TIME = "resources: {cpus: 4}\nrun: work"


@pytest.fixture
def client(world):
    client = Client()
    client.force_login(world.admin.user)
    return client


def launch(world, size):
    job_ids = world.submit(ONE_AT_A_TIME, num_jobs=size)
    return world.job(job_ids[0])["array"], job_ids


def work(world, agent, jobs, seconds=4, **end):
    for _ in range(jobs):
        world.wait(seconds)
        agent.end(**end)


def detail(world, array):
    return array_detail(world.admin, array, world.now)


def pace(world, array):
    progress = detail(world, array)["progress"]
    return progress["done"], progress["rate"], progress["time_left"]


@pytest.fixture
def mixed(world):
    """An array in which `bad` has failed three jobs in one way, and `good` one in another way."""
    good, bad = world.join("good"), world.join("bad")
    array, _ = launch(world, 5)
    bad.end()
    for shard in (7, 12, 130):
        bad.end(exit_code=1, error_line=f"OSError: <b>shard</b> {shard} is unreadable")
    good.end(exit_code=3)
    return array, bad


def test_the_pace_leaves_out_the_queue_cancels_and_earlier_tries(world):
    array, job_ids = launch(world, 20)
    world.wait(100)
    assert pace(world, array) == (0, None, None)
    assert detail(world, array)["pending_reason"] == world.job(job_ids[0])["pending_reason"]

    agent = world.join("a")
    work(world, agent, 4)
    counts.advance(size=3)
    assert pace(world, array) == pytest.approx((4, 0.25, 64), rel=0.01)
    assert detail(world, array)["pending_reason"] is None

    cancel(world.admin, job_ids[12:])
    world.settle()
    assert pace(world, array) == pytest.approx((12, 0.25, 32), rel=0.01)

    work(world, agent, 3, seconds=0, exit_code=1)
    retried = retry(world.admin, job_ids[4:7]).array
    world.settle()
    assert pace(world, array) == pytest.approx((12, 0.25, 32), rel=0.01)
    assert (detail(world, retried)["progress"]["total"], detail(world, retried)["part_of"]) == (3, array)
    assert JobSet.named([array, retried, job_ids[0], job_ids[4]]).counts().total() == 21

    set_held(world.admin, [array], True)
    assert pace(world, array)[1:] == (pytest.approx(0.25, rel=0.01), None)
    agent.end()
    assert f"release {array}`" in detail(world, array)["pending_reason"]
    assert pace(world, array) == (13, None, None)


def test_the_list_and_the_page_give_the_same_progress(world, client, monkeypatch):
    agent, (array, _) = world.join("a"), launch(world, 10)
    work(world, agent, 4)
    monkeypatch.setattr(timezone, "now", lambda: world.now)
    [row] = client.get("/api/v1/jobs", {"group_arrays": True}).json()["jobs"]
    assert row["progress"] == client.get(f"/api/v1/arrays/{array}").json()["progress"]
    assert "4 of 10 done</strong> · 15/min · about 24s left" in client.get("/jobs/", {"array": array}).text


def test_a_list_makes_one_query_for_the_pace_of_an_array(world):
    agent, (array, job_ids) = world.join("a"), launch(world, 10)
    work(world, agent, 4)
    set_held(world.admin, [job_ids[6]], True)
    [(number, summary)] = summaries([Job.objects.get(id=job_ids[0])], world.now).items()
    with CaptureQueriesContext(connection) as made:
        progress = progress_of(JobSet([number]), summary.counts, world.now, summary)
    assert (len(made), progress["rate"], progress["time_left"]) == (1, pace(world, array)[1], None)


def test_jobs_that_are_starting_do_not_count_as_running(world):
    progress = progress_of(JobSet([]), {"RUNNING": 3, "STARTING": 40}, world.now)
    assert formatting.progress(progress) == "0 of 43 done, 3 running, 40 starting"


def test_failures_are_grouped_and_each_group_leads_to_its_jobs(world, client, mixed):
    array, _ = mixed
    found = client.get(f"/api/v1/arrays/{array}").json()["failures"]
    assert [(group["count"], group["message"], group["varies"]) for group in found["by_error"]] == [
        (3, "OSError: <b>shard</b> 7 is unreadable", True),
        (1, "`run` failed with exit code 3.", False),
    ]
    assert [(group["count"], group["worker"]) for group in found["by_worker"]] == [(3, "bad"), (1, "good")]
    for group in ({"error_key": found["by_error"][0]["error_key"]}, {"failed_on": "bad"}):
        listed = client.get("/api/v1/jobs", {"array": array, **group}).json()
        assert (listed["total"], {job["error_line"][:7] for job in listed["jobs"]}) == (3, {"OSError"})
        assert listed["jobs"][0]["failure_reason"] == "`run` failed with exit code 1 on worker bad."
        page = client.get("/jobs/", {"array": array, **group})
        assert (len(page.context["rows"]), "<b>shard" in page.text, "&gt; 130 is" in page.text) == (3, False, True)
        assert "give the array too" in client.get("/api/v1/jobs", group).json()["detail"]


def test_the_button_retries_only_the_failures_of_its_worker_even_if_that_is_gone(world, client, mixed, monkeypatch):
    array, bad = mixed
    monkeypatch.setattr(failures, "verdicts", lambda number: {bad.worker_id: f"It broke A{number}."})
    remove_worker(world.admin, bad.row)
    world.settle()
    group = detail(world, array)["failures"]["by_worker"][0]
    assert (group["gone"], group["verdict"]) == (True, f"It broke {array}.")
    page = client.get("/jobs/", {"array": array}).text
    assert group["verdict"] in page
    assert 'failed_on=bad">' in page and ">Retry 3<" in page

    for status in (302, 409):  # A double click.
        assert client.post(f"/jobs/retry/?array={array}&failed_on=bad", {"job": array}).status_code == status
    after = detail(world, array)
    assert after["status_counts"] == {"FAILED": 1, "PENDING": 3, "SUCCEEDED": 1}
    assert [group["worker"] for group in after["failures"]["by_worker"]] == ["good"]
    with pytest.raises(Conflict, match=r"none of these jobs failed on worker 'bad'.* Some failed on good"):
        retry(world.admin, [array], options=Retry(worker="bad"))


def test_a_gang_has_the_line_of_the_node_that_failed_first(world):
    first, second = world.join("a"), world.join("b")
    job_id = world.submit(f"num_nodes: 2\n{ONE_AT_A_TIME}")
    first.slow_stop = True
    second.end(exit_code=1, error_line="ValueError: the cause")
    world.wait(1)
    first.end(exit_code=1, error_line="RuntimeError: lost a peer")
    job = world.job(job_id)
    assert job["error_line"] == job["tasks"][0]["error_line"] == "ValueError: the cause"
    assert Job.objects.get(id=job_id).failed_on_id == second.worker_id


def test_only_the_attempt_keeps_the_line_if_a_restart_succeeds(world):
    agent, job_id = world.join("a"), world.submit(max_restarts_on_errors=1)
    agent.end(exit_code=1, error_line="Error: \x1b[2Jonce")
    world.wait(2)
    agent.end()
    job = world.job(job_id)
    assert (job["error_line"], job["tasks"][0]["attempts"][0]["nodes"][0]["error_line"]) == (None, "Error:  [2Jonce")


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Tried to allocate 20.00 MiB on GPU 0", "Tried to allocate 1.5 GiB on GPU 3", True),
        ("No /w/jobs/17/shard-0003.bin in /tmp/tmpab_cdefg", "No /w/jobs/204/shard-0110.bin in /tmp/tmpx9y8z7w6", True),
        (
            "<A at 0x7fae45> 3f2a9c1e-aaaa-4bbb-8ccc-abcdefabcdef",
            "<A at 0x1b> 00000000-1111-4222-8333-444444444444",
            True,
        ),
        ("request req9xKa7Qz2LmP lost on ada", "request Zb3kk81JdhW0qa lost on grace", True),
        ("loss is -1.5e-05", "loss is 3", True),
        ("KeyError: 'text'", "KeyError: 'label'", False),
        ("No module named 'torch'", "No module named 'numpy'", False),
    ],
)
def test_lines_that_differ_only_in_numbers_and_ids_share_a_key(one, other, is_same):
    assert (key_of(Job(error_line=one), "ada") == key_of(Job(error_line=other), "grace")) == is_same


def test_silent_failures_differ_by_exit_code_and_not_by_worker():
    def key(code, worker):
        return key_of(Job(failure_reason=f"`run` failed with exit code {code} on worker {worker}.", exit_code=code), "")

    assert key(1, "ada.lab") == key(1, "grace") != key(2, "grace")


def test_an_array_that_ran_on_several_versions_says_so(world, client, mixed):
    array, bad = mixed
    assert detail(world, array)["mixed_versions"] is False
    for number, nodes in enumerate([Allocation.objects.all(), bad.row.allocations.all()], 1):
        version = PoolVersion.objects.create(pool=bad.row.pool, number=number, spec_json={}, author=world.admin.user)
        nodes.update(pool_version=version)
    assert [(use["version"], use["jobs"]) for use in detail(world, array)["pool_versions"]] == [(1, 1), (2, 4)]
    assert "It ran on several versions" in client.get("/jobs/", {"array": array}).text


def test_failures_from_before_the_upgrade_are_grouped(world, mixed):
    Job.objects.update(error_line="", error_key="", failed_on=None)
    import_module("jobs.migrations.0015_progress").fill(apps, None)
    found = detail(world, mixed[0])["failures"]
    assert [(group["count"], group["message"][-2]) for group in found["by_error"]] == [(3, "1"), (1, "3")]
    assert [(group["count"], group["worker"]) for group in found["by_worker"]] == [(3, "bad"), (1, "good")]


def test_a_bad_id_is_refused(world, client):
    job_id = world.submit()
    assert "starts with A" in client.get(f"/api/v1/arrays/{job_id}").json()["detail"]
    assert client.get("/api/v1/arrays/A999999").status_code == 404
