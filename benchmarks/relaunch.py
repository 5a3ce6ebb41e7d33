"""From a launch until `run` starts, the first time and the second, with a file of the workdir edited in between.

Each case gets a new worker, whose download caches are empty. The launch is the `skyweb` command, and it uploads the
workdir. The second figure is the median of three launches.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.harness import Deployment

ROUNDS = 3
TORCH = "torch==2.13.0 transformers"


class Case(NamedTuple):
    setup: str
    check: str
    sandbox: str = "auto"
    workdir_files: int = 0  # Of 1 MiB each.


CASES = {
    "scikit-learn": Case("pip install scikit-learn", "python -c 'import sklearn'"),
    "scikit-learn-copied": Case("pip install scikit-learn", "python -c 'import sklearn'", "landlock"),
    "torch": Case(f"pip install {TORCH}", "python -c 'import torch, transformers'"),
    "venv": Case("python -m venv .venv && .venv/bin/pip install scikit-learn", ".venv/bin/python -c 'import sklearn'"),
    "uv": Case("uv venv && uv pip install scikit-learn", ".venv/bin/python -c 'import sklearn'"),
    "conda": Case(
        "conda activate x || conda create -y -n x python=3.11; conda activate x; pip install scikit-learn",
        "conda activate x; python -c 'import sklearn'",
    ),
    "workdir": Case("", "test -s 0.bin", workdir_files=2000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    with Deployment() as server:
        server.up("--no-worker")
        for name in parser.parse_args().cases:
            server.api("POST", "/pools", {"name": name})
            server.agent(name, f"--sandbox={CASES[name].sandbox}", pool=name)
            first, *later = _time_launches(server, name, CASES[name])
            second = statistics.median(later)
            print(f"{name}: {first:.1f} s, then {second:.1f} s (1/{first / second:.1f})", flush=True)
            server.kill(name)


def _time_launches(server: Deployment, pool: str, case: Case) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(case.workdir_files):
            Path(folder, f"{number}.bin").write_bytes(os.urandom(1 << 20))
        task = Path(folder, "task.yaml")
        run = f'echo "began $(date +%s.%N)"; {case.check}'
        task.write_text(json.dumps({"workdir": folder, "setup": case.setup, "run": run}))
        for number in range(1 + ROUNDS):
            Path(folder, "train.py").write_text(f"print({number})")
            began = time.time()
            launch = server.cli("jobs", "launch", "-y", "--pool", pool, str(task), timeout=1800)
            assert launch.returncode == 0, launch.stdout + launch.stderr
            seconds.append(float(launch.stdout.rpartition("began ")[2].split()[0]) - began)
    return seconds


if __name__ == "__main__":
    main()
