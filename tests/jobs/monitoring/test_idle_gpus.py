"""Flagging and stopping jobs whose GPUs stay idle."""

from datetime import timedelta

import pytest

from jobs.agents.listening import record_listening
from jobs.agents.reports import PendingReports, record_reports
from jobs.models import Notification
from jobs.notifications.actions import set_destination
from skyweb.protocol import Report, Sample
from tests.support.receiver import SECRET


@pytest.fixture(autouse=True)
def long_steps(settings):
    settings.HEARTBEAT = 30


def measure(world, seconds, uses):
    """Advances time, with GPU samples. `uses` maps an agent to the GPU use of each of its jobs, in order."""
    for _ in range(seconds // 30):
        world.now += timedelta(seconds=30)
        for agent, readings in uses.items():
            at, news = world.now.timestamp(), PendingReports(world.now)
            samples = [Sample(one.id, at, 1, 1, use) for one, use in zip(agent.running, readings, strict=False)]
            news.add(Report(at, samples=samples), world.now)
            record_reports({agent.connection: news}, world.now)
        record_listening(world.now)
        world.settle()


def flagged(world, *jobs):
    return [bool(world.job(job)["idle_since"]) for job in jobs]


def test_an_idle_job_is_flagged_or_stopped_and_the_others_are_left_alone(world, client):
    agent = world.join("a", cpus=8, gpus=["L4"] * 5)
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)  # These tests never send.
    idle = world.submit(gpus="L4", notify="hook")
    busy, unread = (world.submit(gpus="L4", idle_gpu_action="stop") for _ in range(2))
    ignored, stopped = (world.submit(gpus="L4", idle_gpu_action=action) for action in ("ignore", "stop"))
    readings = {agent: [4.9, 5, None, 0, 0]}
    measure(world, 600, readings)
    assert flagged(world, idle) == [False] and world.status(stopped) == "RUNNING"
    measure(world, 60, readings)
    assert flagged(world, idle, busy, unread, ignored) == [True, False, False, False]
    assert world.status(idle, busy, unread, ignored, stopped) == ["RUNNING"] * 4 + ["FAILED"]
    assert world.job(stopped)["failure_reason"] == "Stopped, because its GPUs had been under 5% use for 10m."
    client.force_login(world.admin.user)
    for path, words in (("/", "Idle GPUs"), ("/jobs/", "Idle GPUs"), (f"/jobs/{idle}/", "have been idle since")):
        assert words in client.get(path).text
    measure(world, 120, readings)
    assert [(one.job_id, one.payload["event"]) for one in Notification.objects.all()] == [(idle, "idle")]
    measure(world, 30, {agent: [80]})
    assert flagged(world, idle) == [False] and "Idle GPUs" not in client.get("/").text


def test_an_arrays_row_is_flagged_while_any_member_is(world, client, settings):
    agent = world.join("a", gpus=["L4"] * 3)
    first, busy, idle = world.submit(gpus="L4", num_jobs=3, idle_gpu_after="1m")
    agent.end(first)
    client.force_login(world.admin.user)
    for readings, shown in (([90, 0], True), ([90, 90], False), ([90, 0], True)):
        measure(world, 90, {agent: readings})
        assert ("Idle GPUs" in client.get("/jobs/").text) == shown
    settings.IDLE_GPU_ACTION = "stop"
    measure(world, 90, {agent: [90, 0]})
    assert world.status(busy, idle) == ["RUNNING", "FAILED"]


def test_setup_does_not_count(world):
    agent = world.join("a", gpus=["L4"], slow_setup=True)
    job = world.submit("setup: install\nrun: work", gpus="L4", idle_gpu_after="1m")
    measure(world, 150, {agent: [0]})
    agent.slow_setup = False
    for seen in agent.seen.values():
        seen.phase = type(seen.phase).RUNNING
    agent.report()
    measure(world, 60, {agent: [0]})
    assert flagged(world, job) == [False]
    measure(world, 30, {agent: [0]})
    assert flagged(world, job) == [True]


@pytest.mark.parametrize("between", [[], [None], [50]])
def test_a_gap_or_a_busy_reading_takes_the_flag_off_and_starts_the_count_again(world, between):
    agent = world.join("a", gpus=["L4"])
    job = world.submit("run: work\nconfig: {skyweb: {idle_gpu_after: 1m, idle_gpu_below: 20}}", gpus="L4")
    for seconds, readings, verdict in ((90, [15], True), (90, between, False), (60, [15], False), (30, [15], True)):
        measure(world, seconds, {agent: readings})
        assert flagged(world, job) == [verdict]


def test_a_gang_is_idle_only_when_all_its_nodes_are(world, settings):
    settings.IDLE_GPU_AFTER, settings.IDLE_GPU_ACTION = 60, "stop"
    first, second = (world.join(name, gpus=["L4"]) for name in "ab")
    job = world.submit(gpus="L4", num_nodes=2)
    for seconds, readings in ((120, [90]), (120, []), (60, [0])):
        measure(world, seconds, {first: [0], second: readings})
        assert world.status(job) == "RUNNING"
    measure(world, 30, {first: [0], second: [0]})
    assert world.status(job) == "FAILED" and not first.running + second.running
