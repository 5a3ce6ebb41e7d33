"""Signing in by password, and throttling failures."""

import logging
from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.core import serializers
from django.test import Client
from django.utils import timezone

from users.models import AuditEntry, Token, User
from users.passwords import check

RIGHT = "correct horse"
LIMIT = check.FAILURES_PER_ACCOUNT


def by_api(password, username="owner", address="192.0.2.1", **headers):
    body = {"username": username, "password": password}
    return Client().post("/api/v1/login", body, "application/json", REMOTE_ADDR=address, headers=headers)


def by_form(password, username="owner", address="192.0.2.1", client=None, **fields):
    body = {"username": username, "password": password, **fields}
    return (client or Client()).post("/login/", body, REMOTE_ADDR=address)


def audit_log():
    return list(AuditEntry.objects.order_by("id").values_list("actor", "action", "detail"))


def test_the_form_signs_in_and_out_and_both_are_audited(owner, client):
    assert by_form(RIGHT, " OWNER ", client=client, next="/pools/").url == "/pools/"
    assert set(client.cookies) == {"skyweb_session", "skyweb_csrf"}
    assert client.get("/api/v1/me").json()["username"] == "owner"
    assert client.get("/logout/").status_code == 405
    client.post("/logout/")
    assert client.get("/api/v1/me").status_code == 401
    assert audit_log() == [
        ("owner", "user.sign-in", "password, from 192.0.2.1"),
        ("owner", "user.sign-out", "browser, from 127.0.0.1"),
    ]


@pytest.mark.parametrize(
    "target", ["https://elsewhere.test/", "//elsewhere.test", "/\\elsewhere.test", "javascript:1", "/a\nb", "logout"]
)
def test_signing_in_never_leads_to_another_site(owner, target):
    assert by_form(RIGHT, next=target).url == "/"


def test_a_password_buys_a_token_that_expires_and_can_be_given_back(owner, client):
    headers = {"Authorization": f"Bearer {by_api(RIGHT).json()['token']}"}
    assert (Token.objects.get().expires_at - timezone.now()).days == 89
    assert client.get("/api/v1/me", headers=headers).status_code == 200
    assert client.post("/api/v1/logout", headers=headers).status_code == 204
    assert client.get("/api/v1/me", headers=headers).status_code == 401
    assert [action for _, action, _ in audit_log()] == ["user.sign-in", "user.sign-out"]


@pytest.mark.parametrize("change", [{"is_active": False}, {"is_service": True}, {"username": "x", "folded_name": "x"}])
def test_a_refusal_does_not_say_whether_the_account_exists(owner, change):
    wrong = by_api("wrong")
    User.objects.update(**change)
    refused = by_api(RIGHT)
    assert (refused.status_code, refused.json()) == (401, wrong.json())


def test_guesses_lock_out_the_guesser_and_nobody_else(owner):
    assert [by_api("wrong").status_code for _ in range(LIMIT)] == [401] * (LIMIT - 1) + [429]
    assert "Try again in 15 minutes" in by_api(RIGHT).json()["detail"]
    page = by_form(RIGHT)
    assert page.status_code == 429 and "Try again in 15 minutes" in page.text
    assert by_api(RIGHT, address="192.0.2.2").status_code == 200
    failures = [detail for _, action, detail in audit_log() if action == "user.sign-in-failed"]
    assert failures == ["password, from 192.0.2.1"] * (LIMIT - 1) + ["password, now locked out, from 192.0.2.1"]


def test_a_lock_out_lapses(owner):
    for _ in range(LIMIT + 1):
        by_form("wrong")
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
    assert by_api(RIGHT).status_code == 200


def test_a_success_clears_the_count(owner):
    for _ in range(2):
        assert {by_api("wrong").status_code for _ in range(LIMIT - 1)} == {401}
        assert by_api(RIGHT).status_code == 200


def test_spellings_headers_and_neighbouring_ipv6_addresses_share_one_count(owner):
    for number, name in enumerate(["owner", "Owner", " OWNER", "ｏwner", "owneR "], 1):
        by_api("wrong", name, f"2001:db8::{number}", user_agent=name.strip()[-1], x_forwarded_for=f"192.0.2.{number}")
    assert by_api(RIGHT, address="2001:db8::99").status_code == 429


def test_trying_account_after_account_locks_the_address_out(owner, monkeypatch):
    monkeypatch.setattr(check, "FAILURES_PER_ADDRESS", 3)
    assert [by_api("wrong", f"guess-{number}").status_code for number in range(4)] == [401, 401, 429, 429]
    assert by_api(RIGHT, address="192.0.2.2").status_code == 200


def test_no_password_is_stored_or_logged_wherever_it_was_typed(owner, client, caplog):
    caplog.set_level(logging.DEBUG, "axes")
    by_form("marker-1", repeat="marker-2")
    by_form("wrong", username="marker-3")
    as_curl_sends_it = ('{"username": "owner", "password": "marker-4"}', "application/x-www-form-urlencoded")
    assert client.post("/api/v1/login", *as_curl_sends_it).status_code == 401
    assert client.post("/api/v1/login?password=marker-5", *as_curl_sends_it).status_code == 422
    stored = serializers.serialize("json", [*AccessAttempt.objects.all(), *AuditEntry.objects.all()])
    assert AuditEntry.objects.count() == 3
    assert "marker" not in stored + caplog.text


@pytest.mark.parametrize("username", ["", "x" * 300])
def test_a_malformed_name_is_refused(owner, username):
    assert "Enter your username" in by_form(RIGHT, username).text
    assert by_api(RIGHT, username).status_code in (401, 422)


def test_the_admin_console_has_no_password_form_of_its_own(owner, client):
    assert client.get("/admin/", follow=True).redirect_chain[-1] == ("/login/?next=/admin/", 302)
    User.objects.update(role="admin")
    client.post("/admin/login/", {"username": "owner", "password": RIGHT})
    assert client.get("/api/v1/me").status_code == 401
