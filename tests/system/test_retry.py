"""`skyweb jobs retry`, with a real server and agent."""

import json
import os
import pty
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow

PIPELINE = """
name: flow
---
name: prepare
run: echo prepared >> $SKYWEB_OUTPUT/history; echo ran >> $MARKS/prepare
---
name: train
workdir: code
run: bash train.sh
"""
TRAIN = "echo $SKYPILOT_TASK_ID >> $SKYWEB_OUTPUT/history; cat $SKYWEB_OUTPUT/history; "


def test_a_pipeline_goes_on_from_its_checkpoint_with_mended_code(server, scratch):
    def skyweb(*arguments):
        return server.cli("jobs", *arguments, cwd=scratch)

    (script := scratch / "code/train.sh").parent.mkdir()
    script.write_text(TRAIN + "exit 1")
    (scratch / "flow.yaml").write_text(PIPELINE)
    flags = ["--env", f"MARKS={scratch}"]
    first = int(skyweb("launch", "-d", "flow.yaml", *flags).stdout)
    server.until(first, "FAILED")

    # Files that were only touched are not a change.
    script.touch()
    second = skyweb("retry", first, "--file", "flow.yaml", *flags, "--follow")
    assert f"Continues job {first} at task train, with the same task id. It starts from snapshot" in second.stderr
    script.write_text(TRAIN)
    assert "This changes workdir" in skyweb("retry", first, "--workdir", "code").stderr
    third = int(skyweb("retry", first, "--workdir", "code", "--resume", "--memory", "0.5").stdout)
    server.until(third, "SUCCEEDED")

    prepared, *task_ids = server.log(third).split()
    assert (prepared, len(task_ids), len(set(task_ids))) == ("prepared", 3, 1)
    assert (scratch / "prepare").read_text() == "ran\n"
    assert f"Ran in job {first}." in skyweb("show", third).stdout


def test_new_code_leaves_out_the_files_of_secrets_that_the_launch_did(server, scratch):
    (code := scratch / "code").mkdir()
    (code / "task.yaml").write_text("workdir: .\nsecrets: {A: in-the-file}\nrun: ls; exit 1")
    (code / "keys").write_text("B=from-a-file\n")
    launched = server.cli("jobs", "launch", "-d", "task.yaml", "--secret-file", "keys", "--num-jobs", 2, cwd=code)
    first, _ = members = [int(one) for one in launched.stdout.split()]
    array = server.job(first)["array"]
    (moved := code.rename(scratch / "moved")).joinpath("train.py").touch()
    for target, flags in ((array, ["--workdir", "."]), (first, ["--file", "task.yaml"])):
        for job_id in members:
            server.until(job_id, "FAILED")
        done = server.cli("jobs", "retry", target, *flags, "--resume", cwd=moved, check=True)
        members = [int(one) for one in done.stdout.split()]
        server.until(members[0], "FAILED")
        assert server.log(members[0]).split() == ["train.py"]

    # This launch does not say where its file is.
    server.until(unknown := server.launch("secrets: {A: in-the-file}\nrun: exit 1"), "FAILED")
    assert "Pass it with --file" in server.cli("jobs", "retry", unknown, "--workdir", ".", "--fresh", cwd=moved).stderr


def test_retries_at_once_make_one_job(server):
    server.api("POST", "/jobs/cancel", {"job_ids": [job_id := server.launch("run: sleep 600")]})
    server.until(job_id, "CANCELLED")
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: server.api("POST", "/jobs/retry", {"job_ids": [job_id]}), range(4)))
    made = replies[0]["job_ids"]
    server.api("POST", "/jobs/cancel", {"job_ids": made})
    assert sorted((reply["already_retried"], reply["job_ids"]) for reply in replies) == [
        ([], made),
        *[(made, made)] * 3,
    ]


def test_a_terminal_is_asked_about_cancelled_dependents_and_a_script_gets_the_command(server, scratch):
    first = server.launch(f"run: test -e {scratch}/mended || sleep 600")
    second = server.launch("run: 'true'", after=[first])
    server.api("POST", "/jobs/cancel", {"job_ids": [first]})
    server.until(second, "CANCELLED")
    done = server.cli("jobs", "retry", first, "-o", "json", check=True)
    assert f"run `skyweb jobs retry {second}`" in done.stderr
    [retried] = json.loads(done.stdout)["job_ids"]
    server.api("POST", "/jobs/cancel", {"job_ids": [retried]})
    server.until(retried, "CANCELLED")

    (scratch / "mended").touch()
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, b"y\n")
        server.cli("jobs", "retry", first, check=True, capture_output=False, stdin=terminal, stderr=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
    server.until(server.job(second)["latest_try"], "SUCCEEDED")
