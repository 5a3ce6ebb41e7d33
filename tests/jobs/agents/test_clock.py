"""Heartbeat timeouts and other timers must stay correct when the server's clock jumps."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from jobs.actions.cancel import cancel
from jobs.agents.reports import PendingReports, record_reports
from jobs.models import Job
from jobs.scheduler import loop as scheduler_loop
from pools.apply import apply_pool
from pools.models import Pool, Worker

HOUR, WEEK = 3600, 7 * 86_400


@pytest.fixture
def jump(world, monkeypatch):
    """Moves the clock. The web process notices only at the next `world.wait`."""
    monkeypatch.setattr("tests.support.world.timezone", SimpleNamespace(now=lambda: world.now))

    def by(seconds):
        world.now += timedelta(seconds=seconds)

    return by


@pytest.mark.parametrize("seconds", [-HOUR, -WEEK, HOUR])
def test_a_worker_that_is_cut_off_after_a_jump_is_lost_on_time(world, jump, seconds):
    silent, heard = world.join("silent"), world.join("heard")
    world.wait(200)
    jump(seconds)
    world.wait(10)
    silent.cut_off()
    world.wait(110)
    assert silent.row.status == "READY"
    world.wait(20)
    assert (silent.row.status, heard.row.status) == ("LOST", "READY")


def test_silence_before_a_jump_back_still_counts(world, jump):
    agent = world.join("a")
    agent.cut_off()
    world.wait(100)
    jump(-HOUR)
    world.wait(10)
    assert agent.row.status == "READY"
    world.wait(30)
    assert agent.row.status == "LOST"


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_no_worker_is_lost_before_the_web_process_has_noticed_the_jump(world, jump, seconds):
    reconnecting, reporting = world.join("a"), world.join("b")
    world.wait(200)
    jump(seconds)
    reconnecting.connect()
    reporting.report()
    scheduler_loop.run_pass(world.now)
    assert (reconnecting.row.status, reporting.row.status) == ("READY", "READY")


def test_a_report_from_before_the_jump_that_is_recorded_after_it_delays_no_loss(world, jump):
    agent, news = world.join("a"), PendingReports(world.now)
    jump(-HOUR)
    world.wait(10)
    record_reports({agent.connection: news}, world.now)
    agent.cut_off()
    world.wait(130)
    assert agent.row.status == "LOST"


def test_a_worker_that_was_lost_before_a_jump_back_stays_lost_until_it_returns(world, jump):
    agent = world.join("a")
    agent.cut_off()
    world.wait(130)
    jump(-HOUR)
    world.wait(20)
    assert agent.row.status == "LOST"
    agent.connect()
    world.wait(10)
    assert agent.row.status == "READY"


def test_a_cancel_from_before_a_jump_back_is_carried_out(world, jump):
    cancel(world.admin, [job := world.submit()])
    jump(-HOUR)
    world.wait(10)
    assert world.status(job) == "CANCELLED"


def test_a_job_that_rests_before_a_restart_does_not_wait_for_the_clock(world, jump):
    agent = world.join("a")
    job = world.submit("run: work\nresources: {job_recovery: {max_restarts_on_errors: 1}}")
    agent.end(exit_code=1)
    assert Job.objects.get(id=job).tasks.get().state == "resting"
    jump(-HOUR)
    world.wait(60)
    assert world.status(job) == "RUNNING"


def test_a_worker_is_set_aside_for_ten_minutes_whatever_the_clock_says(world, jump):
    agent = world.join("a")
    agent.broken = "no disk"
    world.submit(num_jobs=3)
    agent.broken = ""
    jump(-HOUR)
    world.wait(580)
    assert agent.row.status == "NOT_READY"
    world.wait(40)
    assert agent.row.status == "READY"


def test_a_pool_shrinks_after_its_delay_whatever_the_clock_says(world, jump):
    apply_pool(world.admin, "p", "pool: {min_workers: 0, max_workers: 1, downscale_delay_seconds: 60}")
    cancel(world.admin, [world.submit(pool="p")])
    world.wait(10)
    assert Pool.objects.get(name="p").size == 1
    jump(-HOUR)
    world.wait(80)
    assert Pool.objects.get(name="p").size == 0


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_a_new_machine_has_ten_minutes_to_join_whatever_the_clock_says(world, jump, seconds):
    apply_pool(world.admin, "p", "pool: {workers: 1}")
    world.settle()
    jump(seconds)
    world.settle()
    world.wait(580)
    assert Worker.objects.earliest("id").state == "provisioning"
    world.wait(40)
    assert Worker.objects.earliest("id").state == "failed"
