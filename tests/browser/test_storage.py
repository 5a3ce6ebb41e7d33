"""Outputs and volumes in a browser."""

import pytest
from playwright.sync_api import expect


@pytest.mark.slow
def test_a_jobs_output_is_listed_and_downloaded(page, server):
    job = server.launch("run: cd $SKYWEB_OUTPUT; mkdir ckpt; echo 42 > ckpt/step.txt; ln -s ckpt/step.txt latest")
    page.goto(f"/jobs/{job}/")
    with page.expect_download() as download:
        page.get_by_role("link", name="ckpt/step.txt").click()
    assert download.value.path().read_text() == "42\n"
    with page.expect_download() as download:
        page.locator("#snapshots").get_by_role("link", name="Download").first.click()
    assert download.value.suggested_filename.startswith(f"job-{job}-snapshot-")
    page.audit()


@pytest.mark.slow
def test_a_volume_is_created_and_deleted(page):
    page.goto("/volumes/")
    page.get_by_label("Name", exact=True).fill("from-the-page")
    page.get_by_role("button", name="Create volume").click()
    row = page.get_by_role("row", name="from-the-page")
    expect(row).to_contain_text("of pool default")
    page.audit()
    row.get_by_role("button", name="Delete").click()
    expect(page.locator("#question")).to_contain_text("has no files")
    page.click("#confirm")
    expect(row).to_have_count(0)
