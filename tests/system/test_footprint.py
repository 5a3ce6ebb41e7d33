"""`skyweb up` imports little, restarts its children, and copes with a burst. benchmarks/ measures the figures."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import logs
from tests.support.harness import eventually, is_running

LOAD_THE_SERVER = """
from skyweb.up import imports, web
with imports.lean_imports():
    import django
    django.setup()
    import jobs.management.commands.scheduler
web.load()
"""
LOADED_ON_USE = {"apprise", "requests", "boto3", "kubernetes", "allauth", "skyweb.skycompat.routes"}


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        pytest.param(LOAD_THE_SERVER, {"OpenSSL", "cbor2", "jinja2", *LOADED_ON_USE}, id="server"),
        pytest.param("import skyweb.up.children", {"django", "click", "dataclasses", "socket"}, id="parent"),
        pytest.param("import skyweb.agent.command", {"click", "yaml", "requests", "skyweb.spec"}, id="agent"),
        pytest.param(
            "import skyweb.agent.supervision.fork_server",
            {"asyncio", "ssl", "logging", "http", "email"},
            id="fork_server",
        ),
    ],
)
def test_a_process_loads_nothing_that_it_may_never_use(program, unwanted, tmp_path):
    own = {"SKYWEB_HOME": str(tmp_path), "DJANGO_SETTINGS_MODULE": "skyweb.settings"}
    command = [sys.executable, "-c", f"{program}\nimport sys\nprint(*sys.modules)"]
    loaded = subprocess.check_output(command, env=os.environ | own, text=True).split()
    assert not unwanted & set(loaded)


@pytest.mark.slow
def test_a_small_parent_starts_each_part_again_and_stops_them_all(deployment):
    up = deployment.up().processes["up"].pid
    assert "pydantic" not in Path(f"/proc/{up}/maps").read_text()
    assert "already running" in deployment.cli("up", "--port=0").stderr
    first = children_of(up)
    for child in first:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: len(set(children_of(up)) - set(first)) == 3 and deployment.answers())
    job_id = deployment.launch("run: env")
    deployment.until(job_id, "SUCCEEDED")
    assert "SKYWEB_UP" not in deployment.log(job_id)

    second = children_of(up)
    assert deployment.kill("up", signal.SIGINT) == 0
    assert "Stopped." in deployment.output("up")
    assert not any(map(is_running, second))


@pytest.mark.slow
def test_a_burst_of_launches_among_followers_loses_nothing(deployment):
    job_ids, received, watch = logs.burst_of_launches(deployment.up("--cpus=8"))
    listed = deployment.api("GET", "/jobs", status="SUCCEEDED", limit=1000)["jobs"]
    assert sorted(job["job_id"] for job in listed) == sorted(set(job_ids))
    assert len(listed) == logs.LAUNCHES
    assert all(received)
    assert len(watch.waits) > 1  # An unanswered request would have raised.
    assert max(watch.memory) - watch.memory[0] < 60 * logs.MIB
    assert not deployment.new_tracebacks()
