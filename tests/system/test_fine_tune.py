"""examples/fine-tune: real training, through a restart of the server and a shutdown of its worker."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from skyweb.agent.system import processes
from tests.support.harness import eventually, is_running

EXAMPLE = Path(__file__).parents[2] / "examples/fine-tune"
TASK = yaml.safe_load((EXAMPLE / "task.yaml").read_text())
# The shell is the machine's init: it outlives the agent, and inherits what the agent leaves.
OWN_MACHINE = ("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@" & exec sleep infinity', "init")
CLASSIFY = """
import json, sys
from transformers import AutoModelForSequenceClassification, AutoTokenizer
model = AutoModelForSequenceClassification.from_pretrained("result/model")
scores = model(**AutoTokenizer.from_pretrained("result/model")(sys.argv[1:], padding=True, return_tensors="pt")).logits
print(json.dumps([model.config.id2label[number] for number in scores.argmax(-1).tolist()]))
"""
TICKETS = {
    "I cannot remember my password.": "account",
    "You charged my card twice.": "billing",
    "The battery does not charge.": "product",
    "The courier has lost my parcel.": "shipping",
}


@pytest.fixture
def libraries(scratch):
    """Variables that point at the example's packages, installed once for both attempts' `setup` and for this test."""
    if os.geteuid() or not shutil.which("unshare"):
        pytest.skip("needs root and unshare")
    subprocess.run([sys.executable, "-m", *TASK["setup"].split(), f"--target={scratch}/site"], check=True)
    return {"PYTHONPATH": f"{scratch}/site", "PYTHONPYCACHEPREFIX": f"{scratch}/compiled"}


@contextmanager
def machine_that_shuts_down(deployment, name):
    """Starts a worker. After the block, all its processes get SIGTERM, and its machine stops once they have ended."""
    deployment.agent(name, prefix=OWN_MACHINE)
    outer = deployment.processes[name].pid
    [init] = [one.pid for one in processes.snapshot() if one.parent == outer]

    def others():
        return [one.pid for one in processes.descendants(processes.snapshot(), [init]) if is_running(one.pid)]

    try:
        yield
        for pid in others():
            processes.send(pid, signal.SIGTERM)
        eventually(lambda: not others())
    finally:
        deployment.kill(name)
        eventually(lambda: not is_running(init))


def saved_steps(deployment, job_id):
    """Returns the step numbers of the checkpoints that the server has."""
    assert deployment.job(job_id)["status"] != "FAILED", deployment.log(job_id)
    paths = " ".join(file["path"] for file in deployment.api("GET", f"/jobs/{job_id}/outputs")["files"])
    return [int(step) for step in re.findall(r"checkpoints/checkpoint-(\d+)/trainer_state", paths)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_fine_tuning_outlasts_a_restart_of_the_server_and_a_shutdown_of_its_worker(deployment, libraries):
    # With a thread for each core, training would be very slow while other tests run.
    deployment.env |= {"SKYWEB_OUTPUT_INTERVAL": "2", "SKYWEB_WORKER_LOST_AFTER": "10", "OMP_NUM_THREADS": "1"}
    deployment.up("--no-worker")
    with machine_that_shuts_down(deployment, "first"):
        flags = [f"--env={name}={value}" for name, value in libraries.items()]
        job_id = int(deployment.cli("jobs", "launch", "-d", "task.yaml", *flags, cwd=EXAMPLE, check=True).stdout)
        eventually(lambda: saved_steps(deployment, job_id), within=400, pause=0.5)
        deployment.kill("up")
        deployment.up("--no-worker")
        before = max(saved_steps(deployment, job_id))
        eventually(lambda: max(saved_steps(deployment, job_id)) > before, within=200, pause=0.5)
    deployment.agent("second")

    job = deployment.until(job_id, "SUCCEEDED", within=600)
    assert (job["recovery_count"], job["tasks"][0]["lost_workers"], job["tasks"][0]["errors"]) == (1, ["first"], 0)
    log, steps = deployment.log(job_id), TASK["envs"]["STEPS"]
    fresh, resumed = map(int, re.findall(r"training starts after step (\d+)", log))
    assert fresh == 0 < before < resumed < steps
    later = re.findall(r"step (\d+) saved", deployment.log(job_id, attempt=2))
    assert later == [str(step) for step in range(resumed + 10, steps + 1, 10)]

    deployment.cli("jobs", "download", job_id, "result", check=True)
    command, env = [sys.executable, "-S", "-c", CLASSIFY, *TICKETS], deployment.env | libraries
    assert json.loads(subprocess.check_output(command, env=env, cwd=deployment.folder)) == list(TICKETS.values())
