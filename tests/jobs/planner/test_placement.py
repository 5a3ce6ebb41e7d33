"""The planner on hand-built pools: order, packing, reservations, backfill and preemption."""

import random

import pytest

from benchmarks.packing import pack
from jobs.planner import planning
from jobs.planner.fairness import QueuedTask, ShapeQueue
from jobs.planner.placement import could_fit
from jobs.planner.preemption import MAX_EVICTIONS_PER_PLAN
from jobs.planner.request import Part, Request
from jobs.planner.snapshot import PoolSnapshot, RunningTask
from pools.capacity import Need, Room, Share, describe_rooms
from skyweb.protocol import Gpu
from skyweb.spec.values import Accelerator


def make_plan(pool, rooms, queues, max_starts, **snapshot):
    return planning.make_plan(PoolSnapshot(pool, rooms, **snapshot), queues, max_starts)


def room(worker_id, cpus=8, memory=32, gpus=(), **state):
    return Room(worker_id, cpus, memory, [Gpu(index, name) for index, name in enumerate(gpus)], **state)


def gpu(count=1, name=""):
    return Need(accelerator=Accelerator(name, count))


def queue(job_ids, *needs, nodes=1, priority=0, ordered=False, aversions=None):
    tasks = [QueuedTask(job_id, priority=priority, aversions=aversions or {}) for job_id in job_ids]
    return ShapeQueue(job_ids[0], Request((Part(needs, ordered, nodes),)), tasks)


def started(plan):
    return {
        task.job_id: [placement.room.worker_id for part in placements for placement in part]
        for task, placements in plan.starts
    }


def placements(plan):
    return [placement for _, parts in plan.starts for part in parts for placement in part]


def test_priority_goes_first_and_then_age():
    queues = [queue([1, 4], Need(cpus=1)), queue([2], Need(cpus=1, memory=1)), queue([9], Need(cpus=1), priority=5)]
    assert list(started(make_plan("p", [room(1, cpus=3)], queues, 100))) == [9, 1, 2]


def test_one_gpu_jobs_get_distinct_devices_and_the_fifth_waits():
    plan = make_plan("p", [room(1, cpus=2, gpus=["L4"] * 4)], [queue([1, 2, 3, 4, 5], gpu())], 100)
    assert [placement.share.gpus for placement in placements(plan)] == [(0,), (1,), (2,), (3,)]
    assert plan.wait_reasons == {1: "Waiting for GPU:1 to be free in pool p."}


def test_ten_tenths_fill_one_gpu_before_another_is_touched():
    plan = make_plan("p", [room(1, gpus=["L4"] * 2)], [queue(list(range(1, 12)), gpu(0.1))], 100)
    assert [placement.share.gpus for placement in placements(plan)] == [(0,)] * 10 + [(1,)]


def test_a_whole_worker_is_shared_with_nothing():
    plan = make_plan("p", [room(1, gpus=["L4"])], [queue([1, 2], Need(whole_worker=True)), queue([3], gpu(0.1))], 100)
    assert list(started(plan)) == [1]


def test_a_cpu_job_keeps_off_the_gpu_worker():
    assert started(make_plan("p", [room(1, gpus=["L4"]), room(2, cpus=64)], [queue([1], Need(cpus=1))], 9)) == {1: [2]}


@pytest.mark.parametrize(("ordered", "worker", "alternative"), [(True, 1, 0), (False, 2, 1)])
def test_ordered_alternatives_beat_the_better_fit(ordered, worker, alternative):
    rooms = [room(1, gpus=["A100"] * 8), room(2, gpus=["L4"])]
    (placement,) = placements(make_plan("p", rooms, [queue([1], gpu(name="A100"), gpu(name="L4"), ordered=ordered)], 9))
    assert (placement.room.worker_id, placement.alternative) == (worker, alternative)


@pytest.mark.parametrize(("aversion", "worker"), [(1, 2), (-1, 1)])
def test_a_task_avoids_or_prefers_its_last_worker(aversion, worker):
    rooms = [room(1, cpus=4 - aversion), room(2, cpus=4)]
    assert started(make_plan("p", rooms, [queue([1], Need(cpus=1), aversions={1: aversion})], 9)) == {1: [worker]}


def test_a_gang_starts_whole_or_not_at_all_and_holds_the_idle_worker():
    rooms = [room(1, cpus=2), room(2, cpus=2, used_cpus=2, occupants=1)]
    plan = make_plan("p", rooms, [queue([1], Need(cpus=2), nodes=2), queue([2], Need(cpus=1))], 9)
    assert not plan.starts
    assert plan.reserved == {1: 1, 2: 1}
    assert "there is room on 1 worker" in plan.wait_reasons[1]
    assert plan.wait_reasons[2].startswith("Waiting behind job 1")
    assert (rooms[0].used_cpus, rooms[0].occupants) == (0, 0)


def test_a_reservation_keeps_only_what_the_blocked_task_needs():
    rooms = [room(1, gpus=["L4"] * 2, used_gpus={0: 1}, occupants=1)]
    plan = make_plan("p", rooms, [queue([1], gpu(2)), queue([2], gpu()), queue([3], Need(cpus=1))], 9)
    assert list(started(plan)) == [3]


def test_small_jobs_beside_a_reservation_do_not_move_it_off_the_gpus_that_it_has_gathered():
    nearly_free = room(1, cpus=64, gpus=["L4"] * 4, used_gpus={0: 1}, used_cpus=9, occupants=10)
    full = room(2, gpus=["L4"] * 4, used_gpus=dict.fromkeys(range(4), 1), occupants=4)
    plan = make_plan("p", [nearly_free, full], [queue([1], gpu(4)), queue([2], gpu())], 9)
    assert (plan.starts, plan.reserved) == ([], {1: 1})


def test_backfill_does_not_cost_a_task_the_worker_that_it_was_promised():
    """Backfill has filled worker 0, so every other worker is nearer to fitting. Worker 0 will still be free first."""
    sizes = {0: (8, 60), **dict.fromkeys(range(1, 30), (7, 3600))}
    running = [RunningTask(one, 0, (0, 0), [(one, Share(cpus))], 0, end) for one, (cpus, end) in sizes.items()]
    rooms = [room(one, used_cpus=cpus, occupants=1) for one, (cpus, _) in sizes.items()]
    queues = [ShapeQueue(1, Request((Part((Need(cpus=8),), time_limit=5),)), [QueuedTask(99)])]
    assert make_plan("p", rooms, queues, 9, running=lambda: running, reserved={0: 99}).reserved == {0: 99}


def test_a_task_that_could_never_fit_blocks_nobody():
    plan = make_plan("p", [room(1)], [queue([1], Need(cpus=99)), queue([2], Need(cpus=1))], 9)
    assert (list(started(plan)), plan.reserved) == ([2], {})


def test_a_groups_largest_member_is_placed_first():
    group = Request((Part((Need(cpus=1),)), Part((Need(cpus=2, memory=30),))))
    assert could_fit(group, [room(1, cpus=2, memory=32), room(2, cpus=4, memory=8)])


def test_workers_on_one_machine_never_give_a_gang_the_same_gpu():
    machine = {}
    rooms = [room(1, gpus=["L4"], used_gpus=machine), room(2, gpus=["L4"], used_gpus=machine)]
    assert not make_plan("p", rooms, [queue([1], gpu(), nodes=2)], 9).starts
    assert not any(machine.values())


def test_members_do_not_get_a_worker_that_is_for_admins():
    assert not make_plan("p", [room(1, admins_only=True)], [queue([1], Need(cpus=1))], 9).starts


def test_the_queue_is_read_no_further_than_the_first_task_that_waits():
    tasks = (QueuedTask(job_id) for job_id in range(1, 10**9))
    make_plan("p", [room(1, cpus=3)], [ShapeQueue(1, Request((Part((Need(cpus=1),)),)), tasks)], 500)
    assert next(tasks).job_id == 5


@pytest.mark.parametrize("seed", range(50))
def test_no_plan_gives_out_more_than_a_worker_has(seed):
    rng = random.Random(seed)
    sizes = {one: (rng.randint(1, 16), rng.randint(1, 64), ["L4"] * rng.randint(0, 4)) for one in range(1, 5)}
    queues = [
        queue(
            list(range(first, first + 6)),
            Need(rng.randint(0, 4), rng.randint(1, 16), rng.choice([None, Accelerator("", rng.choice([0.3, 1, 2]))])),
            nodes=rng.choice([1, 1, 2]),
            priority=rng.randint(0, 2),
        )
        for first in range(1, 60, 10)
    ]
    plan = make_plan("p", [room(one, *size) for one, size in sizes.items()], queues, 500)
    audit = {one: room(one, *size) for one, size in sizes.items()}
    for placement in placements(plan):
        audit[placement.room.worker_id].take(Share(**vars(placement.share)))
    for one in audit.values():
        assert one.used_cpus <= one.cpus
        assert one.used_memory <= one.memory
        assert all(used <= 1 + 1e-9 for used in one.used_gpus.values())
    assert all(len(set(workers)) == len(workers) for workers in started(plan).values())


def test_a_need_goes_and_reserves_only_where_its_abilities_are():
    need = Need(cpus=8, requires=("containers", "volume:7"))
    rooms = [room(1, abilities=("containers",)), room(2, abilities=("containers", "volume:7"))]
    plan = make_plan("p", rooms, [queue([1, 2], need)], 9)
    assert (started(plan), plan.reserved) == ({1: [2]}, {2: 2})
    assert "8 CPUs with a container runtime and the job's volume" in plan.wait_reasons[1]
    assert not could_fit(Request((Part((need,)),)), rooms[:1])
    assert describe_rooms(rooms[:1], need.requires) == "1 worker with 8 CPUs, 32 GiB (without the job's volume)"
    assert describe_rooms(rooms[:1], ["mounts"]).endswith("a worker's page names the setting that allows namespaces")


def test_a_fraction_goes_where_it_leaves_room_for_the_usual_job():
    def chosen(**snapshot):
        rooms = [room(1, gpus=["L4"] * 2, used_gpus={0: 0.5, 1: 0.2})]
        return placements(make_plan("p", rooms, [queue([1], gpu(0.3))], 9, **snapshot))[0].share.gpus

    assert (chosen(), chosen(mix=lambda: {(gpu(0.5),): 1})) == ((0,), (1,))


def test_a_job_for_any_gpu_keeps_off_the_scarce_model_that_others_need():
    rooms = [room(1, gpus=["H100"]), room(2, gpus=["L4"] * 4)]
    mix = {(gpu(name="H100"),): 1, (gpu(),): 9}
    assert started(make_plan("p", rooms, [queue([1], gpu())], 9, mix=lambda: mix)) == {1: [2]}


@pytest.mark.parametrize("seed", range(3))
def test_packing_by_the_mix_allocates_more_than_best_fit(seed):
    def allocated(learn):
        rng = random.Random(seed)
        rooms = [room(one, rng.choice([32, 64, 96]), 512, ["L4"] * rng.choice([2, 8])) for one in range(60)]
        kinds = [(2, 0.3), (4, 0.5), (6, 0.7), (8, 1), (16, 1), (24, 2), (12, 0)]
        arrivals = [
            (Need(cpus, 1, Accelerator("", gpus) if gpus else None),) for cpus, gpus in rng.choices(kinds, k=500)
        ]
        return sum(placement.share.gpu_count for placement in pack(rooms, arrivals, learn) if placement)

    assert allocated(True) > allocated(False)


@pytest.mark.parametrize(
    ("jobs", "evicted"),
    [
        ([(1, 1, 10), (1, 1, 60), (2, 1, 40), (2, 1, 40)], {0, 1}),
        ([(1, 1, 40), (1, 1, 40), (1, 2, 25)], {2}),
        ([(1, 1, 10), (1, 1, 10), (1, 2, 25)], {0, 1}),
    ],
)
def test_preemption_loses_the_least_work(jobs, evicted):
    """Each job is (worker, CPUs, age). The jobs fill their workers, and the queued task needs two CPUs."""
    running = [
        RunningTask(job, 0, (0, 0), [(worker, Share(cpus))], -age, preemptible=True)
        for job, (worker, cpus, age) in enumerate(jobs)
    ]
    sizes = {worker: sum(cpus for its, cpus, _ in jobs if its == worker) for worker, _, _ in jobs}
    rooms = [room(worker, cpus, used_cpus=cpus, occupants=2) for worker, cpus in sizes.items()]
    plan = make_plan("p", rooms, [queue([9], Need(cpus=2), priority=1)], 9, preempts=True, running=lambda: running)
    assert {victim.job_id for victim, _ in plan.evictions} == evicted


def full_pool(workers, gpus, **fields):
    """Each worker runs four jobs. A job with a higher id is younger, and workers alternate between priority 0 and 1."""
    rooms, running = [room(one, 4, gpus=["L4"] * 4 * gpus) for one in range(workers)], []
    for job in range(4 * workers):
        rooms[job // 4].take(share := Share(1, 1, (job % 4,) * gpus))
        running.append(RunningTask(job, 0, (0, 0), [(job // 4, share)], job - 10**5, **fields))
        running[-1].priority = job // 4 % 2
    return rooms, running


def test_preemption_in_a_large_pool_takes_the_newest_that_it_may_over_several_plans():
    rooms, running = full_pool(100, 0, preemptible=True)
    queues = [queue([900], Need(cpus=1), priority=2), queue(range(901, 921), Need(cpus=1), priority=1)]
    plans = [make_plan("p", rooms, queues, 99, preempts=True, running=lambda: running) for _ in range(3)]
    assert [len(plan.evictions) for plan in plans] == [MAX_EVICTIONS_PER_PLAN, 21 - MAX_EVICTIONS_PER_PLAN, 0]
    lower = [one.job_id for one in running if one.priority == 0]
    assert {one.job_id for one in running if one.stopping} == {399, *lower[-20:]}


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("fields", [{}, {"ends_by": 600}, {"preemptible": True}], ids=str)
def test_one_more_user_costs_no_more_in_a_pool_ten_times_as_large(monkeypatch, gpus, fields):
    """The cost is the number of calls to Room.offer and Room.take. Each user queues a small, large and 2-node job."""
    calls = []
    for method in (Room.offer, Room.take):
        monkeypatch.setattr(Room, method.__name__, lambda *given, real=method: calls.append(1) or real(*given))

    def cost(workers, users):
        rooms, running = full_pool(workers, gpus, **fields)
        rooms += [room(workers + one, 1, gpus=["L4"] * gpus) for one in range(users)]
        needs = [Need(cpus, 1, Accelerator("", cpus) if gpus else None) for cpus in (1, 4, 2)]
        parts = [Part((need,), nodes=nodes, time_limit=60) for need, nodes in zip(needs, (1, 1, 2), strict=True)]
        queues = [
            ShapeQueue(key, Request((part,), owner=key // 3), [QueuedTask(10**4 + key, priority=2, aversions={0: 1})])
            for key, part in enumerate(parts * users)
        ]
        calls.clear()
        assert len(make_plan("p", rooms, queues, 99, preempts=True, running=lambda: running).starts) == users
        return len(calls)

    assert cost(200, 3) - cost(200, 2) < 1.5 * (cost(20, 3) - cost(20, 2))


def warm_start(rooms, need, *warm, nodes=1, aversions=None, **snapshot):
    """Returns the workers that one task gets. `warm` has the sets of warm workers, warmest first."""
    task = QueuedTask(1, aversions=aversions or {}, warmth_keys=tuple(range(len(warm))))
    queues = [ShapeQueue(1, Request((Part((need,), nodes=nodes),)), [task])]
    return sorted(started(make_plan("p", rooms, queues, 100, warm_workers=warm.__getitem__, **snapshot))[1])


@pytest.mark.parametrize(
    ("warm", "options", "chosen"),
    [
        ([set()], {}, [1]),
        ([{3}, {2}], {}, [3]),
        ([{3}, {1}], {}, [3]),
        ([{4, 9}, {2}], {}, [2]),  # One is full, and one is not in the pool.
        ([{3}], {"aversions": {3: 1}}, [1]),
        ([{3}], {"aversions": {2: -1}}, [2]),
        ([{3}], {"nodes": 2}, [1, 3]),
        ([{2}, {2, 3}], {"nodes": 2}, [2, 3]),
    ],
)
def test_the_warmest_worker_that_fits_is_preferred_unless_a_recovery_says_otherwise(warm, options, chosen):
    rooms = [room(1, cpus=2), room(2, cpus=4), room(3), room(4, used_cpus=8)]
    assert warm_start(rooms, Need(cpus=1), *warm, **options) == chosen


@pytest.mark.parametrize(
    ("used_on_cold", "used_on_warm", "need", "usual", "chosen"),
    [
        (0, 0, gpu(), gpu(), 2),
        (3, 1, gpu(), gpu(), 2),
        (3, 0, gpu(), gpu(), 1),  # It would break up a whole free worker.
        (3, 2, gpu(), gpu(2), 1),  # It would take the room of a usual job.
        (4, 1, Need(cpus=1), gpu(), 1),  # It needs no GPU, and the cold worker has none free.
    ],
)
def test_a_warm_worker_is_passed_over_if_gpus_would_pack_worse(used_on_cold, used_on_warm, need, usual, chosen):
    rooms = [
        room(number, gpus=["L4"] * 4, used_gpus=dict.fromkeys(range(used), 1))
        for number, used in ((1, used_on_cold), (2, used_on_warm))
    ]
    assert warm_start(rooms, need, {2}, mix=lambda: {(usual,): 10}) == [chosen]


def test_a_warm_worker_is_not_closed_to_other_users_while_another_will_do():
    assert warm_start([room(1), room(2, users={})], Need(cpus=1), {2}) == [1]
    assert warm_start([room(1, users={}), room(2, users={})], Need(cpus=1), {2}) == [2]


def test_a_task_that_fits_nowhere_looks_up_no_warm_workers():
    queues = [ShapeQueue(1, Request((Part((Need(cpus=9),)),)), [QueuedTask(1, warmth_keys=(7,))])]
    assert not make_plan("p", [room(1), room(2)], queues, 100, warm_workers=pytest.fail).starts
