"""The pages for signing in and out."""

import pytest
from django.test import Client

from users.models import AuditEntry, User
from users.tokens.issue import digest_of, issue_token, new_secret
from users.tokens.verify import caller_for_token


def link_for(user):
    headers = {"Authorization": f"Bearer {issue_token(user, 'test')}"}
    return Client().post("/api/v1/login-links", headers=headers).json()["url"]


def test_a_link_signs_in_with_one_get_and_only_once(owner, client):
    link = link_for(owner)
    assert Client().head(link).status_code == 405
    assert client.get(link).url == "/"
    assert client.get("/api/v1/me").json()["username"] == "owner"
    assert client.get(link).url == "/"
    second = Client().get(link)
    assert second.status_code == 403 and "skyweb dashboard" in second.text
    assert AuditEntry.objects.filter(action="user.sign-in", detail__startswith="link").count() == 1


def test_a_link_is_no_token_and_a_token_is_no_link(owner, client):
    secret = link_for(owner).split("/")[-2]
    assert client.get("/api/v1/me", headers={"Authorization": f"Bearer {secret}"}).status_code == 401
    assert client.get(f"/login/link/{issue_token(owner, 'test')}/").status_code == 403


def test_a_link_dies_with_its_account(owner, client):
    link = link_for(owner)
    User.objects.update(is_active=False)
    assert client.get(link).status_code == 403


def test_a_link_has_the_public_address(owner, settings):
    settings.PUBLIC_URL = "https://skyweb.test"
    assert link_for(owner).startswith("https://skyweb.test/login/link/")


def test_approving_a_terminal_takes_a_post_from_our_page_and_works_once(owner):
    secret, browser = new_secret(), Client(enforce_csrf_checks=True)
    path = f"/login/cli/{digest_of(secret)}/"
    browser.force_login(owner)
    assert "Approve" in browser.get(path).text
    assert browser.post(path).status_code == 403
    assert not caller_for_token(secret)
    form = {"csrfmiddlewaretoken": browser.cookies["skyweb_csrf"].value}
    assert browser.post(path, form).status_code == 200
    assert caller_for_token(secret).user == owner
    assert not caller_for_token(digest_of(secret))
    Client().post("/api/v1/logout", headers={"Authorization": f"Bearer {secret}"})
    assert browser.post(path, form).status_code == 409
    assert not caller_for_token(secret)


def test_a_cookie_changes_nothing_through_the_api_without_a_csrf_token(owner):
    browser = Client(enforce_csrf_checks=True)
    browser.get("/login/")
    browser.force_login(owner)
    proof = {"X-CSRFToken": browser.cookies["skyweb_csrf"].value}
    refused = browser.post("/api/v1/login-links")
    assert refused.status_code == 403 and "X-CSRFToken" in refused.json()["detail"]
    assert browser.post("/api/v1/login-links", headers=proof | {"Origin": "http://elsewhere.test"}).status_code == 403
    assert browser.post("/api/v1/login-links", headers=proof).status_code == 200


def test_a_cookie_does_not_rescue_a_bad_token(owner, client):
    client.force_login(owner)
    assert client.get("/api/v1/me", headers={"Authorization": "Bearer sky_wrong"}).status_code == 401
    assert client.get("/api/v1/me", headers={"Authorization": "Basic YTpi"}).status_code == 200


@pytest.mark.parametrize(
    "path", ["/login/", "/", "/nowhere", "/api/v1/me", "/api/v1/docs", "/static/ninja/favicon.png"]
)
def test_every_reply_has_the_content_security_policy(db, client, path):
    policy = client.get(path)["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize(
    ("method", "path", "host", "status", "detail"),
    [
        ("GET", "nowhere", "testserver", 404, "no such route"),
        ("POST", "jobs/abc", "testserver", 404, "no such route"),
        ("GET", "", "testserver", 404, "no such route"),
        ("PATCH", "jobs", "testserver", 405, "only GET, POST"),
        ("GET", "me", "elsewhere.test", 400, "SKYWEB_ALLOWED_HOSTS"),
    ],
)
def test_the_api_answers_in_json_where_no_operation_does(db, client, method, path, host, status, detail):
    reply = client.generic(method, f"/api/v1/{path}", headers={"Host": host})
    assert reply.status_code == status and detail in reply.json()["detail"]
    assert int(reply["Content-Length"]) == len(reply.content)
