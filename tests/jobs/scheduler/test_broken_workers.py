"""A worker that fails an array by its own fault is found, and one that only gets the bad members is not."""

import random
from collections import Counter
from datetime import timedelta

import pytest

from jobs.actions.retry import retry
from jobs.models import Job, Notification, Suspicion
from jobs.notifications.actions import set_destination
from jobs.planner import suspicion
from jobs.queue.explain import why
from pools.apply import apply_pool
from pools.maintenance.actions import undrain
from pools.models import Pool, PoolEvent, Worker
from skyweb.protocol import Cause, Phase
from tests.jobs.scheduler.test_pools import apply, provide
from users.models import Workspace


@pytest.fixture(autouse=True)
def _own_clock(world, settings):
    world.now += timedelta(hours=1)  # Ahead of the real clock, so that jobs take only the time that a test gives them.
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = 1000, 10_000


def join(world, count=3, cpus=1, **options):
    return [world.join(f"w{number}", cpus=cpus, **options) for number in range(count)]


def work(world, fails, seconds=10, until=lambda: False):
    """Ends each job as it becomes due: after `seconds`, or after 0.1 s if `fails(agent, job id)`."""
    while not until():
        due = []
        for agent in world.agents:
            for one in agent.running:
                job, seen = int(one.env.get("SKYPILOT_MANAGED_JOB_ID", 0)), agent.seen[one.id]
                if job and seen.phase == Phase.RUNNING:
                    failed = fails(agent, job)
                    due.append((seen.started_at + (0.1 if failed else seconds), failed, agent, seen))
        if not due:
            return
        wait = min(at for at, *_ in due) - world.now.timestamp()
        world.wait(min(wait, suspicion.FIRST_PROBE_DELAY))
        for at, failed, agent, seen in due:
            if at <= world.now.timestamp() + 0.001:
                seen.phase, seen.cause, seen.exit_code, seen.ended_at = Phase.ENDED, Cause.EXITED, int(failed), at
                agent.report()
        world.settle()


def open_to_members(world):
    for agent in world.agents:
        agent.hello.separate_user = True
        agent.connect()


def on(*broken):
    return lambda agent, job: agent in broken


def statuses():
    return Counter(Job.objects.filter(latest_try=None).values_list("status", flat=True))


def blamed():
    return set(Suspicion.objects.exclude(blamed_on="").values_list("worker__name", flat=True))


def array():
    return Job.objects.earliest("id").array_id


def events():
    return " ".join(PoolEvent.objects.order_by("id").values_list("message", flat=True))


@pytest.mark.parametrize(("cpus", "seconds"), [(1, 10), (4, 10), (1, 900)])
def test_one_broken_worker_of_three_fails_at_most_five_members(world, cpus, seconds):
    first, _, _ = join(world, cpus=cpus)
    world.submit(num_jobs=30)
    work(world, on(first), seconds)
    assert statuses()["SUCCEEDED"] >= 25 and statuses().keys() == {"SUCCEEDED", "FAILED"}
    assert blamed() == {"w0"}
    assert f"Worker w0 is at fault, so array {array()} keeps off it" in events()


def test_two_broken_workers_do_not_excuse_each_other(world):
    first, second, _ = join(world)
    world.submit(num_jobs=22)
    work(world, on(first, second))
    assert (statuses()["FAILED"], blamed()) == (8, {"w0", "w1"})


@pytest.mark.parametrize("workers", [1, 3])
def test_a_script_that_fails_everywhere_blames_no_worker_and_is_not_slowed(world, workers):
    join(world, workers)
    began = world.now
    world.submit(num_jobs=15)
    work(world, lambda agent, job: True)
    assert (statuses(), blamed()) == ({"FAILED": 15}, set())
    assert world.now - began < timedelta(seconds=5)


def test_a_script_that_fails_everywhere_does_not_wait_for_a_busy_peer(world):
    join(world)
    long = world.submit()
    world.submit(num_jobs=12)
    work(world, lambda agent, job: job != long, 1000, until=lambda: statuses()["FAILED"] == 12)
    assert (world.status(long), blamed()) == ("RUNNING", set())


@pytest.mark.parametrize("bad", [range(2, 5), range(2, 9), "random"])
def test_bad_inputs_blame_no_worker(world, bad):
    join(world)
    jobs = world.submit(num_jobs=30)
    bad = set(random.Random(3).sample(jobs, 12) if bad == "random" else (jobs[rank] for rank in bad))
    work(world, lambda agent, job: job in bad)
    assert (statuses(), blamed()) == ({"FAILED": len(bad), "SUCCEEDED": 30 - len(bad)}, set())


def test_a_worker_is_not_left_idle_while_its_peers_run_long_members(world):
    *_, last = join(world, cpus=2)
    jobs = world.submit(num_jobs=12)
    bad = set(jobs[4:7])
    work(
        world, lambda agent, job: job in bad, 10_000, until=lambda: statuses()["RUNNING"] == 6 and statuses()["FAILED"]
    )
    assert statuses()["FAILED"] == 3 and len(last.job_ids) == 2


def test_the_array_and_its_retry_keep_off_a_worker_that_still_runs_other_jobs(world):
    first, _, _ = join(world)
    jobs = world.submit(num_jobs=30)
    other = world.submit()
    work(world, lambda agent, job: agent is first and job != other, until=blamed)
    assert world.status(other) == "SUCCEEDED" and first.row.status == "READY"
    assert "Its array keeps off worker w0: it failed 4 members in a row" in world.job(jobs[-1])["pending_reason"]
    obstacles = why(world.admin, Job.objects.get(id=jobs[-1]))["workers"][0]["missing"]
    assert obstacles[0].startswith("the array keeps off it")
    work(world, on(first))
    retry(world.admin, [array()])
    world.settle()
    work(world, on(first))
    assert statuses() == {"SUCCEEDED": 31}


def test_only_a_second_users_failure_sets_the_worker_aside(world):
    first, _, _ = join(world)
    ann, bob = world.user("ann"), world.user("bob")
    world.submit(caller=ann, num_jobs=16)
    work(world, on(first))
    world.submit(caller=ann)
    work(world, on(first))
    world.submit(caller=bob, num_jobs=9)  # This script fails everywhere.
    work(world, lambda agent, job: True)
    assert (blamed(), first.row.status) == ({"w0"}, "READY")
    world.submit(caller=world.user("cy"))
    work(world, on(first))
    assert first.row.condition == ("NOT_READY", "set aside, because the jobs of two users fail there")
    undrain(world.admin, first.row)
    assert (blamed(), first.row.condition, first.row.blame) == (set(), ("READY", ""), "")


def test_single_jobs_that_fail_everywhere_and_wrong_blames_do_not_empty_a_pool(world):
    workers = join(world, 2)
    ann, bob = world.user("ann"), world.user("bob")
    for worker in workers:
        world.submit(caller=ann, num_jobs=14)
        work(world, on(worker))
    world.submit(caller=bob), world.submit(caller=bob)
    work(world, on(*workers))
    assert [worker.row.status for worker in workers] == ["READY", "READY"]
    for name in ("cy", "di"):
        world.submit(caller=world.user(name))
        work(world, on(*workers))
    assert sorted(worker.row.status for worker in workers) == ["NOT_READY", "READY"]


def test_a_success_that_is_reported_late_does_not_end_a_pause(world):
    first, _ = join(world, 2, cpus=4)
    world.submit(num_jobs=12)
    saving, *others = first.job_ids
    late = first.seen[first.running[0].id]
    world.wait(1)
    for job in others:
        first.end(job, exit_code=1)
    late.phase, late.cause, late.exit_code, late.ended_at = Phase.ENDED, Cause.EXITED, 0, late.started_at + 0.5
    first.report()
    world.wait(5)
    assert (world.status(saving), first.job_ids) == ("SUCCEEDED", [])


def test_a_worker_whose_members_all_fail_at_once_is_probed_after_a_minute(world):
    first, _ = join(world, 2, cpus=4)
    world.submit(num_jobs=12)
    for job in first.job_ids:
        first.end(job, exit_code=1)
    running = []
    for seconds in (50, 20, 70):
        world.wait(seconds)
        running.append(len(first.job_ids))
    assert running == [0, 1, 4]


def test_a_private_arrays_id_stays_out_of_the_default_pool(world):
    Workspace.objects.filter(name="default").update(private=True)
    first, _, _ = join(world)
    world.submit(num_jobs=16)
    work(world, on(first))
    assert "an array keeps off it" in events() and array() not in events() + first.row.blame


def test_the_owners_array_has_the_worker_replaced_and_the_owner_is_told(world):
    set_destination(world.admin, "ops", "json://chat.test/hook")
    apply_pool(world.admin, "lab", "pool: {workers: 3}\nresources: {cpus: 1}\nconfig: {skyweb: {notify: [ops]}}")
    world.settle()
    first, _, _ = provide(world)
    world.submit(pool="lab", num_jobs=16)
    work(world, on(first))
    (new,) = provide(world)
    assert (first.row.state, new.row.status) == ("gone", "READY")
    told = [one.payload["reason"] for one in Notification.objects.order_by("id")]
    assert told[0].startswith(f"Worker lab-1 is at fault, so array {array()} keeps off it")
    assert told[1:] == ["Worker lab-1 is being replaced, because the jobs of the pool's owner fail there."]


def test_a_replacement_that_fails_on_the_same_hardware_is_set_aside(world):
    apply(world, "workers: 3")
    first, _, _ = provide(world)
    world.submit(pool="lab", num_jobs=30)
    work(world, on(first), until=blamed)
    (new,) = provide(world)
    Worker.objects.filter(id__in=[first.worker_id, new.worker_id]).update(machine="host-1")
    work(world, on(new))
    assert (statuses()["FAILED"], new.row.broken, provide(world)) == (5, True, [])


@pytest.mark.parametrize("replaceable", [True, False])
def test_a_failing_health_script_confirms_a_members_failures(world, replaceable):
    if replaceable:
        apply(world, "workers: 3")
    first, _, _ = provide(world) if replaceable else join(world)
    open_to_members(world)
    world.submit(caller=world.user("ann"), pool=first.row.pool.name, num_jobs=12)
    first.report(health="no model server")
    work(world, on(first), until=blamed)
    assert (statuses()["FAILED"], blamed()) == (1, {first.row.name})
    assert len(provide(world)) == replaceable
    if not replaceable:
        first.report(health="")
        world.settle()
        assert first.job_ids and not first.row.blame and not blamed()


def test_a_pool_grows_when_its_only_idle_worker_is_blamed(world):
    apply(world, "min_workers: 3, max_workers: 4, upscale_delay_seconds: 1000")
    first, second, _ = provide(world)
    open_to_members(world)
    world.submit(caller=world.user("ann"), pool="lab", num_jobs=18)
    work(world, on(first), until=lambda: statuses()["PENDING"] <= 1)
    work(world, on(first))
    retry(world.admin, [array()])
    world.settle()
    assert (blamed(), statuses()["PENDING"]) == ({"lab-1"}, 2)
    second.end(*second.job_ids)
    assert (statuses()["PENDING"], Pool.objects.get(name="lab").wanted_size) == (1, 4)


@pytest.mark.parametrize(
    ("in_a_row", "failed", "succeeded", "is_blamed"),
    [(4, 4, 8, False), (4, 4, 9, True), (4, 10, 30, False), (4, 300, 700, False), (4, 9, 990, True)],
)
def test_how_much_evidence_a_blame_takes(in_a_row, failed, succeeded, is_blamed):
    assert suspicion.is_beyond_chance(in_a_row, failed, succeeded) == is_blamed
