"""Lists, filters, search and scheduler passes on a short history and on a long one: `python -m benchmarks.pages`.

tests/support/history.py has the histories' mix. Set SKYWEB_TEST_POSTGRES to a server's URL to measure on PostgreSQL.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

import django

from tests.support.harness import Deployment

ROUNDS = 5
PAGES = [
    "/",
    "/jobs/",
    "/jobs/?status=failed",
    "/jobs/?status=failed&user=user-3",
    "/jobs/?status=pending",
    "/jobs/?pool=spare&workspace=open",
    "/jobs/?label=team=vision",
    "/jobs/?label=study=s1",
    "/jobs/?since=7d",
    "/jobs/?cursor={middle}",
    "/jobs/?array={array}",
    "/jobs/?search={rare_name}",
    "/jobs/?search={job}",
    "/jobs/?search=absent",
    "/jobs/?search=train",
    "/jobs/?search=train&label=team=nlp",
    "/pools/default/",
    "/api/v1/jobs",
    "/api/v1/jobs?user=user-3&group_arrays=true&limit=50",
    "/api/v1/jobs?skip_finished=true",
    "/api/v1/jobs?name=eval-bert",
    "/api/v1/jobs?status=FAILED_SETUP&pool=spare",
    "/api/v1/jobs?status=FAILED_CONTROLLER",
    "/api/v1/jobs?submitted_before={yesterday}",
]
OTHERS = [
    "sky jobs queue",
    "sky jobs queue --all-users",
    "A pass with nothing to do",
    "A launch, and a pass that ends 32 jobs and starts 32",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs=2, default=[10_000, 1_000_000], metavar=("FEW", "MANY"))
    sizes = parser.parse_args().jobs
    with ExitStack() as stack:
        compare({size: stack.enter_context(Deployment()).env for size in sizes})


def compare(environments: dict[int, dict[str, str]]) -> None:
    """Measures each history size in its own process. The processes alternate, so both run under the same load."""

    def start(call: str, env: dict[str, str]) -> subprocess.Popen[str]:
        command = [sys.executable, "-uc", f"from benchmarks import pages; pages.{call}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=env, cwd=Path(__file__).parents[1], **pipes)

    def ask(process: subprocess.Popen[str], name: str) -> list[float]:
        print(name, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    for size, env in environments.items():
        with start(f"seed({size})", env) as seeding:
            assert seeding.wait() == 0
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Median of {ROUNDS}, in ms, as a user.")
    sizes = "".join(f"{size:>11,}" for size in environments)
    print(f"{'':54}{'CPU, with the database':>29}{'Elapsed':>29}\n{'Jobs':54}{f'{sizes}  ratio' * 2}")
    with ExitStack() as stack:
        processes = [stack.enter_context(start("answer()", env)) for env in environments.values()]
        for name in [*PAGES, *OTHERS]:
            rounds = [[ask(process, name) for process in processes] for _ in range(ROUNDS + 1)][1:]
            print(f"{name:54}", end="")
            for clock in range(2):
                few, many = (median(both[side][clock] for both in rounds) * 1e3 for side in range(2))
                print(f"{few:11.1f}{many:11.1f}{many / few:7.1f}", end="")
            print(flush=True)


def seed(size: int) -> None:
    connection = _connect()
    from django.core.management import call_command
    from django.db import Error

    from jobs.models import Job
    from tests.support.history import seed_history
    from tests.support.world import World

    call_command("migrate", verbosity=0)
    if Job.objects.exists():
        return
    is_postgres = connection.vendor == "postgresql"
    with suppress(Error):  # Skip foreign key checks, to seed faster. On PostgreSQL only a superuser may.
        connection.cursor().execute(
            "SET session_replication_role = replica" if is_postgres else "PRAGMA foreign_keys=0"
        )
    if not is_postgres:
        connection.cursor().execute("PRAGMA cache_size=-500000")
    seed_history(World(), size)
    if is_postgres:
        connection.cursor().execute("VACUUM ANALYZE")  # As autovacuum would have done while the history grew.


def answer() -> None:
    """Runs the case that each line of input names, and prints its CPU time and elapsed time."""
    connection = _connect()
    from django.db import transaction
    from django.test import Client

    from jobs.actions.submit import Launch, submit
    from jobs.models import Allocation, Job, Submission
    from jobs.scheduler import loop as scheduler_loop
    from skyweb.protocol import LIVE, Cause, Phase
    from skyweb.skycompat.calls import queue
    from tests.support.history import FILE
    from users.access import Caller
    from users.models import User

    user, client = User.objects.get(username="user-3"), Client(SERVER_NAME="localhost")
    client.force_login(user)
    now = Job.objects.latest("id").submitted_at
    old = Job.objects.filter(id__gte=Job.objects.latest("id").id // 2, workspace__name="default", name__regex="-.*-")
    middle = old.earliest("id")
    placeholders = {
        "middle": f"{middle.submission_id}-{middle.id}",
        "job": middle.id,
        "rare_name": middle.name[-8:],
        "array": Submission.objects.filter(num_jobs=400, workspace__name="default").latest("id").array_id,
        "yesterday": now.date(),
    }

    def get(path: str) -> object:
        reply = client.get(path)
        assert reply.status_code == 200, reply.text
        return reply.wsgi_request

    def busy_pass() -> None:
        with transaction.atomic():
            submit(Caller(user), Launch(FILE))
            running = Allocation.objects.filter(observed__in=LIVE)
            Job.objects.filter(id__in=list(running.values_list("job", flat=True))).update(due_at=now)
            running.update(observed=Phase.ENDED, cause=Cause.EXITED, exit_code=0, ended_at=now)
            scheduler_loop.run_pass(now)
            assert running.count() == 32
            transaction.set_rollback(True)

    cases = {page: partial(get, page.format(**placeholders)) for page in PAGES}
    listings = (
        partial(queue.queue, get("/jobs/"), queue.QueueBody(limit=50, all_users=every)) for every in (False, True)
    )
    cases |= zip(OTHERS, [*listings, partial(scheduler_loop.run_pass, now), busy_pass], strict=True)
    for line in sys.stdin:
        began = _clocks(connection)
        cases[line.strip()]()
        print([end - start for start, end in zip(began, _clocks(connection), strict=True)])


def _connect():
    os.environ["DJANGO_SETTINGS_MODULE"] = "skyweb.settings"
    django.setup()
    from django.db import connection

    return connection


def _clocks(connection) -> tuple[float, float]:
    cpu = time.process_time()
    with suppress(AttributeError, OSError):  # Add PostgreSQL's CPU time, if it runs on this machine.
        backend = Path(f"/proc/{connection.connection.get_backend_pid()}")
        if (backend / "comm").read_text().strip() == "postgres":
            cpu += int((backend / "schedstat").read_text().split()[0]) / 1e9
    return cpu, time.perf_counter()


if __name__ == "__main__":
    main()
