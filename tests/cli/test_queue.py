"""The commands about the queue, against a real server."""

import shlex

import pytest
from click.testing import CliRunner

from skyweb.cli import skyweb as cli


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


def test_filters_choose_jobs_after_a_count_and_a_question(server, monkeypatch):
    def run(line, answer=""):
        done = CliRunner().invoke(cli, ["jobs", *shlex.split(line)], input=answer)
        return done.exit_code, done.stderr

    def launch():
        return server.launch("{resources: {labels: {lot: spare}}, run: 'true'}", after=[blocker])

    monkeypatch.setenv("SKYWEB_URL", server.url)
    monkeypatch.setenv("SKYWEB_TOKEN", server.token)
    blocker = server.launch("{resources: {cpus: 1}, run: sleep 600}")
    try:
        first = launch()
        for flags in ("--user ''", "--label b", "-a -u", str(first)):
            assert run(f"cancel -y --label lot=spare {flags}")[0] == 2
        for answer in ("", "n\n"):
            code, said = run("cancel --label lot=spare", answer)
            assert code == 1 and "Cancel 1 job of " in said
        assert "Would cancel 1 job" in run("cancel --label lot=spare --dry-run")[1]
        assert run("hold --label lot=spare -y")[0] == 0 and server.job(first)["held"]
        late = []
        monkeypatch.setattr("click.confirm", lambda *_, **__: late.append(launch()) or True)
        assert f": {first}." in run("cancel --label lot=spare")[1]
        assert server.job(late[0])["status"] == "PENDING"
        refused = server.cli("jobs", "release", "--label", "lot=spar", "-y")
        assert (refused.returncode, refused.stderr) == (102, "Error: You have no held job with label 'lot=spar'.\n")
    finally:
        run(f"cancel {blocker}")
