"""The page of one job."""

import re

from jobs.models import Allocation, Job
from jobs.monitoring import samples
from pools import actions
from pools.apply import apply_pool
from skyweb.protocol import Sample

PIPELINE = """
name: both
---
name: first
run: echo A
---
name: second
resources: {job_recovery: {max_restarts_on_errors: 1}}
run: echo B
"""


def test_a_failure_shows_its_reason_and_code(world, signed_in):
    """A command that exits 7 is FAILED with code 7 on the page."""
    agent, job_id = world.join("box"), world.submit("run: exit 7")
    agent.end(exit_code=7)
    page = signed_in().get(f"/jobs/{job_id}/").text
    assert '<span id="status"><span class="badge bad">Failed</span>' in page
    assert '<dd id="exit-code">7</dd>' in page
    assert "failed with exit code 7" in page.partition('id="reason"')[2][:200]
    assert "data-live" not in page


def test_a_waiting_job_says_why(world, signed_in):
    world.join("box", gpus=["L4"])
    _, job_id = (world.submit(gpus="L4:1") for _ in range(2))
    assert world.job(job_id)["pending_reason"] in signed_in().get(f"/jobs/{job_id}/").text


def test_every_stage_and_attempt_has_its_log(world, signed_in):
    """Two stages print A and B, and the second is restarted once: all three logs can be read, each labelled."""
    agent, client, job_id = world.join("box"), signed_in(), world.submit(PIPELINE)
    agent.end(output=b"A\n")
    agent.end(exit_code=1, output=b"B once\n")
    world.wait(120)
    agent.end(output=b"B again\n")
    page = client.get(f"/jobs/{job_id}/").context
    read = {log.label: client.get(f"/api/v1/jobs/{job_id}/logs/range?{log.query}").content for log in page["logs"]}
    assert read == {"first · attempt 1": b"A\n", "second · attempt 1": b"B once\n", "second · attempt 2": b"B again\n"}
    assert page["log"].label == "second · attempt 2"
    assert [row["status"] for row in page["timeline"]] == ["SUCCEEDED", "FAILED", "SUCCEEDED"]
    assert client.get(f"/jobs/{job_id}/?log=0-1-0").context["log"].label == "first · attempt 1"
    assert client.get(f"/jobs/{job_id}/?log=0-2-0").status_code == 404


def test_the_log_of_the_node_that_failed_is_shown_first(world, signed_in):
    agents = [world.join(name, cpus=1) for name in ("one", "two")]
    job_id = world.submit(num_nodes=2)
    next(one for one in agents if one.running[0].run_env["SKYPILOT_NODE_RANK"] == "1").end(exit_code=5)
    assert signed_in().get(f"/jobs/{job_id}/").context["log"].label.endswith("node 1")


def test_charts_show_only_what_was_sampled(world, signed_in):
    world.join("box")
    job_id = world.submit(cpus=2)
    node = Allocation.objects.get(job=job_id)
    samples.append(Sample(node.id, 1000 + second, 1.5 if second == 7 else 1, 0.25) for second in range(600))
    cpu, memory = signed_in().get(f"/jobs/{job_id}/").context["charts"]
    assert (cpu.title, cpu.latest, cpu.peak, cpu.limit) == ("CPU", 1, 1.5, 2)
    assert (memory.peak, memory.unit) == (256, " MiB")
    assert len(cpu.times) == len(cpu.values) <= 150
    samples.append([Sample(node.id, 2000, 1, 0.25, 80, 12)])
    *_, use, held = signed_in().get(f"/jobs/{job_id}/").context["charts"]
    assert (use.latest, use.unit, held.latest, held.unit) == (80, "%", 12, " GiB")


def test_a_job_names_its_pools_version(world, signed_in):
    """A job that runs while its pool's setup changes names the old version, and the next job the new one."""
    actions.create_pool(world.admin, "warm")
    agent, client = world.join("box", pool="warm"), signed_in()
    apply_pool(world.admin, "warm", "pool: {workers: 1}\nsetup: echo v1")
    before = world.submit(pool="warm")
    apply_pool(world.admin, "warm", "pool: {workers: 1}\nsetup: echo v2")
    after = world.submit(pool="warm")
    agent.end(before)
    assert "pool version 1" in client.get(f"/jobs/{before}/").text
    assert "pool version 2" in client.get(f"/jobs/{after}/").text


def test_long_lists_of_jobs_are_folded_and_never_cut(world, signed_in):
    members, singles = world.submit(num_jobs=3), [world.submit() for _ in range(11)]
    array, job_id = world.job(members[0])["array"], world.submit(after=[*members, *singles])
    Job.objects.filter(id__in=[*members, *singles]).update(retry_of=job_id)
    page = signed_in().get(f"/jobs/{job_id}/").text
    for name in ("after", "retries"):
        links = page.partition(f'<dd id="{name}">')[2].partition("</dd>")[0]
        assert re.findall(r'">(.+)</a>', links) == [array, *(f"job {one}" for one in singles)]
        assert "<summary>2 more" in links
