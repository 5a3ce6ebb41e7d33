"""The chaos run's training jobs. They have a pool of their own, since an eviction runs a script again."""

import hashlib
import itertools
import json
import time
from collections import Counter, defaultdict
from pathlib import Path

from skyweb.client.errors import ApiError, Unreachable
from skyweb.client.task_file import TaskFile
from tests.support.harness import UNFINISHED

POOL = "training"
WORKERS = ("trainer-a", "trainer-b")
KINDS = [("in place", 1), ("renamed", 1), ("numbered", 1), ("in place", 2), ("numbered", 2)]  # A layout, and nodes.
STEPS = 6
STALLED_AFTER = 300
SCRIPT = f"python3 - <<'END'\n{Path(__file__).with_name('job.py').read_text()}END\n"


def once_there_is_room(request, *arguments, **options):
    """Repeats a request for as long as the server's disk is full."""
    while True:
        try:
            return request(*arguments, **options)
        except ApiError as error:
            if error.status != 507:
                raise
            time.sleep(0.2)


class Training:
    """Keeps one job of each kind going, evicts each in the middle of a file, and retries those that fail."""

    def __init__(self, client, folder, random):
        self.client, self.folder, self.random = client, folder, random
        self.is_wanted = True  # Whether to launch another job when one has ended.
        self.tries = {}  # By a job's folder of notes: the ids of its tries.
        self.counts = Counter()

    @property
    def job_ids(self):
        return {job_id for tries in self.tries.values() for job_id in tries}

    def run(self):
        going, evicted, moved_at = {self._launch(*kind): kind for kind in KINDS}, set(), time.monotonic()
        while going:
            assert time.monotonic() < moved_at + STALLED_AFTER, f"jobs {[self.tries[one] for one in going]} never end"
            time.sleep(0.3)
            # One list costs the server far less than each job's details.
            live = {one["job_id"] for one in self.client.jobs(pool=POOL, skip_finished=True)["jobs"]}
            for notes, kind in list(going.items()):
                job_id = self.tries[notes][-1]
                if notes not in evicted and (notes / "held").exists():
                    evicted.add(notes)
                    self._evict(self.client.job(job_id))
                    continue
                if job_id in live:
                    continue
                job = self.client.job(job_id)
                if job["status"] == "FAILED" and self._met_a_full_disk(job):
                    self.counts["retries"] += 1
                    self.tries[notes] += once_there_is_room(self.client.retry, job["job_id"])["job_ids"]
                elif job["status"] not in UNFINISHED:
                    del going[notes]
                    moved_at = time.monotonic()
                    going |= {self._launch(*kind): kind} if self.is_wanted else {}

    def summarize(self):
        """Returns figures, and lists of faults by their kind."""
        faults = {"training lost": [], "checkpoints not whole": [], "checkpoints lost": [], "outputs not saved": []}
        for notes, tries in self.tries.items():
            records = [json.loads(line) for line in (notes / "record").read_text().splitlines()]
            job = self.client.job(tries[-1])
            nodes = len(job["tasks"][0]["attempts"][-1]["nodes"])
            for kind, fault in self._compare_recoveries(records, nodes):
                faults[kind].append(f"job {tries[0]}: {fault}")
            if job["status"] != "SUCCEEDED":
                faults["training lost"].append(f"job {tries[-1]} is {job['status']}: {job['failure_reason']}")
            elif not self._is_saved(job, records, notes):
                faults["outputs not saved"].append(tries[-1])
        return {"training jobs": len(self.tries), **self.counts}, faults

    def _launch(self, layout, nodes):
        (notes := self.folder / f"notes-{len(self.tries)}").mkdir()
        notes.chmod(0o777)
        envs = {"NOTES": str(notes), "LAYOUT": layout, "STEPS": STEPS, "HOLD_AT": self.random.randint(1, STEPS)}
        task = {"name": "training", "num_nodes": nodes, "envs": envs, "resources": {"cpus": 1}, "run": SCRIPT}
        file = TaskFile(json.dumps(task).encode())
        self.tries[notes] = once_there_is_room(self.client.launch, file, pool=POOL)["job_ids"]
        return notes

    def _evict(self, job):
        """Also evicts the worker's other jobs, at whatever point they are."""
        self.counts["evictions in a write"] += 1
        worker = self.random.choice(job["tasks"][0]["attempts"][-1]["nodes"])["worker"]
        self._insist(self.client.drain_worker, worker)
        attempt, deadline = len(job["tasks"][0]["attempts"]) - 1, time.monotonic() + STALLED_AFTER
        while not self.client.job(job["job_id"])["tasks"][0]["attempts"][attempt]["end_at"]:
            assert time.monotonic() < deadline, f"job {job['job_id']} is not evicted"
            time.sleep(0.1)
        self._insist(self.client.undrain_worker, worker)

    def _insist(self, change, worker):
        """The client does not repeat these requests through an outage."""
        while True:
            try:
                return change(POOL, worker)
            except (ApiError, Unreachable) as error:
                if getattr(error, "status", 503) not in (503, 507):
                    raise
                time.sleep(0.2)

    def _met_a_full_disk(self, job):
        log = b"".join(getattr(item, "data", b"") for item in self.client.logs(job["job_id"], follow=False))
        return b"No space left on device" in log or "disk" in job["failure_reason"]

    def _compare_recoveries(self, records, nodes):
        """Each checkpoint that a node was given must be all that the nodes of one attempt wrote at one step."""
        written, given = defaultdict(dict), defaultdict(list)
        for record in records:
            if record["what"] == "writes":
                written[record["attempt"], record["step"]] |= record["files"]
            elif record["what"] == "given":
                given[record["attempt"]].append(record)
        whole, newest = [files for files in written.values() if len(files) == 2 * nodes], 0
        for attempt, (first, *others) in given.items():
            self.counts["recoveries with a checkpoint"] += bool(first["files"])
            if any(other["files"] != first["files"] for other in others):
                yield "checkpoints not whole", f"the nodes of attempt {attempt} were given different files"
            for folder, files in itertools.groupby(sorted(first["files"].items()), lambda file: Path(file[0]).parent):
                # Each node deletes its own share of an old checkpoint, and some may have done so before others.
                checkpoint, is_old = dict(files), int(folder.name.partition("-")[2] or STEPS) < first["step"]
                if not any(checkpoint == one or (is_old and checkpoint.items() <= one.items()) for one in whole):
                    steps = {
                        name: [key for key in written if written[key].get(name) == own]
                        for name, own in checkpoint.items()
                    }
                    yield "checkpoints not whole", f"attempt {attempt} was given the files of {steps}"
            if first["step"] < newest:
                yield "checkpoints lost", f"attempt {attempt} was given step {first['step']}, after step {newest}"
            newest = first["step"]

    def _is_saved(self, job, records, notes):
        last, wanted = f"{job['job_id']}-{len(job['tasks'][0]['attempts'])}", {}
        for record in records:
            wanted |= record["files"] if (record["what"], record["attempt"]) == ("ends with", last) else {}
        self.client.download(job["job_id"], folder := notes / "download")
        files = [path for path in folder.rglob("*") if path.is_file()]
        return wanted == {
            str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files
        }
