"""Caps limit how many machines are rented for waiting jobs, across all pools."""

import pytest

from jobs.models import Job
from jobs.queue.actions import set_limit
from pools.apply import apply_pool
from pools.models import Worker

CAPS = [("admin", None, {"max_gpus": 4}), (None, "default", {"max_gpus": 4}), ("admin", None, {"max_jobs": 4})]


@pytest.fixture(autouse=True)
def aws(sky):
    sky.add("aws/main", price=0.1)


def autoscaling(world, name, gpus="L4", most=10):
    sizes = f"min_workers: 0, max_workers: {most}"
    apply_pool(world.admin, name, f"pool: {{{sizes}}}\nresources: {{infra: aws, accelerators: '{gpus}'}}")


def launch(world, pool=None, resources="accelerators: L4", more="", **flags):
    return world.submit(f"run: work\nresources: {{{resources}}}\n{more}", pool=pool, **flags)


def running():
    return Job.objects.filter(status="RUNNING").count()


@pytest.mark.slow
@pytest.mark.both_databases
@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("pools", [[None, None, None], ["a", "b", "c"], [None, "a", "b"]])
def test_arrays_and_pools_share_one_allowance_from_first_to_last(world, sky, cap, pools):
    set_limit(world.admin, *cap)
    for pool in pools:
        if pool:
            autoscaling(world, pool)
        launch(world, pool, num_jobs=5)
    sky.run()
    assert (len(sky.orders), running()) == (4, 4)
    for left in range(14, -1, -1):
        sky.running[0].end()
        sky.run()
        assert running() == min(4, left)
        assert len(sky.machines) <= 4
    assert all(agent.assignments for agent in sky.agents.values())
    assert len(sky.orders) == len(sky.agents)


def test_two_kinds_of_job_in_one_pool_share_the_allowance(world, sky):
    set_limit(world.admin, *CAPS[0])
    autoscaling(world, "a")
    launch(world, "a", num_jobs=3)
    launch(world, "a", "", num_jobs=3)
    sky.run()
    assert (len(sky.orders), running()) == (4, 4)


def test_a_small_pool_leaves_the_rest_of_the_allowance_to_others(world, sky):
    set_limit(world.admin, *CAPS[0])
    autoscaling(world, "small", most=2)
    autoscaling(world, "large")
    launch(world, "small", num_jobs=2)
    launch(world, "large", num_jobs=10)
    sky.run()
    assert (len(sky.orders), running()) == (4, 4)


def test_jobs_that_share_a_machine_rent_it_once(world, sky):
    set_limit(world.admin, "admin", None, {"max_gpus": 8})
    autoscaling(world, "a", "L4:4")
    launch(world, "a", num_jobs=20)
    sky.run()
    assert (len(sky.orders), running()) == (2, 8)


def test_whole_workers_count_with_their_gpus_before_they_exist(world, sky):
    set_limit(world.admin, "admin", None, {"max_gpus": 9})
    autoscaling(world, "a", "L4:4")
    launch(world, "a", "", num_jobs=10)
    sky.run()
    assert (len(sky.orders), running()) == (2, 2)


def test_no_whole_worker_is_rented_until_the_cap_lets_its_job_start(world, sky):
    set_limit(world.admin, *CAPS[0])
    here = world.join("here", gpus=["L4"])
    launch(world)
    autoscaling(world, "a", "L4:4")
    whole, later = launch(world, "a", ""), launch(world, "default")
    for _ in range(6):
        sky.run(200)
    assert not sky.orders
    assert "Waiting for the cap of 4 GPUs" in world.job(whole)["pending_reason"]
    here.end()
    sky.run()
    assert (world.status(whole, later), len(sky.orders)) == (["RUNNING", "PENDING"], 1)


def test_a_job_whose_machine_is_on_its_way_keeps_its_part_of_the_cap(world, sky):
    """The other user's job is older, so the scheduler plans the pool `default` first."""
    set_limit(world.admin, "admin", None, {"max_gpus": 1})
    world.join("here", cpus=1, gpus=["L4"])
    world.submit(caller=world.user("ann"), cpus="1", num_jobs=2)
    autoscaling(world, "a")
    first = launch(world, "a")
    sky.joins = False
    sky.run()
    second = launch(world, "default")
    sky.joins = True
    sky.run()
    assert (world.status(first, second), len(sky.orders)) == (["RUNNING", "PENDING"], 1)


def test_a_job_that_rests_on_its_own_machine_keeps_its_part_of_the_cap(world, sky):
    set_limit(world.admin, "admin", None, {"max_gpus": 1})
    first = launch(world, resources="accelerators: L4, job_recovery: {max_restarts_on_errors: 1}")
    second = launch(world)
    sky.run()
    sky.finish(exit_code=1)
    assert len(sky.machines) == 1
    sky.run(60)
    assert (world.status(first, second), len(sky.orders)) == (["RUNNING", "PENDING"], 1)


def test_gangs_rent_only_whole_gangs_within_the_cap(world, sky):
    set_limit(world.admin, "admin", None, {"max_gpus": 5})
    autoscaling(world, "a")
    launch(world, "a", more="num_nodes: 2", num_jobs=5)
    sky.run()
    assert (len(sky.orders), running()) == (4, 2)


def test_one_users_cap_neither_binds_another_nor_takes_their_idle_workers(world, sky):
    set_limit(world.admin, "admin", None, {"max_gpus": 1})
    autoscaling(world, "a")
    autoscaling(world, "b")
    launch(world, "a", caller=world.user("ann"), num_jobs=3)
    sky.run()
    assert running() == 3
    sky.finish()
    launch(world, "b", num_jobs=2)
    sky.run()
    assert (Worker.objects.filter(pool__name="a", state="ready").count(), running()) == (3, 1)
