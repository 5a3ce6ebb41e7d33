"""The server's side of saved environments and tools: `no_cache`, warm workers, and how such attempts end."""

from datetime import timedelta

import pytest

from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.submit import Launch, submit
from jobs.models import Allocation, Job, Notification, Warmth
from jobs.notifications.actions import set_destination
from jobs.scheduler import warmth
from pools import actions
from skyweb.protocol import Cause
from skyweb.spec import Overrides, parse
from tests.support.receiver import SECRET
from tests.support.uploading import snapshot_of, upload

TASK = "setup: build\nrun: work\n"
NO_CACHE = "config: {skyweb: {no_cache: true}}\n"
OUTDATED = {"cause": Cause.OUTDATED, "in_setup": True, "detail": "requirements.txt has changed."}


def test_no_cache_comes_from_the_file_or_the_flag_and_a_retry_may_change_it_without_starting_afresh(world):
    worker = world.join("a")
    job_id = world.submit(TASK)
    world.submit(TASK + NO_CACHE), world.submit(TASK + NO_CACHE, no_cache=False), world.submit(TASK, no_cache=True)
    worker.end(job_id, 1)
    [again] = retry(world.admin, [job_id], options=Retry(edits=Edits(Overrides(no_cache=True)))).job_ids
    world.settle()
    assert [one.no_cache for one in worker.assignments.values()] == [False, True, False, True, True]
    assert world.job(again)["origin"] == job_id


@pytest.mark.parametrize(
    ("text", "flag", "warning"),
    [
        (TASK + NO_CACHE, None, ""),
        ("run: work", True, "--no-cache: has no effect without `setup`"),
        (f"{TASK}---\nrun: work", True, ""),
        (f"{TASK}---\nrun: work\n{NO_CACHE}", None, "config.skyweb.no_cache: has no effect without `setup`"),
        ("pool: {workers: 1}\nsetup: build", True, "--no-cache: has no effect on a pool"),
    ],
)
def test_no_cache_warns_where_it_has_no_effect(text, flag, warning):
    warnings = parse(text, overrides=Overrides(no_cache=flag)).warnings
    assert [warning in str(one) for one in warnings] == [True] * bool(warning)


def test_a_node_is_told_the_cpus_that_it_asked_for_unless_it_has_the_whole_worker(world):
    actions.create_pool(world.admin, "lab")
    shared, whole = world.join("a"), world.join("b", pool="lab")
    world.submit(pool="lab"), world.submit(cpus="2.5"), world.submit()
    assert [one.cpus for one in shared.running + whole.running] == [2.5, 0, 0]


@pytest.mark.parametrize(("in_setup", "status"), [(True, "FAILED_SETUP"), (False, "FAILED")])
def test_a_missing_tool_fails_the_job_even_if_the_script_returned_0(world, in_setup, status):
    worker, job_id = world.join("a"), world.submit(TASK)
    worker.end(cause=Cause.NO_TOOL, in_setup=in_setup, detail="conda could not be fetched.")
    job = world.job(job_id)
    assert job["status"] == status
    assert job["failure_reason"].endswith("lacked a tool on worker a: conda could not be fetched.")


def test_outdated_environments_are_built_anew_at_no_cost_to_the_task(world):
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    worker = world.join("a")
    job_id = world.submit(TASK + "event_callback: tell", time_limit=100, notify="hook", notify_on="recovery")
    world.join("tighter", cpus=1)
    world.wait(10)
    worker.end(job_id, **OUTDATED)
    [again] = [one for one in worker.running if one.setup]
    assert (again.no_cache, again.time_limit) == (True, 100)
    job = world.job(job_id)
    [task] = job["tasks"]
    assert (job["status"], job["recovery_count"], task["errors"], task["evictions"]) == ("RUNNING", 0, 0, 0)
    assert task["attempts"][0]["end_reason"] == "outdated"
    assert world.events(job_id)[-3] == (
        "The saved environments on worker a were out of date: requirements.txt has changed."
        " Starting again to build them anew, which uses up no restart."
    )
    assert not Job.objects.get(id=job_id).events.filter(status="RECOVERING").exists()
    assert not Allocation.objects.filter(callback_event__startswith="RECOVER").exists()
    assert not Notification.objects.exists()


def test_a_task_with_outdated_environments_keeps_its_turn_only_that_once(world):
    worker, job_id = world.join("a", cpus=1), world.submit(TASK, max_restarts_on_errors=1)
    urgent = world.submit(priority=5)
    worker.end(job_id, **OUTDATED)
    assert worker.job_ids == [job_id]
    worker.end(job_id, 1)
    assert (worker.job_ids, world.status(job_id)) == ([urgent], "RECOVERING")
    worker.end(urgent)
    world.wait(5)
    assert (worker.running[0].no_cache, world.job(job_id)["recovery_count"]) == (True, 1)


def test_a_worker_that_reports_outdated_environments_again_cannot_make_the_task_loop(world):
    worker, job_id = world.join("a"), world.submit(TASK)
    worker.end(**OUTDATED), worker.end(**OUTDATED)
    assert world.status(job_id) == "FAILED_SETUP"


def test_a_gang_that_is_stopped_for_one_outdated_node_is_not_evicted(world):
    workers = [world.join(name, slow_setup=True) for name in "ab"]
    job_id = world.submit(TASK, num_nodes=2, max_evictions=0)
    spare = world.join("tighter", cpus=1)
    workers[1].end(**OUTDATED)
    assert [[one.no_cache for one in worker.running] for worker in (*workers, spare)] == [[True], [True], []]
    assert [one["end_reason"] for one in world.job(job_id)["tasks"][0]["attempts"]] == ["outdated", None]


def test_a_task_goes_to_the_worker_that_ran_its_owners_setup_or_else_its_workdir(world):
    def placed(text, caller=world.admin):
        uploads = {".": snapshot_of({"a": "b"}, lambda digest, data: None)} if "workdir" in text else {}
        submit(caller, Launch(text, uploads=uploads))
        world.settle()
        [worker] = [one for one in world.agents if one.running]
        worker.end()
        return worker.hello.name

    upload(world.admin, {"a": "b"})
    world.join("same setup", cpus=8)
    placed(TASK)
    world.join("same workdir", cpus=4)
    placed("workdir: .\nsetup: other\nrun: work")
    world.join("tightest", cpus=2)
    assert placed(TASK, world.user("stranger")) == placed("workdir: .\nrun: work") == "tightest"
    assert placed("workdir: .\nsetup: edited\nrun: work") == "same workdir"
    assert placed("workdir: .\nsetup: build\nrun: edited") == "same setup"

    Warmth.objects.update(used_at=world.now - warmth.WARM_FOR - timedelta(seconds=1))
    assert placed(TASK) == "tightest"
    warmth.delete_cold(world.now)
    assert Warmth.objects.count() == 1


def test_a_task_does_not_wait_for_its_warm_worker(world):
    warm, first = world.join("a", cpus=1), world.submit(TASK)
    cold, second = world.join("b"), world.submit(TASK)
    assert (warm.job_ids, cold.job_ids) == ([first], [second])
