"""Retrying a job from its page, in a real browser."""

import pytest
from playwright.sync_api import expect

PIPELINE = """
name: flow
---
name: prepare
run: echo ready > $SKYWEB_OUTPUT/data
---
name: train
run: cat $SKYWEB_OUTPUT/data; test -n "$MENDED"
"""


@pytest.mark.slow
def test_a_failed_pipeline_is_changed_and_retried_and_its_dependent_is_brought_back(page, server, scratch):
    blocker = server.launch(f"run: until test -e {scratch}/go; do sleep 0.1; done")
    first = server.launch(PIPELINE, after=[blocker])
    dependent = server.launch("run: 'true'", after=[first])
    (scratch / "go").touch()
    server.until(dependent, "CANCELLED")

    page.goto(f"/jobs/{first}/")
    page.get_by_role("link", name="Change and retry").click()
    page.get_by_label("Environment", exact=True).fill("MENDED=yes")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("This changes envs.MENDED")
    page.audit()
    page.get_by_label("Resume").check()
    page.get_by_role("button", name="Retry").click()

    expect(page.locator("#timeline")).to_contain_text(f"Ran in job {first}")
    expect(page.locator("#status")).to_have_text("Succeeded")
    page.audit()
    page.get_by_role("button", name="Bring them back").click()
    expect(page.locator("#origin")).to_have_text(f"job {dependent}")
    server.until(server.job(dependent)["latest_try"], "SUCCEEDED")


@pytest.mark.slow
def test_an_array_page_groups_its_failures_and_retries_those_of_a_worker(page, server, scratch):
    script = f'test -e {scratch}/mended || {{ echo "OSError: shard $SKYPILOT_JOB_RANK is unreadable"; exit 1; }}'
    array = server.api("POST", "/jobs", {"yaml": f"run: |\n  {script}", "num_jobs": 2})["array"]
    server.api("POST", "/jobs/wait", {"job_ids": [array]})
    page.goto(f"/jobs/{array}/")
    page.locator("#by-error").get_by_role("link", name="2 jobs").click()
    expect(page.locator("#rows")).to_contain_text("OSError: shard 1 is unreadable")
    page.audit()
    (scratch / "mended").touch()
    page.get_by_role("button", name="Retry 2 that failed on").click()
    expect(page.locator("#array")).to_contain_text("2 succeeded")
    expect(page.locator("#failures")).to_have_count(0)
