"""What the owner sees of an output that is still on its worker, and what a late save does for a retry."""

import pytest

from jobs.actions.cancel import cancel
from jobs.actions.retry import Retry, retry
from jobs.models import Notification, Snapshot
from jobs.notifications.actions import set_destination
from jobs.retention.job_data import Outputs
from skyweb.protocol import Cause, Fate
from tests.support import outputs
from tests.support.outputs import Node
from tests.support.receiver import SECRET


@pytest.fixture
def stuck(world, agent):
    """A failed job with one snapshot, whose newer last save is still on its worker. Returns its id and its node."""
    job, node = world.submit(), Node(agent)
    node.save({"step": "1"})
    agent.park(job, "it is too large")
    agent.end(job, cause=Cause.UNSAVED)
    return job, node


def again(world, job, **options):
    (new,) = retry(world.admin, [job], options=Retry(**options)).job_ids
    world.settle()
    return new


def test_the_api_gives_the_place_and_the_deadline(user, stuck):
    for route in ("", "/outputs"):
        (shown,) = user.get(f"/api/v1/jobs/{stuck[0]}{route}").json()["unsaved"]
        assert (shown["worker"], shown["size"], shown["why"]) == ("a", 3 << 20, "it is too large")
        assert shown["kept_until"] and shown["path"] in shown["message"]
        assert shown["machine_kept_until"] is shown["max_cost"] is None


def test_the_owner_is_notified_once_but_not_of_a_save_that_is_only_slow(world, agent):
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    job = world.submit(notify="hook")
    agent.park(job)
    cancel(world.admin, [job])
    world.settle()
    assert not Notification.objects.exists()
    for why in ("it is too large", "it is over a quota"):
        next(iter(agent.unsaved.values())).why = why
        agent.report()
    (sent,) = Notification.objects.all()
    assert sent.payload["event"] == "unsaved" and "is kept on worker a until" in sent.payload["reason"]


def test_deleting_the_output_discards_the_copy_and_refuses_a_late_save(world, agent, user):
    job, node = world.submit(), Node(agent)
    agent.park(job, "it is too large")
    agent.end(job, cause=Cause.UNSAVED)
    assert user.delete(f"/api/v1/jobs/{job}/outputs").status_code == 200
    world.settle()
    assert not agent.unsaved and "was discarded" in world.job(job)["failure_reason"]
    assert node.request("GET").status_code == 410


def test_retention_spares_a_job_whose_output_is_still_on_its_worker(agent, stuck):
    assert stuck[0] in Outputs("outputs").needed()
    agent.unpark(Fate.SAVED)
    assert not Outputs("outputs").needed()


def test_the_late_save_of_a_script_that_succeeded_is_whole(stuck):
    stuck[1].save({"step": "2"}, "unfinished", is_last=True)
    assert Snapshot.objects.latest("id").kind == "final"


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_retry_waits_for_the_last_save_and_starts_from_it(world, agent, stuck, interrupted):
    job, node = stuck
    new = again(world, job)
    if interrupted:
        cancel(world.admin, [new])
        world.settle()
        new = again(world, job)
    assert world.status(new) == "PENDING"
    assert f"last save of job {job}, which is still on worker a: it is too large" in world.job(new)["pending_reason"]
    node.save({"step": "2"}, "final", is_last=True)
    agent.unpark(Fate.SAVED)
    assert world.status(job, new) == ["FAILED", "RUNNING"]
    assert outputs.start(new) == outputs.saved(job) == {"step": "2"}


def test_a_retry_says_so_when_the_save_that_it_waited_for_is_lost(world, agent, stuck):
    new = again(world, stuck[0])
    agent.unpark(Fate.MISSING)
    assert world.status(new) == "RUNNING" and outputs.start(new) == {"step": "1"}
    assert any("gave nothing newer to start from" in one for one in world.events(new))


@pytest.mark.parametrize("fresh", [False, True])
def test_a_retry_from_a_snapshot_or_from_nothing_does_not_wait(world, stuck, fresh):
    new = again(world, stuck[0], fresh=fresh, snapshot=None if fresh else Snapshot.objects.get().id)
    assert world.status(new) == "RUNNING"


def test_the_late_save_of_a_script_that_was_killed_with_its_mount_is_not_taken_for_whole(world, agent):
    job, node = world.submit(), Node(agent)
    agent.park(job, "it is too large")
    agent.end(job, exit_code=None, cause=Cause.UNSAVED)
    node.save({"step": "half"}, "unfinished", is_last=True)
    assert Snapshot.objects.get().kind == "unfinished"
