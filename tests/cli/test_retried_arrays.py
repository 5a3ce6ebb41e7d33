"""A retried array, from the command line against a real server."""

import json

import pytest


@pytest.mark.slow
def test_wait_cancel_and_after_follow_the_retries(server, scratch):
    def run(*arguments, code=0):
        done = server.cli("jobs", *arguments)
        assert done.returncode == code, done.stderr
        return done

    script = f"test $SKYPILOT_JOB_RANK = 0 -o -e {scratch}/mended || {{ test -e {scratch}/slow && sleep 600; }}"
    array = json.loads(run("launch", "-y", "--num-jobs", 3, "-o", "json", script).stdout)["array"]
    assert "2 FAILED, 1 SUCCEEDED" in run("wait", array, code=100).stderr
    (scratch / "slow").touch()
    run("retry", array)
    assert "Cancelling 2 jobs" in run("cancel", array).stderr
    run("wait", array, code=103)
    (scratch / "mended").touch()
    run("retry", array)
    run("launch", "-y", "--after", array, "true")
    assert "All have ended: 3 SUCCEEDED." in run("wait", array).stderr
    heading, *members = run("queue", "--array", array).stdout.splitlines()
    assert ("RETRY OF" in heading, len(members)) == (True, 3)
