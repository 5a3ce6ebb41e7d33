"""A worker is kept for an output that it could not save, through the real scheduler and provisioner."""

from datetime import timedelta

import pytest

from jobs.actions.cancel import cancel
from jobs.models import Price, UnsavedOutput
from jobs.outputs import unsaved
from jobs.storage import chunks
from pools import actions
from pools.apply import apply_pool, resize_pool
from pools.maintenance.actions import drain, undrain
from pools.models import Pool, Worker
from pools.replies import pools_out
from skyweb.base.errors import Conflict
from skyweb.protocol import Cause, Fate
from tests.jobs.scheduler.test_pools import apply, asked_for, provide, versions
from tests.support.outputs import Node, saved

WHY = "it is over this server's limit"


def parked(world, agent, yaml="run: work", **launch):
    job = world.submit(yaml, **launch)
    agent.park(job, WHY)
    agent.end(job, cause=Cause.UNSAVED, detail=WHY)
    return job


def age(world, **span):
    for row in UnsavedOutput.objects.all():
        row.since -= timedelta(**span)
        row.save()
    unsaved.expire(world.now)
    world.settle()


def rented(sky, infra="aws/main", **options):
    sky.add(infra, **options)
    job = sky.submit(f"infra: {infra.partition('/')[0]}")
    (agent,) = sky.running
    agent.park(job, WHY)
    sky.finish(cause=Cause.UNSAVED, detail=WHY)
    return job, agent


def test_the_owner_is_told_where_the_output_is_and_until_when(world):
    agent = world.join("a")
    job = parked(world, agent)
    terms = f"The output (3 MiB) is kept on worker a until {world.now + timedelta(days=7):%Y-%m-%d %H}"
    assert world.status(job) == "FAILED"
    assert terms in world.job(job)["failure_reason"]
    (event,) = [one for one in world.events(job) if terms in one]
    assert WHY in event and "/jobs/unsaved/" in event and f"jobs outputs {job} --delete" in event


@pytest.mark.parametrize(
    ("fate", "words"),
    [(Fate.SAVED, "has now been saved"), (Fate.UNWANTED, "no longer wanted"), (Fate.MISSING, "is lost")],
)
def test_the_message_follows_the_output_and_the_status_stays(world, fate, words):
    agent = world.join("a")
    job = parked(world, agent)
    agent.unpark(fate)
    assert world.status(job) == "FAILED"
    message = world.job(job)["failure_reason"]
    assert WHY in message and words in message and "is kept" not in message
    assert words in world.events(job)[-1]
    assert not agent.unsaved


def test_a_cancelled_job_names_the_save_that_is_still_under_way(world):
    agent = world.join("a")
    job = world.submit()
    agent.park(job)
    cancel(world.admin, [job])
    world.settle()
    assert world.status(job) == "CANCELLED"
    assert "is kept on worker a" in world.job(job)["failure_reason"]


def test_a_task_is_not_restarted_only_because_its_output_is_not_saved(world):
    job = parked(world, world.join("a"), "run: work\nresources: {job_recovery: {max_restarts_on_errors: 3}}")
    assert world.status(job) == "FAILED"


def test_an_agent_that_returns_without_the_output_ends_its_keeping(world):
    agent = world.join("a")
    job = parked(world, agent)
    agent.connect()
    assert unsaved.kept().exists()
    agent.unsaved.clear()
    agent.connect()
    assert "is lost" in world.events(job)[-1]


def test_a_worker_cannot_report_the_output_of_another(world):
    first = world.join("a")
    job = world.submit()
    second = world.join("b")
    first.park(job)
    second.unsaved, first.unsaved = first.unsaved, {}
    second.report()
    assert not UnsavedOutput.objects.exists()


def test_an_output_is_deleted_at_its_deadline_and_no_sooner(world):
    agent = world.join("a")
    job = parked(world, agent)
    age(world, days=6, hours=23)
    assert agent.unsaved
    age(world, hours=2)
    assert not agent.unsaved
    assert "was not saved by its deadline" in world.job(job)["failure_reason"]


def test_scaling_down_keeps_the_worker_and_uses_it_again(world):
    apply(world, "min_workers: 0, max_workers: 2, downscale_delay_seconds: 0")
    job = world.submit(pool="lab")
    (agent,) = provide(world)
    agent.park(job, WHY)
    agent.end(job, cause=Cause.UNSAVED)
    age(world, days=1)
    (shown,) = pools_out(world.admin, Pool.objects.filter(name="lab"))[0]["workers"]
    assert shown["status"] == "DRAINING" and "kept for an unsaved output until" in shown["detail"]
    agent.end(world.submit(pool="lab"))
    assert not asked_for() and agent.row.state == "ready"
    agent.unpark(Fate.SAVED)
    assert agent.row.state == "stopping"


def test_a_pool_that_shrinks_removes_another_worker(world):
    pool = apply(world)
    first, second = provide(world)
    drain(world.admin, first.row)
    parked(world, second, pool="lab")
    undrain(world.admin, first.row)
    resize_pool(world.admin, pool, 1)
    world.settle()
    assert (first.row.state, second.row.status) == ("stopping", "READY")


@pytest.mark.parametrize("mode", ["rolling", "blue_green"])
def test_updates_go_on_around_a_kept_worker(world, mode):
    apply(world, "workers: 1")
    (old,) = provide(world)
    parked(world, old, pool="lab")
    for number in (2, 3):
        apply(world, "workers: 1", f"v{number}", mode=mode)
        provide(world)
        assert versions() == [number] and old.row.state == "ready"
    age(world, days=8)
    assert old.row.state == "stopping"


def test_a_worker_that_joined_by_hand_still_takes_a_new_version(world):
    actions.create_pool(world.admin, "lab")
    agent = world.join("a", pool="lab")
    parked(world, agent, pool="lab")
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nsetup: v1")
    world.settle()
    assert versions() == [1]


def test_a_kept_worker_whose_disk_is_full_gets_a_stand_in(world):
    apply(world, "workers: 1")
    (full,) = provide(world)
    parked(world, full, pool="lab")
    full.report(health="the disk is full")
    world.settle()
    assert len(provide(world)) == 1 and full.row.state == "ready"


def test_a_lost_worker_is_kept_and_gets_a_stand_in(world, settings):
    apply(world, "workers: 1")
    (lost,) = provide(world)
    parked(world, lost, pool="lab")
    lost.cut_off()
    world.wait(settings.WORKER_LOST_AFTER + 20)
    (stand_in,) = provide(world)
    assert lost.row.status == "LOST"
    lost.connect()
    world.settle()
    assert (lost.row.status, stand_in.row.state) == ("READY", "stopping")


def test_a_rented_machine_is_kept_for_hours_and_the_owner_is_told_the_cost(sky):
    job, _ = rented(sky, price=1.5)
    message = sky.world.job(job)["failure_reason"]
    assert f"kept for it until {sky.world.now + timedelta(hours=6):%Y-%m-%d %H}" in message
    assert "$1.50 an hour, up to $9.00" in message
    age(sky.world, hours=5)
    sky.run()
    assert sky.machines
    age(sky.world, hours=1, minutes=1)
    sky.run()
    assert not sky.machines and not Pool.objects.filter(job_id=job, removed_at=None).exists()
    assert "was not saved by its deadline" in sky.world.events(job)[-1]


def test_a_clusters_worker_is_kept_for_as_long_as_the_setting_says(sky, settings):
    settings.UNSAVED_MACHINE_KEPT = 3600
    job, _ = rented(sky, "kubernetes/lab")
    assert sky.machines and "$" not in sky.world.job(job)["failure_reason"]
    age(sky.world, minutes=61)
    sky.run()
    assert not sky.machines


def test_a_price_that_an_admin_set_makes_a_worker_rented(world):
    pool = apply(world, "workers: 1")
    Price.objects.create(pool=pool, hourly=2, since=world.now)
    job = parked(world, provide(world)[0], pool="lab")
    assert "$2.00 an hour, up to $12.00" in world.job(job)["failure_reason"]


def test_a_rented_machine_goes_once_its_output_is_saved(sky):
    rented(sky, price=1)[1].unpark(Fate.SAVED)
    sky.run()
    assert not sky.machines


def test_a_rented_machine_that_is_silent_or_has_failed_is_still_kept(sky, settings):
    _, agent = rented(sky, price=1)
    agent.cut_off()
    sky.run(settings.WORKER_LOST_AFTER + 200)
    assert agent.row.lost_at and sky.machines
    Worker.objects.filter(id=agent.worker_id).update(state="failed")
    sky.run(60)
    assert sky.machines


def test_a_machine_that_is_taken_away_takes_the_output_with_it(sky):
    job, agent = rented(sky, price=1)
    sky.stop(agent)
    sky.run(60)
    assert "is lost" in sky.world.events(job)[-1]


@pytest.mark.parametrize("whole_pool", [True, False])
def test_removal_by_hand_says_what_would_be_lost_and_needs_a_flag(world, whole_pool):
    pool = apply(world, "workers: 1")
    (agent,) = provide(world)
    job = parked(world, agent, pool="lab")
    remove, target = (actions.bring_down, pool) if whole_pool else (actions.remove_worker, agent.row)
    with pytest.raises(Conflict, match=rf"only copy of the output of job {job} \(3 MiB\).*--discard-unsaved"):
        remove(world.admin, target)
    remove(world.admin, target, discard_unsaved=True)
    world.settle()
    assert agent.row.state == "stopping"
    assert "was discarded" in world.events(job)[-1]


def test_a_pool_that_is_brought_down_waits_for_the_saves_of_the_jobs_that_it_ends(world):
    pool = apply(world, "workers: 1")
    (agent,) = provide(world)
    job = world.submit(pool="lab")
    actions.bring_down(world.admin, pool, force=True)
    agent.park(job)
    world.settle()
    assert world.job(job)["end_at"] and agent.row.state == "ready"
    agent.unpark(Fate.SAVED)
    assert agent.row.state == "stopping"


def cut_off_after(sky, settings, more="", **status):
    """Returns a job, its agent and its node. The agent sent this SaveStatus from a rented machine, and is now lost."""
    sky.add("aws/main", price=1)
    job = sky.submit("infra: aws", more)
    agent, *others = sky.running
    (node := Node(agent)).status(**status)
    for other in others:
        other.end()
    agent.cut_off()
    sky.run(settings.WORKER_LOST_AFTER + 200)
    return job, agent, node


@pytest.mark.parametrize("status", [{"last_for": 3, "total": 5 << 30}, {"error": WHY}])
def test_a_rented_machine_that_is_cut_off_before_its_save_is_waited_for(sky, settings, status):
    job, agent, node = cut_off_after(sky, settings, **status)
    assert agent.row.lost_at and len(sky.machines) == 1
    reason = sky.world.job(job)["pending_reason"]
    assert "Waiting for lost worker" in reason and "$1.00 an hour, up to $6.00" in reason
    agent.connect()
    assert node.save({"model": "done"}, "final", is_last=True) == 204
    sky.finish()
    assert (sky.world.status(job), saved(job)) == ("SUCCEEDED", {"model": "done"})
    assert not sky.machines and not any("is lost" in one for one in sky.world.events(job))


def test_a_gang_waits_for_the_one_node_whose_last_save_is_cut_off(sky, settings):
    job, agent, _ = cut_off_after(sky, settings, "num_nodes: 2", last_for=3)
    assert "Waiting for lost worker" in sky.world.job(job)["pending_reason"]
    agent.end()
    agent.connect()
    sky.run()
    assert sky.world.status(job) == "SUCCEEDED"


@pytest.mark.parametrize("how", ["deadline", "by hand", "machine gone"])
def test_a_task_runs_again_once_its_cut_off_machine_is_given_up(sky, settings, how):
    job, agent, _ = cut_off_after(sky, settings, last_for=3)
    if how == "deadline":
        settings.UNSAVED_MACHINE_KEPT = 1
    elif how == "by hand":
        actions.remove_worker(sky.world.admin, agent.row, discard_unsaved=True)
    else:
        sky.stop(agent)
    sky.run(120)
    assert (sky.world.status(job), agent.row.state, len(sky.machines)) == ("RUNNING", "gone", 1)


def test_a_machine_that_is_cut_off_with_nothing_unsaved_is_not_kept(sky, settings):
    job, agent, _ = cut_off_after(sky, settings, done=1, total=2)
    sky.run(120)
    assert (sky.world.status(job), agent.row.state) == ("RUNNING", "gone")


def test_a_job_that_goes_on_after_a_break_gets_a_new_deadline_for_its_last_save(sky, settings):
    job, agent, _ = cut_off_after(sky, settings, error=WHY)
    age(sky.world, hours=5)
    agent.connect()
    sky.run()
    agent.park(job, WHY)
    sky.finish(cause=Cause.UNSAVED)
    age(sky.world, hours=5)
    sky.run()
    assert sky.machines and agent.unsaved


def test_a_silent_machine_is_not_kept_for_an_attempt_that_has_been_superseded(sky, settings):
    sky.add("aws/main", price=1)
    job = sky.submit("infra: aws, job_recovery: {max_restarts_on_errors: 1}")
    (agent,) = sky.running
    agent.park(job, WHY)
    agent.end(exit_code=1)
    agent.cut_off()
    sky.run(settings.WORKER_LOST_AFTER + 200)
    age(sky.world, seconds=0)
    sky.run(120)
    assert (sky.world.status(job), agent.row.state) == ("RUNNING", "gone")


@pytest.mark.parametrize("is_rented", [True, False])
def test_a_last_save_waits_for_a_full_server_for_as_long_as_its_machine_is_kept(world, monkeypatch, is_rented):
    pool = apply(world, "workers: 1")
    Price.objects.create(pool=pool, hourly=2 * is_rented, since=world.now)
    (agent,) = provide(world)
    job, node = world.submit(pool="lab"), Node(agent)
    monkeypatch.setattr(chunks, "is_short_of_space", lambda *arguments: True)
    advice = [node.status(last_for=waited)["detach"] for waited in (10, 100, 200, 6 * 3600)]
    assert advice == [False, False, False, is_rented]
    assert sum("$2.00 an hour, up to $12.00" in one for one in world.events(job)) == is_rented
    monkeypatch.setattr(chunks, "is_short_of_space", lambda *arguments: False)
    assert not node.status(last_for=7 * 3600)["detach"]
    node.save({"model": "done"}, "final", is_last=True)
    assert not unsaved.kept().exists()
