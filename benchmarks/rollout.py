"""A pool's throughput during a rolling update, and during one whose `setup` hangs, against that with no update.

Each phase launches an array of sleeping jobs on a real server, applies the pool's file, and counts the jobs that
succeed until the update is done, or else for a fixed time. The pool is then rolled back from the version that hangs.
"""

import argparse
import time

from tests.support import pooling
from tests.support.harness import Deployment, eventually

POOL, TARGET = "bench", 0.8
JOB_SECONDS, SETUP_SECONDS, PHASE_SECONDS, POLL_SECONDS = 1.5, 5, 30, 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--by-hand", action="store_true", help="Use workers that join by hand, and update in place.")
    options = parser.parse_args()
    with Deployment() as server:
        server.up()
        if options.by_hand:
            server.api("POST", "/pools", {"name": POOL})
            for number in range(options.workers):
                server.agent(f"worker-{number}", pool=POOL, cpus=1)
        apply(server, options.workers, "true")
        pooling.settled(server, POOL, options.workers)
        print("| Phase | Seconds | Jobs a second | Ratio | Longest time with no job ending |\n" + "| --- " * 5 + "|")
        baseline, ratios = 0.0, []
        phases = {"No update": "", "Rolling update": f"sleep {SETUP_SECONDS}", "`setup` hangs": "sleep 3600"}
        for name, setup in phases.items():
            seconds, rate, gap = measure(server, options.workers, options.jobs, setup)
            baseline = baseline or rate
            ratios.append(rate / baseline)
            print(f"| {name} | {seconds:.0f} | {rate:.2f} | {ratios[-1]:.2f} | {gap:.1f} s |", flush=True)
        began = time.monotonic()
        server.api("POST", f"/pools/{POOL}/rollback")
        eventually(lambda: is_done(server), pause=0.05)
        print(f"\nThe target is {TARGET}. The rollback took {time.monotonic() - began:.1f} s.")
    if min(ratios) < TARGET:
        raise SystemExit("A ratio misses its target.")


def apply(server: Deployment, workers: int, setup: str) -> None:
    pooling.apply(server, POOL, workers, resources={"cpus": 1}, setup=setup)


def is_done(server: Deployment) -> bool:
    return server.api("GET", f"/pools/{POOL}")["rollout"]["status"] == "DONE"


def measure(server: Deployment, workers: int, jobs: int, setup: str) -> tuple[float, float, float]:
    """Returns the phase's seconds, its jobs a second, and its longest time in which no job ended."""

    def succeeded() -> int:
        return server.api("GET", "/jobs", pool=POOL, limit=1)["status_counts"].get("SUCCEEDED", 0)

    earlier = succeeded()
    job_ids = server.api("POST", "/jobs", {"yaml": f"run: sleep {JOB_SECONDS}", "pool": POOL, "num_jobs": jobs})[
        "job_ids"
    ]
    eventually(lambda: succeeded() - earlier >= 2 * workers, pause=POLL_SECONDS)
    first = count = succeeded()
    began = changed_at = now = time.monotonic()
    if setup:
        apply(server, workers, setup)
    until_done, gap = setup == f"sleep {SETUP_SECONDS}", 0.0
    # Every phase asks for the pool, so that polling costs each the same.
    while not (is_done(server) and until_done) and (until_done or now - began < PHASE_SECONDS):
        time.sleep(POLL_SECONDS)
        latest, now = succeeded(), time.monotonic()
        gap = max(gap, now - changed_at)
        if latest > count:
            count, changed_at = latest, now
        if count - earlier > jobs - workers:
            raise SystemExit("The queue ran out before the phase ended. Raise --jobs.")
    server.api("POST", "/jobs/cancel", {"job_ids": job_ids})
    eventually(lambda: server.api("POST", "/jobs/wait", {"job_ids": job_ids, "timeout": 30})["done"])
    return now - began, (count - first) / (now - began), gap


if __name__ == "__main__":
    main()
