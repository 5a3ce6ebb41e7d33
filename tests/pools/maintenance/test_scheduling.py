"""What drains do to jobs, and when they make it safe to reboot."""

from datetime import timedelta

import pytest

from jobs.actions.cancel import cancel
from jobs.actions.submit import Launch, submit
from jobs.agents import clock
from jobs.models import Job
from jobs.queue.explain import why
from jobs.scheduler.loop import run_pass
from jobs.scheduler.prefetch import MIN_ARRAY_SIZE
from pools.actions import create_pool, remove_worker, set_health_check
from pools.apply import apply_pool
from pools.maintenance.actions import drain, undrain
from pools.maintenance.replies import drain_status
from pools.models import Drain, Pool
from pools.replies import pools_out
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.protocol import Fate
from users.models import Workspace


@pytest.fixture(autouse=True)
def long_steps(settings):
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 400, 1300


@pytest.fixture(params=["worker", "everything"])
def scope_of(request):
    """Returns a function from an agent to a scope that covers it. A pool's drain takes the paths of everything's."""
    return lambda agent: agent.row if request.param == "worker" else None


def limited(limit):
    return f"run: work\nconfig: {{skyweb: {{time_limit: {limit}}}}}"


def reason(world, job_id):
    return world.job(job_id)["pending_reason"]


def awaited(world, scope, caller=None):
    world.settle()
    status = drain_status(caller or world.admin, scope)
    assert status["safe"] == (not status["waiting_for"])
    return " ".join(status["waiting_for"])


def test_a_drain_evicts_with_its_reason_and_the_worker_is_drained_once_empty(world, scope_of):
    agent = world.join("a")
    job_id, agent.slow_stop = world.submit(), True
    drain(world.admin, scope := scope_of(agent), reason="new\x1b\nkernel")
    assert f"waiting for job {job_id} to end" in awaited(world, scope)
    assert agent.row.status == "DRAINING"
    assert any("Reason: new  kernel" in event for event in world.events(job_id))
    agent.end(exit_code=None, cause="stopped")
    assert (awaited(world, scope), agent.row.status) == ("", "DRAINED")
    assert "drained: new  kernel." in reason(world, job_id)
    undrain(world.admin, scope)
    assert agent.row.status == "READY"
    world.settle()
    assert world.status(job_id) == "RUNNING"


def test_only_a_job_whose_limit_would_cross_the_time_waits(world, scope_of):
    agent = world.join("a")
    drain(world.admin, scope := scope_of(agent), reason="new disks", at=world.now + timedelta(minutes=10))
    # The second would end in time, but its grace period would not.
    long, close, short, endless = [world.submit(yaml) for yaml in (*map(limited, ("1h", 590, "5m")), "run: work")]
    assert world.status(long, close, short, endless) == ["PENDING", "PENDING", "RUNNING", "RUNNING"]
    told = why(world.admin, Job.objects.get(id=long))
    assert told["place"] == 1 and "it will be drained at" in told["workers"][0]["missing"][0]
    assert all(part in told["reason"] for part in (Drain.objects.get().time_text, "new disks", "time limit"))
    agent.end(short)
    assert "The drain starts at" in awaited(world, scope)
    world.wait(601)
    assert (world.status(endless), awaited(world, scope)) == ("RECOVERING", "")


def test_a_requeued_job_starts_if_what_is_left_of_its_limit_ends_in_time(world):
    first, job_id = world.join("a"), world.submit(limited("20m"))
    world.wait(800)
    drain(world.admin, None, at=world.now + timedelta(minutes=10))
    drain(world.admin, first.row)
    fresh, second = world.submit(limited("20m")), world.join("b")
    assert (second.job_ids, world.status(fresh)) == ([job_id], "PENDING")


def test_a_scheduled_drain_can_be_replaced_or_cancelled(world):
    drain(world.admin, scope := world.join("a").row.pool, at=world.now + timedelta(minutes=1))
    first, second = world.submit(limited("10m")), world.submit(limited("1h"))
    drain(world.admin, scope, at=world.now + timedelta(minutes=30))
    world.settle()
    assert world.status(first, second) == ["RUNNING", "PENDING"]
    undrain(world.admin, scope)
    world.settle()
    assert (world.status(second), Drain.objects.count()) == ("RUNNING", 0)


def test_without_eviction_a_job_finishes_and_its_last_callback_runs_first(world):
    agent = world.join("a")
    job_id = world.submit("run: work\nevent_callback: tell")
    drain(world.admin, scope := agent.row.pool, evict=False, at=world.now + timedelta(minutes=1))
    world.wait(61)
    agent.end(job_id)
    callbacks = 0
    while agent.running:
        assert f"a callback of job {job_id}" in awaited(world, scope)
        agent.end()
        callbacks += 1
    assert (world.status(job_id), callbacks, awaited(world, scope)) == ("SUCCEEDED", 4, "")


def test_a_callback_that_comes_later_waits_for_the_undrain(world):
    agent = world.join("a")
    drain(world.admin, None)
    cancel(world.admin, [world.submit("run: work\nevent_callback: tell")])
    assert (awaited(world, None), agent.running) == ("", [])
    undrain(world.admin, None)
    world.settle()
    assert [one.run for one in agent.running] == ["tell"]


def test_the_reason_shows_when_only_some_workers_are_drained(world):
    world.join("busy", cpus=1)
    drain(world.admin, world.join("out").row, reason="bad fan")
    _, waiting = world.submit(num_jobs=2)
    assert reason(world, waiting).endswith("Worker out is drained: bad fan.")


def test_no_job_is_sent_ahead_once_its_limit_would_cross_the_time(world):
    world.now += timedelta(hours=1)  # Ahead of the real clock, so that the test alone decides how long jobs take.
    agent = world.join("a", cpus=1)
    world.submit(limited("1m"), num_jobs=MIN_ARRAY_SIZE)
    drain(world.admin, agent.row, at=world.now + timedelta(seconds=90))
    agent.end()
    assert Job.objects.filter(status="PENDING").count() == MIN_ARRAY_SIZE - 1


def test_later_workers_and_pools_are_covered_and_run_no_setup(world):
    drain(world.admin, None, reason="power cut")
    create_pool(world.admin, "lab")
    pool, _ = apply_pool(world.admin, "lab", "pool: {workers: 1}\nsetup: prepare")
    agent, job_id = world.join("a", pool="lab"), world.submit(pool="lab")
    assert (agent.row.status, agent.running) == ("DRAINED", [])
    assert reason(world, job_id) == "Waiting while every pool is drained: power cut."
    [shown] = pools_out(world.admin, [pool])
    assert (shown["status"], shown["workers"][0]["detail"]) == ("DRAINED", "drained: power cut")
    undrain(world.admin, None)
    world.settle()
    assert world.status(job_id) == "RUNNING"


def test_a_running_setup_is_awaited_and_a_new_version_goes_to_the_other_workers(world):
    create_pool(world.admin, "lab")
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nsetup: v1")
    out, other = world.join("out", pool="lab", slow_setup=True), world.join("other", pool="lab")
    drain(world.admin, out.row)
    assert "the pool's setup to end" in awaited(world, out.row)
    out.finish_setup()
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nsetup: v2")
    assert awaited(world, out.row) == ""
    assert [one.setup for agent in (out, other) for one in agent.running] == ["v1", "v2"]
    undrain(world.admin, out.row)
    world.settle()
    assert [one.setup for one in out.running] == ["v2"]


def test_the_health_script_rests_while_the_worker_is_safe_to_reboot(world):
    agent = world.join("a")
    set_health_check(world.admin, agent.row.pool, "nvidia-smi", 60)
    drain(world.admin, agent.row)
    assert (awaited(world, agent.row), agent.health_check) == ("", None)
    undrain(world.admin, agent.row)
    world.settle()
    assert agent.health_check.script == "nvidia-smi"


def test_an_unsaved_output_is_awaited(world):
    agent = world.join("a")
    agent.park(job_id := world.submit(), "the server's disk is full")
    agent.end(job_id)
    drain(world.admin, agent.row)
    assert f"the output of job {job_id} to be saved" in awaited(world, agent.row)
    assert agent.row.status == "DRAINING"
    agent.unpark(Fate.SAVED)
    assert awaited(world, agent.row) == ""


def test_a_lost_worker_is_awaited_only_if_it_had_work_and_private_jobs_are_not_named(world):
    busy = world.join("busy")
    submit(world.admin, Launch("run: work", workspace=Workspace.objects.create(name="lab", private=True).name))
    idle, pool = world.join("idle"), Pool.objects.get()
    busy.cut_off()
    idle.cut_off()
    drain(world.admin, pool)
    world.wait(1600)
    told = awaited(world, pool, world.user("outsider"))
    assert "idle" not in told and "another workspace's job" in told and "`skyweb pool remove default busy`" in told
    remove_worker(world.admin, busy.row)
    assert awaited(world, pool) == ""


def test_each_drain_is_lifted_only_by_its_own_undrain(world):
    owner = world.user("owner")
    pool = create_pool(owner, "lab")
    own, other = world.join("own", pool="lab"), world.join("other", pool="lab")
    drain(owner, own.row, evict=False)
    with pytest.raises(Conflict, match="Undrain worker own by name"):
        undrain(owner, pool)
    drain(world.admin, None)
    for scope in (pool, other.row):
        with pytest.raises(Conflict, match="Only an admin can lift that"):
            undrain(owner, scope)
    for action in (drain, undrain):
        with pytest.raises(Forbidden):
            action(owner, None)
    drain(owner, pool)
    assert "still comes under the drain of every pool" in undrain(owner, pool)
    assert [(one.row.status, one.row.evict) for one in (own, other)] == [("DRAINING", True)] * 2
    undrain(world.admin, None)
    assert [(one.row.status, one.row.evict) for one in (own, other)] == [("DRAINING", False), ("READY", False)]


def test_setting_the_clock_back_leaves_a_drain_in_force(world):
    agent = world.join("a")
    drain(world.admin, None)
    clock.set_back(timedelta(hours=1), earlier := world.now - timedelta(hours=1))
    run_pass(earlier)
    assert agent.row.status == "DRAINED"


def test_bad_terms_are_refused(world):
    for terms, message in [
        ({"at": world.now - timedelta(minutes=1)}, "UTC is in the past"),
        ({"at": world.now + timedelta(days=400)}, "more than a year ahead"),
        ({"reason": "x" * 201}, "Shorten it to 200"),
    ]:
        with pytest.raises(Refused, match=message):
            drain(world.admin, None, **terms)
    assert not Drain.objects.exists()
