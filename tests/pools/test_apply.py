"""Applying pool files, and choosing and configuring their infra."""

import json
import os

import pytest

from pools import actions
from pools.apply import apply_pool, resize_pool
from pools.infra import actions as infra_actions
from pools.models import Infra, Pool, PoolVersion, Worker
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.spec import Overrides, SpecError
from tests.support.uploading import upload
from users.models import Role, Workspace

ONE = "pool: {workers: 1}\n"


@pytest.fixture(autouse=True)
def machine(world, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    world.join("server", cpus=8, memory=32, gpus=["NVIDIA L4"] * 2, on_server=True)


@pytest.fixture
def apply(world):
    return lambda yaml=ONE, name="p", caller=None, **more: apply_pool(caller or world.admin, name, yaml, **more)[0]


@pytest.fixture
def add_ssh(world):
    return lambda name="lab", **options: infra_actions.save_infra(
        world.admin, "ssh", name, {"hosts": ["a", "b"]} | options
    )


def test_only_a_change_to_what_workers_get_makes_a_version(apply):
    assert apply(ONE + "setup: a").version.number == 1
    assert apply("# Again.\r\n" + ONE + "setup: a", file_name="other.yaml").version.number == 1
    sized = "pool: {min_workers: 0, max_workers: 3, downscale_delay_seconds: 7}\nsetup: a\n"
    pool = apply(sized + "config: {skyweb: {health_check: ok}}")
    assert (pool.version.number, pool.min_workers, pool.max_workers, pool.health_check) == (1, 0, 3, "ok")
    assert PoolVersion.objects.get().spec.pool.downscale_delay_seconds == 7
    assert apply(ONE + "setup: b").version.number == 2
    assert apply(ONE + "setup: b", overrides=Overrides(envs={"A": "1"})).version.number == 3


def test_a_secret_is_sealed_and_its_change_makes_a_version(apply):
    versions = [
        apply(overrides=Overrides(secrets={"KEY": value})).version for value in ("old-value", "old-value", "new-value")
    ]
    assert [version.number for version in versions] == [1, 1, 2]
    assert "new-value" not in json.dumps(list(PoolVersion.objects.values()), default=str)


def test_the_same_file_retries_a_failing_version(apply):
    apply()
    PoolVersion.objects.update(failures=2)
    assert apply().version.number == 2


@pytest.mark.parametrize(
    ("yaml", "more", "complaint"),
    [
        ("run: work", {}, "not a pool's file"),
        (ONE, {"name": "default"}, "takes no file"),
        (ONE, {"name": "1st"}, "cannot name a pool"),
        (ONE, {"mode": "fast"}, "rolling or blue_green"),
        (ONE, {"workers": 101}, "at most 100"),
        (ONE + "num_nodes: 2", {}, "a worker is one machine"),
        (ONE + "service: {readiness_probe: /}", {}, "service"),
        (ONE + "workdir: .", {}, "has not been uploaded"),
        (ONE + "resources: {cpus: 9}", {}, "has 8 CPUs"),
        (ONE + "resources: {accelerators: H100}", {}, "H100:1"),
        ("pool: {max_workers: 3}\nresources: {accelerators: L4}", {}, "too little for 3 workers"),
        (ONE + "resources: {infra: ssh/lab}", {}, "ssh/lab is not set up"),
        (ONE + "resources: {infra: ssh}", {}, "no ssh infra is set up"),
        (ONE + "resources: {any_of: [{infra: local}, {infra: ssh/lab}]}", {}, "on one infra"),
    ],
)
def test_a_refusal_says_why_and_makes_nothing(apply, yaml, more, complaint):
    with pytest.raises((Refused, SpecError), match=complaint):
        apply(yaml, **more)
    assert [pool.name for pool in Pool.objects.all()] == ["default"]


def test_an_upload_counts_only_for_its_owner(world, apply):
    digest = upload(world.user("teammate"), {"code": "1"})
    with pytest.raises(Refused, match="not been uploaded"):
        apply(ONE + "workdir: .", uploads={".": digest})
    upload(world.admin, {"code": "1"})
    assert apply(ONE + "workdir: .", uploads={".": digest, "other": digest}).version.uploads == {".": digest}


def test_files_replace_workers_only_if_more_than_their_times_changed(world, apply):
    def version_with(text, **options):
        return apply(ONE + "workdir: .", uploads={".": upload(world.admin, {"code": text}, **options)}).version.number

    assert [version_with("a"), version_with("a", mtime=5), version_with("a", mode=0o664)] == [1, 1, 1]
    assert [version_with("a", mode=0o755), version_with("b", mode=0o755)] == [2, 3]


def test_an_unpinned_pool_goes_to_the_only_choice_and_stays_there(apply, add_ssh):
    assert apply(ONE + "resources: {infra: aws}", name="first").infra == "local"
    add_ssh()
    assert [apply(name=name).infra for name in ("first", "second")] == ["local", "ssh/lab"]
    add_ssh("attic")
    with pytest.raises(Refused, match="ssh/attic, ssh/lab and local"):
        apply(name="third")
    assert apply(ONE + "resources: {infra: SSH/Attic}", name="third").infra == "ssh/attic"


def test_a_workspace_keeps_to_its_infra(apply, add_ssh):
    add_ssh()
    Workspace.objects.update(allowed_infra=["local"])
    assert apply().infra == "local"
    with pytest.raises(Forbidden, match="may not use infra ssh/lab"):
        apply(ONE + "resources: {infra: ssh/lab}")


def test_a_hand_joined_pool_runs_the_setup_in_place(world):
    actions.create_pool(world.admin, "p")
    agent = world.join("box", pool="p")
    pool, warnings = apply_pool(world.admin, "p", "pool: {workers: 3}\nsetup: prepare")
    world.settle()
    assert (pool.infra, pool.workers.count(), [one.setup for one in agent.running]) == ("", 1, ["prepare"])
    assert "by hand" in warnings[0].message


def test_a_local_pool_is_for_admins_unless_its_jobs_run_apart(world, apply, monkeypatch):
    owner = world.user("owner")
    with pytest.raises(Forbidden, match="only admins"):
        apply(caller=owner)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert apply(caller=owner).owner == owner.user
    with pytest.raises(Forbidden, match="real home"):
        apply(caller=owner, overrides=Overrides(real_home=True))
    for stranger in (world.user("teammate"), world.user("viewer", Role.VIEWER)):
        with pytest.raises(Forbidden):
            apply(caller=stranger)
    Worker.objects.update(job_user="root")
    with pytest.raises(Forbidden, match="only admins"):
        apply(caller=owner)


def test_an_owner_sets_a_local_pools_health_check_by_file_or_by_hand_alike(world, apply, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    owner = world.user("owner")
    pool = apply(caller=owner)
    world.settle()
    ways = [
        lambda: apply(ONE + "config: {skyweb: {health_check: probe}}", caller=owner),
        lambda: actions.set_health_check(owner, pool, "probe", 60),
    ]
    for way in ways:
        Pool.objects.update(health_check="")
        way()
        assert Pool.objects.get(name="p").health_check == "probe"
    world.join("as-the-servers-user", worker=pool.workers.get())
    for way in ways:
        with pytest.raises(Forbidden, match="only admins"):
            way()


def test_a_resize_keeps_the_version_and_stays_within_the_hosts(world, apply, add_ssh):
    add_ssh()
    resize_pool(world.admin, apply(), 2)
    pool = Pool.objects.get(name="p")
    assert (pool.version.number, pool.min_workers, pool.max_workers) == (1, 2, 2)
    with pytest.raises(Refused, match="has 2 hosts"):
        resize_pool(world.admin, pool, 3)
    actions.bring_down(world.admin, pool)
    for change in (apply, lambda: resize_pool(world.admin, pool, 1)):
        with pytest.raises(Conflict, match="being brought down"):
            change()


def test_an_admins_file_picks_up_skypilots_node_pools(world, apply, tmp_path):
    (tmp_path / ".sky").mkdir()
    (tmp_path / "key").touch()
    (tmp_path / ".sky/ssh_node_pools.yaml").write_text(
        "\ufeffother: {hosts: [x], password: unused}\r\nLab:\r\n  user: ml\r\n  identity_file: ~/key\r\n  password:\r\n"
        "  hosts:\r\n  - gpu1\r\n  - {ip: gpu2, user: other}\r\n"
    )
    with pytest.raises(Refused, match="not set up"):
        apply(ONE + "resources: {infra: ssh/Lab}", caller=world.user("owner"))
    assert apply(ONE + "resources: {infra: ssh/Lab}").infra == "ssh/Lab"
    hosts = [{"host": "gpu1"}, {"host": "gpu2", "user": "other"}]
    assert Infra.objects.get().options == {"user": "ml", "identity_file": f"{tmp_path}/key", "hosts": hosts}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "no entries"),
        ("[a]", "one mapping"),
        ("a: [", "pools.yaml"),
        ("a: {hosts: [x]}\na: {hosts: [y]}", "lines 1 and 2 give the same key"),
        ("a: {hosts: x}", "a: hosts: must be a list"),
        ("a: {host: [x]}", "hosts: must be given. host: unknown key"),
        ("a: b", "a: must be a mapping"),
        ("a: {hosts: [x]}\nb: {hosts: [{ip: y, password: hunter2}]}", "b: hosts.0: passwords are not used"),
    ],
)
def test_a_bad_node_pools_file_adds_nothing(world, text, complaint):
    with pytest.raises((Refused, SpecError), match=complaint) as refusal:
        infra_actions.import_node_pools(world.admin, text, "pools.yaml")
    assert "hunter2" not in str(refusal.value)
    assert not Infra.objects.exists()


@pytest.mark.parametrize(
    "options",
    [
        *({"hosts": [host]} for host in ["-oProxyCommand=x", "a b", "a;b", "$(a)", "-u@a", "", "a:0", "::1%`a`", 5]),
        {"hosts": []},
        {"hosts": ["a", "other@a:22"]},
        {"user": "-oX"},
        {"identity_file": "key"},
        {"identity_file": "/no/such/key"},
        {"ssh_config": "~/none"},
        {"typo": 1},
    ],
)
def test_bad_ssh_options_are_refused_by_name(add_ssh, options):
    with pytest.raises(Refused, match=next(iter(options))):
        add_ssh(**options)


def test_hosts_are_written_as_for_ssh(world, add_ssh):
    add_ssh(hosts=[" ml@gpu1 ", "gpu1:2222", "::1", "[::1]:2222"])
    assert infra_actions.provider_for("ssh/lab").hosts() == ["gpu1", "gpu1:2222", "::1", "[::1]:2222"]


def test_infra_is_for_admins_and_stays_while_in_use(world, apply, add_ssh):
    add_ssh()
    owner = world.user("owner")
    for change in (
        infra_actions.remove_infra,
        infra_actions.check_infra,
        lambda caller, name: infra_actions.save_infra(caller, "ssh", name, {}),
    ):
        with pytest.raises(Forbidden):
            change(owner, "lab")
    pool = apply(caller=owner)
    world.settle()
    pool.workers.update(host="a")
    with pytest.raises(Conflict, match="Pool p is on ssh/lab"):
        infra_actions.remove_infra(world.admin, "lab")
    with pytest.raises(Conflict, match="has worker p-1"):
        add_ssh(hosts=["b"])


def test_infra_stays_while_a_pool_that_is_leaving_it_could_fall_back(world, apply, add_ssh):
    add_ssh()
    Pool.objects.filter(name="p").update(serving_version=apply().version)
    apply(ONE + "resources: {infra: local}")
    with pytest.raises(Conflict, match="Pool p is on ssh/lab"):
        infra_actions.remove_infra(world.admin, "lab")
