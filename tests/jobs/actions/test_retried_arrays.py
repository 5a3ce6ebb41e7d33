"""An array stands for the latest try of each rank."""

from importlib import import_module

import pytest
from django.apps import apps
from django.test import Client

from jobs.access import select_jobs
from jobs.actions.cancel import cancel
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.listing import counts
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.models import Job, Notification
from jobs.notifications.actions import set_destination
from jobs.queue.actions import set_held, set_priority
from skyweb.base.errors import Conflict, Refused
from skyweb.spec import Overrides


@pytest.fixture
def client(world):
    client = Client()
    client.force_login(world.admin.user)
    return client


@pytest.fixture
def worker(world):
    return world.join("a", cpus=8)


def half_failed(world, worker, **overrides):
    """Returns the id and the jobs of an array of four, of which ranks 1 and 3 have failed."""
    members = world.submit(num_jobs=4, **overrides)
    for rank, job_id in enumerate(members):
        worker.end(job_id, exit_code=rank % 2)
    return world.job(members[0])["array"], members


def retried(world, *targets):
    job_ids = retry(world.admin, targets).job_ids
    world.settle()
    return job_ids


def members_of(world, array):
    return list(select_jobs(world.admin, [array]).order_by("rank").values_list("id", flat=True))


def assert_counted(client, array, expected):
    """Checks the counts in the API, on the job list and on the array's page. The array must be the only launch."""
    grouped = client.get("/api/v1/jobs", {"group_arrays": True}).json()
    assert [(row["array"], row["array_counts"]) for row in grouped["jobs"]] == [(array, expected)]
    listed = client.get("/api/v1/jobs", {"array": array}).json()
    assert grouped["status_counts"] == listed["status_counts"] == expected
    assert sorted((row["array"], row["rank"]) for row in listed["jobs"]) == [(array, rank) for rank in range(4)]
    page, own_page = client.get("/jobs/").context, client.get(f"/jobs/?array={array}").context
    assert [(row["target"], row["array_counts"]) for row in page["rows"]] == [(array, expected)]
    assert (page["tabs"], page["total"]) == (own_page["tabs"], 4)
    assert own_page["array"]["parts"] == page["rows"][0]["parts"]
    assert {tile["id"]: tile["status"] for tile in own_page["array"]["grid"]} == {
        row["job_id"]: row["status"] for row in listed["jobs"]
    }
    for tab, _, number in page["tabs"]:
        assert [row["target"] for row in client.get(f"/jobs/?status={tab}").context["rows"]] == [array] * bool(number)


@pytest.mark.parametrize("tallying", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_counts_and_the_pages_follow_each_ranks_latest_try(world, worker, client, tallying):
    def check(**expected):
        while tallying and counts.advance(1):
            pass
        assert_counted(client, array, expected)

    array, members = half_failed(world, worker)
    while tallying and counts.advance(1):
        pass
    one, three = retried(world, array)
    worker.end(three, exit_code=1)
    check(SUCCEEDED=2, RUNNING=1, FAILED=1)
    worker.end(one)
    worker.end(*retried(world, three))
    check(SUCCEEDED=4)
    assert world.status(*members) == ["SUCCEEDED", "FAILED"] * 2
    assert client.get("/api/v1/jobs").json()["status_counts"] == {"SUCCEEDED": 4, "FAILED": 3}
    assert f'Retry of <a href="/jobs/{three}/">' in client.get(f"/jobs/?array={array}").text


def test_a_fresh_retry_and_one_with_changes_take_their_ranks_too(world, worker, client):
    array, members = half_failed(world, worker)
    retry(world.admin, [members[1]], options=Retry(fresh=True))
    retry(world.admin, [members[3]], options=Retry(edits=Edits(Overrides(cpus="2", name="renamed"))))
    world.settle()
    assert_counted(client, array, {"SUCCEEDED": 2, "RUNNING": 2})
    assert [row["target"] for row in client.get("/jobs/?search=renamed").context["rows"]] == [array]


def test_the_arrays_retry_button_leads_back_to_the_array(world, worker, client):
    array, members = half_failed(world, worker)
    worker.end(*retried(world, members[1]), exit_code=1)
    assert client.post("/jobs/retry/", {"job": array}).url == f"/jobs/?array={array}"


def test_the_admin_counts_each_ranks_latest_try(world, worker, client):
    array, _ = half_failed(world, worker)
    retried(world, array)
    assert f"{array}</a>: 2 RUNNING, 2 SUCCEEDED" in client.get(f"/admin/jobs/submission/{array[1:]}/change/").text


def test_a_second_retry_runs_only_the_ranks_that_still_fail(world, worker):
    array, members = half_failed(world, worker)
    one, three = retried(world, array)
    worker.end(one), worker.end(three, exit_code=1)
    [again] = retried(world, array)
    assert members_of(world, array) == [members[0], one, members[2], again]
    worker.end(again)
    with pytest.raises(Conflict, match="nothing to retry"):
        retry(world.admin, [array])


def test_a_retrys_own_id_stands_for_only_its_ranks(world, worker, client):
    array, _ = half_failed(world, worker)
    second = retry(world.admin, [array])
    world.settle()
    one, three = second.job_ids
    worker.end(three, exit_code=1)
    [again] = retried(world, second.array)
    assert members_of(world, second.array) == [one, again]
    page = client.get(f"/jobs/?array={second.array}").context
    assert (page["array"]["part_of"], page["array"]["unfinished"], page["total"]) == (array, 2, 2)


def test_a_selection_that_is_being_waited_for_follows_a_later_retry(world, worker):
    members = world.submit(num_jobs=2)
    awaited = select_jobs(world.admin, [world.job(members[0])["array"]])
    worker.end(members[0], exit_code=1)
    retried(world, members[0])
    worker.end(members[1])
    assert counts.status_counts(awaited) == {"SUCCEEDED": 1, "RUNNING": 1}


def test_hold_release_priority_and_cancel_reach_the_retries(world, worker):
    array, _ = half_failed(world, worker)
    again = retry(world.admin, [array]).job_ids
    assert set_held(world.admin, [array], True).job_ids == set_priority(world.admin, [array], 5).job_ids == again
    world.settle()
    assert worker.job_ids == []
    set_held(world.admin, [array], False)
    world.settle()
    assert worker.job_ids == again
    reply = cancel(world.admin, [array])
    world.settle()
    assert (reply.job_ids, reply.already_ended, world.status(*again)) == (again, 2, ["CANCELLED"] * 2)


def test_a_new_job_may_wait_for_an_array_once_its_failures_are_retried(world, worker):
    array, _ = half_failed(world, worker)
    with pytest.raises(Refused, match="did not succeed"):
        world.submit(after=[array])
    one, three = retried(world, array)
    later = world.submit(after=[array])
    worker.end(one)
    assert worker.job_ids == [three]
    worker.end(three)
    assert worker.job_ids == [later]


@pytest.mark.parametrize(("exit_code", "status"), [(0, "RUNNING"), (1, "CANCELLED")])
def test_a_waiting_job_follows_a_member_that_is_retried_before_the_array_ends(world, worker, exit_code, status):
    first, second = world.submit(num_jobs=2)
    later = world.submit(after=[world.job(first)["array"]])
    worker.end(first, exit_code=1)
    assert f"Job {first} ended FAILED, and must be retried" in world.job(later)["pending_reason"]
    [again] = retried(world, first)
    assert world.job(later)["pending_reason"] == f"Waiting for jobs {second} and {again} to succeed."
    worker.end(second)
    assert world.status(later) == "PENDING"
    worker.end(again, exit_code=exit_code)
    assert world.status(later) == status


def test_a_waiting_job_is_cancelled_when_the_array_ends_with_a_failure(world, worker):
    first, second = world.submit(num_jobs=2)
    later = world.submit(after=[world.job(first)["array"]])
    worker.end(first, exit_code=1), worker.end(second)
    assert world.job(later)["failure_reason"] == f"Not run, because job {first}, which it depends on, ended FAILED."


def test_retries_share_the_arrays_max_parallel(world, worker):
    members = world.submit(num_jobs=4, max_parallel=2)
    worker.end(members[0], exit_code=1), worker.end(members[1], exit_code=1)
    again = retried(world, members[0]) + retried(world, members[1])
    assert worker.job_ids == members[2:]
    worker.end(members[2])
    assert worker.job_ids == [members[3], again[0]]
    worker.end(again[0])
    assert worker.job_ids == [members[3], again[1]]


def test_a_failure_that_has_been_retried_does_not_count_towards_max_failures(world):
    worker, members = world.join("a", cpus=1), world.submit(num_jobs=3, max_failures=2)
    worker.end(exit_code=1)
    retried(world, members[0])
    worker.end(members[1], exit_code=1)
    assert worker.job_ids == members[2:]


def test_the_array_is_announced_each_time_that_it_ends(world, worker):
    set_destination(world.admin, "hook", "http://127.0.0.1/", "a secret that is long enough")
    array, members = half_failed(world, worker, notify="hook")
    [one], [three] = retried(world, members[1]), retried(world, members[3])
    worker.end(one), worker.end(three, exit_code=1)
    worker.end(*retried(world, array))
    told = [one.payload for one in Notification.objects.order_by("id")]
    assert [(one["event"], one["array"], one["status_counts"]) for one in told] == [
        ("failure", array, {"SUCCEEDED": 2, "FAILED": 2}),
        ("failure", array, {"SUCCEEDED": 3, "FAILED": 1}),
        ("success", array, {"SUCCEEDED": 4}),
    ]


def test_an_array_that_was_retried_twice_before_the_upgrade_heals(world, worker, client):
    array, members = half_failed(world, worker, name="old")
    copies = [world.submit(num_jobs=4, name="old") for _ in range(2)]
    for copy in copies:
        for job_id in copy:
            worker.end(job_id, exit_code=int(job_id == copies[0][1]))
        Job.objects.filter(id__in=copy[::2]).delete()
        for rank in (1, 3):
            Job.objects.filter(id=copy[rank]).update(retry_of=members[rank])
    assert counts.advance(7)
    for name in ("0008_fill_latest_tries", "0009_fill_retried_members"):
        import_module(f"jobs.migrations.{name}").fill(apps, None)
    assert_counted(client, array, {"SUCCEEDED": 4})
    assert members_of(world, array) == [members[0], copies[1][1], members[2], copies[1][3]]
    assert Selection(world.admin, Filters(name="old"), group_arrays=True).counts == {"SUCCEEDED": 4}
