"""examples/fine-tune and examples/distributed: real training that is interrupted in the middle of its saves."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from skyweb.agent.system import processes
from tests.support.harness import eventually, is_running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
EXAMPLES = Path(__file__).parents[3] / "examples"
SAVE_EVERY, STEPS = 10, 100
MEMORY = 1.25  # GiB. It is enough until the last checkpoint but one, which needs as much again.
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


@pytest.fixture(scope="module")
def libraries(scratch_folders):
    """Variables that point at the examples' packages, which are installed once for every `setup`."""
    if os.geteuid() or not shutil.which("unshare"):
        pytest.skip("needs root and unshare")
    with tempfile.TemporaryDirectory(dir=scratch_folders) as folder:
        Path(folder).chmod(0o777)
        setup = yaml.safe_load((EXAMPLES / "fine-tune/task.yaml").read_text())["setup"]
        subprocess.run([sys.executable, "-m", *setup.split(), f"--target={folder}/site"], check=True)
        shutil.copy(Path(__file__).with_name("stalls.py"), f"{folder}/site/sitecustomize.py")
        yield {"PYTHONPATH": f"{folder}/site", "PYTHONPYCACHEPREFIX": f"{folder}/compiled"}


class Training:
    """Runs an example undisturbed, and again through interruptions. Each worker is a PID namespace."""

    def __init__(self, deployment, libraries, stalls, example, nodes, last_file):
        """`last_file` is the file that completes a checkpoint."""
        self.deployment, self.stalls, self.nodes, self.last_file = deployment, stalls, nodes, last_file
        self.folder, self.inits = EXAMPLES / example, {}
        self.envs = libraries | {"STEPS": STEPS, "SAVE_EVERY": SAVE_EVERY, "GLOO_SOCKET_IFNAME": "lo"}
        # With a thread for each core, training would be very slow while other tests run.
        deployment.env |= {"SKYWEB_OUTPUT_INTERVAL": "2", "SKYWEB_WORKER_LOST_AFTER": "10", "OMP_NUM_THREADS": "1"}
        deployment.up("--no-worker")

    def run(self):
        """Downloads the two runs' outputs to `undisturbed` and `result` in the deployment's folder."""
        deployment = self.deployment
        for _ in range(self.nodes):
            self._add_worker()
        undisturbed = self._launch("/nonexistent")
        deployment.until(undisturbed, "SUCCEEDED", within=400)
        deployment.cli("jobs", "download", undisturbed, "undisturbed", check=True)

        last = self.nodes - 1
        interruptions = [(30, last, self._evict), (50, 0, self._shut_down), (70, last, self._cut_power)]
        for step, rank, _ in interruptions:
            (self.stalls / f"before-{step - SAVE_EVERY}").touch()
            (self.stalls / f"within-{step}-{rank}").touch()
        (self.stalls / "before-80").touch()
        (self.stalls / f"memory-90-{last}").write_text(str(int(MEMORY * 2**30)))
        self.job_id, lost = self._launch(self.stalls), []
        for attempt, (step, rank, interrupt) in enumerate(interruptions, 1):
            self._let_it_reach(step)
            self._wait(lambda point=self.stalls / f"within-{step}-{rank}": not point.exists())
            worker = deployment.job(self.job_id)["tasks"][0]["attempts"][-1]["nodes"][rank]["worker"]
            interrupt(worker)
            lost += [worker] * (interrupt != self._evict)
            self._add_worker()
            self._check_resumption(attempt + 1, step, is_exact=interrupt != self._cut_power)

        deployment.kill("up")
        deployment.up("--no-worker")
        self._let_it_reach(90)
        failed = deployment.until(self.job_id, "FAILED", within=200)
        assert "ran out of memory" in failed["failure_reason"]
        assert (failed["recovery_count"], failed["tasks"][0]["lost_workers"]) == (3, lost)
        self.job_id = int(deployment.cli("jobs", "retry", self.job_id, "--memory=4", check=True).stdout)
        self._check_resumption(1, 90, is_exact=True)
        ended = deployment.until(self.job_id, within=200)
        assert (ended["status"], ended["recovery_count"]) == ("SUCCEEDED", 0), deployment.log(self.job_id)
        deployment.cli("jobs", "download", self.job_id, "result", check=True)

    def is_same(self, name):
        ours, theirs = (self.deployment.folder / run / name for run in ("result", "undisturbed"))
        return ours.read_bytes() == theirs.read_bytes()

    def _launch(self, stalls):
        flags = [f"--env={name}={value}" for name, value in (self.envs | {"STALLS": stalls}).items()]
        command = ["jobs", "launch", "-d", "task.yaml", f"--memory={MEMORY}", *flags]
        return int(self.deployment.cli(*command, cwd=self.folder, check=True).stdout)

    def _wait(self, check):
        def checked():
            is_live = not self.deployment.api("POST", "/jobs/wait", {"job_ids": [self.job_id], "timeout": 0})["done"]
            found = check()
            assert found or is_live, self.deployment.log(self.job_id)
            return found

        return eventually(checked, within=200)

    def _let_it_reach(self, step):
        """In a real job the checkpoints are further apart than the saves. So this one waits once for a save."""
        earlier = f"-{step - 2 * SAVE_EVERY}/{self.last_file}"
        self._wait(lambda: earlier in json.dumps(self.deployment.api("GET", f"/jobs/{self.job_id}/outputs")["files"]))
        (self.stalls / f"before-{step - SAVE_EVERY}").unlink()

    def _check_resumption(self, attempt, cut_step, is_exact):
        """Only a node that can make no last save, or the gang of one, may lose the last whole checkpoint."""

        def starts():
            if len(self.deployment.job(self.job_id)["tasks"][0]["attempts"]) < attempt:
                return None
            log = self.deployment.log(self.job_id, attempt=attempt)
            found = re.findall(r"resuming from \w+-(\d+)|starting from the beginning", log)
            return len(found) == self.nodes and {int(step or 0) for step in found}

        newest = cut_step - SAVE_EVERY
        allowed = [{newest}] if is_exact and self.nodes == 1 else [{newest}, {newest - SAVE_EVERY}]
        assert self._wait(starts) in allowed, self.deployment.cli("jobs", "snapshots", self.job_id).stdout

    def _add_worker(self):
        self.deployment.agent(name := f"worker-{len(self.inits)}", prefix=OWN_MACHINE)
        outer = self.deployment.processes[name].pid
        [self.inits[name]] = [one.pid for one in processes.snapshot() if one.parent == outer]

    def _evict(self, worker):
        self.deployment.cli("pool", "drain", "default", worker, check=True)

    def _shut_down(self, worker):
        """All the machine's processes get SIGTERM, and it stops once they have ended."""

        def running():
            found = processes.descendants(processes.snapshot(), [self.inits[worker]])
            return [one.pid for one in found if is_running(one.pid)]

        for pid in running():
            processes.send(pid, signal.SIGTERM)
        eventually(lambda: not running())
        self._cut_power(worker)

    def _cut_power(self, worker):
        self.deployment.kill(worker)
        eventually(lambda: not is_running(self.inits[worker]))


def test_interrupted_fine_tuning_ends_with_the_weights_of_an_undisturbed_run(deployment, libraries, scratch):
    training = Training(deployment, libraries, scratch, "fine-tune", 1, "trainer_state.json")
    training.run()
    assert training.is_same("model/model.safetensors")
    command, env = [sys.executable, "-S", "-c", CLASSIFY, *TICKETS], deployment.env | libraries
    assert json.loads(subprocess.check_output(command, env=env, cwd=deployment.folder)) == list(TICKETS.values())


def test_an_interrupted_gang_with_a_shard_for_each_rank_ends_with_the_same_weights(deployment, libraries, scratch):
    training = Training(deployment, libraries, scratch, "distributed", 2, ".metadata")
    training.run()
    assert training.is_same("weights.pt")
