"""Jobs through the real scheduler: starting, ending, stages, groups and cancels."""

import pytest

from jobs.actions.cancel import cancel
from jobs.actions.submit import Launch, submit
from jobs.agents.reports import PendingReports, record_reports
from jobs.models import Job, Submission
from jobs.scheduler import loop as scheduler_loop
from pools.maintenance.actions import drain
from skyweb.base.errors import Forbidden, Refused
from skyweb.protocol import Cause, Observation, Phase, Report
from skyweb.spec import SpecError

PIPELINE = "name: p\n---\nname: a\nrun: one\n---\nname: nothing\n---\nname: c\nresources: {cpus: 3}\nrun: three\n"
GROUP = """
name: g
execution: parallel
primary_tasks: [train]
termination_delay: 30s
---
{name: store, run: serve, resources: {cpus: 4, job_recovery: {max_restarts_on_errors: 1}}}
---
{name: train, run: fit, resources: {cpus: 4}}
"""


def task_statuses(world, job_id):
    return [task["status"] for task in world.job(job_id)["tasks"]]


def test_a_job_waits_for_a_worker_runs_and_succeeds(world):
    job_id = world.submit()
    assert "it has none" in world.job(job_id)["pending_reason"]
    worker = world.join("a")
    assert world.status(job_id) == "RUNNING"
    world.wait(20)
    worker.end()
    job = world.job(job_id)
    assert (job["status"], job["exit_code"], job["recovery_count"]) == ("SUCCEEDED", 0, 0)
    assert job["job_duration"] == pytest.approx(20, abs=0.1)
    assert [event.status for event in Job.objects.get().events.order_by("id")] == [
        *("PENDING", "STARTING", "RUNNING", "SUCCEEDED")
    ]


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [
        ({"exit_code": 7}, "FAILED", "`run` failed with exit code 7 on worker a."),
        ({"exit_code": 3, "in_setup": True}, "FAILED_SETUP", "`setup` failed with exit code 3 on worker a."),
        ({"exit_code": 137, "signal": "SIGKILL"}, "FAILED", "`run` was killed by signal SIGKILL with exit code 137"),
        ({"exit_code": 137, "cause": Cause.OUT_OF_MEMORY}, "FAILED", "`run` ran out of memory on worker a."),
        ({"exit_code": 143, "cause": Cause.TIME_LIMIT}, "FAILED", "Stopped at its time limit."),
    ],
)
def test_a_failed_job_says_why(world, ending, status, reason):
    worker, job_id = world.join("a"), world.submit()
    worker.end(**ending)
    job = world.job(job_id)
    assert (job["status"], job["exit_code"]) == (status, ending["exit_code"])
    assert job["failure_reason"].startswith(reason)


def test_a_script_sees_skypilots_variables(world):
    worker = world.join("a", gpus=["L4"] * 2)
    job_id = world.submit("name: train\nenvs: {A: b}\nresources: {accelerators: 'L4:0.5'}\nrun: work")
    (given,) = worker.running
    assert given.env["SKYPILOT_TASK_ID"].startswith("sky-managed-2")
    assert given.env["SKYPILOT_TASK_ID"].endswith(f"_train_{job_id}-0")
    expected = {"A": "b", "SKYPILOT_USER": "admin", "SKYPILOT_JOB_RANK": "0", "SKYPILOT_NUM_JOBS": "1"}
    assert given.env.items() >= (expected | {"SKYPILOT_NUM_NODES": "1", "SKYWEB_ATTEMPT": "1"}).items()
    assert given.run_env["SKYPILOT_NUM_GPUS_PER_NODE"] == given.setup_env["SKYPILOT_SETUP_NUM_GPUS_PER_NODE"] == "1"
    assert (given.run_env["SKYPILOT_NODE_IPS"], given.gpus) == ("a.test", [0])


def test_with_no_resources_a_job_is_one_cpu_but_a_whole_worker_in_a_named_pool(world):
    """Two jobs that state no resources follow the documented default."""
    worker = world.join("a", cpus=2, gpus=["L4"])
    assert world.status(*world.submit(num_jobs=2)) == ["RUNNING", "RUNNING"]
    worker.end(), worker.end()
    assert world.status(*world.submit(num_jobs=2, pool="default")) == ["RUNNING", "PENDING"]
    assert worker.running[0].gpus == [0]


def test_a_gpu_is_given_out_again_only_when_the_cancelled_job_is_gone(world):
    worker = world.join("a", gpus=["L4"])
    first, second = world.submit(gpus="L4"), world.submit(gpus="L4")
    worker.slow_stop = True
    cancel(world.admin, [first])
    world.wait(60)
    assert world.status(first, second) == ["CANCELLING", "PENDING"]
    worker.end(first, cause=Cause.STOPPED)
    assert world.status(first, second) == ["CANCELLED", "RUNNING"]
    assert world.job(first)["failure_reason"] == "Cancelled by admin."


def test_an_acknowledged_cancel_wins_over_a_success_in_flight(world):
    worker, job_id = world.join("a"), world.submit()
    cancel(world.admin, [job_id])
    worker.end()
    assert world.status(job_id) == "CANCELLED"


def test_no_member_of_a_large_cancelled_array_starts_while_the_scheduler_catches_up(world):
    worker = world.join("a")
    array = submit(world.admin, Launch("run: work", num_jobs=1600)).array
    cancel(world.admin, [array])
    world.settle()
    assert not worker.assignments
    assert set(Job.objects.values_list("status", flat=True)) == {"CANCELLED"}


def test_a_large_cancel_does_not_hold_up_a_later_one(world, monkeypatch):
    monkeypatch.setattr("jobs.scheduler.state.BATCH_SIZE", 2)
    members, other = world.submit(num_jobs=10), world.submit()
    cancel(world.admin, members)
    cancel(world.admin, [other])
    scheduler_loop.run_pass()
    assert world.status(members[-1], other) == ["CANCELLING", "CANCELLED"]


def test_a_new_job_is_not_given_the_reason_for_which_an_earlier_one_waited(world):
    world.submit()
    world.join("a")
    (unseen,) = submit(world.admin, Launch("run: work")).job_ids
    assert world.job(unseen)["pending_reason"] == "Waiting for the scheduler to look at it."


def test_a_job_is_not_said_to_wait_for_a_worker_that_it_would_not_fit(world):
    job_id, small = world.submit(cpus="8"), world.join("small")
    drain(world.admin, small.row)
    world.settle()
    assert world.job(job_id)["pending_reason"].startswith("Waiting for more or larger workers: it needs 8 CPUs")
    drain(world.admin, world.join("large", cpus=8).row)
    world.settle()
    assert "large (drained)" in world.job(job_id)["pending_reason"]


def test_stages_run_in_order_with_their_own_resources_and_an_empty_one_succeeds(world):
    worker, job_id = world.join("a"), world.submit(PIPELINE)
    assert task_statuses(world, job_id) == ["RUNNING", "PENDING", "PENDING"]
    worker.end()
    assert task_statuses(world, job_id) == ["SUCCEEDED", "SUCCEEDED", "RUNNING"]
    assert world.job(job_id)["tasks"][2]["attempts"][0]["nodes"][0]["cpus"] == 3
    worker.end()
    assert world.status(job_id) == "SUCCEEDED"


def test_a_failed_stage_cancels_the_rest(world):
    worker, job_id = world.join("a"), world.submit(PIPELINE)
    worker.end(exit_code=2)
    assert task_statuses(world, job_id) == ["FAILED", "CANCELLED", "CANCELLED"]
    assert world.job(job_id)["failure_reason"] == "Task a: `run` failed with exit code 2 on worker a."


def test_no_rank_starts_alone_and_run_waits_for_every_setup(world):
    """Two workers, one busy, and a job of two nodes."""
    first, blocker = world.join("a"), world.submit(cpus=4)
    second = world.join("b")
    second.slow_setup = True
    gang = world.submit("num_nodes: 2\nsetup: prepare\nrun: work", cpus=4)
    assert not second.running
    assert "start together" in world.job(gang)["pending_reason"]
    assert second.row.held_for == gang
    first.end(blocker)
    assert [seen.phase.name for agent in (first, second) for seen in agent.seen.values()][1:] == ["READY", "SETUP"]
    second.finish_setup()
    assert [seen.phase.name for agent in (first, second) for seen in agent.seen.values()][1:] == ["RUNNING"] * 2
    ranks = {agent.running[0].run_env["SKYPILOT_NODE_RANK"]: agent.hello.address for agent in (first, second)}
    assert first.running[0].run_env["SKYPILOT_NODE_IPS"] == f"{ranks['0']}\n{ranks['1']}"


def test_a_group_starts_together_and_its_helper_is_stopped_after_the_delay(world):
    world.join("a"), world.join("b")
    blocker, job_id = world.submit(cpus=4), world.submit(GROUP)
    assert task_statuses(world, job_id) == ["PENDING", "PENDING"]
    cancel(world.admin, [blocker])
    world.settle()
    agents = {agent.running[0].run: agent for agent in world.agents}
    assert agents["fit"].running[0].env["SKYWEB_ADDRESSES_STORE"] == agents["serve"].hello.address
    agents["fit"].end()
    world.wait(20)
    assert (world.status(job_id), task_statuses(world, job_id)) == ("RUNNING", ["RUNNING", "SUCCEEDED"])
    world.wait(11)
    assert (world.status(job_id), task_statuses(world, job_id)) == ("SUCCEEDED", ["CANCELLED", "SUCCEEDED"])


def test_a_failed_primary_stops_the_helpers_at_once(world):
    world.join("a"), world.join("b")
    job_id = world.submit(GROUP)
    next(agent for agent in world.agents if agent.running[0].run == "fit").end(exit_code=1)
    assert (world.status(job_id), task_statuses(world, job_id)) == ("FAILED", ["CANCELLED", "FAILED"])


def test_a_member_recovers_alone_and_the_others_learn_its_new_address(world):
    world.join("a"), world.join("b")
    job_id = world.submit(GROUP)
    agents = {agent.running[0].run: agent for agent in world.agents}
    world.join("c")
    agents["serve"].end(exit_code=1)
    world.wait(2)
    assert [task["recovery_count"] for task in world.job(job_id)["tasks"]] == [1, 0]
    assert agents["fit"].hosts["store-0"] == "c.test"


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("run: x\nresources: {accelerators: 'H100:8'}", r"asks for H100:8, and pool default has 1 worker with 4 CPUs"),
        ("run: x\nnum_nodes: 2", "asks for 2 nodes of 1 CPU"),
        ("run: x\nresources: {image_id: 'docker:ubuntu'}", "with a container runtime"),
        ("run: x\nworkdir: .", "has not been uploaded"),
        ("run: x\nsecrets: {KEY: null}", "KEY"),
        ("pool: {workers: 1}", "describes a pool"),
        ("name: p\n---\n{name: a, run: x}\n---\n{name: a, run: x}", "a"),
        ("{run: x, resources: {priority: 1}}\n---\n{run: x, resources: {priority: 2}}", "priorit"),
    ],
)
def test_what_could_never_run_is_refused_and_makes_nothing(world, yaml, cause):
    world.join("a")
    with pytest.raises((Refused, SpecError), match=cause):
        world.submit(yaml)
    assert not Job.objects.exists()


def test_a_member_is_kept_off_a_worker_that_runs_as_the_servers_user(world):
    local = world.join("local", on_server=True)
    member = world.user("owner")
    with pytest.raises(Forbidden, match="join another machine"):
        world.submit(caller=member)
    world.join("remote", cpus=1)
    assert world.status(*world.submit(caller=member, num_jobs=2)) == ["RUNNING", "PENDING"]
    assert not local.assignments


def test_a_job_that_trips_a_fault_fails_alone(world, monkeypatch):
    worker = world.join("a")
    unlucky, other = world.submit(), world.submit()
    with monkeypatch.context() as patch:
        patch.setattr("jobs.planner.recovery.attempt_outcome", lambda *_: 1 / 0)
        worker.end(unlucky)
    worker.end(other)
    assert world.status(unlucky, other) == ["FAILED_CONTROLLER", "SUCCEEDED"]


@pytest.mark.parametrize(
    ("damage", "told"), [({"sealed_secrets": "garbled"}, "encryption.key"), ({"spec_json": {}}, "internal error")]
)
def test_a_job_that_cannot_be_described_says_so_and_holds_up_no_other(world, damage, told):
    worker = world.join("a")
    worker.cut_off()
    damaged, sound = world.submit(), world.submit()
    Submission.objects.filter(jobs=damaged).update(**damage)
    worker.connect()
    assert told in worker.running[0].setup
    assert sound in worker.job_ids


def test_an_exit_that_an_old_connection_also_reported_is_not_lost(world):
    agent = world.join("a")
    job, old = world.submit(), agent.connection
    agent.connect()
    news = {connection: PendingReports(world.now) for connection in (agent.connection, old)}
    for said in news.values():
        ends = [Observation(key, Phase.ENDED, cause=Cause.EXITED, exit_code=0) for key in agent.seen]
        said.add(Report(world.now.timestamp(), ends), world.now)
    record_reports(news, world.now)
    scheduler_loop.run_pass(world.now)
    assert world.status(job) == "SUCCEEDED"
