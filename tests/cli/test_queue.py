"""The commands about the queue, against a real server."""

import pytest


@pytest.fixture
def skyweb(server):
    def run(line):
        done = server.cli(*line.split(), check=True)
        return " ".join((done.stdout + done.stderr).split())

    return run


def test_a_waiting_job_is_explained_held_raised_and_released(server, skyweb):
    first, second = (server.launch("{resources: {cpus: 8}, run: sleep 600}") for _ in range(2))
    try:
        server.until(first, "RUNNING")
        assert "needs 8 CPUs, 0 of 8 free" in skyweb(f"jobs why {second}")
        assert f"Holding 1 job: {second}. 1 had already started" in skyweb(f"jobs hold {first} {second}")
        skyweb(f"jobs priority {second} --to -5")
        assert (server.job(second)["held"], server.job(second)["priority"]) == (True, -5)
        skyweb(f"jobs release {second}")
        assert not server.job(second)["held"]
    finally:
        skyweb(f"jobs cancel -y {first} {second}")


def test_limits_and_preemption_are_set_and_taken_away(server, skyweb):
    skyweb("limits set --workspace default --weight 2.5 --max-jobs 1000000")
    listed = skyweb("limits")
    skyweb("limits set --workspace default --weight none --max-jobs none")
    assert "workspace default 2.5 - 1000000 -" in listed
    assert server.api("GET", "/limits")["limits"] == []
    assert [skyweb(f"pool preemption default {word}") for word in ("on", "off")] == [
        "Preemption is on in pool default.",
        "Preemption is off in pool default.",
    ]
