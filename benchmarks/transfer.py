"""A large workdir and a large output through a real `skyweb up`: `python -m benchmarks.transfer`.

One file of random bytes is uploaded as the workdir, saved as the output, restored for a second stage and downloaded.
Growth is the peak resident memory of the web server and the scheduler, less what they had after a small such job.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

from tests.support.harness import Deployment

LIMIT_MIB = 100
TASK = """name: transfer
---
name: save
workdir: work
run: mv data $SKYWEB_OUTPUT
---
name: restore
run: sha256sum $SKYWEB_OUTPUT/data
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    megabytes = parser.parse_args().megabytes
    with Deployment() as server:
        server.apart().agent("worker")
        pids = [server.processes[name].pid for name in ("web", "scheduler")]
        pass_through(server, 1)
        before = [memory_mib(pid, "VmRSS") for pid in pids]
        seconds = pass_through(server, megabytes)
        growth = sum(memory_mib(pid, "VmHWM") for pid in pids) - sum(before)
    print(f"{megabytes:,} MB, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print("  " + ", ".join(f"{step} {spent:.0f} s" for step, spent in seconds.items()))
    print(f"  The server grew by {growth:.0f} MiB, from {sum(before):.0f} MiB.")
    if growth >= LIMIT_MIB:
        raise SystemExit(f"That is not under {LIMIT_MIB} MiB.")


def pass_through(server: Deployment, megabytes: int) -> dict[str, float]:
    source, hasher = server.folder / "work/data", hashlib.sha256()
    source.parent.mkdir(exist_ok=True)
    with source.open("wb") as file:
        for _ in range(megabytes):
            hasher.update(block := os.urandom(10**6))
            file.write(block)
    (server.folder / "task.yaml").write_text(TASK)
    began = time.monotonic()
    server.cli("jobs", "launch", "-d", "task.yaml", check=True, timeout=None)
    uploaded = time.monotonic()
    source.unlink()
    job_id = server.api("GET", "/jobs", limit=1)["jobs"][0]["job_id"]
    server.until(job_id, "SUCCEEDED", within=3600)
    ran = time.monotonic()
    server.cli("jobs", "download", job_id, "fetched", check=True, timeout=None)
    seconds = {"upload": uploaded - began, "both stages": ran - uploaded, "download": time.monotonic() - ran}
    with (server.folder / "fetched/data").open("rb") as fetched:
        assert hashlib.file_digest(fetched, "sha256").hexdigest() == hasher.hexdigest()
    assert hasher.hexdigest() in server.log(job_id)
    return seconds


def memory_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


if __name__ == "__main__":
    main()
