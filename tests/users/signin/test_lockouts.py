"""A lock-out is shown, and an admin can lift it."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.core.management import call_command
from django.db.models import F
from django.test import Client

from tests.support.harness import ApiError
from tests.users.signin.test_passwords import LIMIT, RIGHT, by_api
from users.models import AuditEntry, Role, User

NEW = "quite some new words"
RESET = {"form": "password", "password": NEW, "again": NEW}
WAYS = {
    "reset in the dashboard": lambda admin, owner: admin.post("/users/owner/", RESET),
    "reset in the admin": lambda admin, owner: admin.post(f"/admin/users/user/{owner.id}/change/", RESET),
    "reset by the API": lambda admin, owner: admin.put(
        "/api/v1/users/owner/password", {"password": NEW}, "application/json"
    ),
    "reset on the server": lambda admin, owner: call_command("changepassword", "owner"),
    "lift in the dashboard": lambda admin, owner: admin.post("/users/owner/unlock/"),
    "lift in the admin": lambda admin, owner: admin.post(
        "/admin/users/user/", {"action": "unlock", "_selected_action": owner.id}
    ),
    "lift by the API": lambda admin, owner: admin.delete("/api/v1/users/OWNER/lockouts"),
}


@pytest.fixture
def admin(owner):
    """An admin's browser. The owner is locked out from one address, and has failed once from another."""
    for _ in range(LIMIT):
        by_api("wrong", "Owner")
        by_api("wrong", "other")
    by_api("wrong", address="192.0.2.2")
    assert by_api(RIGHT).status_code == 429
    client = Client()
    client.force_login(
        User.objects.create(username="boss", role=Role.ADMIN), "django.contrib.auth.backends.ModelBackend"
    )
    return client


@pytest.mark.parametrize("way", WAYS)
def test_a_reset_or_an_unlock_lifts_only_that_users_lockout(owner, admin, monkeypatch, way):
    monkeypatch.setattr("users.management.commands.changepassword.getpass", lambda prompt: NEW)
    WAYS[way](admin, owner)
    is_reset = way.startswith("reset")
    assert AuditEntry.objects.latest("id").action == ("password.reset" if is_reset else "user.unlock")
    assert admin.get("/api/v1/users/owner").json()["lockouts"] == []
    assert by_api(NEW if is_reset else RIGHT).status_code == 200
    assert by_api("wrong", "other").status_code == 429


def test_a_lockout_is_shown_until_it_ends(admin):
    def shown():
        marks = {"/users/owner/": "Lift the lock-out", "/users/": "Locked out", "/admin/users/user/": "192.0.2.1"}
        return {mark in admin.get(path).text for path, mark in marks.items()}

    users = admin.get("/api/v1/users").json()["users"]
    assert [[one["address"] for one in user["lockouts"]] for user in users] == [[], ["192.0.2.1"]]
    assert shown() == {True}
    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=15))
    assert shown() == {False}
    assert by_api(RIGHT).status_code == 200


def test_the_command_line_shows_and_lifts_a_lockout(server):
    name = "lab\\d'locked#1"
    server.api("POST", "/users", {"username": name})
    for _ in range(LIMIT):
        with suppress(ApiError):
            server.api("POST", "/login", {"username": name, "password": "wrong"})
    assert "from 127.0.0.1 until" in server.cli("users", "show", name, check=True).stdout
    assert json.loads(server.cli("users", "unlock", name, "-o", "json", check=True).stdout)["lockouts"] == []
