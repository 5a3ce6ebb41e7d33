"""Servers that stop, links that break and machines that die, on real processes."""

import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from skyweb.client import Client
from skyweb.client.task_file import TaskFile
from tests.support.harness import UNFINISHED, Deployment, eventually, has_ended, identity
from tests.support.partition import Namespace, Relay

SYSTEM_PATH = "/usr/bin:/bin"


def counting(scratch):
    """A job that prints its identity and a rising number, until the file `end` appears."""
    return f"run: me={identity()}; for ((n = 0; ; n++)); do echo $me $n; [ -e {scratch}/end ] && break; sleep 0.1; done"


def assert_one_unbroken_run(deployment, job_id):
    job = deployment.until(job_id, "SUCCEEDED")
    lines = deployment.log(job_id).splitlines()
    assert lines == [f"{lines[0].split()[0]} {number}" for number in range(len(lines))]
    assert job["recovery_count"] == 0
    assert [event["status"] for event in deployment.events(job_id)] == ["PENDING", "STARTING", "RUNNING", "SUCCEEDED"]


def await_more_output(deployment, job_id):
    size = len(deployment.log(job_id))
    eventually(lambda: len(deployment.log(job_id)) > size)


@pytest.mark.slow
@pytest.mark.both_databases
def test_skyweb_up_adopts_the_job_that_it_left_running(deployment, scratch):
    job_id = deployment.up().launch(counting(scratch))
    script = eventually(lambda: deployment.log(job_id)).split()[0]
    assert deployment.kill("up", signal.SIGINT) == 0
    assert not has_ended(script)
    deployment.up()
    await_more_output(deployment, job_id)
    (scratch / "end").touch()
    assert_one_unbroken_run(deployment, job_id)


@pytest.mark.slow
@pytest.mark.both_databases
def test_an_ordinary_user_joins_with_the_systems_python_and_no_open_port(deployment, scratch):
    """A worker has no root, systemd, container engine or inbound port, and nothing installed."""
    if lacking := [name for name in ("python3", "curl", "setpriv") if not shutil.which(name, path=SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(lacking)} in {SYSTEM_PATH}")
    deployment.up("--no-worker").cli("pool", "create", "lab", check=True)
    command = deployment.api("POST", "/pools/lab/tokens", {})["join_command"]
    user = os.geteuid() or 65534
    as_user = [] if os.geteuid() else ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    folder = scratch / ".skyweb-agent/lab"
    deployment.agent_dirs.append(folder)
    deployment.spawn("guest", *as_user, "env", "-i", f"HOME={scratch}", f"PATH={SYSTEM_PATH}", "bash", "-c", command)
    job_id = deployment.launch("run: id -u", pool="lab")
    deployment.until(job_id, "SUCCEEDED")
    assert deployment.log(job_id) == f"{user}\n"
    assert not listening_sockets_of(int((folder / "agent.pid").read_text()))


def listening_sockets_of(pid):
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    listening, own = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}, set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    return listening & own


@pytest.mark.slow
def test_short_partitions_never_disturb_a_job(scratch):
    """A worker is cut off for half the lost-worker limit, ten times during one job, beside an idle worker."""
    limit = 7
    with Relay() as network, Deployment(WORKER_LOST_AFTER=limit) as deployment:
        network.join(deployment.up("--no-worker"), "flaky")
        job_id = deployment.launch(counting(scratch))
        deployment.until(job_id, "RUNNING")
        deployment.agent("spare")
        for _ in range(10):
            network.cut()
            time.sleep(limit / 2)
            last_seen = deployment.worker("flaky")["last_seen"]
            network.heal()
            eventually(lambda since=last_seen: deployment.worker("flaky")["last_seen"] != since)
            await_more_output(deployment, job_id)
        (scratch / "end").touch()
        assert_one_unbroken_run(deployment, job_id)


@pytest.mark.slow
def test_a_job_that_ends_during_a_long_outage_of_the_server_is_not_run_again(scratch):
    """The job appends a line and exits while the web server is down for longer than the lost-worker limit."""
    limit = 6
    with Deployment(WORKER_LOST_AFTER=limit) as deployment:
        deployment.apart().agent("busy")
        job_id = deployment.launch(f"run: cd {scratch}; until [ -e end ]; do sleep 0.05; done; echo once | tee -a runs")
        deployment.until(job_id, "RUNNING")
        deployment.agent("spare")
        deployment.kill("web")
        (scratch / "end").touch()
        time.sleep(limit + 1)
        deployment.restart("web")
        eventually(deployment.answers)
        deployment.until(job_id, "SUCCEEDED")
        assert (scratch / "runs").read_text() == deployment.log(job_id) == "once\n"
        assert "RECOVERING" not in [event["status"] for event in deployment.events(job_id)]


@pytest.mark.slow
def test_a_burst_of_submissions_outlasts_a_killed_server(deployment, scratch):
    """The whole server is killed midway through 200 submissions, and started again."""
    deployment.up("--cpus=8")
    notices = []
    client = Client(deployment.url, deployment.token, on_notice=notices.append)

    def launch(number):
        return client.launch(TaskFile.for_command(f"echo {number} >> {scratch}/runs"))["job_ids"]

    with ThreadPoolExecutor(8) as threads:
        answers = [threads.submit(launch, number) for number in range(200)]
        answers[80].result()
        deployment.kill("up")
        deployment.up("--cpus=8")
        job_ids = [job_id for answer in answers for job_id in answer.result()]
    assert "Reconnected." in notices
    eventually(lambda: not client.jobs(status=UNFINISHED)["total"], pause=0.3)
    assert {job["job_id"]: job["status"] for job in client.jobs(limit=None)["jobs"]} == dict.fromkeys(
        job_ids, "SUCCEEDED"
    )
    assert Counter((scratch / "runs").read_text().split()) == Counter(map(str, range(200)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Relay, Namespace])
def test_a_worker_that_returns_stops_its_stale_attempt(kind, scratch):
    """A worker is cut off until its job has started elsewhere. It rejoins unaided, and its result is ignored."""
    if kind is Namespace and Namespace.lacks():
        pytest.skip(f"needs {', '.join(Namespace.lacks())}")
    script = f"trap 'exit 9' TERM; echo {identity()} $SKYPILOT_TASK_ID; until [ -e {scratch}/end ]; do sleep 0.05; done"
    with kind() as network, Deployment(network.host, WORKER_LOST_AFTER=5) as deployment:
        network.join(deployment.up("--no-worker"), "remote")
        job_id = deployment.launch(f"run: {script}")
        stale, task_id = eventually(lambda: deployment.log(job_id)).split()
        deployment.agent("spare", "--allow-http")
        network.cut()
        eventually(lambda: deployment.job(job_id)["recovery_count"])
        assert eventually(lambda: deployment.log(job_id, attempt=2)).split()[1] == task_id
        assert deployment.worker("remote")["status"] == "LOST"
        assert not has_ended(stale)

        network.heal()
        eventually(lambda: (worker := deployment.worker("remote"))["status"] == "READY" and not worker["used_by"])
        assert has_ended(stale)
        deployment.until(job_id, "RUNNING")
        (scratch / "end").touch()
        job = deployment.until(job_id, "SUCCEEDED")
        assert (job["exit_code"], job["recovery_count"], job["tasks"][0]["lost_workers"]) == (0, 1, ["remote"])
        assert [attempt["nodes"][0]["exit_code"] for attempt in job["tasks"][0]["attempts"]] == [9, 0]
