"""The provisioner with the real placement code of the local and SSH providers, and fake machines."""

import os
import threading

import pytest

from pools import actions
from pools.apply import apply_pool, resize_pool
from pools.infra.actions import save_infra
from pools.models import PoolEvent, Worker
from pools.providers.base import Machine, ProviderError
from pools.providers.local import LocalProvider
from pools.providers.ssh.provider import SshProvider
from pools.provisioning import provisioner
from pools.provisioning import queries as provisioning_queries
from pools.replies import pools_out
from skyweb.cli.pools import _removal_status
from skyweb.protocol import Cause
from users.models import Workspace


class Killed(BaseException):
    pass


class Inline(provisioner.Provisioner):
    """Runs every call and query in the test's own thread, on the world's clock."""

    def __init__(self, world):
        super().__init__()
        self.clock = lambda: world.now.timestamp()

    def in_background(self, work):
        work()

    def on_db_thread(self, function, *arguments, **fields):
        return function(*arguments, **fields)


class Fleet:
    def __init__(self, world):
        self.world, self.made, self.down, self.calls, self.kill_after = world, {}, set(), [], None
        self.stopped, self.broken = set(), set()  # Machines whose agents have ended, and those that cannot start.
        self.restart()

    def restart(self):
        self.provisioner = Inline(self.world)

    def apply(self, yaml, name="p"):
        pool, self.warnings = apply_pool(self.world.admin, name, yaml)
        self.run()
        return pool

    def run(self, seconds=0):
        self.world.wait(seconds)
        before = None
        while before != (before := (len(self.calls), list(Worker.objects.values_list("state", "machine_state")))):
            self.world.settle()
            self.provisioner.poll()
            for worker in Worker.objects.filter(state="provisioning", machine_state="up", token_digest=None).order_by(
                "id"
            ):
                self.world.join(worker.name, worker=worker)

    def call(self, verb, host):
        self.calls.append(verb)
        if host in self.down:
            raise ProviderError(f"Host {host} is down.", "what ssh said")

    def survey(self, order):
        self.call("survey", order.host)
        return {}

    def create(self, order, token):
        self.call("create" if token else "restart", order.host)
        self.stopped -= {order.name} - self.broken
        self.made[order.name] = order.host
        if self.kill_after == "create":
            raise Killed

    def machines(self, host, prefix):
        self.call("list", host)
        names = [name for name, there in self.made.items() if there == host and name.startswith(prefix)]
        return {name: Machine(name not in self.stopped) for name in names}

    def remove(self, order):
        self.call("remove", order.host)
        self.made.pop(order.name, None)

    def reconnect(self, order):
        self.call("reconnect", order.host)


@pytest.fixture
def fleet(world, monkeypatch):
    made = Fleet(world)
    for kind in (LocalProvider, SshProvider):
        for name in ("survey", "create", "machines", "remove", "reconnect"):
            monkeypatch.setattr(kind, name, getattr(made, name))
    world.join("server", cpus=8, memory=32, gpus=["NVIDIA L4", "NVIDIA L4", "NVIDIA A100-SXM4-80GB"], on_server=True)
    save_infra(world.admin, "ssh", "lab", {"hosts": ["a", "b", "c"]})
    return made


def sized(workers, more=""):
    return f"pool: {{workers: {workers}}}\n{more}"


def local(workers, gpus, more=""):
    return sized(workers, f"resources: {{infra: local, accelerators: {gpus}}}\n{more}")


def ready(pool):
    return list(pool.workers.filter(state="ready").order_by("id"))


def gpus_of(pool):
    return [[gpu["index"] for gpu in worker.plan["gpus"]] for worker in ready(pool)]


def test_a_pool_at_rest_costs_one_query_and_no_call(fleet, django_assert_num_queries):
    pool = fleet.apply(sized(3))
    assert [worker.host for worker in ready(pool)] == ["a", "b", "c"]
    fleet.calls.clear()
    fleet.run(60)
    with django_assert_num_queries(1):
        fleet.provisioner.poll()
    assert fleet.calls == []


def test_a_kill_in_the_middle_of_a_create_leaves_no_duplicate(fleet):
    fleet.kill_after = "create"
    with pytest.raises(Killed):
        fleet.apply(sized(1))
    fleet.kill_after = None
    fleet.restart()
    fleet.run()
    assert (len(fleet.made), [worker.status for worker in Worker.objects.exclude(infra="")]) == (1, ["READY"])


def test_a_machine_that_may_exist_is_removed_even_if_its_host_was_down(world, fleet):
    fleet.kill_after = "create"
    with pytest.raises(Killed):
        fleet.apply(sized(1))
    fleet.kill_after, fleet.down = None, {"a"}
    fleet.restart()
    fleet.run()
    fleet.down = set()
    fleet.run(40)
    assert list(fleet.made.values()) == ["b"]


def test_a_bad_host_is_passed_over_and_its_output_is_kept(fleet):
    fleet.down = {"a"}
    pool = fleet.apply(sized(2))
    failed = pool.workers.get(state="failed")
    assert (failed.failure, failed.machine_state) == ("Host a is down.", "gone")
    assert failed.events.filter(message__endswith="\nwhat ssh said").exists()
    fleet.run(11)
    assert [worker.host for worker in ready(pool)] == ["b", "c"]


def test_a_failed_list_is_not_an_empty_list(world, fleet):
    [worker] = ready(pool := fleet.apply(sized(1)))
    world.agents[-1].cut_off()
    pool.workers.update(connected=False)
    fleet.down = {"a"}
    fleet.made.clear()
    fleet.run(20)
    assert "list" in fleet.calls
    assert ready(pool) == [worker]
    fleet.down = set()
    fleet.run(20)
    assert [one.number for one in ready(pool)] == [2]


def test_only_the_machines_of_this_databases_removed_workers_are_reaped(world, fleet):
    pool = fleet.apply(sized(1))
    [ours] = fleet.made
    actions.bring_down(world.admin, pool)
    fleet.run()
    fleet.made |= {ours: "a", f"{ours}000": "a", "skyweb-another-1": "a"}
    fleet.restart()
    fleet.run()
    assert set(fleet.made) == {f"{ours}000", "skyweb-another-1"}


@pytest.mark.parametrize("file", [sized(1), local(1, "L4")])
def test_an_agent_that_has_ended_is_started_again_and_replaced_only_if_that_fails(world, fleet, file):
    def reboot():
        agent.cut_off()
        pool.workers.update(connected=False)
        fleet.stopped = set(fleet.made)
        fleet.run()
        fleet.run(5)

    pool, agent = fleet.apply(file), world.agents[-1]
    job = world.submit(pool="p")
    reboot()
    agent.connect()
    agent.end(job)
    assert (world.status(job), world.job(job)["recovery_count"], fleet.calls.count("remove")) == ("SUCCEEDED", 0, 0)
    fleet.run()
    fleet.broken = set(fleet.made)
    reboot()
    fleet.run(5)
    assert ([worker.number for worker in ready(pool)], fleet.calls.count("restart")) == ([2], 2)


def test_a_removal_that_fails_backs_off_and_is_told_once(world, fleet):
    pool = fleet.apply(sized(1))
    fleet.down = {"a"}
    actions.bring_down(world.admin, pool)
    for _ in range(10):
        fleet.run(1)
    assert 2 <= fleet.calls.count("remove") <= 5
    assert pool.workers.get().condition == ("SHUTTING_DOWN", "Host a is down.")
    [shown] = pools_out(world.admin, [pool])[0]["workers"]
    assert _removal_status(shown).endswith("cannot be removed yet, and --purge gives up on it. Host a is down.")
    del shown["removal_problem"]  # As from an older server.
    assert _removal_status(shown) == f"Waiting for worker {shown['name']} to be removed."
    assert PoolEvent.objects.filter(message__contains="Host a is down").count() == 1
    fleet.down = set()
    fleet.run(30)
    assert (fleet.made, pool.workers.get().state) == ({}, "gone")


def test_a_host_carries_one_pool(world, fleet):
    first = fleet.apply(sized(2))
    second = fleet.apply(sized(2), "q")
    assert "carry pool p" in fleet.warnings[0].message
    assert [worker.host for worker in ready(second)] == ["c"]
    assert "Waiting for a host" in second.workers.get(state="provisioning").condition[1]
    actions.bring_down(world.admin, first)
    fleet.run()
    assert len(ready(second)) == 2


def test_waiting_for_a_host_that_is_cut_off_is_no_failure_and_ends_as_it_heals(world, fleet, settings):
    settings.WORKER_LOST_AFTER, settings.HEARTBEAT = 200, 60
    pool = fleet.apply(sized(3))
    world.agents[-1].cut_off()
    fleet.down = {"c"}
    for _ in range(3):
        fleet.run(400)
    assert [worker.status for worker in pool.workers.order_by("id")][2:] == ["SHUTTING_DOWN", "PROVISIONING"]
    assert pool.versions.get().failures == 0
    assert pool.events.filter(message__contains="Waiting for a host").count() == 1
    fleet.down = set()
    fleet.run(provisioner.MAX_RETRY_DELAY)
    assert [(worker.number, worker.host) for worker in ready(pool)] == [(1, "a"), (2, "b"), (4, "c")]


def test_a_members_health_check_never_reaches_a_later_worker_that_runs_as_the_server(world, fleet, monkeypatch):
    owner, file = world.user("owner"), sized(0, "resources: {infra: local}\n")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    apply_pool(owner, "p", file)
    pool = fleet.apply(file + "setup: by an admin")
    actions.set_health_check(owner, pool, "probe", 60)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    resize_pool(world.admin, pool, 1)
    fleet.run()
    assert "health check may not run" in pool.workers.get().failure


def test_local_pools_never_share_a_gpu(fleet):
    first, second = fleet.apply(local(1, "l4")), fleet.apply(local(2, "{L4: 1, 80GB+: 1}"), "q")
    assert (gpus_of(first), gpus_of(second)) == ([[0]], [[1], [2]])
    third = fleet.apply(local(1, "'L4:0.5'"), "r")
    assert "held by pool p and q" in third.workers.get().condition[1]


def test_a_private_pool_that_holds_the_gpus_is_not_named(fleet):
    first = fleet.apply(local(3, "{L4: 1, 80GB+: 1}"))
    first.workspace = Workspace.objects.create(name="lab", private=True)
    first.save(update_fields=["workspace"])
    second = fleet.apply(local(1, "L4"), "q")
    assert "held by another pool" in fleet.warnings[0].message
    assert "held by another pool" in second.workers.get().condition[1]


def test_a_new_version_takes_a_free_gpu_or_else_overlaps_the_old(fleet):
    fleet.apply(local(1, "L4"))
    assert gpus_of(fleet.apply(local(1, "L4", "envs: {V: '2'}"))) == [[1]]
    assert gpus_of(fleet.apply(local(1, "'L4:2'"))) == [[0, 1]]


def test_a_local_worker_has_the_files_share_and_the_servers_job_user(fleet, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    Worker.objects.update(job_user="jobs", separate_user=True)
    [worker] = ready(fleet.apply(sized(1, "resources: {infra: local, cpus: 2+}")))
    assert worker.plan == {"cpus": 2, "memory": 32, "gpus": [], "job_user": "jobs"}


def test_a_host_that_hangs_holds_up_no_other(monkeypatch):
    hanging, done = threading.Event(), threading.Event()
    rows = [(number, "provisioning", "", "ssh/lab", "", True) for number in (1, 2)]
    monkeypatch.setattr(provisioning_queries, "needing_attention", lambda: rows)
    monkeypatch.setattr(provisioning_queries, "hosts_to_sweep", set)
    monkeypatch.setattr(provisioning_queries, "elastic_infra", lambda which: set())
    threaded = provisioner.Provisioner()
    threaded._create = lambda worker_id: hanging.wait(60) if worker_id == 1 else done.set()
    threaded.poll()
    assert done.wait(30)
    hanging.set()


def test_a_folder_with_an_unsaved_output_is_not_deleted_when_its_agent_cannot_start(fleet, world):
    fleet.apply(sized(1, "resources: {infra: ssh/lab}"))
    agent, (name,) = world.agents[-1], fleet.made
    job = world.submit(pool="p")
    agent.park(job, "it is too large")
    agent.end(job, cause=Cause.UNSAVED)
    agent.cut_off()
    Worker.objects.filter(id=agent.worker_id).update(connected=False)
    fleet.stopped, fleet.broken = {name}, {name}
    for _ in range(4):
        fleet.run(30)
    assert name in fleet.made and fleet.calls.count("restart") > 1
