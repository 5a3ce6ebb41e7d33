"""How long usage takes to meter and to report after a year of jobs: `python -m benchmarks.usage`."""

import argparse
import os
import random
import time
from copy import copy
from datetime import timedelta
from statistics import median

import django

from tests.support.harness import Deployment

YEAR, WORKERS, USERS, BATCH = timedelta(days=365), 8, 20, 50_000
PAGES = ["/usage/", "/usage/?since=365d", "/api/v1/usage?since=365d&by=month,label:team", "/api/v1/jobs/{job}"]


def measure(size: int) -> None:
    # These need Django to be set up.
    from django.core.management import call_command
    from django.db import connection
    from django.test import Client

    from jobs.models import Allocation, Attempt, Job, Price, Task, Usage
    from jobs.usage import meter
    from pools.models import Worker
    from skyweb.base.database import writing
    from skyweb.base.db.bulk import insert, insert_copies
    from tests.support.world import World

    call_command("migrate", verbosity=0)
    world, rng = World(), random.Random(0)
    agents = [world.join(f"gpu-{number}", cpus=64, gpus=["L4"] * 8) for number in range(WORKERS)]
    file = "run: x\nresources: {accelerators: L4, labels: {team: t%d}}"
    models = [Job.objects.get(id=world.submit(file % (n % 4), world.user(f"user-{n}"))) for n in range(USERS)]
    for agent in agents:
        while agent.job_ids:
            agent.end()
    task, attempt, node = Task.objects.first(), Attempt.objects.first(), Allocation.objects.first()
    duration = YEAR / size * WORKERS * 5  # Five of each worker's eight GPUs are busy.
    for first in range(0, size, BATCH):
        ranks = range(first + 1, min(first + BATCH, size) + 1)
        starts, templates = (
            [world.now - YEAR * (1 - rank / size) - duration for rank in ranks],
            rng.choices(models, k=len(ranks)),
        )
        ends, ids = [start + duration for start in starts], [USERS + rank for rank in ranks]
        with writing():
            owners = {name: [getattr(one, name) for one in templates] for name in ("submission_id", "owner_id")}
            insert_copies(models[0], rank=ranks, **owners)
            insert_copies(task, job_id=ids)
            insert([_changed(attempt, task_id=key, created_at=at) for key, at in zip(ids, starts, strict=True)])
            insert(
                [
                    _changed(node, job_id=key, task_id=key, attempt_id=key, ended_at=at, worker_id=1 + key % WORKERS)
                    for key, at in zip(ids, ends, strict=True)
                ]
            )
    Worker.objects.update(joined_at=world.now - YEAR)
    Price.objects.create(pool=models[0].pool, hourly=8, since=world.now - YEAR)
    began = time.process_time()
    while meter.advance():
        pass
    print(f"{size:,} jobs on {connection.display_name}: {Usage.objects.count():,} sums, load {os.getloadavg()[0]:.1f}")
    print(f"Metering the whole year took {time.process_time() - began:.0f} s of CPU. Pages, in ms: elapsed (CPU)")
    client = Client(SERVER_NAME="localhost")
    client.force_login(models[0].owner)
    for page in PAGES:
        print(f"{page:50}{_time_page(client, page.format(job=size // 2)):>14}")
    connection.close()


def _changed(row, **columns):
    changed = copy(row)
    changed.__dict__.update(columns)
    return changed


def _time_page(client, path: str) -> str:
    """The median of five requests, after one that warms the caches."""
    elapsed, cpu = [], []
    for _ in range(6):
        began, cpu_began = time.perf_counter(), time.process_time()
        assert client.get(path).status_code == 200
        elapsed.append(time.perf_counter() - began)
        cpu.append(time.process_time() - cpu_began)
    return f"{median(elapsed[1:]) * 1e3:.0f} ({median(cpu[1:]) * 1e3:.0f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    jobs = parser.parse_args().jobs
    with Deployment() as place:
        os.environ.update(place.env, DJANGO_SETTINGS_MODULE="skyweb.settings")
        django.setup()
        measure(jobs)
