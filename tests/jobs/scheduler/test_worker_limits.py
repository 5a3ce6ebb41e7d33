"""How the scheduler handles a worker that runs out of memory or disk."""

import pytest

from jobs.planner.recovery import MAX_DISPLACEMENTS, MAX_LAUNCH_FAILURES
from skyweb.protocol import Cause


@pytest.mark.parametrize(
    ("resources", "pool", "limit", "asked"),
    [
        ("{memory: 2}", None, 2, 2),
        ("{memory: 2+}", None, None, 2),
        ("{cpus: 2, memory: 3x}", None, None, 6),
        ("{cpus: 1}", None, None, 0),
        ("{}", "default", None, None),
    ],
)
def test_only_an_exact_amount_of_memory_is_a_limit(world, resources, pool, limit, asked):
    worker = world.join("one")
    world.submit(f"resources: {resources}\nrun: work", pool=pool)
    assert (worker.running[0].memory, worker.running[0].memory_request) == (limit, asked)


def find_no_room(world, worker, job_id, times):
    for _ in range(times):
        worker.end(job_id, None, Cause.NO_ROOM, in_setup=True, detail="no room")
        world.wait(61)


def test_a_job_that_is_too_large_for_a_disk_fails_alone(world):
    worker, large = world.join("one"), world.submit()
    find_no_room(world, worker, large, MAX_LAUNCH_FAILURES)
    assert world.status(large) == "FAILED_SETUP"
    assert world.status(world.submit()) == "RUNNING"
    assert (worker.row.launch_failures, worker.row.set_aside_until) == (0, None)


def test_a_job_whose_files_do_not_fit_beside_others_waits_for_them(world):
    worker, _, large = world.join("one"), world.submit(), world.submit()
    find_no_room(world, worker, large, MAX_LAUNCH_FAILURES + 1)
    assert world.status(large) == "RUNNING"


def test_a_job_that_failed_on_a_disk_that_another_filled_runs_again_a_few_times(world):
    worker, job_id = world.join("one"), world.submit()
    for _ in range(MAX_DISPLACEMENTS + 1):
        assert world.status(job_id) == "RUNNING"
        worker.end(job_id, 1, Cause.DISPLACED)
        world.wait(10)
    assert world.status(job_id) == "FAILED"
    assert "`run` failed on worker one while another job had filled the disk." in world.events(job_id)
