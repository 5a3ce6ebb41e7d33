"""The tests of Back mean something only if the browser's caches work as they do for users."""

import pytest
from playwright.sync_api import expect


@pytest.mark.parametrize("page_cache", [False, True])
def test_back_takes_the_page_from_the_cache_that_was_asked_for(browse, server, page_cache):
    page = browse(server, page_cache=page_cache)
    page.goto("/workspaces/")
    page.get_by_role("link", name="Pools").click()
    page.wait_for_url("/pools/")
    page.go_back()
    expect(page).to_have_url("/workspaces/")
    assert page.was_restored() == page_cache
    if not page_cache:
        assert page.evaluate("performance.getEntriesByType('navigation')[0].deliveryType") == "cache"
