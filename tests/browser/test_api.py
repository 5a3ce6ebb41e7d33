"""The API's page, and links into the API, in a browser."""

import json

import pytest
from playwright.sync_api import expect

PASSWORD = "a long enough phrase"


@pytest.mark.slow
def test_the_api_page_launches_its_example(page, server):
    page.goto("/api/v1/docs")
    operation = page.locator("#operations-jobs-launch_jobs")
    operation.locator(".opblock-summary-control").press("Enter")
    operation.get_by_role("button", name="Try it out").press("Enter")
    operation.get_by_role("button", name="Execute").press("Enter")
    reply = operation.locator(".live-responses-table .highlight-code pre")
    [job_id] = json.loads(reply.inner_text())["job_ids"]
    server.until(job_id, "SUCCEEDED")
    assert "hello" in server.log(job_id)


@pytest.mark.slow
def test_an_outputs_link_is_downloaded_after_signing_in(browse, server):
    job_id = server.launch('run: echo weights > "$SKYWEB_OUTPUT/a b&c"')
    server.api("POST", "/users", {"username": "downloader", "password": PASSWORD})
    server.until(job_id, "SUCCEEDED")
    page = browse(server, user=None)
    page.goto(f"/api/v1/jobs/{job_id}/outputs/file?path=a+b%26c")
    page.get_by_label("Username").fill("downloader")
    page.get_by_label("Password").fill(PASSWORD)
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.path().read_text() == "weights\n"
    expect(page.get_by_role("heading", name="You are signed in")).to_be_visible()
