"""Fixtures for real Chromium. A console error, a request to another host or a serious axe-core finding fails a test."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

# The first has the same engine without the browser's own interface, which would be drawn for each test.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMEOUT_MS = 60_000
REFRESH = """() => new Promise((done) => {
    document.addEventListener("htmx:afterSettle", () => done(), { once: true });
    refreshLiveElements();
})"""
SIGN_IN = """
from django.test import Client
from users.models import User
client = Client()
client.force_login(User.objects.get(username={username!r}))
print(client.session.session_key)
"""


@pytest.fixture(scope="module")
def chromium():
    # Module scope, because Django refuses queries from this thread while Playwright's event loop runs.
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip("needs chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def browse(chromium):
    """`browse(deployment)` gives a page signed in as its first admin. `user=` names another, or None for nobody.

    `page.audit()` runs axe-core now; it also runs on whatever is shown when the test ends.
    `page.refresh()` triggers the page's live refresh now, and waits for it.
    `page.expected_errors` takes patterns of console errors that the test causes on purpose, such as "403".
    Confirmations are accepted. Other keywords go to Playwright's `new_context`.
    """
    pages = []

    def open_page(deployment, user="", **options):
        context = chromium.new_context(base_url=deployment.url, **options)
        context.set_default_timeout(TIMEOUT_MS)
        if user is not None:
            session = _session(deployment, user) if user else _admin_session(deployment)
            context.add_cookies([{"name": "skyweb_session", "value": session, "url": deployment.url}])
        pages.append(_with_checks(context.new_page(), deployment.host))
        return pages[-1]

    yield open_page
    try:
        for page in pages:
            if page.url != "about:blank":
                page.audit()
            assert [one for one in page.faults if not any(re.search(ok, one) for ok in page.expected_errors)] == []
    finally:
        for page in pages:
            page.context.close()


@pytest.fixture
def page(browse, server):
    """Signed in to the shared server as its admin. `page.goto("/jobs/")` takes a path."""
    return browse(server)


def _with_checks(page, host):
    def check_host(url):
        if urlsplit(url).hostname not in (host, None):
            page.faults.append(f"a request to {url}")

    def audit():
        page.wait_for_load_state()
        found = Axe().run(page).response["violations"]
        serious = [one for one in found if one["impact"] in ("serious", "critical")]
        assert not serious, [(page.url, one["id"], node["html"]) for one in serious for node in one["nodes"]]

    page.faults, page.expected_errors, page.audit = [], [], audit
    page.refresh = lambda: page.evaluate(REFRESH)
    page.on("console", lambda message: page.faults.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("request", lambda request: check_host(request.url))
    page.on("websocket", lambda socket: check_host(socket.url))
    page.on("dialog", lambda dialog: dialog.accept())
    return page


def _session(deployment, username):
    return deployment.cli("manage", "shell", "-v0", "-c", SIGN_IN.format(username=username), check=True).stdout.strip()


def _admin_session(deployment):
    """The admin's session is shared by all tests of a deployment, so a test that signs out must use another user."""
    if not hasattr(deployment, "admin_session"):
        deployment.admin_session = _session(deployment, deployment.api("GET", "/me")["username"])
    return deployment.admin_session
