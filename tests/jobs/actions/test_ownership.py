"""A name that a schedule or an old job uses may now belong to another user's volume, secret or pool."""

from datetime import timedelta

import pytest

from jobs.actions.rerun import rerun
from jobs.actions.retry import retry
from jobs.actions.submit import Launch
from jobs.models import Job
from jobs.schedules import launcher
from jobs.schedules.actions import Timing, create_schedule
from jobs.storage import actions as storage_actions
from pools.access import get_pool
from pools.actions import bring_down, create_pool
from pools.models import Volume
from pools.volumes.actions import NewVolume, create_volume
from skyweb.base.errors import Conflict
from users.secrets.actions import delete_secret, set_secret
from users.workspaces.actions import set_membership

WITH_SECRET = "run: work\nsecrets: {KEY: hush-hush}"
WITH_VOLUME = "run: work\nvolumes: {~/data: data}"


@pytest.fixture
def ann(world):
    return world.user("ann")


@pytest.fixture
def bob(world):
    return world.user("bob")


def scheduled(world, caller, yaml, **launch):
    """Creates a schedule. Returns a function that launches its next run and returns that run."""
    schedule, _ = create_schedule(caller, Launch(yaml, **launch), Timing("0 * * * *", overlap="allow"))

    def next_run():
        schedule.refresh_from_db()
        launcher.launch_due(schedule.next_at + timedelta(seconds=1))
        world.settle()
        return schedule.runs.latest("due_at")

    return next_run


def take_over_pool(world, owner, taker):
    bring_down(owner, get_pool(owner, "lab"), force=True, purge=True)
    world.settle()
    create_pool(taker, "lab")
    return world.join("theirs", "lab")


def test_a_schedule_does_not_follow_its_pools_name_to_another_pool(world, ann, bob):
    create_pool(ann, "lab")
    own, next_run = world.join("own", "lab"), scheduled(world, ann, WITH_SECRET, pool="lab")
    assert next_run().outcome == "LAUNCHED" and own.running[0].secrets["KEY"] == "hush-hush"
    theirs = take_over_pool(world, ann, bob)
    run = next_run()
    assert (run.outcome, theirs.assignments) == ("REFUSED", {})
    assert "pool lab that was named at the launch has been deleted" in run.message


@pytest.mark.parametrize("how", ["retry", "rerun"])
def test_an_old_job_does_not_follow_its_pools_name_to_another_pool(world, ann, bob, how):
    create_pool(ann, "lab")
    own = world.join("own", "lab")
    own.end(job_id := world.submit(WITH_SECRET, ann, "lab"), exit_code=1)

    def again(pool="lab"):
        job = Job.objects.get(id=job_id)
        made = retry(ann, [job_id]) if how == "retry" else rerun(ann, job, Launch(job.submission.yaml, pool=pool))
        world.settle()
        return made.job_ids

    assert again() == own.job_ids
    theirs = take_over_pool(world, ann, bob)
    with pytest.raises(Conflict, match="has been deleted"):
        again()
    assert not theirs.assignments
    if how == "rerun":
        assert world.join("shared") and world.status(*again("default")) == "RUNNING"
    assert [world.submit(caller=ann, pool="lab")] == theirs.job_ids  # A new launch uses the current pool.


@pytest.mark.parametrize("taker", ["ann", "admin", "bob"])
def test_a_volumes_name_is_not_followed_to_another_members_volume(world, ann, bob, taker):
    agent = world.join("a")
    agent.hello.abilities = ["mounts"]
    agent.connect()
    create_volume(world.admin, NewVolume("data", worker="a"))
    Volume.objects.update(owner=ann.user)
    next_run = scheduled(world, ann, WITH_VOLUME)
    agent.end(job_id := world.submit(WITH_VOLUME, ann), exit_code=1)
    storage_actions.delete(ann, Volume.objects.get(), purge=True)
    create_volume(world.admin, NewVolume("data", worker="a"))
    Volume.objects.filter(removed_at=None).update(owner={"ann": ann, "bob": bob, "admin": world.admin}[taker].user)
    for again in (lambda: retry(ann, [job_id]), lambda: rerun(ann, Job.objects.get(id=job_id), Launch(WITH_VOLUME))):
        if taker == "bob":
            with pytest.raises(Conflict, match="volume data now belongs to bob"):
                again()
        else:
            again()
    assert next_run().outcome == ("REFUSED" if taker == "bob" else "LAUNCHED")


def test_a_schedule_takes_no_stored_secret_that_another_member_has_put_in_its_way(world, ann, bob):
    agent, carol = world.join("a"), world.user("carol")
    for name in ("bob", "carol"):
        set_membership(world.admin, "default", name, True)
    set_secret(carol, "workspace.KEY", "carols")
    next_run = scheduled(world, ann, "run: work\nsecrets: {KEY: null}")
    set_secret(carol, "workspace.KEY", "carols-next")
    assert next_run().outcome == "LAUNCHED"
    delete_secret(carol, "workspace.KEY")
    set_secret(world.admin, "global.KEY", "everyones")
    assert next_run().outcome == "LAUNCHED"
    set_secret(bob, "workspace.KEY", "bobs")
    assert "secret KEY now belongs to bob" in next_run().message
    set_secret(ann, "KEY", "anns")
    assert next_run().outcome == "LAUNCHED"
    assert [one.secrets["KEY"] for one in agent.running] == ["carols-next", "everyones", "anns"]
