"""Lost workers, restarts and evictions, through the real scheduler on a clock that the test moves."""

from datetime import timedelta

import pytest

from jobs.agents.listening import record_listening
from pools import actions
from pools.maintenance.actions import drain, undrain
from skyweb.protocol import Cause

LOST = 130


def recovering(rule):
    return f"run: work\nresources: {{job_recovery: {{{rule}}}}}"


def test_a_lost_workers_job_starts_elsewhere_as_the_same_job(world):
    first, job_id = world.join("a"), world.submit()
    world.wait(50)
    first.cut_off()
    world.wait(110)
    assert world.status(job_id) == "RUNNING"
    world.wait(100)
    assert world.status(job_id) == "RECOVERING"
    assert "a (silent for too long)" in world.job(job_id)["pending_reason"]
    second = world.join("b")
    world.wait(30)
    assert second.running[0].env["SKYPILOT_TASK_ID"] == first.running[0].env["SKYPILOT_TASK_ID"]
    assert second.running[0].env["SKYWEB_ATTEMPT"] == "2"
    second.end()
    job = world.job(job_id)
    assert (job["status"], job["recovery_count"]) == ("SUCCEEDED", 1)
    assert job["job_duration"] == pytest.approx(80, abs=1)


def test_a_stale_attempt_is_stopped_and_its_result_ignored(world):
    first, jobs = world.join("a"), world.submit(num_jobs=2)
    second = world.join("b")
    first.cut_off()
    world.wait(LOST)
    first.end(jobs[0], exit_code=9)
    first.connect()
    world.settle()
    assert (first.running, second.job_ids, world.status(*jobs)) == ([], jobs, ["RUNNING"] * 2)
    assert first.row.status == "READY"


def test_a_worker_that_returns_before_any_successor_keeps_its_work(world):
    worker, jobs = world.join("a"), world.submit(num_jobs=2)
    worker.cut_off()
    world.wait(LOST)
    worker.end(jobs[0])
    worker.connect()
    world.settle()
    assert (world.status(*jobs), len(worker.assignments)) == (["SUCCEEDED", "RUNNING"], 2)
    assert world.job(jobs[1])["job_duration"] == pytest.approx(LOST, abs=1)


def test_a_returning_workers_jobs_are_not_started_again_while_they_wait_behind_other_due_jobs(world, monkeypatch):
    worker, jobs = world.join("a"), world.submit(num_jobs=4)
    worker.cut_off()
    world.wait(LOST)
    for job_id in jobs:
        worker.end(job_id)
    for module in ("jobs.scheduler.loop", "jobs.scheduler.state"):
        monkeypatch.setattr(f"{module}.BATCH_SIZE", 1)
    worker.connect()
    world.settle()
    assert (world.status(*jobs), len(worker.assignments)) == (["SUCCEEDED"] * 4, 4)


def test_silence_is_not_counted_while_the_server_is_down(world):
    worker, job_id = world.join("a"), world.submit()
    worker.cut_off()
    world.now += timedelta(hours=5)
    world.settle()
    record_listening(world.now)
    world.wait(110)
    assert world.status(job_id) == "RUNNING"
    world.wait(20)
    assert world.status(job_id) == "RECOVERING"


def test_when_all_fall_silent_together_the_server_suspects_itself_for_a_while(world):
    workers, job_id = [world.join(name) for name in "abc"], world.submit()
    for worker in workers:
        worker.cut_off()
    world.wait(500)
    assert world.status(job_id) == "RUNNING"
    world.wait(LOST)
    assert world.status(job_id) == "RECOVERING"


def test_an_exclusive_task_waits_until_its_old_attempt_is_known_dead(world):
    first, job_id = world.join("a"), world.submit(exclusive=True)
    second = world.join("b")
    first.cut_off()
    world.wait(LOST * 2)
    assert not second.running
    assert "may still be running on lost worker a" in world.job(job_id)["pending_reason"]
    actions.remove_worker(world.admin, first.row)
    world.settle()
    assert second.job_ids == [job_id]


def test_errors_restart_with_backoff_until_the_budget_is_spent(world):
    worker, job_id = world.join("a"), world.submit(recovering("max_restarts_on_errors: 2"))
    for backoff in (1, 2):
        worker.end(exit_code=1)
        world.wait(backoff - 0.5)
        assert "to try again" in world.job(job_id)["pending_reason"]
        world.wait(0.6)
        assert world.status(job_id) == "RUNNING"
    worker.end(exit_code=1)
    assert (world.status(job_id), world.job(job_id)["recovery_count"]) == ("FAILED", 2)


def test_listed_exit_codes_use_no_restart(world):
    worker, job_id = world.join("a"), world.submit(recovering("recover_on_exit_codes: [33]"))
    for _ in range(3):
        worker.end(exit_code=33)
        world.wait(10)
    assert (world.status(job_id), world.job(job_id)["tasks"][0]["errors"]) == ("RUNNING", 0)
    worker.end(exit_code=1)
    assert world.status(job_id) == "FAILED"


@pytest.mark.parametrize(("strategy", "next_worker"), [("EAGER_NEXT_REGION", "b"), ("FAILOVER", "a")])
def test_the_strategy_chooses_where_to_try_next(world, strategy, next_worker):
    worker, job_id = world.join("a"), world.submit(recovering(f"strategy: {strategy}, max_restarts_on_errors: 1"))
    world.join("b", cpus=8 if next_worker == "b" else 1)  # Best fit alone would choose the other worker.
    worker.end(exit_code=1)
    world.wait(2)
    assert world.job(job_id)["tasks"][0]["attempts"][1]["nodes"][0]["worker"] == next_worker


def test_a_task_that_keeps_losing_workers_fails_and_lists_them_but_drains_do_not_count(world):
    job_id = world.submit(max_lost_workers=3)
    for name in ("drained", "a", "also-drained", "b", "c"):
        worker = world.join(name)
        world.wait(5)
        assert worker.job_ids == [job_id]
        drain(world.admin, worker.row) if "drained" in name else worker.cut_off()
        world.wait(LOST)
    job = world.job(job_id)
    assert (job["status"], job["tasks"][0]["evictions"], job["tasks"][0]["errors"]) == ("FAILED", 2, 0)
    assert job["failure_reason"].endswith("a, b and c.")


def test_evictions_have_a_limit_of_their_own(world):
    worker, job_id = world.join("a"), world.submit(max_evictions=0)
    drain(world.admin, worker.row)
    world.settle()
    assert "max_evictions" in world.job(job_id)["failure_reason"]


def test_a_gentle_drain_lets_jobs_finish(world):
    worker, running = world.join("a"), world.submit()
    drain(world.admin, worker.row, evict=False)
    waiting = world.submit()
    assert world.status(running, waiting) == ["RUNNING", "PENDING"]
    undrain(world.admin, worker.row)
    world.settle()
    assert world.status(waiting) == "RUNNING"


def test_a_time_limit_spans_attempts_but_not_waiting_and_is_never_retried(world):
    job_id = world.submit(recovering("max_restarts_on_errors: 5"), time_limit="100s")
    world.wait(200)
    worker = world.join("a")
    world.wait(30)
    worker.end(exit_code=1)
    world.wait(2)
    assert [one.time_limit for one in worker.assignments.values()] == pytest.approx([100, 70], abs=0.5)
    worker.end(cause=Cause.TIME_LIMIT)
    assert world.status(job_id) == "FAILED"


def test_the_failed_rank_is_named_and_the_others_are_stopped(world):
    workers, job_id = [world.join(name) for name in "abc"], world.submit(num_nodes=3)
    next(one for one in workers if one.running[0].run_env["SKYPILOT_NODE_RANK"] == "1").end(exit_code=5)
    job = world.job(job_id)
    assert (job["status"], job["exit_code"], [one.running for one in workers]) == ("FAILED", 5, [[]] * 3)
    assert "exit code 5 on node rank 1" in job["failure_reason"]


def test_a_lost_node_outranks_the_crash_that_it_causes(world):
    first, second = world.join("a"), world.join("b")
    job_id = world.submit(num_nodes=2)
    first.cut_off()
    second.end(exit_code=1)
    world.wait(LOST)
    task = world.job(job_id)["tasks"][0]
    assert (task["status"], task["errors"], task["lost_workers"]) == ("RECOVERING", 0, ["a"])


def test_a_worker_that_fails_every_launch_is_set_aside_and_all_jobs_succeed(world):
    broken, good = world.join("broken", cpus=1), [world.join(name, cpus=2) for name in "ab"]
    broken.broken = "No space left on device"
    jobs = world.submit(num_jobs=20)
    while busy := [worker for worker in good if worker.running]:
        busy[0].end()
        world.wait(1)
    assert world.status(*jobs) == ["SUCCEEDED"] * 20
    assert broken.row.condition == ("NOT_READY", "set aside after failing to launch jobs: No space left on device")
    assert len(broken.assignments) == 3


def test_failing_scripts_set_no_worker_aside(world):
    worker = world.join("a", cpus=1)
    for _ in world.submit(num_jobs=6):
        worker.end(exit_code=1)
    assert worker.row.status == "READY"


def test_an_unhealthy_worker_takes_no_job_until_it_is_put_back(world):
    worker = world.join("a")
    actions.set_health_check(world.admin, worker.row.pool, "nvidia-smi", 30)
    world.settle()
    assert worker.health_check.script == "nvidia-smi"
    worker.report(health="exit code 9")
    job_id = world.submit()
    assert "its health check fails: exit code 9" in world.job(job_id)["pending_reason"]
    undrain(world.admin, worker.row)
    world.settle()
    assert world.status(job_id) == "RUNNING"


def test_callbacks_run_in_order_on_a_worker_and_never_hold_the_job_up(world):
    worker = world.join("a", cpus=1)
    job_id = world.submit("run: work\nevent_callback: notify\nsecrets: {KEY: hidden-value}")
    worker.end(job_id)
    assert world.status(job_id) == "SUCCEEDED"
    told = []
    while worker.running:
        (callback,) = worker.running
        assert (callback.run, callback.secrets, callback.time_limit) == ("notify", {}, 60)
        told.append(callback.env["JOB_STATUS"])
        worker.end(exit_code=int(told[-1] == "STARTED"), output=b"no route")
    assert told == ["SUBMITTED", "STARTING", "STARTED", "SUCCEEDED"]
    assert world.events(job_id)[-1].endswith("failed with exit code 1 on worker a. Its last output: no route")
