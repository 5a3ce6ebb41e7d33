"""The server's machine restarts under a local pool."""

import os
import signal

import pytest

from pools.providers import host
from tests.support import pooling
from tests.support.harness import eventually, is_running


@pytest.mark.slow
def test_a_job_that_finished_before_a_reboot_runs_once(deployment, scratch):
    server = deployment.up("--cpus=2")
    pooling.apply(server, "p", resources={"infra": "local", "cpus": 1})
    [worker] = pooling.settled(server, "p", 1)
    job = server.launch(f"run: echo start >> {scratch}/starts; {pooling.held_until(scratch / 'go')}", pool="p")
    server.until(job, "RUNNING")
    server.kill("up", signal.SIGTERM)
    (scratch / "go").touch()
    [folder] = server.home.glob("pools/*")
    eventually(lambda: any(b'"exit_code": 0' in file.read_bytes() for file in folder.glob("allocations/*.state")))
    agent = int((folder / "agent.pid").read_text())
    os.killpg(int((folder / host.LOCK).read_text()), signal.SIGKILL)
    eventually(lambda: not is_running(agent) and not host.is_loop_running(folder))

    server.up("--cpus=2")
    assert server.until(job, "SUCCEEDED")["recovery_count"] == 0
    assert (scratch / "starts").read_text() == "start\n"
    assert pooling.settled(server, "p", 1)[0]["name"] == worker["name"]
