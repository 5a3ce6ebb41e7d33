"""The `skyweb jobs` commands, run as subprocesses against a real server."""

import json
import os
import pty
import secrets
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import BIN, eventually


@pytest.fixture
def name():
    """The server is shared, so each test finds its own jobs by name."""
    return f"mine-{secrets.token_hex(4)}"


@pytest.fixture
def skyweb(server, tmp_path):
    def run(*arguments, code=0, **options):
        done = server.cli(*arguments, cwd=tmp_path, **options)
        assert done.returncode == code, done.stderr
        return done

    return run


def test_stdout_is_the_jobs_own_bytes(skyweb, name):
    done = skyweb("jobs", "launch", "-y", "-n", name, r"printf 'a\r\n\377\033[1m\0end'", text=False)
    assert done.stdout == b"a\r\n\xff\x1b[1m\0end"
    assert done.stderr.endswith(b": SUCCEEDED.\n")
    assert skyweb("jobs", "logs", "-n", name, text=False).stdout == done.stdout
    assert skyweb("jobs", "logs", "-n", name, "--tail", 1, "--no-follow", text=False).stdout == done.stdout[3:]


def test_a_failed_job_exits_100_and_says_why(skyweb, name):
    """`exit 7` is FAILED with code 7, and the command that waited for the job exits non-zero."""
    launched = skyweb("jobs", "launch", "-n", name, "exit", "7", code=100)
    [job] = json.loads(skyweb("jobs", "queue", "-n", name, "--status", "failed", "-o", "json").stdout)["jobs"]
    assert job["exit_code"] == 7
    assert job["failure_reason"] in launched.stderr
    assert job["failure_reason"] in skyweb("jobs", "wait", job["job_id"], code=100).stderr
    assert job["failure_reason"] in skyweb("jobs", "queue", "-v", "-n", name).stdout
    assert job["failure_reason"] in skyweb("jobs", "show", job["job_id"]).stdout
    assert "FAILED" in skyweb("jobs", "logs", job["job_id"], "--controller").stdout
    skyweb("jobs", "logs", job["job_id"], code=100)
    skyweb("jobs", "logs", job["job_id"], "--no-follow")


@pytest.mark.parametrize("verb", ["show", "logs", "events", "wait", "cancel", "retry"])
def test_an_unknown_job_exits_102(skyweb, verb):
    assert "999999" in skyweb("jobs", verb, 999999, code=102).stderr


def test_an_unknown_part_of_a_known_job_exits_1(skyweb):
    job_id = int(skyweb("jobs", "launch", "-d", "true").stdout)
    for part in (["--task", "nope"], ["nope"], ["--node", 3, "--sync-down"]):
        assert f"Job {job_id} has no" in skyweb("jobs", "logs", job_id, *part, code=1).stderr
    skyweb("jobs", "logs", 999999, "--sync-down", code=102)


def test_a_launch_with_json_stays_attached_and_keeps_the_log_off_stdout(skyweb):
    done = skyweb("jobs", "launch", "-o", "json", "echo own-output; exit 3", code=100)
    [job_id] = json.loads(done.stdout)["job_ids"]
    assert "own-output\n" in done.stderr
    events = json.loads(skyweb("jobs", "logs", job_id, "--controller", "--refresh", "-o", "json").stdout)["events"]
    assert events[-1]["status"] == "FAILED"


def test_quoted_arguments_after_two_dashes_stay_whole_and_variables_still_expand(skyweb):
    words = ["printf", r"[%s]\n", "a b", "", "it's", "f(1)", "--lr=$LR", "&&", "bash", "-c", "x=2; echo $x"]
    done = skyweb("jobs", "launch", "--env", "LR=0.1", "--", *words)
    assert done.stdout == "[a b]\n[]\n[it's]\n[f(1)]\n[--lr=0.1]\n2\n"
    assert skyweb("jobs", "launch", "--env", "LR=0.1", "echo", "rate $LR").stdout == "rate 0.1\n"


def test_a_script_reaches_the_job_byte_for_byte(skyweb, tmp_path):
    (tmp_path / "task.yaml").write_bytes(b"run: | \r\n  cat <<'END'\r\n  break  \r\n   \r\n  tab\t\r\n  END\r\n")
    assert skyweb("jobs", "launch", "task.yaml").stdout == "break  \n \ntab\t\n"


def test_ctrl_c_detaches_and_leaves_the_job_running(server, skyweb, name):
    command = [BIN / "skyweb", "jobs", "launch", "-n", name, "echo $SKYPILOT_MANAGED_JOB_ID; sleep 600"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": server.env}
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as cli:
        job_id = int(cli.stdout.readline())
        cli.send_signal(signal.SIGINT)
        assert f"skyweb jobs cancel {job_id}" in cli.communicate()[1]
    assert cli.returncode == 101
    assert "1 RUNNING" in skyweb("jobs", "wait", job_id, "--timeout", "1s", code=101).stderr
    assert json.loads(skyweb("jobs", "cancel", "-n", name, "-o", "json").stdout)["job_ids"] == [job_id]
    skyweb("jobs", "wait", job_id, code=103)
    assert "already ended" in skyweb("jobs", "cancel", job_id).stderr


def test_a_sweeping_cancel_asks_on_a_terminal(server, skyweb, name):
    skyweb("pool", "create", name)
    job_id = server.launch("run: 'true'", pool=name)
    for answer, code in [(b"n\n", 1), (b"y\n", 0)]:
        assert server.job(job_id)["status"] == "PENDING"
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        streams = {"capture_output": False, "stdin": terminal, "stdout": terminal, "stderr": terminal}
        skyweb("jobs", "cancel", "--pool", name, code=code, **streams)
        os.close(terminal)
        os.close(keyboard)
    server.until(job_id, "CANCELLED")
    assert "nothing was cancelled" in skyweb("jobs", "cancel", "--pool", name, stdin=subprocess.DEVNULL).stderr


def test_flags_reach_the_job_and_a_secret_is_not_recorded(server, skyweb, tmp_path):
    (tmp_path / "task.yaml").write_text("resources: {disk_size: 80}\nrun: echo $A ${#KEY} $SKYPILOT_NUM_GPUS_PER_NODE")
    flags = ["--env", "A", "--secret", "KEY=hunter22", "--gpus", "L4:1", "--priority", "5", "--time-limit", "1h"]
    done = skyweb("jobs", "launch", "task.yaml", "-d", *flags, env={"A": "from-shell"})
    assert done.stderr.count("resources.disk_size") == 1
    assert skyweb("jobs", "logs", int(done.stdout)).stdout == "from-shell 8 1\n"
    job = server.job(int(done.stdout))
    assert job["priority"] == 5
    assert "--secret 'KEY=***'" in job["command"]
    assert "hunter22" not in json.dumps(job)


def test_an_array_is_one_row_and_only_its_failures_are_retried(server, skyweb, name):
    """Indices 3 and 7 of ten fail, and a retry runs just those two under the same indices."""
    command = "[[ $SKYPILOT_JOB_RANK != [37] ]]"
    array = json.loads(skyweb("jobs", "launch", "-n", name, "--num-jobs", 10, command, "-o", "json").stdout)["array"]
    skyweb("jobs", "wait", array, code=100)
    _, row = skyweb("jobs", "queue", "-n", name).stdout.splitlines()
    assert row.startswith(f"{array} ")
    assert "8 SUCCEEDED" in row and "2 FAILED" in row
    assert len(skyweb("jobs", "queue", "--array", array).stdout.splitlines()) == 11
    again = skyweb("jobs", "retry", array).stdout.split()
    assert [server.job(job_id)["rank"] for job_id in again] == [3, 7]


def test_a_sweep_lists_its_values_and_a_dependant_says_what_it_waits_for(server, skyweb, name):
    ids = skyweb("jobs", "launch", "--sweep", "LR=0.1,0.01", "sleep 600").stdout.split()
    array = server.job(ids[0])["array"]
    assert "LR=0.01" in skyweb("jobs", "queue", "--array", array).stdout
    dependant = int(skyweb("jobs", "launch", "--async", "-n", name, "--after", array, "true").stdout)
    reason = f"Waiting for jobs {ids[0]} and {ids[1]} to succeed."
    eventually(lambda: server.job(dependant)["pending_reason"] == reason)
    assert reason in skyweb("jobs", "queue", "-sv", "-n", name).stdout
    assert "3 jobs" in skyweb("jobs", "cancel", array, dependant).stderr
    skyweb("jobs", "wait", array, dependant, code=103)


def test_every_stage_and_attempt_can_be_read_and_saved(skyweb, tmp_path):
    """Two stages print A and B, and the second is restarted once."""
    (tmp_path / "task.yaml").write_text(
        "name: two\n---\nname: first\nrun: echo A\n---\nname: second\n"
        "resources: {job_recovery: {max_restarts_on_errors: 1}}\nrun: echo B$SKYWEB_ATTEMPT; [ $SKYWEB_ATTEMPT = 2 ]"
    )
    job_id = int(skyweb("jobs", "launch", "-d", "task.yaml").stdout)
    done = skyweb("jobs", "logs", job_id)
    assert done.stdout == "A\nB1\nB2\n"
    assert "--- task 1 (second), attempt 2 ---" in done.stderr
    assert skyweb("jobs", "logs", job_id, "--task", "second", "--attempt", 1).stdout == "B1\n"
    assert "second" in skyweb("jobs", "show", job_id).stdout
    for _ in range(2):
        paths = skyweb("jobs", "logs", job_id, "--sync-down", "--dir", tmp_path / "saved").stdout.splitlines()
        assert {Path(path).name: Path(path).read_text() for path in paths} == {
            "0-first.attempt-1.node-0.log": "A\n",
            "1-second.attempt-1.node-0.log": "B1\n",
            "1-second.attempt-2.node-0.log": "B2\n",
        }


def test_a_groups_lines_name_their_task(skyweb, tmp_path):
    (tmp_path / "task.yaml").write_text(
        "name: pair\nexecution: parallel\n---\nname: left\nrun: echo L\n---\nname: right\nrun: printf R"
    )
    assert sorted(skyweb("jobs", "launch", "task.yaml").stdout.splitlines()) == ["(left) L", "(right) R"]


def test_a_launch_says_what_it_left_out_and_why(skyweb, tmp_path, name):
    """`.gitignore` lists `data/`; once there is a `.skyignore`, only that applies."""
    (tmp_path / "data").mkdir()
    (tmp_path / "notes").write_text(name)
    (tmp_path / ".gitignore").write_text("data/\n")
    first, second = (skyweb("jobs", "launch", "--workdir", ".", "ls") for _ in range(2))
    assert first.stdout == second.stdout == "notes\n"
    assert "Left out of . because of .gitignore: data/\n" in first.stderr
    assert "Uploaded" in first.stderr
    assert "unchanged" in second.stderr and "Uploaded" not in second.stderr
    (tmp_path / ".skyignore").write_text("notes\n")
    third = skyweb("jobs", "launch", "--workdir", ".", "ls")
    assert third.stdout == "data\n"
    assert "because of .skyignore: notes\n" in third.stderr


def test_a_file_of_secrets_is_not_uploaded_with_its_folder(skyweb, tmp_path):
    """Uploads are stored unencrypted, and every job in a pool can read the pool's workdir."""
    task = "workdir: .\nrun: ls; echo ${#A} ${#B}\n"
    (tmp_path / "task.yaml").write_text(task + "secrets: {A: abc}\n")
    (tmp_path / "keys").write_text("B=from-a-file\n")
    hidden = skyweb("jobs", "launch", "task.yaml", "--secret-file", "keys")
    assert hidden.stdout == "3 11\n"
    assert "Left out of . because of secrets in plain text: keys, task.yaml\n" in hidden.stderr
    (tmp_path / "task.yaml").write_text(task + "secrets: {A: null}\n")
    assert skyweb("jobs", "launch", "task.yaml", "--secret", "A=from-a-flag").stdout == "keys\ntask.yaml\n11 0\n"


def test_a_new_pool_gives_a_token_and_shows_in_the_status(skyweb, name):
    skyweb("jobs", "pool", "create", name)
    assert "Error" in skyweb("pool", "create", name, code=1).stderr
    token = skyweb("pool", "token", name, "--expires-in", "1h")
    assert (len(token.stdout.split()), token.stderr) == (1, "")
    assert json.loads(skyweb("pool", "status", name, "-o", "json").stdout)["workers"] == []
    table = skyweb("pool", "status").stdout
    assert name in table and "/2 L4" in table


def test_a_wrong_token_is_explained(skyweb):
    assert "SKYWEB_TOKEN" in skyweb("jobs", "queue", env={"SKYWEB_TOKEN": "sky_wrong"}, code=1).stderr
