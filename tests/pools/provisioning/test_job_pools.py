"""Jobs and pools on elastic infra: routing, failover, and that no machine is left behind."""

from datetime import timedelta
from functools import partial

import pytest

from jobs.actions.cancel import cancel
from jobs.actions.retry import retry
from jobs.models import Job
from jobs.queue.actions import set_held, set_limit
from pools.access import get_pool, visible_pools
from pools.apply import apply_pool
from pools.infra.actions import map_pool, remove_infra
from pools.maintenance.actions import drain
from pools.models import Pool, Worker
from pools.providers.base import Fault, Machine, Order, ProviderError
from pools.provisioning.queries import machine_name_of
from pools.workers.join import add_worker
from skyweb.base.errors import Conflict, Refused
from skyweb.protocol import Hello
from users.models import Workspace

AWS, K8S = "aws/main", "kubernetes/lab"


@pytest.fixture
def aws(sky):
    return sky.add(AWS, price=0.1)


def assert_nothing_left(sky):
    assert not sky.machines
    assert not Pool.objects.filter(removed_at=None).exclude(job_id=None)
    assert not Worker.objects.exclude(infra="").exclude(state="gone")


def reason(world, job):
    detail = world.job(job)
    return detail["pending_reason"] or detail["failure_reason"]


def warnings(job):
    return Job.objects.get(id=job).submission.warning_texts


def test_a_job_that_fits_no_pool_gets_a_machine_that_ends_with_it(world, sky, aws):
    here = world.join("here")
    small, large = sky.submit(), sky.submit("accelerators: L4, memory: 16", "setup: prepare")
    [agent] = sky.running
    assert (here.job_ids, agent.job_ids, agent.running[0].gpus) == ([small], [large], [0])
    assert (agent.row.hourly_cost, agent.row.pool.name) == (pytest.approx(1.1), f"job-{large}")
    assert [pool.name for pool in visible_pools(world.admin)] == ["default"]
    with pytest.raises(Refused, match="made for one job"):
        world.submit(pool=f"job-{large}")
    with pytest.raises(Conflict, match=f"job-{large}"):
        remove_infra(world.admin, "main")
    sky.finish()
    assert world.status(large) == "SUCCEEDED"
    assert agent.row.made_at <= agent.row.gone_at
    assert_nothing_left(sky)


def test_the_cheapest_infra_that_the_workspace_allows_serves(world, sky, aws):
    sky.add("aws/dear", price=5)
    sky.add(K8S)
    sky.submit()
    Workspace.objects.update(allowed_infra=["aws"])
    sky.submit()
    assert sky.sites == [f"{K8S}/a", f"{AWS}/a"]
    with pytest.raises(Refused, match=f"may not use infra {K8S}"):
        sky.submit("infra: k8s")
    with pytest.raises(Refused, match=r"aws/main: It has no H100\."):
        world.join("here") and sky.submit("accelerators: H100")


@pytest.mark.parametrize(("key", "cpus"), [("any_of", 2), ("ordered", 8)])
def test_alternatives_go_by_price_unless_they_are_ordered(sky, aws, key, cpus):
    sky.submit(f"{key}: [{{cpus: 8}}, {{cpus: 2}}]")
    assert sky.running[0].row.cpus == cpus


@pytest.mark.parametrize(
    ("resources", "sites", "warned"),
    [
        ("infra: aws, use_spot: true", [f"{AWS}/a"], []),
        ("infra: aws/main/b, disk_size: 10", [f"{AWS}/b"], ["resources.disk_size"]),
        ("any_of: [{cloud: gcp}, {cloud: aws}]", [f"{AWS}/a"], []),
        ("cloud: gcp, use_spot: true", [], ["resources.cloud", "resources.use_spot"]),
        ("infra: ssh/none", [], ["resources.infra"]),
        ("infra: local", [], []),
        ("cloud: gcp, accelerators: L4", [f"{AWS}/a"], ["resources.cloud"]),
    ],
)
def test_pins_and_keys_are_honoured_or_warned_about(world, sky, aws, resources, sites, warned):
    world.join("here")
    job = sky.submit(resources)
    assert (sky.sites, world.status(job)) == (sites, "RUNNING")
    assert sorted(warning.split(": ")[-2 - ("unpinned" in warning)] for warning in warnings(job)) == warned


def test_an_admin_maps_a_cloud_and_a_gpu_name_to_a_pool(world, sky, aws):
    world.join("here", gpus=["NVIDIA RTX 4090"] * 2)
    map_pool(world.admin, get_pool(world.admin, "default"), ["AWS", " A100 "])
    jobs = sky.submit("infra: aws/us-east-1"), sky.submit("accelerators: 'a100:2'")
    assert (world.status(*jobs), sky.sites, warnings(jobs[0])) == (["RUNNING"] * 2, [], [])


def test_each_stage_of_a_pipeline_gets_its_own_size_when_its_turn_comes(world, sky, aws):
    world.join("here", cpus=1)
    stages = [f"name: s{index}\nrun: work\nresources: {{cpus: {cpus}}}" for index, cpus in enumerate([8, 1, 2])]
    job = world.submit("\n---\n".join(stages))
    sky.run()
    assert [agent.row.cpus for agent in sky.running] == [8]
    sky.finish()
    assert not sky.machines
    world.agents[0].end()
    sky.run()
    assert ([agent.row.cpus for agent in sky.running], len(sky.machines)) == ([2], 1)
    sky.finish()
    assert world.status(job) == "SUCCEEDED"
    assert_nothing_left(sky)


def test_a_groups_members_each_get_what_they_asked_for(world, sky, aws):
    members = "name: big\nrun: work\nnum_nodes: 2\nresources: {cpus: 8}\n---\nname: small\nrun: work"
    job = world.submit(f"name: g\nexecution: parallel\n---\n{members}")
    sky.run()
    assert sorted((one.running[0].env["SKYPILOT_NUM_NODES"], one.row.cpus) for one in sky.running) == [
        ("1", 1),
        ("2", 8),
        ("2", 8),
    ]
    sky.finish()
    assert world.status(job) == "SUCCEEDED"
    assert_nothing_left(sky)


def test_an_arrays_jobs_take_turns_on_no_more_machines_than_the_infra_allows(world, sky):
    sky.add(AWS, max_workers=2)
    jobs = sky.submit(num_jobs=5)
    for running in (2, 2, 1):
        assert len(sky.running) == len(sky.machines) == running
        sky.finish()
    assert (set(world.status(*jobs)), len(sky.orders)) == ({"SUCCEEDED"}, 2)
    assert_nothing_left(sky)
    with pytest.raises(Refused, match="at most 2 workers"):
        sky.submit(more="num_nodes: 3")


def test_gangs_at_an_infras_limit_go_in_turn(world, sky):
    sky.add(AWS, max_workers=3)
    jobs = [world.submit("run: work\nnum_nodes: 2") for _ in range(3)]
    sky.run()
    assert "at its limit of 3 workers" in reason(world, jobs[2])
    for job in jobs:
        assert world.status(job) == "RUNNING"
        sky.finish()
    assert_nothing_left(sky)


def test_of_two_gangs_that_each_hold_half_the_later_gives_way(world, sky):
    sky.add(K8S, zones=["a"])
    sky.joins = False
    jobs = [sky.submit(more="num_nodes: 2") for _ in range(2)]
    for name in list(sky.machines)[1::2]:
        sky.machines[name] = Machine(True, why="No node has room.", queued=True)
    sky.joins = True
    sky.run(10)
    assert "No node has room" in reason(world, jobs[1])
    held = list(sky.agents.values())
    sky.joins = False
    sky.run(130)
    assert [agent.row.state for agent in held] == ["ready", "gone"]


def test_a_job_that_waits_for_another_has_no_machine_until_then(world, sky, aws):
    first = sky.submit()
    second = sky.submit(after=[first])
    assert len(sky.machines) == 1
    sky.finish()
    assert world.status(second) == "RUNNING"


def test_a_held_job_gives_its_machine_up_and_a_retry_gets_its_own(world, sky, aws):
    sky.joins = False
    set_held(world.admin, [job := sky.submit()], True)
    sky.joins = True
    sky.run(100)
    assert (sky.machines, len(sky.orders)) == ({}, 1)
    set_held(world.admin, [job], False)
    sky.run()
    sky.finish(exit_code=1)
    retry(world.admin, [job])
    sky.run()
    sky.finish()
    assert (world.status(job, job + 1), len(sky.orders)) == (["FAILED", "SUCCEEDED"], 3)
    assert_nothing_left(sky)


@pytest.mark.parametrize(
    ("cap", "resources"),
    [({"max_jobs": 1}, ""), ({"max_gpus": 1}, "accelerators: L4"), ({"max_gpus": 6}, "accelerators: 'L4:2'")],
)
def test_a_job_that_waits_for_a_cap_rents_nothing(world, sky, aws, cap, resources):
    set_limit(world.admin, None, "default", cap)
    jobs = [world.submit(f"run: work\nresources: {{{resources}}}") for _ in range(2)]
    sky.joins = False
    sky.run()
    sky.joins = True
    sky.run(100)
    assert (len(sky.orders), "Waiting for the cap" in reason(world, jobs[1])) == (1, True)
    sky.finish()
    assert world.status(*jobs) == ["SUCCEEDED", "RUNNING"]


def test_a_machine_with_more_gpus_than_the_cap_is_never_rented(world, sky, aws):
    set_limit(world.admin, None, "default", {"max_gpus": 3})
    with pytest.raises(Refused, match="has 4 GPUs, and its workspace is capped at 3"):
        world.submit(gpus="L4:2")
    sky.submit("ordered: [{accelerators: 'L4:2'}, {accelerators: L4}]")
    assert (len(sky.running[0].row.gpus), len(sky.orders)) == (1, 1)


def test_part_of_a_gang_is_not_paid_for_all_the_while_that_the_rest_is_short(world, sky):
    sky.add(AWS, price=1, zones=["a"])
    sky.room = {f"{AWS}/a": 1}
    job, held = sky.submit(more="num_nodes: 2"), []
    for _ in range(8):
        sky.run(300)
        held.append(len(sky.machines))
        sky.room = sky.room if sky.machines else {}
        assert sky.machines or "stood idle for 10 min" in reason(world, job)
    assert held == [1, 0, 0, 0, 0, 0, 0, 2]
    assert world.status(job) == "RUNNING"


def test_a_drained_machine_is_replaced(world, sky, aws):
    job = sky.submit()
    drain(world.admin, (first := sky.running[0]).row)
    sky.run()
    assert (world.status(job), first.row.state, len(sky.machines)) == ("RUNNING", "gone", 1)


def test_the_last_callback_runs_before_the_machine_goes(sky, aws):
    sky.submit(more="event_callback: tell")
    [agent] = sky.running
    while agent.running:
        agent.end()
        sky.run()
    assert "SUCCEEDED" in [one.env.get("JOB_STATUS") for one in agent.assignments.values()]
    assert_nothing_left(sky)


def test_a_cancel_while_the_machine_waits_removes_it(world, sky, aws):
    sky.at_birth = {f"{AWS}/a": Machine(True, why="It is in the queue.", queued=True)}
    job = sky.submit("infra: aws/main/a")
    for _ in range(8):
        sky.run(100)
    assert ("It is in the queue" in reason(world, job), len(sky.orders)) == (True, 1)
    cancel(world.admin, [job])
    sky.run()
    assert world.status(job) == "CANCELLED"
    assert_nothing_left(sky)


def test_a_machine_that_waits_too_long_is_traded_for_another_offer(world, sky, aws):
    sky.at_birth = {f"{AWS}/a": Machine(True, why="It is in the queue.", queued=True)}
    job = sky.submit()
    sky.run(130)
    sky.run(15)
    assert (world.status(job), sky.sites) == ("RUNNING", [f"{AWS}/b"])


@pytest.mark.parametrize(("queued", "tried"), [(True, "ab"), (False, "a")])
def test_each_queue_is_tried_once_and_a_machine_that_is_starting_is_waited_for(sky, aws, queued, tried):
    sky.at_birth = dict.fromkeys([f"{AWS}/a", f"{AWS}/b"], Machine(True, why="Not yet.", queued=queued))
    sky.submit()
    for _ in range(10):
        sky.run(100)
    assert "".join(site[-1] for site in sky.tried) == tried


def test_a_gang_that_cannot_move_backs_off_where_it_is(sky, aws):
    sky.submit(more="num_nodes: 2", num_jobs=2)
    sky.room, sky.tried = {f"{AWS}/a": 3}, []
    sky.stop(sky.running[0])
    assert sky.tried == [f"{AWS}/a"]


def test_no_capacity_fails_over_across_zones_and_infra_and_then_waits(world, sky, aws):
    sky.add(K8S, zones=["a"])
    sky.room = {f"{K8S}/a": 0, f"{AWS}/a": 0, f"{AWS}/b": 1}
    first = sky.submit()
    assert (world.status(first), sky.tried) == ("RUNNING", [f"{K8S}/a", f"{AWS}/a", f"{AWS}/b"])
    second = sky.submit()
    assert "is full" in reason(world, second)
    sky.tried.clear()
    for _ in range(12):
        sky.run(1)
    assert len(sky.tried) <= 4
    sky.room[f"{K8S}/a"] = 1
    for _ in range(3):
        sky.run(30)
    assert world.status(second) == "RUNNING"


def test_a_gang_moves_whole_to_a_zone_that_has_room(world, sky, aws):
    sky.room = {f"{AWS}/a": 1}
    job = sky.submit(more="num_nodes: 2")
    assert (world.status(job), sky.sites) == ("RUNNING", [f"{AWS}/b"] * 2)


@pytest.mark.parametrize("error", [ProviderError("The key was refused."), KeyError("The key was refused")])
def test_a_broken_infra_is_told_backed_off_from_and_passed_over(world, sky, aws, error):
    sky.add(K8S)
    sky.errors = {K8S: error}
    pinned, free = sky.submit("infra: k8s"), sky.submit()
    assert ("The key was refused" if isinstance(error, ProviderError) else "KeyError") in reason(world, pinned)
    for _ in range(5):
        sky.run(20)
    assert world.status(pinned, free) == ["PENDING", "RUNNING"]
    assert Worker.objects.filter(infra=K8S).count() <= 5
    sky.errors = {}
    sky.run(200)
    sky.finish()
    assert world.status(pinned, free) == ["SUCCEEDED"] * 2
    assert_nothing_left(sky)


def test_a_hopeless_machine_fails_the_job_once_no_alternative_is_left(world, sky):
    sky.add(K8S, zones=["a"])
    sky.at_birth = {f"{K8S}/a": Machine(False, why="There is no such image.", fault=Fault.FATAL)}
    job = sky.submit("any_of: [{cpus: 1}, {cpus: 2}]")
    assert world.status(job) == "PENDING"
    sky.run(15)
    sky.run(5)
    assert (world.status(job), len(sky.orders)) == ("FAILED_NO_RESOURCE", 2)
    assert reason(world, job) == "No machine could be created for the job: There is no such image."
    assert_nothing_left(sky)


def test_a_machine_that_cannot_launch_its_job_is_replaced(world, sky, aws):
    job = sky.submit()
    [broken] = sky.running
    broken.broken = "it has no git"
    broken.end(cause="launch_failed", exit_code=None)
    for _ in range(3):
        sky.run(5)
    assert (world.status(job), broken.row.state, len(sky.machines)) == ("RUNNING", "gone", 1)


def test_machines_without_the_namespaces_that_a_job_needs_are_released_and_the_remedy_is_named(
    world, sky, aws, monkeypatch
):
    advice = "Allow user namespaces with `sysctl a=0`."
    monkeypatch.setattr("tests.support.world.Hello", partial(Hello, sandbox_advice=advice))
    job = sky.submit(more="secrets: {KEY: value}\nmanaged_secrets: [{KEY: {mount_path: /key}}]")
    for _ in range(8):
        sky.run(80)
    assert (world.status(job), len(sky.orders)) == ("FAILED_NO_RESOURCE", 5)
    assert reason(world, job).endswith(f"lacks mount namespaces. {advice}")
    assert_nothing_left(sky)


def test_machines_that_never_join_are_not_paid_for_for_ever(world, sky, aws):
    sky.at_birth = dict.fromkeys([f"{AWS}/a", f"{AWS}/b"], Machine(False, "cannot reach the server"))
    job = sky.submit()
    for _ in range(8):
        sky.run(80)
    assert (world.status(job), len(sky.orders)) == ("FAILED_NO_RESOURCE", 5)
    assert "cannot reach the server" in reason(world, job)


@pytest.mark.parametrize(
    ("machine", "event", "sites"),
    [
        (None, "was lost: Its machine no longer exists.", ["a", "a"]),
        (Machine(False, why="Taken back.", fault=Fault.PREEMPTED), "Evicted from worker job-{}-1: Taken back.", None),
        (Machine(False, why="It used 3 GiB.", fault=Fault.OUT_OF_MEMORY), "ran out of memory", []),
    ],
)
def test_a_machine_that_is_gone_is_acted_on_at_once(world, sky, aws, machine, event, sites):
    job = sky.submit(more="num_nodes: 2")
    sky.stop(sky.running[0], machine)
    assert any(event.format(job) in message for message in world.events(job))
    assert world.status(job) == ("FAILED" if sites == [] else "RUNNING")
    assert len(set(sky.sites)) <= 1
    assert sites is None or [site[-1] for site in sky.sites] == sites


def test_a_notice_starts_the_grace_period_and_a_replacement_elsewhere(world, sky, aws):
    job = sky.submit("use_spot: true")
    [agent], [name] = sky.running, sky.machines
    agent.slow_stop = True
    sky.machines[name] = Machine(True, why="It ends in 2 min.", fault=Fault.PREEMPTED, evict_at=world.now)
    sky.run(10)
    assert (agent.row.spot, agent.job_ids, sky.sites) == (True, [job], [f"{AWS}/a", f"{AWS}/b"])
    assert world.events(job)[-1].endswith("It ends in 2 min.")
    agent.slow_stop = False
    agent.end(cause="stopped", exit_code=None)
    sky.run()
    assert (world.status(job), sky.sites) == ("RUNNING", [f"{AWS}/b"])


def test_a_pool_scales_from_zero_drains_before_a_deadline_and_goes_back(world, sky, aws):
    file = "pool: {min_workers: 0, max_workers: 2}\nresources: {cloud: aws, memory: 16, use_spot: true, disk_size: 9}"
    pool, told = apply_pool(world.admin, "p", file)
    assert (pool.infra, [warning.field for warning in told]) == (AWS, ["resources.disk_size"])
    job = sky.submit("memory: 16", pool="p")
    [agent], [name] = sky.running, sky.machines
    sky.machines[name] = Machine(True, drain_at=world.now + timedelta(seconds=15))
    sky.run(10)
    assert agent.row.status == "READY"
    sky.run(10)
    assert (agent.row.status, agent.job_ids) == ("SHUTTING_DOWN", [job])
    sky.finish()
    sky.run(400)
    assert not sky.machines
    with pytest.raises(Refused, match="It has no H100"):
        apply_pool(world.admin, "q", "pool: {workers: 1}\nresources: {accelerators: H100}")


def test_a_worker_that_lacks_what_its_offer_promised_is_not_kept_idle(world, sky, aws):
    apply_pool(world.admin, "p", "pool: {min_workers: 0, max_workers: 1}")
    waiting, own = sky.submit("image_id: 'docker:a'", pool="p"), sky.submit("image_id: 'docker:a', cpus: 8")
    assert ("without a container runtime" in reason(world, waiting), world.status(own)) == (True, "RUNNING")
    sky.finish()  # A job pool's machine gets its job even if it lacks an ability, so the job fails to launch.
    sky.run(400)
    assert (sky.machines, len(sky.orders)) == ({}, 2)


def test_orphans_are_reaped_on_infra_that_has_no_worker(sky, aws):
    name = machine_name_of(add_worker(Pool.objects.get(), None, sky.world.now, state="gone", machine_state="gone"))
    sky.machines[name], sky.orders[name] = Machine(False), Order(name, AWS, {})
    sky.provisioner.poll()
    assert not sky.machines


def test_the_machines_of_each_stage_hold_no_copy_of_its_variables(world, sky, aws):
    world.submit("run: a\n---\nrun: b", envs={"LARGE": "x" * 10_000})
    sky.run()
    assert [len(str(one.spec_json)) < 5000 for one in Pool.objects.exclude(job_id=None).get().versions.all()] == [
        True
    ] * 2
    assert len(sky.running[0].running[0].env["LARGE"]) == 10_000
