"""Jobs that fail, are moved or span workers, on real processes."""

import json
from datetime import datetime

import pytest

from tests.support.harness import Deployment, eventually, has_ended, identity

WORKERS = ("worker-a", "worker-b", "worker-c")
CALLBACK_TIME_LIMIT = 5

SAVES_ON_TERM = """
import os, signal, sys, time

def save(*_):
    with open("checkpoint", "w") as file:
        for part in range(20):
            print(part, file=file, flush=True)
            time.sleep(0.1)
    sys.exit(0)

if not os.path.exists("checkpoint"):
    signal.signal(signal.SIGTERM, save)
    print("training")
    time.sleep(3600)
print("resumed with", len(open("checkpoint").readlines()), "parts")
"""
SERVES = """
import os, socket
with socket.create_server((os.environ["SKYWEB_ADDRESSES_SERVER"], 0)) as listener:
    os.symlink(str(listener.getsockname()[1]), "port")
    while True:
        with listener.accept()[0] as caller:
            caller.sendall(b"hello from " + caller.getsockname()[0].encode())
"""
CALLS = """
import os, socket
print(socket.create_connection((os.environ["SKYWEB_ADDRESSES_SERVER"], int(os.readlink("port")))).recv(99).decode())
"""


@pytest.fixture(scope="module")
def cluster():
    with Deployment(STOP_GRACE=30, CALLBACK_TIME_LIMIT=CALLBACK_TIME_LIMIT) as made:
        made.up("--no-worker")
        for number, name in enumerate(WORKERS, 2):
            made.agent(name, f"--address=127.0.0.{number}")
        yield made


def documents(*tasks):
    return "\n---\n".join(map(json.dumps, tasks))


def attempts_of(job, stage=0):
    return job["tasks"][stage]["attempts"]


@pytest.mark.slow
@pytest.mark.both_databases
def test_an_evicted_job_has_time_to_save_and_spends_no_restart(cluster, scratch):
    """A Python child of `run` needs seconds to save on TERM; its worker is drained."""
    (scratch / "train.py").write_text(SAVES_ON_TERM)
    job_id = cluster.launch(f"run: cd {scratch}; python train.py; echo done")
    eventually(lambda: "training" in cluster.log(job_id))
    worker = attempts_of(cluster.job(job_id))[0]["nodes"][0]["worker"]
    cluster.api("POST", f"/pools/default/workers/{worker}/drain", {})
    try:
        job = cluster.until(job_id, "SUCCEEDED")
    finally:
        cluster.api("POST", f"/pools/default/workers/{worker}/undrain", {})
    assert cluster.log(job_id, attempt=2) == "resumed with 20 parts\ndone\n"
    assert (job["recovery_count"], job["tasks"][0]["evictions"], job["tasks"][0]["errors"]) == (1, 1, 0)
    assert attempts_of(job)[1]["nodes"][0]["worker"] != worker


def test_one_failed_rank_stops_the_others_and_is_named(cluster, scratch):
    """Of three nodes, rank 1 exits 5 while the others would sleep for an hour."""
    run = f"""
        cd {scratch}
        if [ $SKYPILOT_NODE_RANK != 1 ]; then echo {identity()} > $SKYPILOT_NODE_RANK; exec sleep 3600; fi
        until [ -s 0 -a -s 2 ]; do sleep 0.05; done
        exit 5
    """
    job = cluster.until(cluster.launch(documents({"num_nodes": 3, "run": run})), "FAILED")
    culprit = attempts_of(job)[0]["nodes"][1]["worker"]
    assert job["failure_reason"] == f"`run` failed with exit code 5 on node rank 1 (worker {culprit})."
    assert job["exit_code"] == 5
    assert all(has_ended((scratch / rank).read_text()) for rank in "02")


@pytest.mark.slow
@pytest.mark.both_databases
def test_the_time_limit_leaves_out_the_queue_and_is_not_retried(cluster, scratch):
    """A job waits in the queue for longer than its limit, and then would sleep for ten minutes."""
    hold = f"until [ -e {scratch}/go ]; do sleep 0.05; done"
    blocker = cluster.launch(documents({"num_nodes": 3, "resources": {"cpus": 2}, "run": hold}))
    cluster.until(blocker, "RUNNING")
    limited = {
        "resources": {"job_recovery": {"max_restarts_on_errors": 3}},
        "config": {"skyweb": {"time_limit": "1s"}},
        "run": "sleep 600",
    }
    job_id = cluster.launch(documents(limited))
    reason = "Waiting for 1 CPU to be free in pool default."
    eventually(lambda: cluster.job(job_id)["pending_reason"] == reason)
    queued_at = cluster.job(blocker)["job_duration"]
    eventually(lambda: cluster.job(blocker)["job_duration"] > queued_at + 1.2)
    assert cluster.job(job_id)["pending_reason"] == reason
    (scratch / "go").touch()
    job = cluster.until(job_id, "FAILED")
    assert (job["failure_reason"], job["recovery_count"]) == ("Stopped at its time limit.", 0)
    assert 0.9 < job["job_duration"] < 30


def test_every_stage_and_attempt_keeps_its_own_log(cluster, scratch):
    """Two stages print A and B, and the second is restarted once."""
    second = {
        "name": "second",
        "resources": {"job_recovery": {"max_restarts_on_errors": 1}},
        "run": "echo B$SKYWEB_ATTEMPT; [ $SKYWEB_ATTEMPT = 2 ]",
    }
    job_id = cluster.launch(documents({"name": "stages"}, {"name": "first", "run": "echo A"}, second))
    cluster.until(job_id, "SUCCEEDED")
    assert cluster.log(job_id) == "A\nB1\nB2\n"
    assert cluster.log(job_id, task="second", attempt=1) == "B1\n"
    cluster.cli("jobs", "logs", job_id, "--sync-down", f"--dir={scratch}", check=True)
    saved = {path.name: path.read_text() for path in scratch.rglob("*.log")}
    assert saved == {
        "0-first.attempt-1.node-0.log": "A\n",
        "1-second.attempt-1.node-0.log": "B1\n",
        "1-second.attempt-2.node-0.log": "B2\n",
    }


def test_group_members_reach_each_other_and_the_helper_is_stopped(cluster, scratch):
    (scratch / "serve.py").write_text(SERVES)
    (scratch / "call.py").write_text(CALLS)
    call = f"cd {scratch}; until [ -L port ]; do sleep 0.05; done; python call.py; grep server $SKYWEB_HOSTS_FILE"
    group = documents(
        {"name": "pair", "execution": "parallel", "primary_tasks": ["client"]},
        {"name": "server", "resources": {"cpus": 2}, "run": f"cd {scratch}; python serve.py"},
        {"name": "client", "resources": {"cpus": 2}, "run": call},
    )
    job = cluster.until(cluster.launch(group), "SUCCEEDED")
    address = cluster.worker(attempts_of(job)[0]["nodes"][0]["worker"])["address"]
    greeting, hosts = cluster.log(job["job_id"], task="client").splitlines()
    assert greeting == f"hello from {address}"
    assert hosts.split()[:2] == [address, "server-0"]
    assert [task["status"] for task in job["tasks"]] == ["CANCELLED", "SUCCEEDED"]


@pytest.mark.slow
@pytest.mark.both_databases
def test_callbacks_run_in_order_and_one_that_hangs_holds_nothing_up(cluster, scratch):
    callback = f"""
        echo $JOB_STATUS $JOB_ID $TASK_ID $TASK_NAME $EVENT_TYPE $COLOUR $SKYPILOT_TASK_ID >> {scratch}/events
        if [ $JOB_STATUS = SUBMITTED ]; then echo stuck; sleep 3600; fi
    """
    task = {"name": "watched", "envs": {"COLOUR": "red"}, "event_callback": callback, "run": "echo $SKYPILOT_TASK_ID"}
    job_id = cluster.launch(documents(task))
    job = cluster.until(job_id, "SUCCEEDED")
    eventually(lambda: (scratch / "events").exists() and "SUCCEEDED" in (scratch / "events").read_text())
    variables = f"{job_id} 0 watched Spot red {cluster.log(job_id).strip()}"
    statuses = ("SUBMITTED", "STARTING", "STARTED", "SUCCEEDED")
    assert (scratch / "events").read_text().splitlines() == [f"{status} {variables}" for status in statuses]
    [complaint] = [event for event in cluster.events(job_id) if "event_callback" in event["message"]]
    assert "SUBMITTED: it was stopped at its time limit" in complaint["message"]
    assert complaint["message"].endswith("Its last output: stuck")
    assert datetime.fromisoformat(job["end_at"]) < datetime.fromisoformat(complaint["at"])
