"""The path that the agent takes on macOS, which has no subreaper, no namespaces and no /proc.

The agent runs from a bundle in which the platform's name and the path of /proc are replaced.
"""

import os
import signal
import sys
import zipfile
from io import BytesIO

import pytest

from skyweb.agent import bundle
from skyweb.protocol import Cause, Phase, Want
from tests.agent.conftest import serving
from tests.support.harness import has_ended, identity

# Prints the CPU time as macOS does.
PS = """#!/bin/sh
/bin/ps -eo pid=,ppid=,pgid=,cputimes=,rss= | while read a b c time e; do echo $a $b $c 0:$time.00 $e; done
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory, scratch_folders):
    folder = tmp_path_factory.mktemp("worker")
    with zipfile.ZipFile(BytesIO(bundle.build())) as real, zipfile.ZipFile(folder / "agent.pyz", "w") as changed:
        for name in real.namelist():
            text = real.read(name)
            if name.startswith(
                "skyweb/"
            ):  # The agent asks only whether the platform is Linux, so any other word serves.
                text = text.replace(b"sys.platform", b"sys.byteorder").replace(b'"/proc', b'"/no-proc')
            changed.writestr(name, text)
    (ps := scratch_folders / "macos/ps").parent.mkdir()
    ps.write_text(PS)
    ps.chmod(0o755)
    with serving(folder) as worker:
        path = {"PATH": f"{ps.parent}:{os.environ['PATH']}"}
        yield worker.start(program=(sys.executable, "-IS", folder / "agent.pyz"), env=path)


@pytest.mark.slow
def test_what_setup_leaves_running_is_ended_after_run_and_the_next_job_starts(worker):
    assert (worker.hellos[0].sandbox, "private" in worker.hellos[0].abilities) == ("none", False)
    setup = "trap '' TERM; sleep 600 & echo $! >pid"
    run = f"read pid <pid; kill -0 $pid && echo {identity('$pid')} $(cat code) ~; exit 7"
    seen, log = worker.run(run, setup=setup, mounts=[worker.upload({"code": "uploaded"})], stop_grace=0.1)
    leftover, *rest = log.split()
    assert (seen.cause, seen.exit_code, rest) == (Cause.EXITED, 7, ["uploaded", f"{worker.jobs}/{seen.id}/home"])
    assert has_ended(leftover)
    assert worker.run("echo next")[1] == "next\n"


def test_a_stopped_job_has_its_grace_period_after_its_script_has_died(worker):
    child = "trap 'sleep 0.3; echo saved; exit' TERM; echo training; while :; do sleep 0.05 & wait; done"
    job = worker.submit(f'bash -c "{child}"; echo never', stop_grace=600)
    worker.prints(job, "training")
    worker.update_want(job, want=Want.STOP)
    assert (worker.reaches(job, Phase.ENDED).cause, worker.log(job)) == (Cause.STOPPED, "training\nsaved\n")


def test_a_job_ends_with_its_supervisor(worker):
    job = worker.submit(f"echo pid {identity()}.; sleep 600")
    pid = worker.pid_of(job)
    os.kill(worker.supervisor_of(job), signal.SIGKILL)
    assert worker.reaches(job, Phase.ENDED).cause == Cause.VANISHED
    worker.wait_for(lambda: not worker.is_alive(pid))
