"""`skyweb pool apply --wait` and `rollback`, on a real server with a local pool."""

import json

import pytest

from skyweb.cli.rollout import _what_follows
from tests.support.harness import eventually


@pytest.mark.slow
def test_waiting_for_updates_that_work_hang_and_fail(server, tmp_path):
    def apply(setup, *flags, limit="1h"):
        task = {"pool": {"workers": 1}, "setup": setup, "config": {"skyweb": {"setup_time_limit": limit}}}
        (tmp_path / "pool.yaml").write_text(json.dumps(task))
        return server.cli("pool", "apply", "-p", "rolled", tmp_path / "pool.yaml", *flags)

    try:
        done = apply("true", "--wait", "-o", "json")
        assert (done.returncode, json.loads(done.stdout)["rollout"]["status"]) == (0, "DONE")
        assert "1 of 1 ready on version 1" in done.stderr

        hangs = 'echo "rank $SKYPILOT_SETUP_NODE_RANK is loading"; sleep 600'
        assert apply(hangs, "--wait", "--timeout", "0.1").returncode == 101
        eventually(lambda: "| rank 0 is loading" in server.cli("pool", "status", "rolled").stderr)
        failed = apply(hangs, "--wait", limit="1s")
        assert failed.returncode == 100
        assert "setup_time_limit" in failed.stderr and "| rank 0 is loading" in failed.stderr

        back = server.cli("pool", "rollback", "rolled", "--wait", "-o", "json", check=True)
        assert [one["name"] for one in json.loads(back.stdout)["workers"] if one["status"] == "READY"] == ["rolled-1"]
        assert server.cli("pool", "apply", "-p", "rolled", "--workers", "0", "--wait").returncode == 0
    finally:
        server.cli("pool", "down", "rolled", "-y")


@pytest.mark.parametrize(("infra", "serving", "retries"), [("", 1, False), ("", None, True), ("local", 1, True)])
def test_a_pool_that_is_joined_by_hand_is_not_said_to_retry_if_it_goes_back(infra, serving, retries):
    rollout = {"status": "FAILED", "old": 0}
    pool = {"name": "p", "infra": infra, "version": 2, "serving_version": serving, "rollout": rollout}
    assert ("keeps trying" in _what_follows(pool)) == retries
