"""A browser that follows a link into the API gets pages, and programs get JSON."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
from django.test import Client
from django.test.utils import override_script_prefix

from skyweb.api import api

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
LINK = "/api/v1/jobs/0/outputs/file?path=a+b%26c"


def sign_in_target(reply):
    assert reply.status_code == 302
    login = urlsplit(reply["Location"])
    opener = urlsplit(parse_qs(login.query)["next"][0])
    return login.path, opener.path, parse_qs(opener.query)["link"][0]


def test_every_link_asks_a_signed_out_browser_to_sign_in_and_come_back(db):
    browser, paths = Client(headers=BROWSER), api.get_openapi_schema()["paths"]
    links = [re.sub(r"\{\w+\}", "1", path) for path, methods in paths.items() if "security" in methods.get("get", {})]
    for link in (LINK, *links):
        assert sign_in_target(browser.get(link)) == ("/login/", "/open/", link)
    assert browser.get("/api/v1/health").status_code == 200


def test_the_way_back_keeps_the_path_under_which_skyweb_is_served(db):
    with override_script_prefix("/ml/queue/"):
        reply = Client(headers=BROWSER).get(LINK, SCRIPT_NAME="/ml/queue")
    assert sign_in_target(reply) == ("/ml/queue/login/", "/ml/queue/open/", f"/ml/queue{LINK}")


def test_after_signing_in_only_a_link_to_the_api_is_opened(world, client):
    client.force_login(world.admin.user)
    assert client.get("/open/", {"link": LINK})["Refresh"] == f"0; url={LINK}"
    assert client.get("/open/", {"link": "/api/v1/é\n"})["Refresh"] == "0; url=/api/v1/%C3%A9%0A"
    for link in ("", "//other.test/api/v1/", "https://other.test/api/v1/", "javascript:1", "/logout/"):
        reply = client.get("/open/", {"link": link})
        assert (reply.status_code, "Refresh" in reply) == (400, False)


@pytest.mark.parametrize(
    ("link", "status", "text"),
    [
        (LINK, 404, "<h1>Not found</h1>"),
        ("/api/v1/users.csv", 403, "<h1>Not allowed</h1>"),
        ("/api/v1/nothing", 404, "There is no page at this address."),
        ("/api/v1/me?<b>=1", 422, "&lt;b&gt;: no such parameter"),
        ("/api/v1/agent/outputs/1", 401, "<h1>That did not work</h1>"),
    ],
)
def test_a_signed_in_browser_gets_the_error_page(world, link, status, text):
    browser = Client(headers=BROWSER)
    browser.force_login(world.user("ada").user)
    reply = browser.get(link)
    assert (reply.status_code, reply["Content-Type"]) == (status, "text/html; charset=utf-8")
    assert text in reply.text and "Accept" in reply["Vary"]
    assert browser.get(link, headers={"Accept": "*/*"}).json()["detail"]


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("GET", LINK, {}),
        ("GET", LINK, {"Accept": "text/html, image/gif, image/jpeg, */*; q=0.2"}),  # Java's default.
        ("GET", LINK, BROWSER | {"Authorization": "Bearer sky_revoked"}),
        ("POST", "/api/v1/undrain", BROWSER),
    ],
)
def test_a_program_gets_json(db, method, path, headers):
    reply = Client(headers=headers).generic(method, path)
    assert (reply.status_code, "skyweb login" in reply.json()["detail"]) == (401, True)
