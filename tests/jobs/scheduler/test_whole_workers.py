"""Workers on one machine share its GPUs, so a job that takes a whole worker needs all of that worker's GPUs free."""

from jobs.access import get_job
from jobs.queue.explain import why
from pools.apply import apply_pool
from pools.models import Worker


def local_worker(world, setup):
    apply_pool(world.admin, "lab", f"pool: {{workers: 1}}\nresources: {{accelerators: L4}}\nsetup: {setup}")
    world.settle()
    row = Worker.objects.get(state="provisioning")
    return world.join(row.name, worker=row, gpus=["L4"])


def test_it_waits_for_the_gpu_that_a_job_of_the_old_version_holds(world):
    world.join("server", gpus=["L4"], on_server=True)
    old = local_worker(world, "one")
    first = world.submit(pool="lab")
    new = local_worker(world, "two")
    second = world.submit(pool="lab")
    assert world.status(first, second) == ["RUNNING", "PENDING"]
    old.end(first)
    assert (new.job_ids, new.running[-1].gpus) == ([second], [0])


def test_it_waits_for_the_gpu_that_a_job_in_the_default_pool_holds(world):
    server = world.join("server", gpus=["L4"], on_server=True)
    first = world.submit(gpus="L4:0.5")
    lab = local_worker(world, "one")
    second = world.submit(pool="lab")
    assert world.status(first, second) == ["RUNNING", "PENDING"]
    [worker] = why(world.admin, get_job(world.admin, second))["workers"]
    assert worker["missing"] == ["a job on another worker of its machine holds one of its GPUs"]
    server.end(first)
    assert (lab.job_ids, lab.running[-1].gpus) == ([second], [0])
