"""xargs starts one bash for each job and records nothing. The others run in namespaces with no route out, and
entering those adds about 2 ms to a command of Slurm's or SkyPilot's.

HyperQueue 0.27 runs from its Python package: server, worker and client in one process, with the interpreter counted in
its memory. That has no journal, so nothing is durable, and no cancel or list. The clock starts at its submit call, once
the array is built. It reports an end only on whole seconds, so its newest log file gives the time.

Slurm is the test bed with its settings for high throughput, and no accounting. `squeue` is asked for the end ten times
a second. It gets one round of `true` and of starts.

SkyPilot 0.14.1 is `sky api start` with its defaults, and gets one round of starts. That command returns before requests
are served promptly, so its idle time begins after a first request. For the list it runs in consolidation mode, sized
for 8 GB, and the waiting jobs are rows written to its database.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.peers.base import Array, Isolated, System, TooLarge
from skyweb.agent.system.processes import Process, descendants, snapshot
from tests.support.harness import eventually

HERE = Path(__file__).parent
SLURM_TESTBED = HERE.parents[1] / "tests/testbeds/slurm-testbed"
SKYPILOT_OFFLINE = {
    "SKYPILOT_API_SERVER_ENDPOINT": "http://127.0.0.1:46580",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:46580",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
}
# In consolidation mode SkyPilot starts as many processes as fit in memory, which takes minutes on two cores.
SKYPILOT_SMALL = {"SKYPILOT_POD_MEMORY_GB_LIMIT": "8"}


def new_log_folder(system: System) -> Path:
    (system.folder / "logs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=system.folder / "logs"))


class Xargs(System):
    title = "xargs"

    def submit(self, script: str, count: int) -> Array:
        command = ["xargs", f"-P{self.slots}", "-I@", "bash", "-c", f"exec >@.log 2>&1; {script}"]
        numbers, logs = "\n".join(map(str, range(count))), new_log_folder(self)
        sent = time.time()
        subprocess.run(command, input=numbers, text=True, cwd=logs, check=True)
        return Array(None, count, sent, time.time())

    def wait(self, array: Array) -> float:
        return array.acknowledged


class HyperQueue(Isolated):
    title = "HyperQueue"
    package = "hyperqueue-0.27.0"

    def start(self) -> None:
        super().start()
        self.env["TQDM_DISABLE"] = "1"
        command = [*self.inside, "python", "-P", HERE / "hyperqueue_host.py", str(self.slots)]
        self.host = subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.stack.callback(self.host.kill)
        assert self.host.stdout.readline(), "HyperQueue did not start"

    def submit(self, script: str, count: int) -> Array:
        logs = new_log_folder(self)
        return Array(logs, count, *self._ask("submit", script, count, str(logs)))

    def wait(self, array: Array) -> float:
        assert self._ask("wait"), "a job failed"
        return max(log.stat().st_mtime for log in array.id.iterdir())

    def processes(self) -> list[Process]:
        return descendants(snapshot(), [self.host.pid])

    def _ask(self, *order: object) -> list[float] | bool:
        print(json.dumps(order), file=self.host.stdin, flush=True)
        return json.loads(self.host.stdout.readline())


class Slurm(Isolated):
    title = "Slurm"
    programs = ("slurmctld", "slurmd", "sbatch", "munged")
    slow = True
    MAX_JOBS = 20_000

    def start(self) -> None:
        super().start()
        self.env |= {"SLURM_CONF": f"{self.folder}/slurm/slurm.conf", "TUNED": "1", "CPUS": str(self.slots)}
        self.call("env", "GPUS=0", SLURM_TESTBED, "up", self.folder / "slurm")

    def stop(self) -> None:
        if self.unshare and self.unshare.poll() is None:
            self.call(SLURM_TESTBED, "down", self.folder / "slurm")
        super().stop()

    def submit(self, script: str, count: int) -> Array:
        self._allow(count)
        options = [f"--output={new_log_folder(self)}/%a.log", *[f"--array=1-{count}"] * (count > 1)]
        sent = time.time()
        job_id = self.call("sbatch", "--parsable", *options, "--wrap", script).strip()
        return Array(job_id, count, sent, time.time())

    def wait(self, array: Array, state: str = "COMPLETED") -> float:
        eventually(lambda: not self._states(array), within=60 + array.count, pause=0.1)
        ended = time.time()
        states = set(self._states(array, "--states=all"))  # Slurm lists only the jobs of the last five minutes.
        assert states == {state}, states
        return ended

    def until_full(self, array: Array) -> None:
        eventually(lambda: self._states(array).count("RUNNING") == self.slots, pause=0.1)

    def cancel(self, array: Array) -> None:
        self.call("scancel", array.id)

    def queue_up(self, script: str, count: int) -> None:
        self._allow(count)
        self.until_full(self.submit(script, self.slots))
        self.call("sh", "-c", f"seq {count} | xargs -P2 -I@ sbatch -Q -J waiting -o /dev/null --wrap '{script}'")

    def listing(self, everything: bool) -> str:
        return self.call("squeue")

    def _states(self, array: Array, *options: str) -> list[str]:
        return self.call("squeue", "--noheader", "--format=%T", f"--jobs={array.id}", *options).split()

    def _allow(self, count: int) -> None:
        if count > self.MAX_JOBS:
            raise TooLarge(f"the test bed takes up to {self.MAX_JOBS:,} jobs")


class SkyPilot(Isolated):
    title = "SkyPilot"
    package = "skypilot-0.14.1"
    slow = True

    def prepare(self) -> None:
        super().prepare()
        self.env |= SKYPILOT_OFFLINE

    def start(self) -> None:
        super().start()
        self.call("sky", "api", "start")

    def settle(self) -> None:
        self.call("sky", "status")

    def queue_up(self, script: str, count: int) -> None:
        self.stop()
        (self.folder / ".sky/config.yaml").write_text("jobs: {controller: {consolidation_mode: true}}\n")
        self.env |= SKYPILOT_SMALL
        self.start()
        self.call("python", "-P", HERE / "skypilot_queue.py", count)

    def listing(self, everything: bool) -> str:
        return self.call("sky", "jobs", "queue", *["--all"] * everything)
