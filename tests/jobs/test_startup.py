"""Where the time before `run` went: what is stored, and what the API, the pages and the CLI show."""

import json
import math
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from jobs.models import Attempt
from skyweb.cli import job_list
from skyweb.protocol import Phase, Startup
from tests.jobs.scheduler.test_pools import apply, provide

TASK = "setup: build\nrun: work\n"
REUSED = Startup(0.3, 1.25, 0, 75, 0.01, "Reused `~/.venv` <from> job 1.")


def startups(world, job_id, stage=0):
    return [node["startup"] for attempt in world.job(job_id)["tasks"][stage]["attempts"] for node in attempt["nodes"]]


def waits(world, job_id, key="queue", stage=0):
    return pytest.approx([one[key] for one in startups(world, job_id, stage)], abs=1)


def test_each_interface_shows_the_times_and_the_sentence(world, client, monkeypatch):
    job_id = world.submit(TASK, after=[world.submit()])
    worker = world.join("a")
    world.wait(20)
    worker.slow_setup = True
    worker.end()
    client.force_login(world.admin.user)
    assert "so far" in client.get(f"/jobs/{job_id}/").text

    seen = worker.seen[worker.running[0].id]
    seen.phase, seen.startup = Phase.RUNNING, REUSED
    worker.report()
    worker.end()  # A later observation without the times does not erase them.
    reply = client.get(f"/api/v1/jobs/{job_id}").json()
    times = reply["tasks"][0]["attempts"][0]["nodes"][0]["startup"]
    assert times == vars(REUSED) | {"queue": pytest.approx(20, abs=1), "machine": 0, "other_nodes": 0}

    page = client.get(f"/jobs/{job_id}/").text
    assert "Setup</dt><dd>1m 15s" in page and "Reused <code>~/.venv</code> &lt;from&gt; job 1." in page
    assert "Container" not in page and "so far" not in page
    attempt = Attempt.objects.get(task__job=job_id)
    assert (
        "Download 0.3s, Files 1.2s, Setup 1m 15s. Reused"
        in client.get(f"/admin/jobs/attempt/{attempt.id}/change/").text
    )
    monkeypatch.setattr(job_list, "connect", lambda: Mock(job=lambda job_id: reply))
    heading, row = CliRunner().invoke(job_list.show, [str(job_id)], env={"COLUMNS": "200"}).output.splitlines()[-2:]
    assert heading.split() == ["TASK", "ATTEMPT", "NODE", "QUEUE", "DOWNLOAD", "FILES", "SETUP", "DETAILS"]
    assert " ".join(row.split()[4:]) == f"0.3s 1.2s 1m 15s {REUSED.environments}"


def test_impossible_times_and_text_are_not_stored(world):
    worker, job_id = world.join("a"), world.submit(TASK)
    worker.end(startup=Startup(math.nan, math.inf, -1, 1e300, 2, "\0\x1b[2J\ud800" + "x" * 5000))
    [times] = startups(world, job_id)
    assert [times[key] for key in ("download", "files", "container", "setup", "saving")] == [0, 0, 0, 0, 2]
    assert times["environments"].isprintable() and len(json.dumps(times, allow_nan=False)) < 1200


def test_the_queue_counts_from_the_stage_or_the_attempt_before(world):
    worker = world.join("a", cpus=1)
    job_id = world.submit("run: one\n---\nrun: two", max_restarts_on_errors=1)
    for exit_code, waited in ((0, 10), (1, 20)):
        world.wait(30)
        urgent = world.submit(priority=5)
        worker.end(job_id, exit_code)
        world.wait(waited)
        worker.end(urgent)
    assert (waits(world, job_id), waits(world, job_id, stage=1)) == ([0], [10, 20])
    assert startups(world, job_id)[0]["setup"] is None


def test_making_a_machine_and_running_its_pools_setup_is_told_apart_from_the_queue(world):
    apply(world, "workers: 1")
    first, second = world.submit(pool="lab", num_jobs=2)
    world.wait(30)
    [worker] = provide(world, slow_setup=True)
    world.wait(10)
    worker.finish_setup()
    world.wait(5)
    worker.end(first)
    assert [waits(world, one, key) for one in (first, second) for key in ("machine", "queue")] == [[40], [0], [40], [5]]


def test_a_node_waits_for_the_slowest_of_its_gang(world):
    world.join("a")
    slow, job_id = world.join("b", slow_setup=True), world.submit(TASK, num_nodes=2)
    world.wait(10)
    assert waits(world, job_id, "other_nodes") == [10, 0]
    world.wait(10)
    slow.finish_setup()
    world.wait(10)
    assert waits(world, job_id, "other_nodes") == [20, 0]
