"""Workers that share a machine count it once."""

from datetime import UTC, datetime

import pytest
from django.utils import timezone

from jobs.usage import meter
from jobs.usage.machines import by_machine
from pools.models import LOCAL, Pool, Worker
from skyweb.ops import metrics
from tests.jobs.usage.test_usage import HOUR, price, table

AMOUNTS = ("gpu_hours", "cpu_hours", "cost")


@pytest.fixture
def own(world, settings, monkeypatch):
    """The worker of `skyweb up`, with 8 CPUs and 4 GPUs at $1 an hour each."""
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = HOUR / 2, 10 * HOUR
    world.now = datetime(timezone.now().year + 2, 1, 1, tzinfo=UTC)
    monkeypatch.setattr("django.utils.timezone.now", lambda: world.now)
    price(world, 1, per_gpu=True)
    return world.join("own", cpus=8, memory=32, gpus=["L4"] * 4, on_server=True)


def local_pool(world, cpus=2):
    Pool.objects.create(name="lab", workspace=Pool.objects.get(name="default").workspace)
    price(world, 1, pool="lab", per_gpu=True)
    return world.join("slice", "lab", cpus=cpus, gpus=["L4"], on_server=True)


def by_pool(world, *columns):
    return table(world.admin, *columns or AMOUNTS, by="pool")


def test_default_counts_only_what_a_local_pool_leaves_and_only_while_it_is_there(world, own):
    world.wait(HOUR)
    agent = local_pool(world)
    world.wait(HOUR)
    Worker.objects.filter(id=agent.worker_id).update(state=Worker.State.GONE)
    agent.cut_off()
    world.wait(HOUR)
    assert by_pool(world) == {"default": [11, 22, 11], "lab": [1, 2, 1]}


@pytest.mark.parametrize("per_gpu", [True, False])
def test_a_local_pool_with_no_price_pays_for_its_part_of_the_machine(world, own, per_gpu):
    price(world, 1 if per_gpu else 4, per_gpu=per_gpu)
    Pool.objects.create(name="lab", workspace=Pool.objects.get(name="default").workspace)
    agent = world.join("slice", "lab", cpus=2, gpus=["L4"], on_server=True)
    job = world.submit("run: x\nresources: {cpus: 1, accelerators: L4}", pool="lab")
    Worker.objects.filter(id=agent.worker_id).update(infra=LOCAL)
    world.wait(HOUR)
    assert by_pool(world, "cost") == {"default": [3], "lab": [1]}
    assert world.job(job)["cost"] == pytest.approx(1, abs=0.001)
    price(world, 0, pool="lab")
    world.wait(HOUR)
    assert by_pool(world, "cost") == {"default": [6], "lab": [1]}


def test_cpus_that_a_job_holds_are_not_idle_in_another_pool(world, own):
    local_pool(world, cpus=8)
    job = world.submit("run: x\nresources: {cpus: 3, accelerators: 'L4:2'}", pool="default")
    world.wait(HOUR)
    assert by_pool(world) == {"default": [3, 3, 3], "lab": [1, 5, 1]}
    assert by_pool(world, "idle_cpu_hours", "idle_cost") == {"default": [0, 1], "lab": [5, 1]}
    assert world.job(job)["cost"] == pytest.approx(2, abs=0.001)


def test_jobs_that_hold_more_cpus_than_the_machine_has_are_scaled_down(world, own):
    local_pool(world, cpus=8)
    for pool in ("default", "lab"):
        world.submit("run: x\nresources: {cpus: 8}", pool=pool)
    world.wait(HOUR)
    assert by_pool(world) == {"default": [3, 4, 3], "lab": [1, 4, 1]}


def test_a_silent_worker_is_waited_for_and_a_lost_one_is_not_counted_again(world, own):
    agent = local_pool(world)
    world.submit("run: x\nresources: {cpus: 1, accelerators: L4}", pool="lab")
    agent.cut_off()
    world.wait(HOUR)
    meter.advance()
    agent.connect()
    agent.end()
    assert by_pool(world) == {"default": [3, 6, 3], "lab": [1, 2, 1]}
    agent.cut_off()
    world.wait(12 * HOUR)
    meter.advance()
    agent.connect()
    assert by_pool(world) == {"default": [51, 102, 51], "lab": [1, 2, 1]}


def test_a_machines_sums_are_the_same_in_small_steps(world, own, monkeypatch):
    monkeypatch.setattr(meter, "MAX_ALLOCATIONS", 2)
    agent = local_pool(world, cpus=8)
    world.submit("run: x\nresources: {cpus: 1}", pool="default")
    for _ in range(3):
        jobs = world.submit("run: x\nresources: {cpus: 1}", pool="default", num_jobs=3)
        other = world.submit("run: x\nresources: {cpus: 2}", pool="lab")
        world.wait(HOUR)
        agent.end(other)
        for job in jobs:
            own.end(job)
    while meter.advance():
        pass
    assert table(world.admin, "cpu_hours", by="pool,user") == {
        "default/admin": [12],
        "default/None": [0],
        "lab/admin": [6],
        "lab/None": [6],
    }


def test_the_metrics_count_the_machine_once(world, own):
    local_pool(world)
    world.submit("run: x\nresources: {cpus: 3}", pool="default")
    samples = list(metrics._workers(set(Pool.objects.values_list("workspace", flat=True))))
    assert {labels: value for name, labels, value in samples if name == "cpus"} == {("default",): 6, ("lab",): 2}
    assert [labels[0] for name, labels, _ in samples if name == "gpu_allocated_ratio"] == [*["default"] * 3, "lab"]


def test_which_workers_overlap():
    def gpus(*indexes):
        return [{"index": index} for index in indexes]

    fields = [
        {"on_server": True, "machine": "s", "gpus": gpus(0, 1)},
        {"on_server": True, "infra": LOCAL, "host": LOCAL, "machine": "s"},
        {"machine": "s", "gpus": gpus(1)},  # Joined by hand under another account.
        {"infra": "ssh/lab", "host": "box"},
        {"infra": "ssh/lab", "host": "box"},
        {"machine": "split", "gpus": gpus(0)},
        {"machine": "split", "gpus": gpus(1)},
        *[{"infra": "slurm/hpc", "host": "hpc", "on_server": True, "machine": "s", "offer": {"room": {}}}] * 2,
    ]
    groups = by_machine(Worker(id=number, **one) for number, one in enumerate(fields))
    assert [[worker.id for worker in group] for group in groups] == [[1, 2, 0], [3, 4], [5], [6], [7], [8]]
