"""Saves that meet a limit or a full disk, and what the job's owner is told about saves."""

import shutil
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection
from django.template.defaultfilters import filesizeformat
from django.test.utils import CaptureQueriesContext

from jobs.actions.cancel import cancel
from jobs.models import Notification, Snapshot
from jobs.notifications.actions import set_destination
from jobs.outputs import status
from jobs.queue.actions import set_limit
from jobs.storage.chunks import MAX_RESERVE
from skyweb.snapshots import chunks
from skyweb.snapshots.transfer import MAX_PUT_BYTES
from tests.support.outputs import Node, age_files, bytes_on_disk, is_on_disk, save, saved
from tests.support.receiver import SECRET

NOTIFYING = "run: work\nconfig: {skyweb: {notify: hook}}"


def weights(letter, size=10_000):
    return {"weights": letter * size}


def set_quota(world, size, user=None, workspace=None):
    set_limit(world.admin, user, workspace, {"max_output_gib": size / 2**30})


def set_disk(monkeypatch, room):
    """Makes the server's disk one on which chunks may take `room` bytes."""

    def usage(path):
        return SimpleNamespace(total=1 << 40, free=MAX_RESERVE + room - bytes_on_disk())

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_a_save_over_the_limit_is_refused_and_loses_nothing(world, agent, settings):
    settings.MAX_OUTPUT_BYTES = 100
    job, node = world.submit(), Node(agent)
    assert node.terms()["max_bytes"] == 100 and "over the limit" in node.terms()["too_large"]
    assert [node.save(weights("a", 100)), node.save(weights("b", 101))] == [204, 413]
    assert saved(job) == weights("a", 100) and not is_on_disk("b" * 101)


@pytest.mark.parametrize("whose", [{}, {"user": "admin"}, {"workspace": "default"}])
def test_a_quota_covers_all_the_jobs_of_an_array(world, agent, user, whose):
    set_quota(world, 25_000, **whose)
    first, _, third = world.submit(num_jobs=3)
    nodes = [Node(agent, index) for index in range(3)]
    assert [node.save(weights("a")) for node in nodes] == [204, 204, 413]
    assert nodes[2].terms()["max_bytes"] == 25_000 - bytes_on_disk()
    assert "skyweb jobs outputs ID --delete" in nodes[2].terms()["too_large"]
    agent.end(first)
    user.delete(f"/api/v1/jobs/{first}/outputs")
    assert nodes[2].save(weights("a")) == 204 and saved(third) == weights("a")


def test_a_users_own_quota_replaces_the_default_and_others_do_not_count(world, agent):
    set_quota(world, 15_000)
    set_quota(world, 25_000, user="admin")
    world.submit(caller=world.user("ann"))
    assert Node(agent).save(weights("a")) == 204
    world.submit()
    assert Node(agent).terms()["max_bytes"] == 25_000


def test_older_snapshots_give_way_to_a_quota_and_a_lowered_one_stops_only_growth(world, agent):
    set_quota(world, 25_000)
    job, node = world.submit(), Node(agent)
    assert [node.save(weights(letter)) for letter in "abc"] == [204] * 3 and bytes_on_disk() < 25_000
    set_quota(world, 1)
    assert [node.save(weights("d")), node.save(weights("e", 20_000))] == [204, 413] and saved(job) == weights("d")


def test_older_snapshots_go_before_a_save_waits_for_the_disk(world, agent, monkeypatch):
    job, node = world.submit(), Node(agent)
    for letter in "abc":
        save(job, weights(letter))
    age_files(60)
    set_disk(monkeypatch, MAX_PUT_BYTES + 25_000)
    assert node.save(weights("d")) == 204
    assert [is_on_disk(letter * 100) for letter in "abcd"] == [False, False, True, True]
    assert sum("older snapshots were deleted" in event for event in world.events(job)) == 1
    set_disk(monkeypatch, 0)
    frame = chunks.frame_header(chunks.digest_of(b"more"), 5) + chunks.encode(b"more")
    assert node.request("PUT", "/chunks", frame).status_code == 507
    assert Snapshot.objects.count() == 1 and saved(job) == weights("d")


def test_the_owner_is_told_once_of_failing_saves_until_one_succeeds(world, agent, user, client):
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    job, node = world.submit(NOTIFYING), Node(agent)
    node.save({"step": "1"})
    for why in ("the disk is full", "the disk is full", "the disk is <still> full"):
        node.status(error=why)
        node.status(done=1, total=2)
    client.force_login(world.admin.user)
    assert "the disk is &lt;still&gt; full" in client.get(f"/jobs/{job}/").text
    assert user.get(f"/api/v1/jobs/{job}/outputs").json()["error"] == world.job(job)["output_error"] == why
    assert sum("could not be saved" in event for event in world.events(job)) == 1
    assert [(one.payload["event"], one.job_id) for one in Notification.objects.all()] == [("save_failure", job)]
    node.save({"step": "1"})
    assert world.job(job)["output_error"] is None and world.events(job)[-1] == "$SKYWEB_OUTPUT is saved again."
    node.status(error=why)
    assert Notification.objects.count() == 2


def test_an_array_sends_one_notification_of_failing_saves(world, agent):
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    world.submit(NOTIFYING, num_jobs=2)
    for index in (0, 1):
        Node(agent, index).status(error="the disk is full")
    assert Notification.objects.count() == 1


def test_a_full_disk_shows_and_a_cancel_works_while_the_database_cannot_be_written(world, agent, monkeypatch):
    def refuse(wake):
        raise OperationalError("database or disk is full")

    job, node, agent.slow_stop = world.submit(), Node(agent), True
    set_disk(monkeypatch, -1)
    monkeypatch.setattr(status, "writing", refuse)
    assert node.status(error="the disk is full", last_for=60) == {"detach": False}
    assert world.job(job)["output_error"] == status.DISK_FULL
    cancel(world.admin, [job])
    advice = [node.status(error="the disk is full", last_for=seconds)["detach"] for seconds in (None, 4, 5)]
    assert advice == [False, False, True]


def test_progress_is_shown_with_few_writes(world, agent, monkeypatch):
    job, node = world.submit(), Node(agent)
    monkeypatch.setattr(status, "PROGRESS_INTERVAL", 3600)
    node.status(is_restore=True, done=1000, total=4000)
    assert world.job(job)["output_progress"].startswith("Restoring its output: ")
    with CaptureQueriesContext(connection) as queries:
        node.status(is_restore=True, done=2000, total=4000)
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    node.status(is_restore=True, done=4000, total=4000)
    assert world.job(job)["output_progress"] is None
    node.status(done=1, total=2)
    assert world.job(job)["output_progress"] == "Saving its output: 1 B of 2 B."
    node.save({"step": "1"})
    assert world.job(job)["output_progress"] is None


def test_a_notice_becomes_one_event(world, agent):
    job, node = world.submit(), Node(agent)
    for _ in range(2):
        node.status(notice="A pipe was left out.")
    assert world.events(job).count("A pipe was left out.") == 1


@pytest.mark.parametrize("has_succeeded", [True, False])
def test_a_result_that_fits_its_quota_replaces_the_last_checkpoint(world, agent, has_succeeded):
    set_quota(world, 15_000)
    job, node = world.submit(), Node(agent)
    node.save(weights("a"))
    answer = node.save(weights("b"), "final", is_last=True, has_succeeded=has_succeeded)
    assert (answer, saved(job)) == ((204, weights("b")) if has_succeeded else (413, weights("a")))


@pytest.mark.parametrize("whose", [{}, {"user": "admin"}, {"workspace": "default"}])
def test_the_limits_say_how_much_of_a_quota_is_used(world, agent, user, client, whose):
    set_quota(world, 25_000, **whose)
    world.submit()
    Node(agent).save(weights("a"))
    assert [one["output_bytes"] for one in user.get("/api/v1/limits").json()["limits"]] == [bytes_on_disk()]
    client.force_login(world.admin.user)
    assert filesizeformat(bytes_on_disk()) in client.get("/limits/").text
