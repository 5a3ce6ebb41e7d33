"""Pool sizes and versions through the real scheduler, with the test in the provisioner's place."""

import pytest

from jobs.actions.submit import Launch, submit
from jobs.models import Job
from pools import actions
from pools.apply import apply_pool, resize_pool
from pools.models import Pool, Worker
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.protocol import Cause
from users.models import Workspace
from users.tokens.verify import caller_for_token


def apply(world, size="workers: 2", setup="v1", **options):
    pool = apply_pool(world.admin, "lab", f"pool: {{{size}}}\nresources: {{cpus: 1}}\nsetup: {setup}", **options)[0]
    world.settle()
    return pool


def asked_for():
    return list(Worker.objects.filter(state="provisioning").order_by("id"))


def provide(world, rounds=10, slow_setup=False):
    """Makes and removes the machines that the scheduler asks for, until it asks for no more."""
    made = []
    for _ in range(rounds):
        Worker.objects.filter(state__in=["stopping", "failed"]).exclude(infra="").update(machine_state="gone")
        made += [world.join(row.name, cpus=1, worker=row, slow_setup=slow_setup) for row in asked_for()]
        world.settle()
    return made


def versions(status="READY"):
    return sorted(row.version.number for row in Worker.objects.filter(pool__name="lab") if row.status == status)


def version_of(world, job_id):
    return world.job(job_id)["tasks"][0]["attempts"][-1]["nodes"][0]["pool_version"]


def test_jobs_wait_for_setup_which_runs_once_and_stays_up(world):
    apply(world, "workers: 1")
    jobs = world.submit(pool="lab", num_jobs=2)
    (worker,) = provide(world, slow_setup=True)
    assert "running the pool's setup" in world.job(jobs[0])["pending_reason"]
    worker.finish_setup()
    worker.end(jobs[0]), worker.end(jobs[1])
    assert [(one.setup, one.home) for one in worker.assignments.values()] == [("v1", "worker"), *[("", "worker")] * 2]
    assert [one.setup for one in worker.running] == ["v1"]


def test_a_local_pool_knows_its_workers_size_before_it_has_any(world):
    world.join("server", cpus=8, on_server=True)
    apply(world, "min_workers: 0, max_workers: 8")
    with pytest.raises(Refused, match="can never fit: it asks for 2 CPUs, and pool lab has 8 workers with 1 CPU"):
        world.submit(pool="lab", cpus="2")
    world.submit(pool="lab", cpus="0.25", num_jobs=8)
    assert len(asked_for()) == 2


def test_a_gang_may_be_as_large_as_its_pool_can_grow(world):
    apply(world, "workers: 1")
    provide(world)
    Pool.objects.filter(name="lab").update(max_workers=150)
    assert world.status(world.submit(pool="lab", num_nodes=150)) == "PENDING"


def test_setup_runs_again_after_a_reboot(world):
    apply(world, "workers: 1")
    (worker,) = provide(world)
    worker.end(cause="vanished")
    assert (len(worker.assignments), worker.row.status) == (2, "READY")


def test_setup_does_not_run_again_beside_a_job(world):
    apply(world, "workers: 1")
    (worker,) = provide(world)
    first, second = (world.submit(pool="lab") for _ in range(2))
    worker.end(cause="vanished")  # This ends the processes that setup left running, not the job.
    assert (len(worker.assignments), worker.job_ids) == (2, [first])
    assert worker.row.condition == ("STARTING", "the pool's setup runs again once the worker's jobs have ended")
    worker.end(first)
    assert (len(worker.assignments), worker.job_ids, worker.row.failure) == (4, [second], "")


@pytest.mark.parametrize(("by_hand", "state"), [(True, "failed"), (False, "failed"), (False, "stopping")])
def test_a_job_is_recovered_from_a_worker_that_failed_under_it_and_then_fell_silent(world, by_hand, state):
    if by_hand:
        actions.create_pool(world.admin, "lab")
    apply(world, "workers: 1")
    worker = world.join("a", pool="lab") if by_hand else provide(world)[0]
    job_id = world.submit(pool="lab")
    worker.cut_off()
    Worker.objects.filter(id=worker.worker_id).update(connected=False, state=state)
    world.wait(130)
    assert world.status(job_id) == "RECOVERING"


def test_during_a_rolling_update_old_jobs_finish_on_the_old_and_new_jobs_get_the_new(world):
    apply(world)
    old = provide(world)
    before = world.submit(pool="lab")
    apply(world, setup="v2")
    after = world.submit(pool="lab")
    assert (world.status(after), len(asked_for())) == ("PENDING", 1)
    provide(world)
    assert (version_of(world, before), version_of(world, after), world.status(before)) == (1, 2, "RUNNING")
    assert (versions(), versions("DRAINING")) == ([2, 2], [1])
    next(worker for worker in old if worker.job_ids).end(before)
    provide(world)
    assert (versions(), versions("GONE"), world.job(before)["recovery_count"]) == ([2, 2], [1, 1], 0)


def test_blue_green_switches_only_when_the_whole_new_set_is_ready(world):
    apply(world)
    provide(world)
    apply(world, setup="v2", mode="blue_green")
    first, second = provide(world, slow_setup=True)
    first.finish_setup()
    assert versions() == [1, 1]
    second.finish_setup()
    provide(world)
    assert versions() == [2, 2]


@pytest.mark.parametrize("mode", ["rolling", "blue_green"])
def test_a_broken_version_leaves_the_old_one_serving_and_backs_off(world, mode):
    apply(world)
    provide(world)
    apply(world, setup="broken", mode=mode)
    for worker in provide(world, slow_setup=True):
        worker.end(exit_code=3, in_setup=True)
    assert not provide(world)
    assert version_of(world, world.submit(pool="lab")) == 1
    assert "exit code 3" in Worker.objects.filter(state="failed").first().failure
    apply(world, setup="mended", mode=mode)
    provide(world)
    assert versions() == [3, 3]
    assert not versions("FAILED")


def test_a_version_whose_setup_hangs_does_not_stop_the_pool_for_good(world):
    apply(world)
    provide(world)
    apply(world, setup="hangs\nconfig: {skyweb: {setup_time_limit: 1m}}")
    provide(world, slow_setup=True)
    job_id = world.submit(pool="lab")
    world.wait(65)
    assert version_of(world, job_id) == 1


def test_one_failed_setup_shows_beside_the_ready_worker_and_is_retried(world):
    apply(world)
    good, bad = provide(world, slow_setup=True)
    bad.end(exit_code=3, in_setup=True)
    good.finish_setup()
    assert world.status(*world.submit(pool="lab", num_jobs=2)) == ["RUNNING", "PENDING"]
    assert (bad.row.status, bad.job_ids, asked_for()) == ("FAILED", [], [])
    world.wait(11)
    provide(world)
    assert (versions(), versions("FAILED")) == ([1, 1], [])


@pytest.mark.parametrize("cause", [Cause.BAD_FILES, Cause.LAUNCH_FAILED])
def test_a_setup_that_could_not_start_blames_no_job(world, cause):
    apply(world, "workers: 1")
    [worker] = provide(world, slow_setup=True)
    worker.end(exit_code=None, cause=cause, detail="no such image")
    assert worker.row.failure.endswith(": no such image.")
    assert "job" not in worker.row.failure


def test_a_pool_grows_in_one_step_and_shrinks_to_zero_but_only_by_idle_workers(world):
    apply(world, "min_workers: 0, max_workers: 8, downscale_delay_seconds: 60")
    assert not asked_for()
    jobs = world.submit(pool="lab", num_jobs=5)
    assert len(asked_for()) == 5
    workers = provide(world)
    for worker in workers[1:]:
        worker.end(worker.job_ids[0])
    world.wait(50)
    assert len(versions()) == 5
    world.wait(20)
    provide(world)
    assert (len(versions()), world.status(*jobs).count("RUNNING")) == (1, 1)
    workers[0].end(workers[0].job_ids[0])
    world.wait(70)
    provide(world)
    assert not versions()


def test_small_jobs_are_counted_by_what_a_worker_holds(world):
    apply(world, "min_workers: 1, max_workers: 8")
    provide(world)
    world.submit(pool="lab", cpus=0.25, num_jobs=12)
    assert len(asked_for()) == 2


def test_the_files_threshold_and_delay_are_honoured(world):
    apply(world, "min_workers: 1, max_workers: 8, queue_length_threshold: 2, upscale_delay_seconds: 30")
    provide(world)
    world.submit(pool="lab", num_jobs=3)
    world.wait(60)
    assert not asked_for()
    world.submit(pool="lab")
    world.wait(20)
    assert not asked_for()
    world.wait(15)
    assert len(asked_for()) == 3


def test_a_resize_makes_no_version_and_waits_for_busy_workers(world):
    pool = apply(world)
    workers, jobs = provide(world), world.submit(pool="lab", num_jobs=3)
    resize_pool(world.admin, pool, 1)
    provide(world)
    assert world.status(*jobs) == ["RUNNING", "RUNNING", "PENDING"]
    for worker in workers:
        worker.end(worker.job_ids[0])
    provide(world)
    assert (versions(), world.status(jobs[2])) == ([1], "RUNNING")


@pytest.mark.parametrize("provider_knows", [True, False])
def test_a_lost_worker_is_replaced_at_once_on_its_providers_word(world, provider_knows):
    apply(world, "workers: 1")
    (worker,), job_id = provide(world), world.submit(pool="lab")
    worker.cut_off()
    Worker.objects.filter(id=worker.worker_id).update(machine_state="gone") if provider_knows else world.wait(130)
    (successor,) = provide(world)
    assert successor.job_ids == [job_id]


def test_a_pool_with_jobs_goes_down_only_by_force_and_nothing_retries(world):
    pool = apply(world, "workers: 1")
    (worker,), jobs = provide(world), world.submit(pool="lab", num_jobs=2)
    with pytest.raises(Conflict, match=f"2 unfinished jobs: {jobs[0]} and {jobs[1]}"):
        actions.bring_down(world.admin, pool)
    actions.bring_down(world.admin, pool, force=True)
    world.settle()
    provide(world)
    assert set(Job.objects.values_list("status", "failure_reason")) == {
        ("FAILED_NO_RESOURCE", "Pool lab was brought down.")
    }
    assert Pool.objects.get(id=pool.id).removed_at
    assert worker.refusal.removed


def test_purge_forgets_a_machine_that_cannot_be_removed(world):
    pool = apply(world, "workers: 1")
    provide(world)
    actions.bring_down(world.admin, pool)
    world.wait(30)
    assert not Pool.objects.get(id=pool.id).removed_at
    actions.bring_down(world.admin, pool, purge=True)
    world.settle()
    assert Pool.objects.get(id=pool.id).removed_at


def test_a_job_with_no_pool_goes_to_one_that_could_fit_it(world):
    actions.create_pool(world.admin, "big")
    world.join("small", cpus=2), world.join("large", pool="big", cpus=64)
    assert [world.job(world.submit(cpus=cpus))["pool"] for cpus in (2, 32)] == ["default", "big"]


def test_workers_joined_by_hand_run_a_new_setup_in_place_once_idle(world):
    actions.create_pool(world.admin, "lab")
    workers = [world.join(name, pool="lab") for name in "ab"]
    apply(world)
    assert versions() == [1, 1]
    job_id = world.submit(pool="lab")
    apply(world, setup="v2")
    assert (versions(), versions("DRAINING")) == ([2], [1])
    next(worker for worker in workers if worker.job_ids).end(job_id)
    assert [[one.setup for one in worker.running] for worker in workers] == [["v2"], ["v2"]]


def test_workers_joined_by_hand_go_back_when_the_new_setup_fails(world):
    actions.create_pool(world.admin, "lab")
    workers = [world.join(name, pool="lab") for name in "ab"]
    apply(world)
    for worker in workers:
        worker.slow_setup = True
    apply(world, setup="broken")
    (first,) = [worker for worker in workers if worker.running[0].setup == "broken"]
    first.end(exit_code=1, in_setup=True)
    first.finish_setup()
    world.wait(15)
    assert versions() == [1, 1]


def test_a_workspace_that_may_not_use_local_infra_is_kept_out_of_the_default_pool(world):
    world.join("a")
    Workspace.objects.create(name="remote", allowed_infra=["ssh"])
    with pytest.raises(Refused, match="this workspace has no pool"):
        submit(world.admin, Launch("run: work", workspace="remote"))
    with pytest.raises(Forbidden, match="may not use local infra"):
        submit(world.admin, Launch("run: work", workspace="remote", pool="default"))


def test_a_job_in_another_workspace_can_launch_into_the_default_pool(world):
    world.join("a")
    Workspace.objects.create(name="research")
    (parent,) = submit(world.admin, Launch("run: work", workspace="research")).job_ids
    (child,) = submit(caller_for_token(world.job_token(parent)), Launch("run: work")).job_ids
    assert (world.job(child)["workspace"], world.job(child)["pool"]) == ("research", "default")


def test_a_members_pool_gets_only_their_own_jobs_and_those_that_name_it(world):
    owner, teammate = world.user("owner"), world.user("teammate")
    actions.create_pool(owner, "big")
    world.join("small", cpus=2), world.join("large", pool="big", cpus=64)
    with pytest.raises(Refused, match="name another pool"):
        world.submit(caller=teammate, cpus=32)
    jobs = world.submit(caller=owner, cpus=32), world.submit(caller=teammate, cpus=32, pool="big")
    assert world.status(*jobs) == ["RUNNING", "RUNNING"]
