"""Which workers take which jobs during a pool's update and after a rollback, and the time limit of its setup."""

import json
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from jobs.access import get_job
from jobs.agents.listening import record_listening
from jobs.models import Allocation
from jobs.queue.explain import why
from pools import actions
from pools.apply import apply_pool, resize_pool, rollback
from pools.models import Pool, Worker
from pools.replies import pools_out
from skyweb.protocol import Cause, Observation, Phase
from tests.jobs.scheduler.test_pools import apply, asked_for, version_of, versions


@pytest.fixture(autouse=True)
def few_heartbeats(settings):
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 200, 2000


def provide(world, slow_setup=False):
    """Makes the machines that the scheduler has asked for so far, and removes those that it has given up."""
    Worker.objects.filter(state__in=["stopping", "failed"]).exclude(infra="").update(machine_state="gone")
    world.settle()
    return [world.join(row.name, cpus=1, worker=row, slow_setup=slow_setup) for row in asked_for()]


def started(world, workers=2):
    apply(world, f"workers: {workers}")
    return provide(world)


def by_hand(world, count):
    actions.create_pool(world.admin, "lab")
    apply(world)
    return [world.join(f"w{number}", pool="lab", cpus=2) for number in range(count)]


def lab():
    return Pool.objects.get(name="lab")


def roll_back(world, to=None):
    rollback(world.admin, lab(), to)
    world.settle()


def progress(world):
    return pools_out(world.admin, [lab()])[0]["rollout"]


def test_earlier_jobs_go_on_using_old_workers_and_later_ones_say_why_they_wait(world):
    first, second = started(world)
    earlier = world.submit(pool="lab", num_jobs=3)
    apply(world, setup="v2")
    later = world.submit(pool="lab")
    [new] = provide(world, slow_setup=True)
    first.end(first.job_ids[0]), second.end(second.job_ids[0])
    assert (version_of(world, earlier[2]), world.status(later)) == (1, "PENDING")
    assert "launched after version 2 was applied" in world.job(later)["pending_reason"]
    assert why(world.admin, get_job(world.admin, later))["workers"][1]["missing"] == ["it runs an older version"]
    new.finish_setup()
    assert version_of(world, later) == 2


def test_a_second_apply_does_not_open_older_workers_but_a_rollback_does(world):
    started(world)
    apply(world, setup="v2")
    provide(world, slow_setup=True)
    job_id = world.submit(pool="lab")
    apply(world, setup="v3")
    assert world.status(job_id) == "PENDING"
    roll_back(world)
    assert (version_of(world, job_id), lab().version.number, progress(world)["status"]) == (1, 1, "DONE")
    assert apply(world, setup="v2").version.number == 4
    assert world.status(world.submit(pool="lab")) == "PENDING"


def test_the_old_worker_chosen_to_go_stays_chosen_until_it_is_empty(world):
    old = started(world)
    world.submit(pool="lab", cpus=0.5, num_jobs=12)
    apply(world, setup="v2")
    provide(world)
    [chosen], [other] = ([one for one in old if one.row.retiring == is_retiring] for is_retiring in (True, False))
    for worker in (other, chosen, other):
        worker.end(worker.job_ids[0])
    assert (len(chosen.job_ids), len(other.job_ids)) == (1, 2)
    chosen.end(chosen.job_ids[0])
    assert chosen.row.state == "stopping"


def test_a_new_worker_retires_the_old_one_on_its_own_host(world):
    old = started(world)
    world.submit(pool="lab", num_jobs=2)
    apply(world, setup="v2")
    [new] = provide(world, slow_setup=True)
    for worker, host in zip([*old, new], "aba", strict=True):
        Worker.objects.filter(id=worker.worker_id).update(infra="ssh/lab", host=host)
    new.finish_setup()
    assert [worker.row.retiring for worker in old] == [True, False]


def test_the_nodes_of_a_gang_share_a_version(world):
    first, second = started(world)
    singles = world.submit(pool="lab", num_jobs=2)
    gang = world.submit(pool="lab", num_nodes=2)
    apply(world, setup="v2")
    provide(world)
    first.end(first.job_ids[0]), second.end(second.job_ids[0])
    assert world.status(*singles, gang) == ["SUCCEEDED", "SUCCEEDED", "PENDING"]
    assert "must be on one version" in world.job(gang)["pending_reason"]
    provide(world)
    assert [node["pool_version"] for node in world.job(gang)["tasks"][0]["attempts"][0]["nodes"]] == [2, 2]


def test_a_pass_in_an_update_reads_no_worker_on_its_own(world):
    started(world, 3)
    world.submit(pool="lab", num_jobs=9)
    apply(world, "workers: 3", "v2")
    provide(world)
    with CaptureQueriesContext(connection) as queries:
        world.settle()
    assert [one["sql"] for one in queries if '"pools_worker"."id" = ' in one["sql"]] == []


def test_a_pool_that_was_empty_since_the_apply_starts_only_the_new_version(world):
    pool = apply(world, "workers: 1")
    provide(world)
    apply(world, "workers: 0", setup="v2")
    provide(world)
    world.wait(700)
    resize_pool(world.admin, pool, 2)
    world.settle()
    assert [row.version.number for row in asked_for()] == [2, 2]


def test_old_workers_take_no_job_once_the_file_withdraws_a_right(world):
    apply(world, "workers: 1", "v1\nconfig: {skyweb: {any_run_options: true}}")
    [worker] = provide(world)
    jobs = world.submit(pool="lab", num_jobs=2)
    apply(world, "workers: 1", "v2")
    worker.end(jobs[0])
    assert world.status(jobs[1]) == "PENDING"


def test_old_workers_keep_their_health_check_and_a_rollback_brings_it_back(world):
    apply(world, setup="v1\nconfig: {skyweb: {health_check: one}}")
    old = provide(world)[0]
    world.submit(pool="lab", num_jobs=2)
    apply(world, setup="v2\nconfig: {skyweb: {health_check: two}}")
    new = provide(world)[0]
    assert (old.health_check.script, new.health_check.script) == ("one", "two")
    roll_back(world)
    assert lab().health_check == "one"
    apply(world, setup="v3")
    actions.set_health_check(world.admin, lab(), "by hand", 5)
    world.settle()
    assert old.health_check.script == "by hand"


@pytest.mark.parametrize("mode", ["rolling", "blue_green"])
@pytest.mark.parametrize("by_file", [False, True])
def test_going_back_uses_the_old_workers_and_lets_running_jobs_finish(world, mode, by_file):
    old = started(world, 3)
    apply(world, "workers: 3", "v2", mode=mode)
    new = provide(world, slow_setup=True)
    new[0].finish_setup()
    provide(world, slow_setup=True)
    running = world.submit(pool="lab")
    apply(world, "workers: 3") if by_file else roll_back(world)
    provide(world)
    assert (lab().version.number, versions(), versions("STARTING")) == (1, [1, 1, 1], [])
    assert sum(worker.row.status == "READY" for worker in old) == (2 if mode == "rolling" else 3)
    assert (world.status(running), version_of(world, world.submit(pool="lab"))) == ("RUNNING", 1)


def test_a_rollback_after_a_finished_update_makes_all_workers_at_once(world):
    started(world)
    apply(world, setup="v2")
    provide(world), provide(world)
    roll_back(world)
    assert (versions(), [row.version.number for row in asked_for()]) == ([], [1, 1])


def test_workers_joined_by_hand_leave_service_one_at_a_time_while_earlier_jobs_wait(world):
    workers = by_hand(world, 3)
    world.submit(pool="lab", cpus=1, num_jobs=30)
    apply(world, setup="v2")
    for done in range(3):
        [chosen] = [worker for worker in workers if worker.row.retiring]
        chosen.slow_setup = True
        chosen.end(chosen.job_ids[0]), chosen.end(chosen.job_ids[0])
        assert (versions("STARTING"), versions()) == ([2], [1] * (2 - done) + [2] * done)
        chosen.finish_setup()
    assert progress(world)["status"] == "DONE"


def test_workers_joined_by_hand_update_together_if_no_job_could_use_them(world):
    workers = by_hand(world, 3)
    for worker in workers:
        worker.slow_setup = True
    apply(world, setup="v2")
    world.submit(pool="lab", num_jobs=5)
    assert versions("STARTING") == [2]
    workers[0].finish_setup()
    assert versions("STARTING") == [2, 2]
    roll_back(world)
    assert (versions("STARTING"), versions("DRAINING")) == ([1, 1], [2])


def test_setup_has_a_time_limit_that_ends_with_it(world):
    limited = "v1\nconfig: {skyweb: {setup_time_limit: %s}}"
    apply(world, setup=limited % "5h")
    good, hung = provide(world, slow_setup=True)
    good.finish_setup()
    assert apply(world, setup=limited % "10m").version.number == 1
    world.wait(590)
    assert hung.row.status == "STARTING"
    world.wait(15)
    assert "after 10m" in hung.row.failure and "config.skyweb.setup_time_limit" in hung.row.failure
    assert (hung.running, good.row.status, len(good.running)) == ([], "READY", 1)


def test_the_limit_covers_fetching_and_does_not_start_again_with_the_server(world):
    apply(world, "workers: 1", "v1\nconfig: {skyweb: {setup_time_limit: 20m}}")
    [worker] = provide(world, slow_setup=True)
    worker.seen = {key: Observation(key, Phase.ASSIGNED) for key in worker.seen}
    Allocation.objects.update(observed=Phase.ASSIGNED, started_at=None)
    world.wait(1000)
    record_listening(world.now, fresh=True)
    world.wait(250)
    assert worker.row.failure.startswith("Fetching the pool's files or image was stopped")


def test_a_setup_that_finished_while_the_server_was_down_is_not_overdue(world):
    apply(world, "workers: 1", "v1\nconfig: {skyweb: {setup_time_limit: 1h}}")
    [worker] = provide(world, slow_setup=True)
    world.now = world.now.replace(year=world.now.year + 4)
    record_listening(world.now)
    worker.connect()
    world.settle()
    worker.finish_setup()
    assert worker.row.status == "READY"


@pytest.mark.parametrize("joins_by_hand", [False, True])
def test_the_rollout_shows_the_last_lines_of_a_failed_setup(world, joins_by_hand):
    workers = by_hand(world, 2) if joins_by_hand else started(world)
    workers[0].slow_setup = joins_by_hand
    apply(world, setup="v2")
    canary = workers[0] if joins_by_hand else provide(world, slow_setup=True)[0]
    assert (progress(world)["status"], progress(world)["setup"]["worker"]) == ("IN_PROGRESS", canary.row.name)
    canary.end(exit_code=3, in_setup=True, output=b"line\n" * 50 + b"\x1b[31mno driver\x1b[0m\n")
    shown = progress(world)
    assert (shown["status"], shown["ready"], shown["total"]) == ("FAILED", 0, 2)
    assert "exit code 3" in shown["detail"] and shown["setup"]["last_lines"] == ["line"] * 9 + ["no driver"]


@pytest.mark.parametrize(("asked", "told"), [("accelerators: L4:2", "2"), ("accelerators: L4:0.5", "1"), ("", "4")])
def test_setup_gets_skypilots_variables(world, asked, told):
    world.join("server", gpus=["L4"] * 4, on_server=True)
    apply_pool(world.admin, "lab", f"pool: {{workers: 1}}\nresources: {{{asked}}}\nsetup: serve")
    world.settle()
    [setup] = world.join("box", gpus=["L4"] * 4, worker=asked_for()[0]).running
    assert setup.setup_env == {
        "SKYPILOT_SETUP_NODE_RANK": "0",
        "SKYPILOT_SETUP_NODE_IPS": "box.test",
        "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": told,
    }
    assert (setup.env["SKYPILOT_USER"], json.loads(setup.env["SKYPILOT_CLUSTER_INFO"])["region"]) == ("admin", "lab")


def test_the_pool_names_a_worker_that_was_at_fault_for_a_day_after_it_has_gone(world, client):
    started(world)
    for name, hours in ("lab-1", 1), ("lab-2", 25):
        blamed_at = timezone.now() - timedelta(hours=hours)
        Worker.objects.filter(name=name).update(state="gone", blame="array A1 keeps off it", blamed_at=blamed_at)
    client.force_login(world.admin.user)
    assert [(one["worker"], one["gone"]) for one in client.get("/api/v1/pools/lab").json()["faults"]] == [
        ("lab-1", True)
    ]
    assert "and is gone. Array A1 keeps off it." in client.get("/pools/lab/").text


def test_a_slow_setup_sends_no_later_job_to_old_workers_and_earlier_jobs_keep_theirs(world, settings):
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 400, 4000
    old = started(world, 2)
    earlier = world.submit(pool="lab", num_jobs=3)
    apply(world, setup="v2")
    provide(world, slow_setup=True)
    later = world.submit(pool="lab")
    actions.remove_worker(world.admin, old[0].row)
    world.wait(700)
    [replacement] = provide(world)
    assert replacement.row.version.number == 1
    for worker in (replacement, old[1], replacement):
        worker.end(*worker.job_ids)
    assert world.status(*earlier, later) == ["SUCCEEDED"] * 3 + ["PENDING"]


def test_an_interrupted_setup_runs_once_more_on_a_worker_that_joined_by_hand(world):
    actions.create_pool(world.admin, "lab")
    worker = world.join("a", pool="lab", slow_setup=True)
    apply(world)
    for state in ("starting", "failed"):
        worker.end(cause=Cause.VANISHED, exit_code=None)
        assert worker.row.state == state
