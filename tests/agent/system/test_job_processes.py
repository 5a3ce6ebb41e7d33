"""Pausing a job's processes from outside it."""

import os
import signal
import subprocess

from skyweb.agent.system import processes
from skyweb.agent.system.job_processes import JobProcesses
from tests.agent.conftest import wait_for


def test_a_shell_with_job_control_does_not_see_its_command_paused(tmp_path, monkeypatch):
    job, environment = JobProcesses(str(tmp_path), 0), os.environ | {"SKYWEB_PROCESS_MARKER": str(tmp_path)}
    send, shell_states = processes.send, []

    def send_and_look(pid, number):
        if pid != shell.pid:
            shell_states.append(processes.state_of(shell.pid))
        return send(pid, number)

    with subprocess.Popen(
        ["bash", "-c", "set -m; sleep 60; exit $?"], env=environment, start_new_session=True
    ) as shell:
        wait_for(lambda: len(job.pids()) == 2)
        monkeypatch.setattr(processes, "send", send_and_look)
        for _ in range(5):
            with job.paused():
                assert {processes.state_of(pid) for pid in job.pids()} == {b"T"}
        for pid in set(job.pids()) - {shell.pid}:
            send(pid, signal.SIGTERM)
    assert (shell.returncode, shell_states) == (128 + signal.SIGTERM, [b"T"] * 5)
