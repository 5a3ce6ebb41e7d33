"""The SSH provider, against real sshd hosts in network namespaces."""

import json
from collections import Counter

import pytest

from tests.support.harness import BIN, Deployment, eventually
from tests.support.live_files import matching
from tests.support.pooling import all_succeed, apply, held_until, settled, workers
from tests.support.ssh_hosts import UID, USER, Network, close_tunnels
from tests.system.sandbox import table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def network():
    with Network() as made:
        yield made


@pytest.fixture(scope="module")
def on_loopback(network):
    with Deployment(WORKER_LOST_AFTER=10) as made:
        made.env["SKYWEB_LOCAL_URL"] = made.url
        yield made.apart()
        for name in list(made.processes):
            made.kill(name)
        close_tunnels(made.home)


@pytest.fixture
def skyweb(on_loopback, network):
    """The server, which all tests share. Each test adds its own hosts."""
    yield on_loopback
    for host in network.hosts:
        host.heal()
    on_loopback.cli("pool", "down", "--all", "--force", check=True)
    assert tunnels(on_loopback) == matching(network.home, ".skyweb-workers/*/*") == []


def add_infra(skyweb, options):
    skyweb.api("PUT", "/infra/lab", {"kind": "ssh", "options": options})


def tunnels(skyweb):
    return list(skyweb.home.glob("tunnels/*"))


def test_three_hosts_serve_jobs_through_an_update_and_a_cut_and_are_left_clean(skyweb, network, scratch):
    hosts = [network.add() for _ in range(3)]
    flags = [f"--host={USER}@{host.address}" for host in hosts]
    files = [f"--identity-file={network.folder}/id", f"--ssh-config={network.config}"]
    skyweb.cli("infra", "add", "ssh", "--name=lab", "--replace", *flags, *files, check=True)
    apply(skyweb, "p", 3, setup="echo v1 >~/version; sleep 1000 &")
    addresses = sorted(host.address for host in hosts)
    assert sorted(one["address"] for one in settled(skyweb, "p", 3)) == addresses
    assert len(tunnels(skyweb)) == 3
    assert not [line for host in hosts for line in host.processes() if "sky_" in line.replace("sky_workdir", "")]

    job = (
        f"resources: {{cpus: 0.25}}\nrun: echo $SKYPILOT_JOB_RANK $(id -un) $(cat ~/version) >>{scratch}/ran; sleep 0.3"
    )
    (scratch / "ran").touch()
    (scratch / "ran").chmod(0o666)
    job_ids = skyweb.api("POST", "/jobs", {"yaml": job, "pool": "p", "num_jobs": 200})["job_ids"]
    eventually((scratch / "ran").read_text)
    apply(skyweb, "p", 3, setup="echo v2 >~/version; sleep 1000 &")
    later = skyweb.launch("run: grep v2 ~/version", pool="p")
    all_succeed(skyweb, [*job_ids, later])
    ranks, users, versions = zip(*map(str.split, (scratch / "ran").read_text().splitlines()), strict=True)
    assert (sorted(map(int, ranks)), set(users), versions[0]) == (list(range(200)), {USER}, "v1")
    assert sorted(one["host"] for one in settled(skyweb, "p", 3, version=2)) == addresses

    job_id = skyweb.launch("run: '[ $SKYWEB_ATTEMPT = 2 ] || sleep 999'", pool="p")
    skyweb.until(job_id, "RUNNING")
    [victim] = [
        host for host in hosts for one in workers(skyweb, "p") if one["used_by"] and one["host"] == host.address
    ]
    victim.cut_off()
    assert skyweb.until(job_id, "SUCCEEDED")["recovery_count"] == 1
    victim.heal()
    assert sorted(one["host"] for one in settled(skyweb, "p", 3, version=2)) == addresses
    assert not [line for line in victim.processes() if "sleep 999" in line]

    skyweb.cli("pool", "down", "p", check=True)
    eventually(lambda: not any(host.processes() for host in hosts))


@pytest.mark.parametrize("uid", [UID + 1, 0], ids=["ordinary", "root"])
def test_a_job_reaches_only_what_the_table_says(skyweb, network, uid):
    with table.shared_disk() as disk, table.new_home(uid) as home, network.account("planted", uid, home):
        host = network.add(f"SetEnv=PATH={disk}/bin:/usr/bin")
        add_infra(skyweb, network.options(host) | {"user": "planted"})
        with table.pool_of_one(skyweb, "p"):
            left_out = table.check(skyweb, "p", "namespaces", home=home, disk=disk, address=network.server_address)
    assert left_out == table.ONLY_LOCAL | table.ONLY_SLURM | table.ONLY_PODS


def test_a_host_that_can_reach_the_server_needs_no_tunnel(network):
    host = network.add()
    with Deployment(network.server_address) as direct:
        add_infra(direct.up("--no-worker"), network.options(host) | {"allow_http": True})
        apply(direct, "p", setup="sleep 1000 &")
        direct.until(direct.launch("run: 'true'", pool="p"), "SUCCEEDED")
        assert tunnels(direct) == []
        direct.cli("pool", "down", "p", check=True)
        eventually(lambda: not host.processes())
        assert not direct.new_tracebacks(), direct.output()


def test_a_tunnel_through_a_jump_host_outlives_the_scheduler_and_comes_back(skyweb, network, scratch):
    jump = network.add()
    inner = network.add(f"AllowUsers={USER}@{jump.address}")
    (network.folder / "jumping").write_text(
        f"{network.config.read_text()}User {USER}\nIdentityFile {network.folder}/id\n"
        f"Host box\n HostName {inner.address}\n ProxyJump {jump.address}\n"
        f" LocalForward {skyweb.port} localhost:1\n ExitOnForwardFailure yes\n RemoteCommand tmux\n RequestTTY force\n"
    )
    add_infra(skyweb, {"hosts": ["box"], "ssh_config": str(network.folder / "jumping")})
    apply(skyweb, "p")
    assert [one["address"] for one in settled(skyweb, "p", 1)] == [inner.address]
    job_id = skyweb.launch(f"run: {held_until(scratch / 'a')}; echo heard; {held_until(scratch / 'b')}", pool="p")
    skyweb.until(job_id, "RUNNING")

    skyweb.kill("scheduler")
    (scratch / "a").touch()
    eventually(lambda: "heard" in skyweb.log(job_id))
    close_tunnels(skyweb.home)  # As a reboot of the server's machine would.
    skyweb.restart("scheduler")
    (scratch / "b").touch()
    assert skyweb.until(job_id, "SUCCEEDED")["recovery_count"] == 0


def test_each_bad_host_says_why_and_holds_up_no_other(skyweb, network):
    closed = f"{network.add().address}:2222"
    wrong_key = network.add().address
    old_python = network.path_with(python3='[ "$1" = -V ] && echo Python 3.8.10')
    causes = {
        closed: "cannot be reached over SSH",
        wrong_key: "refused the SSH key",
        network.add(old_python).address: "has Python 3.8.10, which is too old",
        network.add(network.path_with()).address: "has no Python",
        network.add(known=False).address: "is unknown",
        network.add("AllowTcpForwarding=no").address: "refused the tunnel",
    }
    good = network.add().address
    options = network.options(*causes, good)
    options["hosts"][1] = {"host": wrong_key, "identity_file": str(network.folder / "other_id")}
    add_infra(skyweb, options)

    checked = skyweb.cli("infra", "check", "ssh/lab", "-o", "json")
    findings = {one["subject"]: one for one in json.loads(checked.stdout)["findings"]}
    assert checked.returncode == 1
    assert [host for host, finding in findings.items() if finding["ok"]] == [good]
    assert all(cause in findings[host]["detail"] for host, cause in causes.items()), findings

    apply(skyweb, "p", 7)
    eventually(lambda: Counter(one["status"] for one in workers(skyweb, "p")) == {"READY": 1, "FAILED": 6})
    failed = {one["host"]: one for one in workers(skyweb, "p", "FAILED")}
    assert all(cause in failed[host]["detail"] for host, cause in causes.items()), failed
    assert "Permission denied (publickey" in skyweb.cli("pool", "logs", "p", failed[wrong_key]["name"]).stderr
    skyweb.until(skyweb.launch("run: 'true'", pool="p"), "SUCCEEDED")
    skyweb.cli("pool", "down", "p", check=True)

    add_infra(skyweb, network.options(good))
    apply(skyweb, "big", resources={"cpus": 9999})
    assert "a worker needs 9999 CPUs" in eventually(lambda: workers(skyweb, "big", "FAILED"))[0]["detail"]


def test_down_says_which_host_it_waits_for_and_purge_gives_up_on_it(skyweb, network):
    host = network.add()
    add_infra(skyweb, network.options(host))
    apply(skyweb, "p")
    settled(skyweb, "p", 1)
    host.cut_off()
    waiting = skyweb.spawn("down", BIN / "skyweb", "pool", "down", "p")
    eventually(lambda: f"Host {host.address} cannot be reached" in skyweb.output("down"))
    skyweb.cli("pool", "down", "p", "--purge", check=True)
    assert waiting.wait(60) == 0

    host.heal()
    skyweb.restart("scheduler")
    eventually(lambda: not matching(network.home, ".skyweb-workers/*/*"))
    eventually(lambda: not host.processes())
    skyweb.cli("infra", "remove", "lab", check=True)
