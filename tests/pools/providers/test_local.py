"""Pools on the `local` infra, with a real server and real agents."""

import json
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.harness import BIN, ApiError, eventually, has_ended, identity
from tests.support.pooling import all_succeed, apply, held_until, settled, workers
from tests.support.ports import free_port


@pytest.fixture
def name(server, request):
    """A name for the test's pool on the shared server. The pool is removed afterwards."""
    chosen = re.sub("[^a-z]+", "-", request.node.name)[5:40].strip("-")
    yield chosen
    with suppress(ApiError):  # Once the pool is gone, the GET raises a 404.
        server.api("DELETE", f"/pools/{chosen}", force=True)
        eventually(lambda: not server.api("GET", f"/pools/{chosen}"))


@pytest.mark.slow
@pytest.mark.both_databases
def test_setup_runs_once_on_each_worker_and_its_server_stays_up_until_down(server, name, scratch):
    (scratch / "code").mkdir()
    (scratch / "code/model.txt").write_text("weights")
    (scratch / "pool.yaml").write_text(
        "pool: {workers: 2}\nworkdir: code\nresources: {cpus: 2, accelerators: l4}\nsetup: |\n"
        f"  sleep 1000 & echo {identity('$!')} >>{scratch}/servers\n"
        "  echo loaded $WHAT on $CUDA_VISIBLE_DEVICES\n"
    )
    applied = server.cli("pool", "apply", "-p", name, "pool.yaml", "--env=WHAT=it", cwd=scratch, check=True)
    assert f"skyweb pool status {name}" in applied.stderr
    job = "resources: {cpus: 1}\nrun: grep weights model.txt"
    all_succeed(server, server.api("POST", "/jobs", {"yaml": job, "pool": name, "num_jobs": 8})["job_ids"])
    assert [one["cpus"] for one in settled(server, name, 2)] == [2, 2]
    assert sorted(server.cli("pool", "logs", name).stdout.splitlines()) == ["loaded it on 0", "loaded it on 1"]
    saved = server.cli("pool", "logs", name, "2", "--sync-down", f"--dir={scratch}/logs").stdout.split()
    assert [Path(file).read_text().count("loaded it") for file in saved] == [0, 1]
    servers = (scratch / "servers").read_text().split()
    assert [has_ended(one) for one in servers] == [False, False]

    server.cli("pool", "apply", "-p", name, "--workers=1", check=True)
    settled(server, name, 1)
    assert f"Pool {name} is down" in server.cli("pool", "down", name, check=True).stderr
    assert all(map(has_ended, servers))


@pytest.mark.slow
@pytest.mark.both_databases
def test_an_update_leaves_a_running_job_alone_and_a_forced_down_ends_it(server, name, scratch):
    """The first job keeps the old setup and the second gets the new one. A pool with jobs goes down only by force."""
    apply(server, name, setup="echo v1 >~/version")
    first = server.launch(f"run: {held_until(scratch / 'go')}; cat ~/version", pool=name)
    server.until(first, "RUNNING")
    apply(server, name, setup="echo v2 >~/version")
    second = server.launch("run: cat ~/version", pool=name)
    server.until(second, "SUCCEEDED")
    (scratch / "go").touch()
    assert server.until(first, "SUCCEEDED")["recovery_count"] == 0
    assert (server.log(first), server.log(second)) == ("v1\n", "v2\n")
    settled(server, name, 1, version=2)

    running, waiting = (server.launch("run: sleep 1000", pool=name) for _ in range(2))
    server.until(running, "RUNNING")
    refused = server.cli("pool", "down", name)
    assert (refused.returncode, f"{running} and {waiting}" in refused.stderr) == (1, True)
    server.cli("pool", "down", name, "--force", check=True)
    assert all("was brought down" in server.until(job_id)["failure_reason"] for job_id in (running, waiting))


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_failed_setup_and_a_failing_health_check_keep_jobs_away_and_say_why(server, name, scratch):
    """Setup exits 3 on one of two workers, and later the other's health script fails."""
    apply(server, name, 2, setup='[ $SKYPILOT_SERVE_REPLICA_ID = 1 ] || { echo "no disk"; exit 3; }')
    eventually(lambda: [one["status"] for one in workers(server, name)][:2] == ["READY", "FAILED"])
    assert re.search(f"{name}-2 +FAILED .*code 3", server.cli("pool", "status", name).stdout)
    assert server.cli("pool", "logs", name, "2").stdout == "no disk\n"

    (scratch / "sick").write_text("fan stopped")
    checked = server.cli("pool", "health", name, f"! cat {scratch}/sick", "--interval=1", "-ojson", check=True)
    assert json.loads(checked.stdout)["health_interval"] == 1
    eventually(lambda: "fan stopped" in workers(server, name)[0]["detail"])
    job_id = server.launch("run: 'true'", pool=name)
    eventually(lambda: "health check" in (server.job(job_id)["pending_reason"] or ""))
    (scratch / "sick").unlink()
    server.until(job_id, "SUCCEEDED")
    assert f"Starting on worker {name}-1." in [event["message"] for event in server.events(job_id)]


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_pool_grows_from_zero_in_one_step_and_shrinks_back(server, name, scratch):
    apply(server, name, pool={"min_workers": 0, "max_workers": 3, "downscale_delay_seconds": 1})
    job = {"yaml": f"run: {held_until(scratch / 'go')}", "pool": name, "num_jobs": 2}
    job_ids = server.api("POST", "/jobs", job)["job_ids"]
    settled(server, name, 2)
    (scratch / "go").touch()
    all_succeed(server, job_ids)
    settled(server, name, 0)
    events = json.loads(server.cli("pool", "logs", name, "--controller", "-ojson").stdout)["events"]
    assert "Scaling from 0 to 2 workers." in [event["message"] for event in events]


@pytest.mark.slow
def test_a_job_over_its_memory_is_told_so_and_harms_nobody(server, name, scratch):
    """One job takes twice its limit beside a neighbour; another is killed by a plain SIGKILL."""
    apply(server, name)
    if not settled(server, name, 1)[0]["limits"]:
        pytest.skip("the agent may not use the memory cgroup here")
    small = "resources: {memory: 0.1}\nrun: "
    neighbour = server.launch(small + held_until(scratch / "go"), pool=name)
    greedy = server.launch(small + "head -c 200M /dev/zero | tail", pool=name)
    killed = server.launch(small + "kill -KILL $$", pool=name)
    assert "out of memory" in server.until(greedy, "FAILED")["failure_reason"]
    assert "killed by" in server.until(killed, "FAILED")["failure_reason"]
    (scratch / "go").touch()
    server.until(neighbour, "SUCCEEDED")


@pytest.mark.slow
@pytest.mark.both_databases
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")
def test_the_printed_line_joins_a_machine_which_can_be_drained_and_removed(server, name, scratch):
    created = server.cli("pool", "create", name, check=True)
    line = created.stdout
    assert "on the server's machine alone" in created.stderr
    server.agent_dirs.append(scratch / ".skyweb-agent" / name)
    agent = server.spawn(name, "env", f"HOME={scratch}", f"PATH={BIN}:/usr/bin:/bin", "sh", "-c", line)
    settled(server, name, 1, version=None)
    for verb, status in [("drain", "DRAINED"), ("undrain", "READY")]:
        server.cli("pool", verb, name, "1", check=True)
        assert workers(server, name, status)

    [token] = json.loads(server.cli("pool", "token", name, "--list", "-o", "json").stdout)["tokens"]
    server.cli("pool", "token", name, f"--revoke={token['id']}", check=True)
    assert server.api("GET", f"/pools/{name}/tokens")["tokens"][0]["revoked_at"]
    server.cli("pool", "remove", name, "1", check=True)
    assert agent.wait(60) == 3


@pytest.mark.parametrize("body", [{}, {"workers": -1}, {"workers": 1, "cpus": 2}, {"yaml": "x", "mode": "fast"}])
def test_a_body_that_is_neither_a_file_nor_a_size_is_refused(server, body):
    with pytest.raises(ApiError, match=r"^4(00|22): .*(workers|mode)"):
        server.api("PUT", "/pools/none", body)


@pytest.mark.slow
def test_a_worker_follows_the_server_to_a_new_port_and_updates_itself_under_a_job(deployment, scratch):
    apply(deployment.up("--no-worker"), "p")
    job_id = deployment.launch(f"run: {held_until(scratch / 'go')}", pool="p")
    deployment.until(job_id, "RUNNING")
    deployment.kill("up", signal.SIGTERM)
    [folder] = deployment.home.glob("pools/*")
    # Changing the first line changes the bundle's digest, as if it came from an older server.
    (scratch / "older").write_bytes((folder / "agent.pyz").read_bytes().replace(b"python3", b"python0", 1))
    shutil.move(scratch / "older", folder / "agent.pyz")
    deployment.port = free_port()
    deployment.url = f"http://127.0.0.1:{deployment.port}"
    deployment.up("--no-worker")
    eventually(lambda: "Connected" in (folder / "keep.log").read_text().partition("Updating")[2])
    (scratch / "go").touch()
    assert deployment.until(job_id, "SUCCEEDED")["recovery_count"] == 0

    deployment.cli("agent", "--stop-all", f"--dir={folder}", check=True)
    eventually(lambda: [one["name"] for one in workers(deployment, "p", "READY")] == ["p-2"])
    assert not folder.exists()
    deployment.cli("pool", "down", "--all", check=True)


def test_infra_comes_from_a_node_pools_file_and_only_admins_see_its_options(server, scratch, request, closed_port):
    (scratch / "pools.yaml").write_text(f"attic:\n  hosts: ['127.0.0.1:{closed_port}']\n", encoding="utf-16")
    server.cli("infra", "add", "ssh", "--from-file", scratch / "pools.yaml", "--user=ml", check=True)
    request.addfinalizer(lambda: server.cli("infra", "remove", "ssh/attic", check=True))
    assert re.search(r"ssh/attic +1", server.cli("infra", "list").stdout)
    server.api("POST", "/users", {"username": "infra-outsider", "password": "a long enough password", "role": "user"})
    token = server.api("POST", "/tokens", {"name": "test", "user": "infra-outsider"})["token"]
    assert server.api("GET", "/infra")["infra"][1]["options"]["user"] == "ml"
    assert server.api("GET", "/infra", token=token)["infra"][1]["options"] is None


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_worker_that_breaks_among_short_shards_fails_few_and_is_replaced(server, name):
    """The shards are short enough to be prefetched, so some already wait on the worker when it breaks."""
    apply(server, name, 3, resources={"cpus": 1}, setup="echo $SKYPILOT_SERVE_REPLICA_ID >~/number")
    settled(server, name, 3)
    job = {"yaml": "run: '[ $SKYPILOT_JOB_RANK -lt 30 ] || [ \"$(cat ~/number)\" != 1 ]'", "pool": name}
    job_ids = server.api("POST", "/jobs", job | {"num_jobs": 200})["job_ids"]

    def ended():
        reply = server.api("POST", "/jobs/wait", {"job_ids": job_ids, "timeout": 30})
        return reply["done"] and reply["status_counts"]

    counts = eventually(ended, 180)
    assert counts.keys() == {"SUCCEEDED", "FAILED"} and counts["FAILED"] <= 5
    eventually(lambda: [one["number"] for one in workers(server, name, "READY")] == [2, 3, 4], 90)
