"""Real processes that are stopped, or hang, while they hold the lead or the write lock."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.harness import BIN, ApiError, Deployment, eventually, is_running
from tests.support.postgres import Postgres, find_programs

pytestmark = pytest.mark.slow

# Once the test writes code to the file `fault`, this runs that code, once, inside a write transaction.
FAULTY = """
import os, signal, sys, time
from pathlib import Path
from skyweb.base import watchdog

def with_fault(function):
    def call(*arguments):
        if (file := Path("fault")).exists():
            fault = file.read_text()
            file.rename("begun")
            exec(fault, globals())
        return function(*arguments)
    return call

watchdog.MIN_TIMEOUT = 2
"""
SCHEDULER = f"""{FAULTY}
from django.core.management import execute_from_command_line
from jobs.scheduler import workers
workers.watch = with_fault(workers.watch)
execute_from_command_line(["manage", "scheduler"])
"""
WEB = f"""{FAULTY}
from daphne.cli import CommandLineInterface
from jobs.routing import limits
limits.check_submission = with_fault(limits.check_submission)
CommandLineInterface().run(["-v0", "-p", os.environ["PORT"], "skyweb.asgi:application"])
"""
STOP, BLOCK, SPIN = "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(1e6)", "while True: pass"
WORK = """
from users.models import User
until = time.thread_time() + 2 * watchdog.timeout() + 1.5
while time.thread_time() < until:
    User.objects.update(email="")
"""


def replace(deployment, name, program):
    deployment.kill(name)
    deployment.env["PORT"] = str(deployment.port)
    return deployment.spawn(name, BIN / "skyweb", "manage", "shell", "-v0", "-c", f"exec({program!r}, {{}})")


def plant(deployment, fault):
    (deployment.folder / "draft").write_text(fault)
    (deployment.folder / "draft").rename(deployment.folder / "fault")


def await_fault(deployment):
    eventually((deployment.folder / "begun").exists)


def test_skyweb_up_replaces_a_stopped_scheduler(deployment):
    up = deployment.up().processes["up"].pid
    web, scheduler, agent = map(int, Path(f"/proc/{up}/task/{up}/children").read_text().split())
    os.kill(scheduler, signal.SIGSTOP)
    deployment.until(deployment.launch("run: 'true'"), "SUCCEEDED")
    assert (is_running(web), is_running(scheduler), is_running(agent)) == (True, False, True)


def test_a_standby_replaces_a_scheduler_that_is_stopped_in_a_pass(deployment):
    deployment.apart().agent("worker")
    command, leader = deployment.commands["scheduler"], replace(deployment, "scheduler", SCHEDULER)
    plant(deployment, STOP)
    await_fault(deployment)
    deployment.spawn("standby", *command)
    deployment.until(deployment.launch("run: 'true'"), "SUCCEEDED")
    assert leader.wait(60) == -signal.SIGKILL  # The leader must die, so that its supervisor can restart it.


@pytest.mark.parametrize("fault", [BLOCK, SPIN])
def test_a_lone_scheduler_whose_pass_never_ends_restarts(deployment, fault):
    deployment.apart().agent("worker")
    replace(deployment, "scheduler", SCHEDULER)
    plant(deployment, fault)
    await_fault(deployment)
    deployment.until(deployment.launch("run: 'true'"), "SUCCEEDED")
    assert "The scheduler hangs" in deployment.output("scheduler")
    assert "in run_pass" in deployment.output("scheduler")


@pytest.mark.parametrize("fault", [STOP, BLOCK])
def test_a_web_process_that_hangs_in_a_write_holds_up_no_other(deployment, fault):
    deployment.apart()
    replace(deployment, "web", WEB)
    eventually(deployment.answers)
    plant(deployment, fault)
    (deployment.folder / "task.yaml").write_text("run: 'true'")
    deployment.spawn("launch", BIN / "skyweb", "jobs", "launch", "-yd", "task.yaml")
    await_fault(deployment)
    write = "from skyweb.base.database import writing\nwith writing(): pass"
    deployment.cli("manage", "shell", "-v0", "-c", write, check=True)


def test_a_long_write_that_keeps_changing_rows_is_no_hang(deployment):
    """Cancelling several of the largest arrays is such a write."""
    web = replace(deployment.apart(), "web", WEB)
    eventually(deployment.answers)
    plant(deployment, WORK)
    assert deployment.launch("run: 'true'")
    assert web.poll() is None


@pytest.mark.skipif(not find_programs(), reason="needs initdb")
def test_a_write_that_postgresql_ends_for_its_slowness_gets_longer_next_time():
    with Postgres() as postgres, Deployment(postgres=postgres.url) as deployment:
        replace(deployment.apart(), "web", WEB)
        eventually(deployment.answers)
        plant(deployment, "time.sleep(watchdog.timeout() + 1)")
        with pytest.raises(ApiError, match="503"):
            deployment.launch("run: 'true'")
        plant(deployment, "time.sleep(watchdog.MIN_TIMEOUT + 1)")
        assert deployment.launch("run: 'true'")
