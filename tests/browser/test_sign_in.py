"""Pages that come from libraries must also work under the content security policy."""

import secrets

import pytest
from playwright.sync_api import expect


@pytest.mark.slow
def test_signing_in_leads_on_to_the_page_that_was_asked_for(browse, server):
    name, digest = f"teammate-{secrets.token_hex(3)}", secrets.token_hex(32)
    server.api("POST", "/users", {"username": name, "password": "correct horse", "role": "user"})
    page = browse(server, user=None)
    page.goto(f"/login/cli/{digest}/")
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill("wrong")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("alert")).to_have_text("Wrong username or password.")
    page.audit()
    page.get_by_label("Password").fill("correct horse")
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("heading", name="Approved")).to_be_visible()


@pytest.mark.slow
def test_every_list_in_the_admin_console_opens_with_its_scripts(page):
    page.goto("/admin/")
    for link in page.locator("#content-main th a").evaluate_all("links => links.map(link => link.href)"):
        assert page.goto(link).ok
        assert page.evaluate("typeof django.jQuery") == "function"
        if (rows := page.locator("#result_list tbody th a")).count():
            assert page.goto(rows.first.evaluate("link => link.href")).ok
    page.goto("about:blank")
