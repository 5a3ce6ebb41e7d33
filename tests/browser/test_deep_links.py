"""A link to an output, or to a line of a log, keeps its query and its fragment through signing in."""

import pytest
from playwright.sync_api import expect

from tests.support.harness import Deployment
from tests.users.signin.test_oidc import deployment_with, provider  # noqa: F401 (fixture)

MOCKS_STYLES = "https://cdn.jsdelivr.net/"  # The provider's page links to this. The test answers in its place.


def link_to_a_line(site):
    job = site.launch("name: two\n---\nname: a\nrun: echo first; echo second\n---\nname: b\nrun: echo later")
    site.until(job, "SUCCEEDED")
    return f"{site.public_url}/jobs/{job}/?log=0-1-0#at-6"


def expect_the_line(page, link):
    expect(page).to_have_url(link)
    expect(page.locator(".marked")).to_have_text("second")


def test_by_password_after_a_wrong_one(browse):
    site = Deployment()
    site.make_proxy = None  # Even when the other tests are behind nginx, this one checks a plain `skyweb up`.
    with site:
        site.up().api("POST", "/users", {"username": "ada", "password": "correct horse"})
        link, page = link_to_a_line(site), browse(site, user=None)
        page.goto(link)
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Password").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("Wrong username or password.")
        page.get_by_label("Password").fill("correct horse")
        page.keyboard.press("Enter")
        expect_the_line(page, link)
        page.goto("about:blank")


@pytest.mark.slow
def test_by_single_sign_on_after_a_refusal(browse, provider):  # noqa: F811
    with deployment_with(provider, OIDC_ALLOWED_DOMAINS="*") as site:
        link, page = link_to_a_line(site.up()), browse(site, user=None)
        page.allowed_urls += [provider, MOCKS_STYLES]
        page.expected_errors.append("403")
        page.route(f"{MOCKS_STYLES}**", lambda route: route.fulfill(body="", content_type="text/css"))
        page.goto(link)
        page.get_by_role("link", name="Use single sign-on").click()
        page.get_by_role("button", name="Deny").click()
        expect(page.get_by_role("alert")).to_contain_text("Try again")
        page.get_by_role("link", name="Use single sign-on").click()
        page.locator("input[name=sub]").fill("idp|d'test")
        page.keyboard.press("Enter")
        expect_the_line(page, link)
        expect(page.locator(".menu summary")).to_have_text("idp|d'test")

        job = site.launch("run: echo 0.93 > $SKYWEB_OUTPUT/'a b&c.bin'")
        site.until(job, "SUCCEEDED")
        page.context.clear_cookies()
        page.goto(f"/api/v1/jobs/{job}/outputs/file?path=a+b%26c.bin")
        page.get_by_role("link", name="Use single sign-on").click()
        page.locator("input[name=sub]").fill("idp|d'test")
        with page.expect_download() as started:
            page.keyboard.press("Enter")
        assert started.value.path().read_text() == "0.93\n"
        page.goto("about:blank")
