"""The schedule pages in a browser."""

import pytest
from playwright.sync_api import expect


@pytest.mark.slow
def test_a_schedule_is_made_edited_paused_and_deleted(page):
    page.goto("/schedules/new/")
    page.get_by_label("File", exact=True).fill("name: leap-day\nrun: echo hello")
    page.get_by_label("Cron").fill("0 25 29 2 *")
    expect(page.get_by_text("has a bad hour")).to_be_visible()
    page.get_by_label("Cron").fill("0 2 29 2 *")
    expect(page.get_by_text("Ready to create")).to_be_visible()
    page.get_by_role("button", name="Create").click()
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Time zone").fill("Asia/Tokyo")
    expect(page.get_by_text("02:00 in Asia/Tokyo")).to_be_visible()
    page.audit()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Saved schedule")).to_be_visible()
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.audit()
    page.expected_errors.append("404")  # The page may refresh itself between the deletion and the next page.
    page.get_by_role("button", name="Delete").click()
    page.locator("#confirm").click()
    expect(page.get_by_text("Deleted schedule")).to_be_visible()
