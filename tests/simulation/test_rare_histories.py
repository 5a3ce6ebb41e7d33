"""Scripted orders of events that the random histories reach too rarely."""

import pytest
from django.conf import settings

from jobs.actions.cancel import cancel
from pools.maintenance.actions import drain

GROUP = """
name: pair
execution: parallel
primary_tasks: [{primaries}]
---
name: trainer
resources: {{cpus: {cpus}, job_recovery: {{max_restarts_on_errors: {restarts}}}}}
run: train
---
name: server
resources: {{cpus: 1}}
run: serve
"""


def test_a_job_that_finished_on_a_lost_and_drained_worker_is_not_run_again(world):
    agent = world.join("only")
    job = world.submit()
    agent.cut_off()
    drain(world.admin, agent.row)
    agent.end(job)
    world.wait(settings.WORKER_LOST_AFTER + 20)
    assert world.status(job) == "RECOVERING"
    agent.connect()
    world.settle()
    assert (world.status(job), world.job(job)["recovery_count"]) == ("SUCCEEDED", 0)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_gang_whose_last_node_finished_while_it_was_cut_off_is_not_run_again(world, exclusive):
    near, far = world.join("near"), world.join("far")
    job = world.submit(num_nodes=2, exclusive=exclusive)
    far.cut_off()
    near.end(job)
    far.end(job)
    world.wait(settings.WORKER_LOST_AFTER + 20)
    assert world.status(job) == "RECOVERING"
    far.connect()
    world.settle()
    assert (world.status(job), world.job(job)["recovery_count"]) == ("SUCCEEDED", 0)


def test_a_group_that_is_cancelled_after_one_member_failed_ends_cancelled(world):
    agent = world.join("only")
    job = world.submit(GROUP.format(primaries="trainer, server", restarts=0, cpus=1))
    agent.end(job, exit_code=1)
    assert cancel(world.admin, [job]).job_ids == [job]
    world.settle()
    ended = world.job(job)
    assert (ended["status"], ended["failure_reason"]) == ("CANCELLED", "Cancelled by admin.")
    assert [task["status"] for task in ended["tasks"]] == ["FAILED", "CANCELLED"]


def test_a_group_member_does_not_wait_behind_a_job_that_waits_for_its_group(world):
    agent = world.join("only", cpus=4)
    group = world.submit(GROUP.format(primaries="trainer", restarts=1, cpus=1))
    large = world.submit(cpus=4, priority=1000)
    agent.end(group, exit_code=1)
    world.wait(10)
    assert [one.run for one in agent.running] == ["serve", "train"]
    assert world.status(group, large) == ["RUNNING", "PENDING"]


def test_two_groups_with_restarting_members_do_not_wait_for_each_other(world):
    agent = world.join("only", cpus=4)
    first, second = (world.submit(GROUP.format(primaries="trainer", restarts=1, cpus=cpus)) for cpus in (3, 2))
    agent.end(first, exit_code=1)  # The second group takes the room during the backoff.
    agent.end(second, exit_code=1)
    world.wait(10)
    assert world.status(first, second) == ["RECOVERING", "RUNNING"]
