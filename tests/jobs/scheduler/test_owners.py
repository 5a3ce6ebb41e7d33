"""What becomes of waiting jobs and of pools once their owner is deactivated, demoted or deleted."""

import pytest
from django.test import Client

from jobs.access import get_job
from jobs.actions.cancel import cancel
from jobs.models import Allocation, Shape
from jobs.queue.explain import why
from jobs.scheduler import loop as scheduler_loop
from jobs.scheduler.prefetch import MIN_ARRAY_SIZE
from pools import actions
from pools.apply import apply_pool, resize_pool
from pools.models import Pool, Worker
from skyweb.protocol import Cause, Phase
from skyweb.spec import Overrides
from tests.pools.clouds import Cloud
from tests.pools.conftest import sky  # noqa: F401 (a fixture)
from tests.support.counting import queries
from tests.support.pages import form_with
from users.accounts.actions import remove_user, update_user
from users.models import Role, User
from users.secrets.actions import set_secret
from users.workspaces.actions import create_workspace, set_membership, update_workspace

DEACTIVATED = "Its owner has been deactivated. The job can start if an admin reactivates them."
DEMOTED = "Its owner is no longer an admin"
IN_LAB = "config: {active_workspace: lab}\n"
POOL = "pool: {workers: 1}\nresources: {infra: aws}\nsetup: serve\nsecrets: {KEY: null}"


@pytest.fixture
def ann(world):
    return world.user("ann")


@pytest.fixture
def cloud(sky):  # noqa: F811
    sky.add("aws/main", price=0.1)
    return sky


def set_active(world, is_active):
    """Writes to the table directly, because the scheduler must notice however the user was changed."""
    User.objects.filter(username="ann").update(is_active=is_active)
    world.settle()


def reason(world, job):
    return world.job(job)["pending_reason"]


def secrets_given(world):
    sent = (one for agent in world.agents for one in agent.assignments.values())
    return [one.secrets["KEY"] for one in sent if "KEY" in one.secrets]


def test_a_deactivated_users_job_waits_keeps_no_room_and_goes_on_with_them(world, ann):
    agent = world.join("a", cpus=1)
    running, waiting, others = world.submit(caller=ann), world.submit(caller=ann, priority=5), world.submit()
    set_active(world, False)
    assert (world.status(running), reason(world, waiting)) == ("RUNNING", DEACTIVATED)
    explained = [why(world.admin, get_job(world.admin, job)) for job in (waiting, others)]
    assert [(one["queued"], one["place"]) for one in explained] == [(False, None), (True, 1)]
    agent.end()
    assert agent.job_ids == [others]
    agent.end()
    assert agent.job_ids == []
    set_active(world, True)
    assert agent.job_ids == [waiting]


@pytest.mark.parametrize(
    ("yaml", "ending"),
    [
        ("name: both\n---\nname: one\nrun: work\n---\nname: two\nrun: work", {}),
        ("run: work", {"cause": Cause.VANISHED}),
    ],
)
def test_a_later_stage_and_a_recovery_wait_too(world, ann, yaml, ending):
    agent, job = world.join("a"), world.submit(yaml, ann)
    set_active(world, False)
    agent.end(**ending)
    world.wait(60)
    assert (agent.job_ids, reason(world, job)) == ([], DEACTIVATED)
    set_active(world, True)
    assert agent.job_ids == [job]


def test_no_more_is_sent_ahead_in_lanes_and_what_is_handed_back_waits(world, ann):
    agent, jobs = world.join("a", cpus=1), world.submit(caller=ann, num_jobs=MIN_ARRAY_SIZE)
    agent.end()
    sent = len(agent.assignments)
    set_active(world, False)
    last = agent.seen[max(agent.seen)]
    last.phase, last.cause = Phase.ENDED, Cause.HANDED_BACK
    while agent.running:
        agent.end()
    assert len(agent.assignments) == sent > 2
    assert reason(world, jobs[sent - 1]) == DEACTIVATED


def test_callbacks_wait_for_a_deactivated_user_and_are_dropped_for_a_deleted_one(world, ann):
    agent = world.join("a")
    jobs = [world.submit("run: work\nevent_callback: tell", ann) for _ in range(2)]

    def callbacks():
        seen = []
        while waiting := [one for one in agent.running if "JOB_STATUS" in one.env]:
            seen.append(waiting[0].env["JOB_STATUS"])
            agent.seen[waiting[0].id].phase, agent.seen[waiting[0].id].cause = Phase.ENDED, Cause.EXITED
            agent.seen[waiting[0].id].exit_code = 0
            agent.report()
            world.settle()
        return seen

    callbacks()
    set_active(world, False)
    agent.end(jobs[0])
    assert callbacks() == []
    set_active(world, True)
    assert callbacks() == ["SUCCEEDED"]
    remove_user(world.admin, "ann")
    agent.end(jobs[1])
    assert callbacks() == []
    assert not Allocation.objects.exclude(observed=Phase.ENDED)


def test_nothing_is_rented_for_a_deactivated_user(world, ann, cloud):
    lost = cloud.submit("accelerators: L4", "event_callback: tell", caller=ann)
    apply_pool(world.admin, "p", "pool: {min_workers: 0, max_workers: 3}\nresources: {infra: aws}")
    set_active(world, False)
    jobs = [world.submit(caller=ann, pool="p"), world.submit(caller=ann, gpus="L4")]
    cloud.stop(cloud.running[0])
    cloud.run(100)
    assert (len(cloud.orders), cloud.machines) == (1, {})
    set_active(world, True)
    cloud.run()
    assert world.status(lost, *jobs) == ["RUNNING"] * 3


def test_passes_cost_no_more_once_a_deactivated_users_jobs_are_cancelled(world, ann):
    job = world.submit(caller=ann)
    set_active(world, False)
    cancel(world.admin, [job])
    world.settle()
    assert not Shape.objects.exclude(wait_reason="")
    with queries(8):
        scheduler_loop.run_pass(world.now)


@pytest.fixture(params=["viewer", "outsider"])
def set_entitled(request, world, ann):
    """Takes away, or gives back, Ann's right to launch in the private workspace `lab`."""
    create_workspace(world.admin, "lab", private=True, members=["ann"])

    def change(is_entitled):
        if request.param == "viewer":
            update_user(world.admin, "ann", role=Role.USER if is_entitled else Role.VIEWER)
        else:
            set_membership(world.admin, "lab", "ann", is_entitled)
        world.settle()

    change.reason = "is now a viewer" if request.param == "viewer" else "is not a member"
    return change


def test_whoever_may_no_longer_launch_in_a_workspace_starts_no_job_or_callback_there(world, ann, set_entitled):
    set_secret(world.admin, "workspace.KEY", "ours", "lab")
    job = world.submit(f"{IN_LAB}run: work\nsecrets: [secrets:workspace.KEY]\nevent_callback: tell", ann)
    set_entitled(False)
    agent = world.join("a")
    world.wait(60)
    assert (agent.assignments, world.status(job)) == ({}, "PENDING")
    assert set_entitled.reason in reason(world, job)
    set_entitled(True)
    assert (world.status(job), secrets_given(world)[0]) == ("RUNNING", "ours")


def test_nothing_is_rented_for_whoever_may_no_longer_launch_in_a_workspace(world, ann, cloud, set_entitled):
    job = cloud.submit("accelerators: L4", f"{IN_LAB}event_callback: tell", caller=ann)
    set_entitled(False)
    cloud.stop(cloud.running[0])
    cloud.run(100)
    assert (len(cloud.orders), cloud.machines) == (1, {})
    set_entitled(True)
    cloud.run()
    assert world.status(job) == "RUNNING"


def test_leaving_a_workspace_holds_up_no_job_elsewhere_and_none_of_an_admin(world, ann):
    create_workspace(world.admin, "lab", private=True, members=["ann"])
    jobs = [world.submit(f"{IN_LAB}run: work", ann), world.submit(caller=ann), world.submit(f"{IN_LAB}run: work")]
    set_membership(world.admin, "lab", "ann", False)
    world.join("a")
    assert world.status(*jobs) == ["PENDING", "RUNNING", "RUNNING"]
    update_workspace(world.admin, "lab", private=False)
    world.settle()
    assert world.status(jobs[0]) == "RUNNING"


def test_a_demoted_admins_setup_does_not_run_again_as_the_servers_user(world, cloud, monkeypatch):
    monkeypatch.setattr(Cloud, "as_server", True)
    file = "pool: {workers: 1}\nresources: {infra: aws}\nsetup: serve"
    pool = apply_pool(world.user("ann", Role.ADMIN), "p", file)[0]
    cloud.run()
    update_user(world.admin, "ann", role=Role.USER)
    world.agents[0].end(cause=Cause.VANISHED)
    cloud.run(100)
    assert sum(len(agent.assignments) for agent in world.agents) == 1
    assert "ann, who applied the pool's file, is not an admin" in pool.workers.latest("id").condition[1]
    apply_pool(world.admin, "p", file)
    cloud.run()
    assert pool.workers.latest("id").status == "READY"


def test_a_demoted_admins_jobs_and_callbacks_keep_off_the_servers_own_user(world):
    ann, server = world.user("ann", Role.ADMIN), world.join("server", cpus=1, on_server=True)
    first, second = world.submit(), world.submit("run: work\nevent_callback: tell", ann)
    update_user(world.admin, "ann", role=Role.USER)
    server.end(first)
    assert DEMOTED in reason(world, second)
    assert world.join("other").job_ids == [second]
    assert len(server.assignments) == 1


@pytest.mark.parametrize("pool", ["p", None])
def test_no_worker_that_runs_as_the_server_is_made_for_a_demoted_admin(world, cloud, monkeypatch, pool):
    monkeypatch.setattr(Cloud, "as_server", True)
    ann = world.user("ann", Role.ADMIN)
    if pool:
        apply_pool(world.admin, pool, "pool: {min_workers: 0, max_workers: 3}\nresources: {infra: aws}")
    first = world.submit("run: work\nresources: {infra: aws}", pool=pool)
    second = world.submit("run: work\nresources: {infra: aws}", ann, pool, after=[first])
    cloud.run()
    update_user(world.admin, "ann", role=Role.USER)
    cloud.finish()
    cloud.run(400)
    assert (len(cloud.orders), cloud.machines) == (1, {})
    assert DEMOTED in reason(world, second)
    update_user(world.admin, "ann", role=Role.ADMIN)
    cloud.run()
    assert world.status(second) == "RUNNING"


def test_a_deleted_users_jobs_run_on_but_never_start_again(world, ann):
    agent, yaml = world.join("a", cpus=2), "run: work\nsecrets: {KEY: hers}"
    finishing, lost, waiting = (world.submit(yaml, ann) for _ in range(3))
    remove_user(world.admin, "ann")
    agent.end(finishing)
    agent.end(lost, cause=Cause.VANISHED)
    world.wait(60)
    assert world.status(finishing, lost, waiting) == ["SUCCEEDED", "CANCELLED", "CANCELLED"]
    assert world.job(waiting)["failure_reason"] == "Not run, because its owner has been deleted."
    assert secrets_given(world) == ["hers", "hers"]


def test_a_deleted_users_pool_makes_no_new_worker_until_its_file_is_applied_again(world, ann, cloud):
    pool = apply_pool(ann, "p", POOL, overrides=Overrides(secrets={"KEY": "same"}))[0]
    cloud.run()
    remove_user(world.admin, "ann")
    resize_pool(world.admin, pool, 2)
    jobs = world.submit(pool="p", num_jobs=2)
    cloud.run(100)
    assert (secrets_given(world), len(cloud.orders), world.status(*jobs)) == (["same"], 1, ["RUNNING", "PENDING"])
    status, told = pool.workers.latest("id").condition
    assert status == "FAILED"
    assert "secrets of a user who has been deleted" in told
    assert "skyweb pool apply -p p" in told
    apply_pool(world.admin, "p", POOL, overrides=Overrides(secrets={"KEY": "same"}))
    cloud.run()
    assert (Pool.objects.get(name="p").version.author, len(cloud.orders)) == (world.admin.user, 2)


def test_a_machine_that_joins_a_deleted_users_pool_gets_no_secret(world, ann):
    actions.create_pool(ann, "p", "default")
    set_secret(ann, "KEY", "hers")
    apply_pool(ann, "p", "pool: {workers: 1}\nsetup: serve\nsecrets: {KEY: null}")
    world.join("before", pool="p")
    remove_user(world.admin, "ann")
    late = world.join("after", pool="p")
    world.wait(60)
    assert secrets_given(world) == ["hers"]
    assert "secrets of a user who has been deleted" in late.row.condition[1]


@pytest.mark.parametrize("secrets", ["", "secrets: [secrets:global.KEY]"])
def test_a_deleted_users_pool_with_no_secret_of_theirs_goes_on(world, ann, cloud, secrets):
    set_secret(world.admin, "global.KEY", "ours")
    apply_pool(ann, "p", f"pool: {{workers: 1}}\nresources: {{infra: aws}}\nsetup: serve\n{secrets}")
    remove_user(world.admin, "ann")
    cloud.run()
    assert Worker.objects.get().status == "READY"


def test_the_page_that_edits_a_pool_does_not_carry_a_deleted_users_secret_over(world, ann, cloud):
    pool = apply_pool(ann, "p", POOL, overrides=Overrides(secrets={"KEY": "hers"}))[0]
    remove_user(world.admin, "ann")
    browser = Client()
    browser.force_login(world.admin.user)
    page = form_with(browser, f"/pools/{pool}/edit/", "Apply").send()
    assert "secrets.KEY has no value" in page.text
    cloud.run()
    assert secrets_given(world) == []


def test_what_was_placed_but_not_yet_sent_carries_no_secret_of_a_deleted_user(world, ann):
    actions.create_pool(ann, "p", "default")
    agents = [world.join("a"), world.join("b", pool="p")]
    for agent in agents:
        agent.cut_off()
    world.submit("run: work\nsecrets: {KEY: hers}", ann)
    apply_pool(ann, "p", "pool: {workers: 1}\nsetup: serve\nsecrets: {KEY: hers}")
    world.settle()
    remove_user(world.admin, "ann")
    for agent in agents:
        agent.connect()
        assert "deleted" in agent.running[0].setup
    assert secrets_given(world) == []
