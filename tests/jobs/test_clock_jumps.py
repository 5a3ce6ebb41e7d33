"""Periodic tasks continue when the server's clock jumps, and do nothing twice or early."""

from datetime import timedelta
from itertools import pairwise
from types import SimpleNamespace

import pytest

from jobs.actions.submit import Launch
from jobs.agents.listening import record_listening
from jobs.logs import files as log_files
from jobs.models import Job, JobCost, Notification, Schedule
from jobs.notifications.actions import send_test, set_destination
from jobs.retention import prune
from jobs.schedules import launcher
from jobs.schedules.actions import Timing, create_schedule
from jobs.schedules.api import schedule_detail, schedules_out
from jobs.usage import meter
from jobs.usage.prices import PriceIn, set_price
from skyweb.base import clock_jumps
from tests.jobs.notifications.test_notifications import deliver
from tests.jobs.schedules.test_schedules import HOUR, hourly
from tests.support.receiver import SECRET, receiving

WEEK = 168  # Hours.


def launches(launch_at, *hours):
    """Runs the launcher at each of these hours, and returns how many jobs each call created."""
    counts = [Job.objects.count()]
    for hour in hours:
        launch_at(hour)
        counts.append(Job.objects.count())
    return [after - before for before, after in pairwise(counts)]


def test_a_schedule_goes_on_after_the_clock_was_a_week_ahead(world):
    launch_at = hourly(world, overlap="allow")
    assert launches(launch_at, 0, WEEK, 0.5, 1, 1.5, 2) == [1, 1, 0, 1, 0, 1]
    schedule = Schedule.objects.get()
    assert [run["outcome"] for run in schedule_detail(schedule)["runs"]] == ["LAUNCHED"] * 4
    assert schedule_detail(schedule)["last_run"]["due_at"] == schedule.next_at - HOUR
    assert schedules_out([schedule])[0]["last_run"] == schedule_detail(schedule)["last_run"]
    assert launches(launch_at, WEEK - 1, WEEK, WEEK + 1) == [1, 0, 1]  # One of these ran early.


def test_a_run_that_is_due_as_the_clock_comes_back_is_launched(world):
    assert launches(hourly(world, overlap="allow", missed="skip"), WEEK + 0.5, 0, 1) == [0, 1, 1]


def test_a_clock_that_is_set_back_repeats_no_run(world):
    launch_at = hourly(world, overlap="allow")
    assert launches(launch_at, 0, 1, 2, 0.5, 1, 2, 3) == [1, 1, 1, 0, 0, 0, 1]


def test_a_jump_that_crowds_out_the_record_repeats_no_run(world):
    assert launches(hourly(world, overlap="allow"), 0, 5000, 0.02, 1) == [1, 1, 0, 1]


def test_a_clock_that_stays_far_back_stops_no_schedule_and_its_return_repeats_no_run(world):
    launch_at = hourly(world, overlap="allow")
    assert launches(launch_at, 0, -500_000.5, -500_000, -499_999, 0.5, 1) == [1, 0, 1, 1, 0, 1]


def test_no_run_is_made_up_for_a_time_before_the_schedule_existed(world):
    schedule, _ = create_schedule(world.admin, Launch("run: work"), Timing("@yearly"))
    launcher.launch_due(schedule.next_at - timedelta(days=3000))
    launcher.launch_due(schedule.next_at - timedelta(seconds=1))
    assert not Job.objects.exists() and not schedule.runs.exists()
    assert Schedule.objects.get().next_at == schedule.next_at


def test_a_jump_of_decades_is_not_walked_minute_by_minute(world, monkeypatch):
    schedule, _ = create_schedule(world.admin, Launch("run: work"), Timing("* * * * *"))
    steps, times_after = iter(range(5000)), launcher.cron.times_after
    monkeypatch.setattr(launcher.cron, "times_after", lambda *a: (at for at in times_after(*a) if next(steps) + 1))
    launcher.launch_due(schedule.next_at + timedelta(days=20_000))
    assert (schedule.runs.count(), Job.objects.count()) == (launcher.MAX_RUN_HISTORY, 1)


@pytest.mark.parametrize("jump", [timedelta(days=7), timedelta(days=-7)])
def test_a_notification_outlasts_a_jump(world, jump):
    with receiving(503, 503, 200) as receiver:
        set_destination(world.admin, "hook", receiver.url, SECRET)
        send_test(world.admin, "hook")
        for step in (timedelta(minutes=1), jump, timedelta(minutes=1) - jump):
            world.now += step
            record_listening(world.now)
            deliver(world)
        world.now += timedelta(minutes=1)
        deliver(world)
    assert Notification.objects.get().delivered_at


@pytest.fixture
def jump(world, monkeypatch):
    """Moves only the wall clock. The uptime still follows the world's time."""
    moved = SimpleNamespace(by=0)
    monkeypatch.setattr("django.utils.timezone.now", lambda: world.now)
    monkeypatch.setattr(clock_jumps, "time", SimpleNamespace(time=lambda: world.now.timestamp()))
    monkeypatch.setattr(clock_jumps, "uptime", lambda: world.now.timestamp() - moved.by)
    monkeypatch.setattr(clock_jumps, "detector", clock_jumps.JumpDetector())

    def move(hours):
        world.now, moved.by = world.now + hours * HOUR, moved.by + hours * 3600

    return move


def test_retention_believes_a_jump_forward_only_after_a_day(world, jump, settings):
    settings.KEEP = {"logs": (3, 0)}
    world.join("a").end(job_id := world.submit(), output=b"kept")
    log = log_files.path_of(Job.objects.get(id=job_id).allocations.get().id)
    jump(WEEK)
    for hours, is_kept in ((0, True), (23, True), (2, False)):
        world.now += hours * HOUR
        list(iter(prune.Rounds().step, False))
        assert log.exists() == is_kept


def test_no_job_pays_for_the_hours_that_a_clock_skipped(world, jump, settings):
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 1800, 1e7
    agent = world.join("a")
    set_price(world.admin, PriceIn(hourly=1, pool="default"))
    world.submit(pool="default")
    world.wait(3600)
    jump(WEEK)
    agent.report()
    meter.advance()
    assert JobCost.objects.get().cost == pytest.approx(1, abs=0.01)
