"""Fair share, caps, priority, hold, backfill, preemption and packing, through the real scheduler."""

from collections import Counter

import pytest
from django.test import Client

from jobs.access import get_job
from jobs.actions.retry import retry
from jobs.actions.submit import Launch, submit
from jobs.models import Job, Limit
from jobs.planner.fairness import HALF_LIFE
from jobs.queue import explain
from jobs.queue.actions import set_held, set_limit, set_priority
from jobs.routing.limits import RANGES
from jobs.scheduler import loop as scheduler_loop
from jobs.scheduler.running import RunningTasks
from jobs.scheduler.state import PassState
from pools.actions import create_pool, set_preemption
from pools.maintenance.actions import drain
from pools.models import Pool
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.protocol import Cause, Want
from skyweb.spec import Overrides, SpecError
from users.workspaces.actions import create_workspace


@pytest.fixture
def ann(world):
    return world.user("ann")


@pytest.fixture
def bob(world):
    return world.user("bob")


@pytest.fixture
def preempting(world):
    set_preemption(world.admin, Pool.objects.get(), True)


def reason(world, job_id):
    return world.job(job_id)["pending_reason"]


def why(caller, job_id):
    return explain.why(caller, get_job(caller, job_id))


def browser(caller):
    client = Client()
    client.force_login(caller.user)
    return client


def stopping():
    return set(Job.objects.filter(allocations__desired=Want.STOP).values_list("id", flat=True))


def test_a_raised_job_starts_first_and_keeps_its_id(world):
    """A, B and C wait for one slot."""
    worker, _ = world.join("a", cpus=1), world.submit()
    a, b, c = world.submit(), world.submit(), world.submit()
    assert set_priority(world.admin, [c], 5).job_ids == [c]
    assert [why(world.admin, one)["place"] for one in (a, b, c)] == [2, 3, 1]
    assert [worker.end() or worker.job_ids for _ in range(3)] == [[c], [a], [b]]
    assert world.job(c)["priority"] == 5
    with pytest.raises(Conflict, match="a waiting job"):
        set_priority(world.admin, [b], 1)


def test_an_idle_worker_names_the_gang_that_it_is_reserved_for_and_so_does_a_small_job(world):
    world.join("a"), world.submit(cpus=4), world.join("b")
    gang, small = world.submit(cpus=4, num_nodes=2), world.submit()
    assert reason(world, small).startswith(f"Waiting behind job {gang}")
    assert why(world.admin, small)["workers"] == [
        {"name": "a", "missing": ["needs 1 CPU, 0 of 4 free"], "held_for": gang},
        {"name": "b", "missing": [f"its free capacity is reserved for job {gang}"], "held_for": gang},
    ]
    assert f"reserved for job {gang}" in browser(world.admin).get("/pools/default/workers/b/").text.lower()
    page = browser(world.admin).get(f"/jobs/{small}/").text
    assert "Place 2 in the queue" in page
    assert f"reserved for job {gang}" in page


def test_a_second_user_gets_the_next_gpu_and_a_large_job_is_not_overtaken_for_ever(world, ann, bob):
    worker = world.join("a", gpus=["L4"] * 4)
    world.submit(caller=ann, gpus="L4", num_jobs=100)
    single = world.submit(caller=bob, gpus="L4")
    assert why(bob, single)["place"] == 1
    worker.end()
    assert world.status(single) == "RUNNING"
    large = world.submit(caller=bob, gpus="L4:4")
    for _ in range(8):
        if world.status(large) == "PENDING":
            world.wait(10)
            worker.end()
    assert world.status(large) == "RUNNING"


def test_what_was_used_lately_counts_until_it_fades(world, ann, bob):
    worker, _ = world.join("a", cpus=1), world.submit(caller=ann)
    world.wait(20)
    first, second = world.submit(caller=ann), world.submit(caller=bob)
    worker.end()
    assert world.status(first, second) == ["PENDING", "RUNNING"]
    third = world.submit(caller=bob)
    world.wait(10)
    at, *rest = Pool.objects.get().recent_use
    Pool.objects.update(recent_use=[at - 3 * HALF_LIFE, *rest])
    worker.end()
    assert world.status(first, third) == ["RUNNING", "PENDING"]


@pytest.mark.parametrize("weighted", [("bob", None), (None, "lab")])
def test_a_free_pool_is_divided_by_weight(world, ann, bob, weighted):
    create_workspace(world.admin, "lab")
    set_limit(world.admin, *weighted, {"weight": 3})
    submit(ann, Launch("run: work", num_jobs=10))
    submit(bob, Launch("run: work", num_jobs=10, workspace="lab"))
    world.join("a", cpus=8)
    assert Counter(Job.objects.filter(status="RUNNING").values_list("owner__username", flat=True)) == {
        "ann": 2,
        "bob": 6,
    }


@pytest.mark.slow
def test_two_backlogs_end_within_five_percent_of_their_weights(world, ann, bob):
    set_limit(world.admin, "ann", None, {"weight": 2})
    set_limit(world.admin, "bob", None, {"weight": 3})
    for caller in (ann, bob):
        world.submit(caller=caller, gpus="L4", num_jobs=100)
    worker = world.join("a", gpus=["L4"] * 4)
    for _ in range(100):
        world.wait(5)
        worker.end()
    anns, bobs = (sum(job.duration(world.now) for job in caller.user.jobs.all()) for caller in (ann, bob))
    assert anns / (anns + bobs) == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize(
    ("subject", "caps", "running", "told"),
    [
        (("ann", None), {"max_gpus": 2}, 3, "the cap of 2 GPUs on its owner"),
        ((None, None), {"max_jobs": 1}, 2, "the cap of 1 running job on its owner"),
        ((None, "default"), {"max_gpus": 2}, 2, "the cap of 2 GPUs on its workspace"),
    ],
)
def test_a_cap_holds_across_pools_and_says_so(world, ann, bob, subject, caps, running, told):
    create_pool(world.admin, "other", "default")
    world.join("a", gpus=["L4"] * 4), world.join("b", "other", gpus=["L4"] * 4)
    set_limit(world.admin, *subject, caps)
    for caller, pool in [(bob, "default"), (ann, "default"), (ann, "other"), (ann, "other")]:
        last = submit(caller, Launch("run: work", overrides=Overrides(gpus="L4"), pool=pool)).job_ids[0]
    world.settle()
    assert Job.objects.filter(status="RUNNING").count() == running
    assert told in reason(world, last)
    set_limit(world.admin, *subject, dict.fromkeys(caps))
    world.settle()
    assert (world.status(last), Limit.objects.count()) == ("RUNNING", 0)


def test_small_jobs_do_not_keep_their_owners_large_one_out_of_the_cap(world, ann):
    worker = world.join("a", gpus=["L4"] * 8)
    set_limit(world.admin, "ann", None, {"max_gpus": 2})
    world.submit(caller=ann, gpus="L4")
    large, small, plain = (world.submit(caller=ann, gpus=gpus) for gpus in ("L4:2", "L4", None))
    assert world.status(large, small, plain) == ["PENDING", "PENDING", "RUNNING"]
    worker.end()
    assert world.status(large, small) == ["RUNNING", "PENDING"]


@pytest.mark.parametrize("launch", [{"gpus": "L4:4"}, {"gpus": "L4:2", "num_nodes": 2}, {"pool": "default"}])
def test_a_job_larger_than_its_owners_cap_is_refused(world, ann, launch):
    world.join("a", gpus=["L4"] * 4), world.join("b", gpus=["L4"] * 4)
    set_limit(world.admin, "ann", None, {"max_gpus": 3})
    with pytest.raises(Refused, match="user ann is capped at 3 GPUs"):
        world.submit(caller=ann, **launch)
    assert not Job.objects.exists()


def test_a_job_over_a_cap_that_was_lowered_blocks_nobody(world, ann):
    large, small = world.submit(caller=ann, gpus="L4:2"), world.submit(caller=ann, gpus="L4")
    set_limit(world.admin, "ann", None, {"max_gpus": 1})
    world.join("a", gpus=["L4"] * 2)
    assert world.status(small) == "RUNNING"
    assert "more than the cap of 1 GPU" in reason(world, large)


def test_members_stay_under_the_ceiling_and_admins_need_not(world, ann):
    worker, failed = world.join("a", cpus=1), world.submit(caller=ann, priority=50)
    worker.end(exit_code=1)
    set_limit(world.admin, None, None, {"max_priority": 10})
    _, job = world.submit(), world.submit(caller=ann, priority=10)
    for attempt in (
        lambda: world.submit(caller=ann, priority=11),
        lambda: set_priority(ann, [job], 11),
        lambda: retry(ann, [failed]),
    ):
        with pytest.raises(Forbidden, match="ceiling of 10"):
            attempt()
    set_priority(world.admin, [job], 500)
    set_priority(ann, [job], 400)
    set_limit(world.admin, "ann", None, {"max_priority": 450})
    set_priority(ann, [job], 450)
    with pytest.raises(Refused, match="-1000 to 1000"):
        set_priority(world.admin, [job], 10_000)


def test_a_held_array_keeps_nothing_and_goes_on_when_released(world):
    worker, (first, *rest) = world.join("a", cpus=1), world.submit(num_jobs=3)
    changed = set_held(world.admin, [world.job(first)["array"]], True)
    assert (changed.job_ids, changed.not_waiting) == (rest, 1)
    later = world.submit()
    worker.end(), worker.end(later)
    assert (worker.job_ids, worker.row.held_for) == ([], None)
    assert reason(world, rest[0]).startswith("On hold")
    set_held(world.admin, [world.job(first)["array"]], False)
    world.settle()
    assert worker.job_ids == rest[:1]
    assert {"Put on hold.", "Released."} <= set(world.events(rest[0]))


@pytest.mark.parametrize(
    ("blocker", "small", "status"),
    [("1h", "50m", "RUNNING"), ("1h", "61m", "PENDING"), ("1h", None, "PENDING"), (None, "1m", "PENDING")],
)
def test_only_what_is_sure_to_end_in_time_is_backfilled(world, blocker, small, status):
    world.join("a"), world.submit(cpus=2, time_limit=blocker)
    large = world.submit(cpus=4)
    assert world.status(large, world.submit(time_limit=small)) == ["PENDING", status]


def test_the_window_for_backfill_shrinks(world):
    worker, _ = world.join("a"), world.submit(cpus=3, time_limit="60s")
    world.submit(cpus=4)
    first, second = world.submit(time_limit="40s", num_jobs=2)
    world.wait(30)
    worker.end(first)
    assert world.status(second) == "PENDING"


def test_nothing_is_preempted_unless_the_pool_and_the_job_allow_it_and_the_priority_is_higher(world):
    world.join("a")
    world.submit(cpus=2, priority=-1), world.submit(cpus=1, preemptible=True, priority=5)
    low = world.submit(cpus=1, preemptible=True)
    world.submit(cpus=2, priority=5)
    set_preemption(world.admin, Pool.objects.get(), True)
    world.settle()
    set_preemption(world.admin, Pool.objects.get(), False)
    world.submit(cpus=1, priority=9)
    assert not stopping()
    set_preemption(world.admin, Pool.objects.get(), True)
    world.settle()
    assert stopping() == {low}


def test_the_least_work_is_evicted_once_and_requeues_with_its_restarts(world, preempting):
    worker = world.join("a", gpus=["L4"] * 4)
    jobs = [(world.submit(gpus="L4", preemptible=True), world.wait(10))[0] for _ in range(4)]
    worker.slow_stop = True
    urgent = world.submit(gpus="L4", priority=5, num_jobs=2)
    world.wait(20)
    assert stopping() == set(jobs[2:])
    assert "being stopped" in reason(world, urgent[1])
    for victim in jobs[2:]:
        worker.end(victim, cause=Cause.STOPPED)
    assert stopping() == set(jobs[2:])
    assert world.status(*urgent, *jobs) == ["RUNNING"] * 4 + ["RECOVERING"] * 2
    assert any(f"Preempted for job {urgent[0]}" in event for event in world.events(jobs[3]))
    worker.end(urgent[0])
    assert (world.status(jobs[2]), world.job(jobs[2])["tasks"][0]["errors"]) == ("RUNNING", 0)


def test_room_that_is_vacated_bit_by_bit_is_not_given_back_to_the_victims(world, preempting):
    worker, victims = world.join("a"), world.submit(cpus=2, preemptible=True, num_jobs=2)
    worker.slow_stop = True
    urgent = world.submit(cpus=4, priority=5)
    worker.end(victims[0], cause=Cause.STOPPED)
    assert worker.job_ids == victims[1:]
    worker.end(victims[1], cause=Cause.STOPPED)
    assert worker.job_ids == [urgent]


def test_a_group_cannot_be_preemptible(world):
    with pytest.raises(SpecError, match="a group cannot be preempted"):
        world.submit("execution: parallel\n---\n{name: a, run: x}\n---\n{name: b, run: x}", preemptible=True)


def test_packing_follows_what_the_pool_has_been_asked_for(world):
    """Best fit would choose the smaller worker, and leave too few CPUs there for this pool's usual GPU job."""
    tight, roomy = world.join("tight", cpus=4, gpus=["L4"]), world.join("roomy", cpus=16, gpus=["L4"] * 2)
    world.submit(cpus=4, gpus="L4", num_jobs=2)
    for worker in (tight, roomy):
        while worker.running:
            worker.end()
    job = world.submit(cpus=2)
    assert roomy.job_ids == [job]


def test_why_says_what_each_worker_lacks_and_counts_only_what_the_caller_sees(world, ann, bob):
    create_workspace(world.admin, "lab", private=True, members=["ann"])
    world.join("busy", gpus=["L4"] * 2), world.join("other", memory=4, gpus=["T4"]), world.join("own", on_server=True)
    drain(world.admin, world.join("out").row)
    world.submit(gpus="L4")
    (hidden,) = submit(ann, Launch("run: x", overrides=Overrides(gpus="L4:2", priority=1), workspace="lab")).job_ids
    job = world.submit(caller=bob, gpus="L4", memory=8)
    seen = why(bob, job)
    assert (seen["place"], why(ann, job)["place"]) == (1, 2)
    assert [one["missing"] for one in seen["workers"]] == [
        ["its free capacity is reserved for another job"],
        ["needs 8 GiB, 4 of 4 free", "needs L4:1, 0 of 0 free"],
        ["it is for admins only"],
        ["drained"],
    ]
    assert f"job {hidden}" not in str(seen)
    assert (seen["workers"][0]["held_for"], why(ann, job)["workers"][0]["held_for"]) == (None, hidden)


@pytest.mark.parametrize(
    "body",
    [{"weight": 0}, {"max_jobs": 1.5}, {"max_gpus": -1}, {"max_gpus": "4"}, {"user": "", "weight": 1}, {"gpus": 1}],
)
def test_a_bad_limit_is_refused(world, body):
    reply = browser(world.admin).patch("/api/v1/limits", body, "application/json")
    assert 400 <= reply.status_code < 500
    assert not Limit.objects.exists()


def test_the_pages_and_the_admin_change_the_queue(world, ann):
    client, job = browser(world.admin), world.submit()
    blank = {"form": "limit"} | {f"initial-{name}": "" for name in RANGES}
    client.post("/limits/?for=user+ann", blank | {"weight": "2", "max_gpus": "0"})
    client.post("/admin/jobs/limit/add/?for=workspace+default", blank | {"max_jobs": "3"})
    assert [(str(one), one.max_gpus, one.max_jobs) for one in Limit.objects.order_by("id")] == [
        ("user ann", 0, None),
        ("workspace default", None, 3),
    ]
    assert len(browser(world.user("bob")).get("/api/v1/limits").json()["limits"]) == 1
    client.post("/admin/jobs/job/", {"action": "prioritise", "priority": "7", "_selected_action": job})
    client.post("/admin/jobs/job/", {"action": "hold_jobs", "_selected_action": job})
    assert (world.job(job)["priority"], world.job(job)["held"]) == (7, True)
    client.post("/jobs/release/", {"job": job}), client.post("/jobs/priority/", {"job": job, "priority": "-3"})
    assert (world.job(job)["priority"], world.job(job)["held"]) == (-3, False)


@pytest.mark.parametrize("waiting", [20, 2000])
def test_a_contended_pass_makes_few_queries_however_long_the_queue(world, ann, waiting, django_assert_max_num_queries):
    set_limit(world.admin, None, None, {"max_jobs": 3})
    world.join("a")
    world.submit(num_jobs=waiting), world.submit(caller=ann, num_jobs=waiting)
    with django_assert_max_num_queries(19):
        scheduler_loop.run_pass(world.now)


def test_what_runs_counts_the_same_in_bulk(world):
    world.join("a", cpus=8, gpus=["L4"] * 2)
    world.submit(num_jobs=3)
    world.wait(20)
    world.submit(num_jobs=2)
    world.submit(caller=world.user("ann"), num_jobs=3, gpus="L4:0.5")
    running_tasks = RunningTasks(PassState(world.now))

    def sums(by_pool):
        [tasks], found = by_pool.values(), Counter()
        for task in tasks:
            for _, share in task.shares:
                found[task.payer, "GPUs"] += share.gpu_count
                found[task.payer, "CPU seconds"] += share.cpus * (world.now.timestamp() - task.since)
        return found

    assert len(next(iter(running_tasks.grouped.values()))) < 8
    assert sums(running_tasks.grouped) == pytest.approx(sums(running_tasks.by_pool), abs=0.01)
