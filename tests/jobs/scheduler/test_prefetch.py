"""Prefetching: the short jobs of a large array wait in lanes on their workers."""

from collections import Counter
from datetime import timedelta

import pytest

from jobs.actions.cancel import cancel
from jobs.models import Attempt, Job, Usage
from jobs.queue.actions import set_held, set_limit
from jobs.scheduler.prefetch import MAX_LANE_LENGTH, MIN_ARRAY_SIZE
from jobs.usage import meter
from pools.actions import set_preemption
from pools.maintenance.actions import drain
from pools.models import Pool
from pools.workers.rooms import load_rooms
from skyweb.protocol import Cause


@pytest.fixture
def agent(world):
    world.now += timedelta(hours=1)  # Ahead of the real clock, so that jobs take only the time that a test gives them.
    return world.join("a", cpus=2)


def statuses():
    return Counter(Job.objects.values_list("status", flat=True))


def seconds_charged():
    """Returns the seconds that fair share has charged for ended jobs, given that each held half of the pool."""
    return 2 * Pool.objects.get().recent_use[-1][-1]


def hand_back(agent, job_id):
    agent.end(job_id, exit_code=None, cause=Cause.HANDED_BACK)


def test_short_members_are_sent_ahead_and_a_lane_holds_one_share(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    assert statuses()["STARTING"] == 0
    agent.end(jobs[0])
    assert (statuses()["RUNNING"], statuses()["STARTING"]) == (2, 2 * MAX_LANE_LENGTH)
    assert load_rooms([agent.row])[agent.worker_id].used_cpus == 2
    assert world.job(jobs[3])["pending_reason"] == "Next in line on worker a."


def test_a_second_of_work_is_enough_in_a_lane_and_is_counted_from_its_start(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    world.wait(1)
    agent.end(jobs[0])
    assert statuses()["STARTING"] == 2
    world.wait(1)
    agent.end(jobs[1])
    world.wait(1)
    agent.end(jobs[3])
    assert seconds_charged() == pytest.approx(1 + 2 + 1, abs=0.01)


@pytest.mark.parametrize("case", ["small", "slow", "failed", "rival", "capped", "preemption", "max_failures"])
def test_nothing_is_sent_ahead_where_that_could_change_a_decision(world, agent, case):
    size = MIN_ARRAY_SIZE - (case == "small")
    jobs = world.submit(num_jobs=size, max_failures=5 if case == "max_failures" else None)
    if case == "slow":
        world.wait(2)
    elif case == "rival":
        world.submit(caller=world.user("ann"), num_jobs=5)
    elif case == "capped":
        set_limit(world.admin, "admin", None, {"max_jobs": 3})
    elif case == "preemption":
        set_preemption(world.admin, Pool.objects.get(), True)
    agent.end(jobs[0], exit_code=int(case == "failed"))
    assert (statuses()["RUNNING"], statuses()["STARTING"]) == (2, 0)


def test_one_that_is_handed_back_has_lost_nothing(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    agent.end(jobs[0])
    world.wait(3)
    hand_back(agent, jobs[3])
    job = world.job(jobs[3])
    assert (job["status"], job["recovery_count"], job["tasks"][0]["attempts"]) == ("PENDING", 0, [])
    other = world.join("b", cpus=1)
    assert other.job_ids == [jobs[3]]
    assert other.running[0].env["SKYWEB_ATTEMPT"] == "1"


def test_a_job_that_has_started_cannot_be_handed_back(world, agent):
    job = world.submit()
    hand_back(agent, job)
    assert world.job(job)["tasks"][0]["attempts"][0]["end_reason"] == "worker_lost"


def test_a_cancel_reaches_those_that_were_sent_ahead_and_charges_nothing_for_them(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    agent.end(jobs[0])
    world.wait(1)
    cancel(world.admin, jobs)
    world.settle()
    assert statuses() == {"SUCCEEDED": 1, "CANCELLED": MIN_ARRAY_SIZE - 1}
    assert Attempt.objects.filter(started_at=None).count() == 2 * MAX_LANE_LENGTH
    assert seconds_charged() == pytest.approx(2, abs=0.01)


def test_a_drain_costs_those_that_were_sent_ahead_nothing(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    agent.end(jobs[0])
    drain(world.admin, agent.row)
    world.settle()
    assert statuses() == {"SUCCEEDED": 1, "RECOVERING": 2, "PENDING": MIN_ARRAY_SIZE - 3}


def test_one_that_is_held_in_its_lane_stays_held_when_it_is_handed_back(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    agent.end(jobs[0])
    set_held(world.admin, jobs, True)
    hand_back(agent, jobs[3])
    assert world.join("b").job_ids == []


def test_those_that_wait_in_lanes_are_not_metered(world, agent):
    jobs = world.submit(num_jobs=MIN_ARRAY_SIZE)
    agent.end(jobs[0])
    world.wait(36)
    meter.advance()
    assert sum(Usage.objects.values_list("cpu_hours", flat=True)) == pytest.approx(0.02, abs=1e-4)
