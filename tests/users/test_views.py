"""The dashboard's and Django admin's pages for `users`."""

import re
import time

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext

from skyweb.base.config.signin_settings import Oidc, Proxy
from tests.support.pages import agree, form_with
from users.encryption import unseal
from users.models import AuditEntry, Secret, Token, User, Workspace

PASSWORD = "quite some new words"
FOR_ALL = ["/account/", "/workspaces/", "/workspaces/default/", "/tokens/", "/secrets/"]
FOR_ADMINS = ["/users/", "/users/owner/", "/settings/"]
ADMIN_LISTS = [f"/admin/users/{model}/" for model in ("user", "workspace", "token", "secret", "auditentry")]


def post(browser, path, **fields):
    reply = agree(browser.post(path, fields))
    return (browser.get(reply.url, follow=True) if reply.status_code == 302 else reply).text


def shown(**fields):
    """The hidden inputs in which an edit form sends back its initial values."""
    return {f"initial-{name}": value for name, value in fields.items()}


def act(browser, model, action, rows):
    return post(browser, f"/admin/users/{model}/", action=action, _selected_action=[row.id for row in rows])


def test_pages_open_only_to_those_who_may_see_them(team):
    viewer, admin = team.viewer.browser(), team.admin.browser()
    assert {viewer.get(path).status_code for path in FOR_ALL} == {200}
    assert {viewer.get(path).status_code for path in FOR_ADMINS} == {403}
    assert {viewer.get(path).status_code for path in ADMIN_LISTS} == {302}
    assert {admin.get(path).status_code for path in FOR_ALL + FOR_ADMINS + ADMIN_LISTS} == {200}
    assert team.outsider.browser().get("/workspaces/lab/").status_code == 404


def test_a_form_that_the_page_did_not_offer_is_refused(team):
    owner = team.owner.browser()
    assert owner.post("/workspaces/lab/", {"form": "edit", "allowed_infra": "any"}).status_code == 403
    post(owner, "/account/", form="edit", email="o@example.org", role="admin", **shown(email="", role="user"))
    assert User.objects.values_list("role", "email").get(username="owner") == ("user", "o@example.org")
    assert Workspace.objects.get(name="lab").private


def test_lists_take_as_many_queries_with_more_rows(team):
    browser = team.admin.browser()

    def add(name):
        team.admin("POST", "/users", {"username": name})
        team.admin("POST", "/workspaces", {"name": name, "members": [name, "owner"]})
        team.admin("POST", "/tokens", {"name": name, "user": name})
        team.owner("PUT", f"/secrets/{name}", {"value": "words", "workspace": name})

    def queries(path):
        with CaptureQueriesContext(connection) as captured:
            assert browser.get(path).status_code == 200
        return len(captured)

    routes = [f"/api/v1/{route}" for route in ("users", "workspaces", "tokens?all_users=true", "secrets", "audit")]
    paths = FOR_ALL + FOR_ADMINS + ADMIN_LISTS + routes
    add("first")
    few = {path: queries(path) for path in paths}
    for name in ("second", "third", "fourth"):
        add(name)
    assert {path: queries(path) for path in paths} == few


@pytest.mark.parametrize("path", ["/users/", "/admin/users/user/add/"])
def test_a_refused_form_keeps_what_was_typed_but_not_the_password(team, path):
    admin, fields = team.admin.browser(), {"form": "user", "username": "guest", "role": "viewer"}
    page = post(admin, path, **fields, password="password123")
    assert "This password is too common." in page and 'value="guest"' in page and "password123" not in page
    assert "Added guest." in post(admin, path, **fields, password=PASSWORD)
    assert "Added 1 user." in post(
        admin, path, form="import", file=SimpleUploadedFile("team.csv", b"username\nvisitor")
    )
    assert "team.csv: row 2" in post(
        admin, path, form="import", file=SimpleUploadedFile("team.csv", b"username\nvisitor")
    )


def test_no_page_lets_the_last_admin_go(team):
    admin, user = team.admin.browser(), team.admin.caller.user
    opened = shown(email="", role="admin", is_active=True)
    pages = [
        post(admin, "/users/admin/", form="edit", role="user", is_active="on", **opened),
        post(admin, "/users/admin/remove/"),
        post(admin, f"/admin/users/user/{user.id}/change/", form="edit", role="admin", **opened),
        act(admin, "user", "deactivate", User.objects.all()),
        act(admin, "user", "remove", User.objects.all()),
    ]
    assert all("last active admin" in page for page in pages)
    assert admin.post(f"/admin/users/user/{user.id}/delete/", {"post": "yes"}).status_code == 403
    assert User.objects.filter(is_active=True).count() == 5


def test_the_admins_actions_are_audited(team):
    admin = team.admin.browser()
    team.owner("PUT", "/secrets/KEY", {"value": "words", "workspace": "lab"})
    for model, action, rows, audited in [
        ("secret", "delete", Secret.objects.all(), "secret.delete"),
        ("workspace", "delete", Workspace.objects.filter(name="lab"), "workspace.delete"),
        ("user", "remove", User.objects.filter(username="owner"), "user.remove"),
    ]:
        act(admin, model, action, rows)
        assert AuditEntry.objects.get(action=audited).actor == "admin"
    assert "viewer,viewer" in act(admin, "user", "export", User.objects.filter(username="viewer"))
    rotated = re.search(r"sky_\w{48}", act(admin, "token", "rotate", Token.objects.filter(user__username="viewer")))[0]
    team.with_token(rotated)("GET", "/me")
    act(admin, "token", "revoke", Token.objects.all())
    team.with_token(rotated)("GET", "/me", expect=401)


def test_the_audit_log_and_tokens_are_read_only_in_the_admin(team):
    admin = team.admin.browser()
    for model in (AuditEntry, Token):
        page = f"/admin/users/{model._meta.model_name}/{model.objects.first().id}"
        assert admin.get(f"{page}/change/").status_code == 200
        assert [admin.post(f"{page}/{verb}/", {"post": "yes"}).status_code for verb in ("change", "delete")] == [
            403
        ] * 2
    assert admin.get("/admin/users/auditentry/add/").status_code == 403


@pytest.mark.parametrize("path", ["/tokens/", "/admin/users/token/add/"])
def test_a_new_token_survives_a_reload_and_only_its_own_address_and_session_show_it(team, path, monkeypatch):
    admin = team.admin.browser()
    url = admin.post(path, {"form": "token", "name": "<b>ci</b>", "user": "owner", "days": 7}).url
    page = admin.get(url).text
    token = re.search(r"sky_\w{48}", page)[0]
    assert token in admin.get(url).text and "<b>" not in page
    assert team.with_token(token)("GET", "/tokens")["tokens"][0]["expires_at"]
    assert token not in admin.get(path).text + str(dict(admin.session)) + team.admin.browser().get(url).text
    later = time.time() + 601
    monkeypatch.setattr("time.time", lambda: later)
    page = admin.get(url).text
    assert token not in page and "for 10 minutes" in page


def test_a_secret_is_never_sent_back_by_its_form(team):
    admin, fields = team.admin.browser(), {"form": "secret", "place": "workspace/lab"}
    refused = post(admin, "/secrets/", **fields, name="not a name", value="marker")
    stored = post(admin, "/secrets/", **fields, name="KEY", value="marker\r\nline two\r\n")
    assert "letters, digits" in refused and "Stored the workspace secret KEY." in stored
    assert unseal(Secret.objects.get().sealed_value) == "marker\nline two\n"
    change = f"/admin/users/secret/{Secret.objects.get().id}/change/"
    assert "marker" not in refused + stored + admin.get(change).text
    post(admin, change, form="secret", value="token\r\n")
    assert unseal(Secret.objects.get().sealed_value) == "token"


def test_saving_a_workspace_form_as_it_is_changes_nothing(team):
    admin = team.admin.browser()
    for allowed in (None, [], ["local", "ssh/rack"]):
        before = team.admin("PATCH", "/workspaces/lab", {"allowed_infra": allowed})
        assert form_with(admin, "/workspaces/lab/", "Save").send().status_code == 302
        assert team.admin("GET", "/workspaces/lab") == before


def test_a_mistyped_repeat_changes_no_password(team):
    fields = {"form": "password", "old_password": "the old words of viewer", "password": PASSWORD}
    viewer = team.viewer.browser()
    assert "The two passwords differ." in post(viewer, "/account/", **fields, again="other words")
    assert "Set your password" in post(viewer, "/account/", **fields, again=PASSWORD)


def test_settings_are_shown_with_secret_values_hidden(team, settings, monkeypatch):
    settings.STOP_GRACE = 45
    settings.PROXY = Proxy(secret="marker")
    settings.OIDC = Oidc("https://sso.example.org", "client", "marker", (), frozenset(), frozenset(), "groups")
    monkeypatch.setenv("SKYWEB_MISSPELT", "marker")
    monkeypatch.setitem(connection.settings_dict, "PASSWORD", "marker")
    page = team.admin.browser().get("/settings/").text
    assert all(text in page for text in ("45 s", "https://sso.example.org", "SKYWEB_MISSPELT"))
    assert not any(text in page for text in ("marker", settings.SECRET_KEY))


def test_a_null_character_is_refused_wherever_it_is_sent(team, client):
    admin = team.admin.browser()
    replies = [
        admin.get("/admin/users/user/?role=%00"),
        admin.get("/admin/users/user/?role%00=user"),
        admin.get("/admin/users/user/%00/change/"),
        admin.post("/admin/users/user/", {"action": "export", "_selected_action": "\0"}),
        admin.get("/api/v1/audit?actor=%00"),
        client.get("/login/", headers={"Cookie": r'skyweb_session="a long key with a \000"'}),
    ]
    assert [(reply.status_code, "Null characters" in reply.text) for reply in replies] == [(400, True)] * 6


def test_json_that_curl_calls_a_form_is_not_read_as_one(team, client):
    headers = {"Authorization": f"Bearer {team.owner.token}"}
    reply = client.post(
        "/api/v1/jobs", '{"yaml": "run: echo %00"}', "application/x-www-form-urlencoded", headers=headers
    )
    assert reply.status_code == 201
