"""What drains do to the machines that pools make, rent and replace."""

from datetime import timedelta

import pytest

from pools.actions import remove_worker
from pools.apply import apply_pool, resize_pool
from pools.infra.actions import save_infra
from pools.maintenance.actions import drain, undrain
from pools.maintenance.replies import drain_status
from pools.models import Drain, Worker
from pools.replies import pools_out
from tests.pools.provisioning.test_provisioner import fleet, local, ready, sized  # noqa: F401

LONG = "run: work\nconfig: {skyweb: {time_limit: 2h}}"
SCALING = "pool: {min_workers: 0, max_workers: %d, downscale_delay_seconds: 60}\nresources: {cpus: 1%s}"


@pytest.fixture
def ssh(world, fleet, settings):  # noqa: F811
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 60, 200
    save_infra(world.admin, "ssh", "lab", {"hosts": ["a", "b"]})
    return fleet


def agent_of(world, worker):
    return next(agent for agent in world.agents if agent.worker_id == worker.id)


def rollout_detail(world, pool):
    return pools_out(world.admin, [pool])[0]["rollout"]["detail"]


def live(pool):
    return [(one.host, one.status) for one in pool.workers.exclude(state="gone").order_by("id")]


def test_a_drained_host_keeps_its_worker_through_a_reboot_and_sets_up_after_the_undrain(world, ssh):
    pool = ssh.apply(sized(1, "setup: serve"))
    drain(world.admin, worker := ready(pool)[0])
    agent = agent_of(world, worker)
    agent.cut_off()
    Worker.objects.filter(id=worker.id).update(connected=False)
    ssh.stopped = set(ssh.made)
    ssh.broken = set(ssh.made)  # Its agent cannot start yet, so a first restart is in vain.
    for _ in range(2):
        ssh.run(120)
    assert live(pool) == [("a", "LOST")]
    agent.connect()
    agent.end(exit_code=None, cause="vanished")  # The processes of its setup.
    assert (live(pool), agent.running) == ([("a", "DRAINED")], [])
    undrain(world.admin, agent.row)
    world.settle()
    assert (live(pool), len(agent.running)) == ([("a", "READY")], 1)


def test_an_update_leaves_a_drained_host_alone_and_says_so(world, ssh):
    pool = ssh.apply(sized(2, "setup: v1"))
    drain(world.admin, worker := ready(pool)[0], reason="bad fan")
    pool = ssh.apply(sized(2, "setup: v2"))
    assert [(one.host, one.version.number) for one in ready(pool)] == [("a", 1), ("b", 2)]
    assert rollout_detail(world, pool) == "Waiting for `skyweb pool undrain p p-1`: worker p-1 is drained: bad fan."
    undrain(world.admin, worker)
    ssh.run(60)
    assert sorted((one.host, one.version.number) for one in ready(pool)) == [("a", 2), ("b", 2)]


def test_an_update_of_a_drained_pool_says_why_it_waits(world, ssh):
    drain(world.admin, ssh.apply(sized(1, "setup: v1")), reason="new disks")
    pool = ssh.apply(sized(1, "setup: v2"))
    assert rollout_detail(world, pool).startswith("Waiting for `skyweb pool undrain p`: pool p is drained: new disks.")
    job_id = world.submit(pool="p")
    undrain(world.admin, pool)
    ssh.run()
    assert [one.row.version.number for one in world.agents if job_id in one.job_ids] == [2]


def test_a_scheduled_drain_covers_the_next_worker_on_its_host_unless_a_user_removed_the_first(world, ssh):
    pool = ssh.apply(sized(2))
    first, second = ready(pool)
    for worker in (first, second):
        drain(world.admin, worker, at=world.now + timedelta(seconds=100))
    remove_worker(world.admin, second)
    ssh.apply(sized(2, "setup: v2"))
    ssh.run(101)
    assert sorted(live(pool)) == [("a", "DRAINED"), ("b", "READY")]
    first.refresh_from_db()
    assert first.state == "gone" and drain_status(world.admin, first)["safe"]
    undrain(world.admin, first)
    assert ("a", "READY") in live(pool)


def test_a_local_workers_scheduled_drain_passes_to_its_successor_or_ends_with_an_event(world, ssh):
    pool = ssh.apply(local(1, "L4:1", "setup: v1"))
    drain(world.admin, first := ready(pool)[0], reason="bad fan", at=world.now + timedelta(hours=1))
    ssh.apply(local(1, "L4:1", "setup: v2"))
    first.refresh_from_db()
    assert (first.state, drain_status(world.admin, first)["safe"]) == ("gone", False)
    assert [(one.worker, one.reason) for one in Drain.objects.all()] == [(ready(pool)[0], "bad fan")]
    remove_worker(world.admin, ready(pool)[0])
    ssh.run()
    assert not Drain.objects.exists() and pool.events.filter(message__endswith="its drain has ended.").exists()


def test_a_drained_pool_can_shrink_but_grows_only_afterwards(world, ssh):
    drain(world.admin, pool := ssh.apply(sized(2)))
    for size in (1, 2):
        resize_pool(world.admin, pool, size)
        ssh.run()
        assert live(pool) == [("a", "DRAINED")]
    undrain(world.admin, pool)
    ssh.run()
    assert len(ready(pool)) == 2


def test_an_autoscaling_pool_serves_its_queue_beside_its_only_worker(world, ssh):
    pool = ssh.apply(SCALING % (1, ""))
    job_id = world.submit(pool="p")
    ssh.run()
    drain(world.admin, ready(pool)[0])
    ssh.run()
    assert (world.status(job_id), live(pool)) == ("RUNNING", [("a", "DRAINED"), ("b", "READY")])
    drain(world.admin, pool)
    ssh.run(120)
    assert live(pool) == [("a", "DRAINED"), ("b", "DRAINED")]


def test_an_autoscaling_pool_grows_for_a_job_that_would_cross_one_workers_drain(world, ssh):
    pool = ssh.apply("pool: {min_workers: 1, max_workers: 2}")
    drain(world.admin, ready(pool)[0], at=world.now + timedelta(hours=1))
    job_id = world.submit(LONG, pool="p")
    ssh.run()
    assert (world.status(job_id), len(ready(pool))) == ("RUNNING", 2)


def test_a_drained_rented_machine_of_an_autoscaling_pool_is_replaced(world, sky):
    sky.add("aws/main", price=1)
    apply_pool(world.admin, "p", SCALING % (1, ", infra: aws"))
    job_id = world.submit(pool="p")
    sky.run()
    drain(world.admin, (first := sky.running[0]).row)
    sky.run()
    assert (world.status(job_id), first.row.state, len(sky.machines)) == ("RUNNING", "gone", 1)
    assert drain_status(world.admin, first.row)["safe"] and not Drain.objects.exists()


def test_nothing_is_rented_for_jobs_that_a_drain_keeps_waiting(world, sky):
    sky.add("aws/main", price=1)
    apply_pool(world.admin, "p", SCALING % (4, ", infra: aws"))
    drain(world.admin, None, at=world.now + timedelta(seconds=100))
    jobs = [world.submit(LONG, pool="p"), world.submit(f"{LONG}\nresources: {{infra: aws}}")]
    sky.run()
    assert not sky.tried
    jobs += [world.submit(pool="p"), sky.submit("infra: aws")]
    assert len(sky.running) == 2
    sky.run(101)
    sky.run(100)
    assert (sky.machines, len(sky.tried), drain_status(world.admin, None)["safe"]) == ({}, 2, True)
    undrain(world.admin, None)
    sky.run()
    assert world.status(*jobs) == ["RUNNING"] * 4


def test_a_job_that_finishes_on_its_own_machine_under_a_drain_keeps_its_callbacks(world, sky):
    sky.add("aws/main", price=1)
    job_id = sky.submit("infra: aws", "event_callback: tell")
    [agent] = sky.running
    drain(world.admin, None, evict=False)
    while agent.running:
        agent.end()
        sky.run()
    assert (world.status(job_id), len(agent.assignments), sky.machines) == ("SUCCEEDED", 5, {})
