"""The metrics for Prometheus."""

import math
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from prometheus_client.parser import text_string_to_metric_families

from jobs.actions.submit import Launch, submit
from jobs.agents.reports import PendingReports, record_reports
from jobs.listing import counts
from jobs.scheduler import loop as scheduler_loop
from pools.actions import create_pool
from pools.models import Pool
from skyweb.base.scheduler_status import SchedulerStatus
from skyweb.ops import metrics
from skyweb.protocol import GpuReading, Report, Sample
from users.models import Role, Workspace
from users.tokens.issue import issue_token


@pytest.fixture
def scrape(world, client, settings, tmp_path, monkeypatch):
    """A function that returns each sample's value, keyed by its metric's name and its label values in label order."""
    settings.HOME = tmp_path
    monkeypatch.setattr(scheduler_loop, "scheduler_status", SchedulerStatus())
    monkeypatch.setattr(metrics.shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(folder.name)))

    def get(caller=world.admin):
        reply = client.get("/metrics", headers={"Authorization": f"Bearer {issue_token(caller.user, 'scraper')}"})
        samples = [one for family in text_string_to_metric_families(reply.text) for one in family.samples]
        found = {(one.name.removeprefix("skyweb_"), *one.labels.values()): one.value for one in samples}
        assert len(found) == len(samples)
        return found

    return get


def test_each_folder_reports_its_own_free_space(scrape):
    assert scrape()["disk_free_bytes", "outputs"] == len("outputs")


def read_gpus(world, agent, *readings):
    news = PendingReports(world.now)
    news.add(Report(0, samples=[Sample(agent.running[0].id, 1, 1, 1, gpus=list(readings))]), world.now)
    record_reports({agent.connection: news}, world.now)


def test_they_give_the_queue_the_waits_and_the_workers(world, scrape):
    world.submit(num_jobs=3, cpus="4")
    assert scrape()["scheduler_alive",] == 0
    world.wait(20)
    world.join("a").end()
    scheduler_loop.scheduler_status.record_pass(0.05)
    found = scrape()
    assert [found["jobs", "default", status] for status in ("PENDING", "RUNNING", "RECOVERING")] == [1, 1, 0]
    assert found["jobs_ended_total", "SUCCEEDED"] == found["workers", "default", "READY"] == 1
    assert found["cpus", "default"] == found["cpus_allocated", "default"] == 4
    assert found["longest_wait_seconds", "default"] > 0
    assert (found["job_wait_seconds_bucket", "15.0"], found["job_wait_seconds_bucket", "+Inf"]) == (0, 2)
    assert found["job_wait_seconds_sum",] >= 40
    assert [found["scheduler_pass_seconds_bucket", bound] for bound in ("0.025", "0.1", "+Inf")] == [0, 1, 1]
    assert found["scheduler_alive",] == 1
    assert counts.advance(1) and scrape()["jobs_ended_total", "SUCCEEDED"] == 1


def test_each_gpu_has_its_own_reading_for_as_long_as_it_is_fresh_and_held(world, scrape, monkeypatch):
    def of(name):
        found = scrape()
        return [found.get((name, str(index), model, "default", "a")) for index, model in enumerate(models)]

    models = ["L4", "L4", 'odd "\\ name']
    agent = world.join("a", gpus=models)
    world.submit("resources: {accelerators: 'L4:2'}\nrun: work")
    read_gpus(world, agent, GpuReading(0, 90, 2), GpuReading(1, 10, math.nan), GpuReading(2, 50, 1))
    assert of("gpu_allocated_ratio") == [1, 1, 0]
    assert of("gpu_utilization_ratio") == [0.9, 0.1, None]
    assert of("gpu_memory_used_bytes") == [2 << 30, None, None]
    monkeypatch.setattr(metrics, "MAX_READING_AGE", -math.inf)
    assert of("gpu_utilization_ratio") == [None] * 3


def test_a_private_workspace_counts_only_for_its_members(world, scrape):
    viewer = world.user("prometheus", Role.VIEWER)
    scheduler_loop.scheduler_status.record_pass(0.05)
    before = scrape(viewer)
    lab = Workspace.objects.create(name="lab", private=True)
    create_pool(world.admin, "bench", "lab")
    agent = world.join("rig", "bench", gpus=["L4"])
    world.submit(pool="bench", num_jobs=3)
    agent.end()
    submit(world.admin, Launch("run: work", pool="default", workspace="lab"))
    scheduler_loop.scheduler_status.at, scheduler_loop.scheduler_status.passes = 0, SchedulerStatus().passes
    scheduler_loop.scheduler_status.record_pass(0.05)
    assert scrape(viewer) == before
    lab.members.add(viewer.user)
    found = scrape(viewer)
    assert found["jobs", "default", "PENDING"] == found["workers", "bench", "READY"] == 1
    assert found["job_wait_seconds_count",] >= 1


def test_job_pools_add_no_pool_label(world, scrape):
    for name in ("own-1", "own-2"):
        create_pool(world.admin, name, "default")
        world.join("node", name, gpus=["L4"])
    Pool.objects.filter(name__startswith="own").update(job_id=1, infra="k8s/a")
    found = scrape()
    assert found["workers", "k8s/a", "READY"] == 2
    assert found["gpu_allocated_ratio", "0", "L4", "k8s/a", "own-2/node"] == 0


def test_a_scrape_makes_a_fixed_number_of_queries_and_reads_no_history(world):
    for name in "abc":
        world.join(name, gpus=["L4"])
    world.submit(num_jobs=20)
    for caller, most in ((world.admin, 6), (world.user("viewer", Role.VIEWER), 7)):
        with CaptureQueriesContext(connection) as queries:
            metrics.exposition(caller)
        assert len(queries) == most
        for query in queries if connection.vendor == "sqlite" else ():
            for *_, step in connection.connection.execute(f"EXPLAIN QUERY PLAN {query['sql']}"):
                assert "jobs_job" not in step.split() or "(status=?" in step or "untallied" in step
