"""Fixtures for real Chromium. A console error, a request outside skyweb or a serious axe-core finding fails a test.

With SKYWEB_TEST_BEHIND_NGINX=1, every deployment here is served under PREFIX by a real nginx, with TLS. Tests still
give Playwright paths such as "/jobs/". To compare `page.url` or an `href`, use `deployment.public_url`.
"""

import os
import re
import shutil
from functools import cache, partial
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import APIRequestContext, BrowserContext, Page, PageAssertions, expect, sync_playwright

from tests.support import nginx
from tests.support.harness import Deployment

PREFIX = "/ml/queue" if os.environ.get("SKYWEB_TEST_BEHIND_NGINX") else ""
# Playwright's methods whose first argument is a URL.
URL_METHODS = {
    Page: "goto wait_for_url route unroute expect_request expect_response",
    BrowserContext: "route unroute",
    PageAssertions: "to_have_url not_to_have_url",
    APIRequestContext: "get post fetch",
}
# The first has the same engine without the browser's own interface, which would be drawn for each test.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Chromium would cache nothing from a server whose certificate error it merely ignored.
FLAGS += [f"--ignore-certificate-errors-spki-list={nginx.key_fingerprint()}"]
TIMEOUT_MS = 60_000
REFRESH = """() => new Promise((done) => {
    document.addEventListener("htmx:afterSettle", () => done(), { once: true });
    refreshLiveElements();
})"""
# Playwright's own wait never ends on a page that came from the back/forward cache, which fires no `load` event.
LOADED = """() => document.readyState === "complete" || new Promise((done) => addEventListener("load", () => done()))"""
NOTE_RESTORING = """addEventListener("pageshow", (event) => (window.wasRestored = event.persisted))"""
LINKS = """() => ["href", "action", "formaction", "hx-get", "hx-post"].flatMap((name) =>
    [...document.querySelectorAll(`[${name}^="/"]`)].map((element) => element.getAttribute(name)))"""
SIGN_IN = """
from django.conf import settings
from django.test import Client
from users.models import User
client = Client()
client.force_login(User.objects.get(username={username!r}))
print(settings.SESSION_COOKIE_NAME, client.session.session_key)
"""


@pytest.fixture(scope="session")
def server(request):
    """Behind nginx, these tests need a shared server of their own, because its public URL differs."""
    if not PREFIX:
        yield request.getfixturevalue("server")
        return
    made = Deployment()
    made.make_proxy = partial(nginx.Nginx, prefix=PREFIX)
    with made:
        yield made.up("--cpus=8", "--memory=16", "--gpus=L4:2")


@pytest.fixture(scope="module", autouse=True)
def under_the_prefix():
    """Puts nginx in front of each new Deployment, and PREFIX in front of each path that is given to Playwright."""
    with pytest.MonkeyPatch.context() as patch:
        if PREFIX:
            patch.setattr(Deployment, "make_proxy", staticmethod(partial(nginx.Nginx, prefix=PREFIX)))
            for owner, names in URL_METHODS.items():
                for name in names.split():
                    patch.setattr(owner, name, _adding_the_prefix(getattr(owner, name)))
        yield


@pytest.fixture(scope="module")
def chromium():
    """`chromium(page_cache)` gives the module's browser that has the back/forward cache on, or the one without it."""
    # Module scope, because Django refuses queries from this thread while Playwright's event loop runs.
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip("needs chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:  # This closes the browsers at its end.

        @cache
        def launch(page_cache):
            return playwright.chromium.launch(
                executable_path=program,
                args=FLAGS + ["--enable-bfcache"] * page_cache,  # The headless shell needs this flag too.
                ignore_default_args=["--disable-back-forward-cache"] * page_cache,
            )

        yield launch


@pytest.fixture
def browse(chromium, request):
    """`browse(deployment)` gives a page signed in as its first admin. `user=` names another, or None for nobody.

    `page_cache=True` turns the back/forward cache on. `page.was_restored()` says whether the page came from it.
    `page.audit()` runs axe-core now, and checks the links; it also runs on whatever is shown when the test ends.
    `page.refresh()` triggers the page's live refresh now, and waits for it.
    `page.expected_errors` takes patterns of console errors that the test causes on purpose, such as "403".
    `page.allowed_urls` takes the URLs of the test's other servers, such as an identity provider.
    Other keywords go to Playwright's `new_context`.
    """
    pages = []
    if "deployment" in request.fixturenames:  # It must outlive the pages, which keep polling it.
        request.getfixturevalue("deployment")

    def open_page(deployment, user="", page_cache=False, **options):
        url = deployment.public_url
        context = chromium(page_cache).new_context(base_url=url, **options)
        context.set_default_timeout(TIMEOUT_MS)
        context.add_init_script(NOTE_RESTORING)
        if user is not None:
            name, value = _session(deployment, user) if user else _admin_session(deployment)
            # With the path that the server gives the cookie, so that a new session replaces this one.
            site = urlsplit(url)
            place = {"domain": site.hostname, "path": f"{site.path}/", "secure": site.scheme == "https"}
            context.add_cookies([{"name": name, "value": value, **place}])
        pages.append(page := _with_checks(context.new_page(), url))
        if page_cache:
            page.go_back, page.go_forward = (partial(_move, page, move) for move in (page.go_back, page.go_forward))
        return page

    yield open_page
    try:
        for page in pages:
            if page.url != "about:blank":
                page.audit()
            assert [one for one in page.faults if not any(re.search(ok, one) for ok in page.expected_errors)] == []
    finally:
        for page in pages:
            page.unroute_all(behavior="ignoreErrors")
            page.context.close()


@pytest.fixture
def page(browse, server):
    """Signed in to the shared server as its admin. `page.goto("/jobs/")` takes a path."""
    return browse(server)


def _adding_the_prefix(method):
    def call(self, url, *arguments, **options):
        if isinstance(url, str) and url.startswith("/") and not url.startswith(f"{PREFIX}/"):
            url = PREFIX + url
        return method(self, url, *arguments, **options)

    return call


def _move(page, move):
    move(wait_until="commit")
    page.evaluate(LOADED)


def _with_checks(page, site):
    def check_url(url):
        if urlsplit(url).hostname and not re.sub("^ws", "http", url).startswith((f"{site}/", *page.allowed_urls)):
            page.faults.append(f"a request to {url}")

    def audit():
        page.evaluate(LOADED)
        assert [link for link in page.evaluate(LINKS) if not link.startswith(f"{urlsplit(site).path}/")] == []
        found = Axe().run(page).response["violations"]
        serious = [one for one in found if one["impact"] in ("serious", "critical")]
        assert not serious, [(page.url, one["id"], node["html"]) for one in serious for node in one["nodes"]]

    page.faults, page.expected_errors, page.allowed_urls, page.audit = [], [], [], audit
    page.was_restored = lambda: page.evaluate("window.wasRestored === true")
    page.refresh = lambda: page.evaluate(REFRESH)
    page.on("console", lambda message: page.faults.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("request", lambda request: check_url(request.url))
    page.on("websocket", lambda socket: check_url(socket.url))
    return page


def _session(deployment, username):
    """Returns the name and the value of a session's cookie."""
    return deployment.cli("manage", "shell", "-v0", "-c", SIGN_IN.format(username=username), check=True).stdout.split()


def _admin_session(deployment):
    """The admin's session is shared by all tests of a deployment, so a test that signs out must use another user."""
    if not hasattr(deployment, "admin_session"):
        deployment.admin_session = _session(deployment, deployment.api("GET", "/me")["username"])
    return deployment.admin_session
