"""What happens to jobs when the agent, a supervisor or the connection to the server fails."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from skyweb.agent.runtime import discovery
from skyweb.agent.system import cgroups, processes
from skyweb.agent.system.folder import Folder, Record
from skyweb.protocol import Cause, HealthCheck, Observation, Phase, Want
from tests.support.harness import identity

GATED = f"trap 'go=1' USR1; echo pid {identity()}.; until [ $go ]; do sleep 0.02; done; echo after; exit 5"


def start_gated(worker, prefix="", **fields):
    """Starts a job that exits with code 5 after SIGUSR1. Returns its id, its pid and its supervisor's pid."""
    job = worker.submit(prefix + GATED, **fields)
    pid = worker.pid_of(job)
    worker.reaches(job, Phase.RUNNING)
    return job, pid, worker.supervisor_of(job)


def ran_once(worker, job):
    return re.fullmatch(r"pid \S+\nafter\n", worker.log(job))


def stray(prefix):
    """Returns a line of shell that leaves a process in a session of its own."""
    return f"( setsid {prefix} sleep 600 & echo child {identity('$!')}. )\n"


def parent_of(pid):
    return next(process.parent for process in processes.snapshot() if process.pid == pid)


def own_cgroups(worker):
    pattern = f"skyweb-{discovery.tag(Folder(worker.dir))}-*"
    return [path for group in cgroups.own_groups().values() for path in Path(group).glob(pattern)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restarted_agent_adopts_its_jobs_and_reports_those_that_ended(new_worker, number):
    worker = new_worker.start()
    finished, running, cancelled = (start_gated(worker) for _ in range(3))
    waiting = worker.submit("echo run", setup="echo setup", want=Want.SETUP)
    worker.reaches(waiting, Phase.READY)
    worker.process.send_signal(number)
    assert worker.process.wait() == (0 if number == signal.SIGTERM else -number)
    os.kill(finished[1], signal.SIGUSR1)
    worker.wait_for(lambda: not worker.is_alive(finished[2]))
    worker.update_want(cancelled[0], want=Want.STOP)
    worker.update_want(waiting, want=Want.RUN)

    worker.start(env={"SKYWEB_JOIN_TOKEN": ""})
    assert worker.hellos[0].token == worker.hellos[-1].token
    assert worker.reaches(cancelled[0], Phase.ENDED).cause == Cause.STOPPED
    assert (worker.reaches(waiting, Phase.ENDED).exit_code, worker.log(waiting)) == (0, "setup\nrun\n")
    os.kill(running[1], signal.SIGUSR1)
    for job, _, _ in (finished, running):
        assert worker.reaches(job, Phase.ENDED).exit_code == 5
        assert ran_once(worker, job)


def test_a_job_that_ends_during_an_outage_is_reported_once_the_link_is_back(new_worker):
    """Through repeated disconnections a job keeps its process and its log, and is not run again if it finishes."""
    worker = new_worker.start()
    job, pid, _ = start_gated(worker)
    for last in (False, False, True):
        worker.cut()
        if last:
            os.kill(pid, signal.SIGUSR1)
            worker.wait_for(lambda: not worker.is_alive(pid))
        worker.reachable = True
        worker.wait_for(lambda: worker.socket)
    assert worker.reaches(job, Phase.ENDED).exit_code == 5
    assert ran_once(worker, job)


@pytest.mark.slow
def test_a_job_that_was_moved_elsewhere_is_stopped_on_return(new_worker):
    """A worker that the server declared lost reconnects by itself, and stops its stale attempt."""
    worker = new_worker.start()
    job, pid, _ = start_gated(worker)
    worker.cut()
    del worker.wanted[job]
    worker.reachable = True
    worker.wait_for(lambda: not worker.is_alive(pid) and not list(worker.dir.glob("allocations/*")))


def test_a_silent_server_is_dialled_again(new_worker):
    new_worker.welcome.heartbeat, new_worker.answering = 0.05, False
    new_worker.start().wait_for(lambda: len(new_worker.hellos) > 1)
    assert "no answer for 3 heartbeats" in new_worker.output.read_text()


@pytest.mark.parametrize("victims", ["init", "supervisor", "everything"])
def test_a_job_whose_supervisor_is_killed_is_ended_and_reported_as_vanished(new_worker, victims):
    worker = new_worker.start()
    hidden = "" if victims == "everything" else "env -i"
    job, pid, supervisor = start_gated(worker, stray(hidden), memory=1)
    child = worker.pid_of(job, "child")
    if victims == "everything":
        worker.kill()
        os.kill(parent_of(supervisor), signal.SIGKILL)
    os.kill(parent_of(pid) if victims == "init" else supervisor, signal.SIGKILL)
    if victims == "everything":
        worker.start()
    assert worker.reaches(job, Phase.ENDED).cause == Cause.VANISHED
    assert not worker.is_alive(pid)
    worker.wait_for(lambda: not worker.is_alive(child))
    assert worker.run("echo next")[1] == "next\n"
    worker.stop_all()
    assert own_cgroups(worker) == []


@pytest.mark.slow
def test_stray_processes_are_found_by_the_marker_and_not_by_other_variables(new_worker):
    worker = new_worker.start()
    job, _, supervisor = start_gated(worker, stray("env -u SKYWEB_OUTPUT") + 'echo "in $SKYWEB_PROCESS_MARKER."; ')
    child, marker = worker.pid_of(job, "child"), worker.prints(job, r"in (.*)\.\n")[1]
    worker.wait_for(lambda: Path(f"/proc/{child}/comm").read_text() == "sleep\n")
    same_path = {"PWD": marker, "SKYWEB_INPUT": marker}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | same_path) as bystander:
        worker.kill()
        os.kill(parent_of(supervisor), signal.SIGKILL)
        os.kill(supervisor, signal.SIGKILL)
        assert worker.start().reaches(job, Phase.ENDED).cause == Cause.VANISHED
        assert not worker.is_alive(child)
        assert bystander.poll() is None


def test_jobs_still_start_after_the_fork_server_is_killed(new_worker):
    worker = new_worker.start()
    fork_server = parent_of(start_gated(worker)[2])
    os.kill(fork_server, signal.SIGKILL)
    worker.wait_for(lambda: not worker.is_alive(fork_server))
    assert worker.run("echo next")[1] == "next\n"


def test_a_claim_that_never_reached_a_supervisor_is_started_but_a_garbled_one_is_not(new_worker):
    folder = Folder(new_worker.dir)
    folder.path.mkdir()
    folder.create()
    unsent, garbled = new_worker.submit("echo once"), new_worker.submit("echo twice")
    folder.claim(Record(Observation(unsent, Phase.ASSIGNED), "gone", []))
    Path(folder.state(garbled)).write_bytes(bytes(4096))
    new_worker.start()
    assert new_worker.reaches(unsent, Phase.ENDED).exit_code == 0
    assert (new_worker.reaches(garbled, Phase.ENDED).cause, new_worker.log(garbled)) == (Cause.VANISHED, "")


@pytest.mark.slow
def test_stop_all_leaves_nothing_behind_and_the_jobs_count_as_lost(new_worker):
    worker = new_worker.start()
    job, pid, supervisor = start_gated(worker, 'trap "" TERM;', stop_grace=0.1)
    jobs = worker.jobs
    assert (jobs / f"{job}/home").is_dir()
    fork_server = parent_of(supervisor)
    assert (worker.dir / "agent.pid").read_text() == f"{worker.process.pid}\n"
    worker.stop_all()
    assert worker.process.wait() == 0
    worker.wait_for(lambda: not any(map(worker.is_alive, [pid, supervisor, fork_server])))
    assert not jobs.exists()
    assert own_cgroups(worker) == []
    assert worker.start().reaches(job, Phase.ENDED).cause == Cause.VANISHED


def test_a_failing_health_script_is_reported_with_its_output_until_it_passes(new_worker, scratch):
    script = f"if [ -e {scratch}/broken ]; then echo GPU fell off the bus; exit 2; fi"
    new_worker.health_check = HealthCheck(script, 0.1, shared_paths=[str(scratch)])
    worker = new_worker.start()
    failure = "the health script exited with code 2: GPU fell off the bus"
    for script, expected in (("true", ""), ("touch broken", failure), ("rm broken", "")):
        worker.run(f"cd {scratch}; {script}")
        worker.wait_for(lambda expected=expected: worker.reports[-1].health == expected)
    assert all(seen.id > 0 for report in worker.reports for seen in report.observations)


def test_a_failed_job_has_the_health_script_run_without_waiting_for_its_interval(new_worker, scratch):
    new_worker.health_check = HealthCheck(f"test ! -e {scratch}/broken", 86400, shared_paths=[str(scratch)])
    worker = new_worker.start()
    worker.run("true")
    worker.wait_for(lambda: worker.reports[-1].health == "")
    worker.run(f"touch {scratch}/broken; exit 1")
    worker.wait_for(lambda: worker.reports[-1].health == "the health script exited with code 1")


def test_a_job_cannot_use_up_the_machines_processes(new_worker):
    if not new_worker.start().hellos[0].limits:
        pytest.skip("needs the right to make cgroups")
    _, pid, _ = start_gated(new_worker)
    (group,) = {path for path in own_cgroups(new_worker) if (path / "pids.max").exists()}
    assert str(pid) in (group / "cgroup.procs").read_text().split()
    assert int((group / "pids.max").read_text()) == cgroups.max_processes()


@pytest.mark.slow
def test_every_job_runs_once_however_the_agent_is_killed(new_worker, scratch):
    worker, chance, jobs = new_worker, random.Random(0), []
    for _ in range(20):
        worker.start()
        for _ in range(20):
            jobs.append(worker.submit(f"echo {len(jobs)} | tee -a {scratch}/runs; sleep 0.0{chance.randrange(9)}"))
        time.sleep(chance.random() * 0.03)
        worker.kill()
    worker.start()
    assert [worker.reaches(job, Phase.ENDED).exit_code for job in jobs] == [0] * 400
    assert [worker.log(job) for job in jobs] == [f"{number}\n" for number in range(400)]
    assert sorted(map(int, (scratch / "runs").read_text().split())) == list(range(400))


@pytest.mark.slow
def test_running_jobs_are_sampled(new_worker):
    """The job has the sandbox of an earlier one, whose CPU time is not charged to it."""
    new_worker.start().run("for _ in 1 2; do timeout 1.5 yes >/dev/null & done; wait")
    job = new_worker.submit("python -c 'held = b\"x\" * 2**27\nwhile True: pass'")
    samples = new_worker.wait_for(
        lambda: [s for report in new_worker.reports for s in report.samples if s.memory > 0.125]
    )
    assert samples[0].id == job
    assert 0 < samples[0].cpus < 1.2


@pytest.mark.slow
def test_a_job_left_by_an_agent_whose_folder_is_deleted_ends(new_worker):
    _, pid, supervisor = start_gated(new_worker.start())
    new_worker.kill()
    shutil.rmtree(new_worker.dir)
    new_worker.wait_for(lambda: not new_worker.is_alive(pid) and not new_worker.is_alive(supervisor))


@pytest.mark.slow
def test_a_stopped_init_supervisor_or_fork_server_is_noticed_and_its_jobs_end_as_they_should(new_worker):
    worker = new_worker.start()
    (finished, pid, supervisor), (cancelled, _, other) = start_gated(worker), start_gated(worker)
    for stopped in (parent_of(pid), supervisor, other, parent_of(supervisor)):
        os.kill(stopped, signal.SIGSTOP)
    os.kill(pid, signal.SIGUSR1)
    worker.update_want(cancelled, want=Want.STOP)
    assert worker.run("echo next")[1] == "next\n"
    assert worker.reaches(finished, Phase.ENDED).exit_code == 5
    assert worker.reaches(cancelled, Phase.ENDED).cause == Cause.STOPPED


@pytest.mark.slow
def test_a_supervisor_that_does_not_answer_is_killed_and_its_job_counts_as_lost(new_worker):
    """SIGSTOP, with resuming disabled, simulates a hang."""
    program = (
        "import sys; from skyweb.agent import main; from skyweb.agent.system import processes;"
        "from skyweb.agent.supervision import runner;"
        " runner.CHECK_INTERVAL, processes.resume = 0.05, lambda pid: False; sys.exit(main())"
    )
    worker = new_worker.start(program=(sys.executable, "-c", program))
    (hung, pid, supervisor), (healthy, other, _) = start_gated(worker), start_gated(worker)
    os.kill(supervisor, signal.SIGSTOP)
    assert worker.reaches(hung, Phase.ENDED).cause == Cause.VANISHED
    assert not worker.is_alive(pid)
    os.kill(other, signal.SIGUSR1)
    assert worker.reaches(healthy, Phase.ENDED).exit_code == 5
