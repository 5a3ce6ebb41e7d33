"""A real skyweb against a real OpenID provider, both on loopback."""

import signal
from functools import partial
from urllib.parse import parse_qs, urlsplit

import oidc_provider_mock
import pytest
import requests

from tests.support.harness import Deployment

MEMBER = {"email": "someone@team.test", "email_verified": True, "roles": ["ops", "ML Team"]}


@pytest.fixture(scope="module")
def provider():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        with oidc_provider_mock.run_server_in_thread() as server:
            yield f"http://127.0.0.1:{server.server_port}"


@pytest.fixture(scope="module")
def site(provider):
    limits = {"OIDC_ALLOWED_DOMAINS": "team.test", "OIDC_ALLOWED_GROUPS": "ML Team", "OIDC_GROUPS_CLAIM": "roles"}
    with deployment_with(provider, SSO_ROLE="viewer", **limits) as deployment:
        yield deployment.up("--no-worker")


@pytest.fixture
def sign_in(site, provider):
    """Returns the browser, and the page that it ended on."""

    return partial(sign_in_at, site, provider)


def sign_in_at(site, provider, subject, **claims):
    browser = requests.Session()
    browser.put(f"{provider}/users/{subject}", json=MEMBER | claims).raise_for_status()
    consent = browser.get(f"{site.url}/login/sso/", params={"next": "/api/v1/me"})
    return browser, browser.post(consent.url, data={"sub": subject})


def deployment_with(issuer, **settings):
    return Deployment(OIDC_ISSUER=issuer, OIDC_CLIENT_ID="skyweb", OIDC_CLIENT_SECRET="secret", **settings)


def test_the_first_visit_makes_an_account_that_later_visits_find(sign_in, site):
    assert 'href="/login/sso/' in requests.get(f"{site.url}/login/").text
    first = sign_in("first", preferred_username="teammate")[1].json()
    assert (first["username"], first["role"]) == ("teammate", "viewer")
    assert sign_in("first", preferred_username="renamed")[1].json()["username"] == "teammate"


def test_a_name_or_an_address_never_claims_an_existing_account(sign_in):
    impostor = sign_in("impostor", preferred_username="Admin")[1].json()
    assert (impostor["username"], impostor["role"]) == ("Admin-2", "viewer")
    twins = [sign_in(subject, email="twin@team.test")[1].json()["username"] for subject in ("one", "other")]
    assert twins == ["twin@team.test", "twin@team.test-2"]


@pytest.mark.parametrize(
    ("claims", "why"),
    [
        ({"email": "outsider@elsewhere.test"}, "domain"),
        ({"email": "outsider@not-team.test"}, "domain"),
        ({"email_verified": False}, "verified"),
        ({"email_verified": "false"}, "verified"),
        ({"roles": ["ops"]}, "no group"),
        ({"roles": "not the ML Team"}, "no group"),
    ],
)
def test_only_the_allowed_domains_and_groups_get_in(sign_in, site, claims, why):
    browser, page = sign_in("outsider", **claims)
    assert page.status_code == 403 and why in page.text
    assert browser.get(f"{site.url}/api/v1/me").status_code == 401


def test_leaving_the_group_or_being_deactivated_keeps_a_known_user_out(sign_in, site):
    browser, _ = sign_in("leaver", preferred_username="leaver")
    assert sign_in("leaver", roles=[])[1].status_code == 403
    site.api("PATCH", "/users/leaver", {"active": False})
    assert browser.get(f"{site.url}/api/v1/me").status_code == 401
    assert "deactivated" in sign_in("leaver")[1].text
    site.api("DELETE", "/users/leaver")
    assert "deactivated" in sign_in("leaver")[1].text


def test_a_callback_works_only_in_the_browser_that_began_and_only_once(site, provider):
    browser = requests.Session()
    browser.put(f"{provider}/users/careful", json=MEMBER)
    consent = browser.get(f"{site.url}/login/sso/", params={"next": "//elsewhere.test"}).url
    assert parse_qs(urlsplit(consent).query)["code_challenge_method"] == ["S256"]
    callback = browser.post(consent, data={"sub": "careful"}, allow_redirects=False).headers["Location"]
    assert requests.get(callback, allow_redirects=False).status_code == 403
    assert browser.get(callback, allow_redirects=False).headers["Location"] == "/"
    assert browser.get(callback, allow_redirects=False).status_code == 403


def test_a_denial_or_a_bad_code_comes_back_to_the_sign_in_page(site):
    browser = requests.Session()
    denied = browser.post(browser.get(f"{site.url}/login/sso/").url, data={"action": "deny"})
    assert denied.status_code == 403 and "Try again" in denied.text
    state = parse_qs(urlsplit(browser.get(f"{site.url}/login/sso/").url).query)["state"]
    assert browser.get(f"{site.url}/login/sso/callback/", params={"state": state, "code": "x"}).status_code == 502


def test_none_of_allauths_own_pages_exist(sign_in, site):
    admin = requests.Session()
    admin.get(site.api("POST", "/login-links")["url"])
    console = admin.get(f"{site.url}/admin/")
    assert console.status_code == 200 and "socialaccount" not in console.text and "/account/email" not in console.text
    for path in ("accounts/signup/", "accounts/password/reset/", "accounts/login/", "login/sso/signup/"):
        assert admin.get(f"{site.url}/{path}").status_code == 404


@pytest.mark.slow
def test_nobody_new_gets_in_until_an_admin_says_whom(provider):
    with deployment_with(provider, OIDC_ALLOWED_DOMAINS="*") as site:
        site.up("--no-worker")
        known = sign_in_at(site, provider, "known", email_verified=False)[1]
        assert known.json()["username"] == "known"
        site.kill("up", signal.SIGTERM)
        del site.env["SKYWEB_OIDC_ALLOWED_DOMAINS"]
        site.up("--no-worker")
        browser, page = sign_in_at(site, provider, "stranger")
        assert page.status_code == 403 and "SKYWEB_OIDC_ALLOWED_DOMAINS" in page.text
        assert browser.get(f"{site.url}/api/v1/me").status_code == 401
        assert [user["username"] for user in site.api("GET", "/users")["users"]] == ["admin", "known"]
        assert sign_in_at(site, provider, "known")[1].json()["username"] == "known"


@pytest.mark.slow
def test_a_provider_that_is_down_gets_a_clear_page(closed_port):
    with deployment_with(f"http://127.0.0.1:{closed_port}") as site:
        site.env["no_proxy"] = "127.0.0.1"
        page = requests.get(f"{site.up('--no-worker').url}/login/sso/", proxies={"no_proxy": "127.0.0.1"})
        assert page.status_code == 502 and "no usable answer" in page.text
