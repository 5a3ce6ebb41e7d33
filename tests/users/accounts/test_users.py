"""Creating, changing and removing users, and their passwords."""

import pytest
from django.contrib.auth import authenticate
from django.http import HttpRequest

from pools.models import JoinToken
from users.models import AuditEntry, Secret, User
from users.signin.links import create_sign_in_link, redeem_sign_in_link

PASSWORD = "quite some new words"


def signs_in(username, password):
    return authenticate(HttpRequest(), username=username, password=password) is not None


def test_a_new_user_is_in_the_default_workspace_with_an_argon2_hash(team, settings):
    settings.PASSWORD_HASHERS = settings.PASSWORD_HASHERS[1:]
    made = team.admin("POST", "/users", {"username": " Newcomer ", "password": PASSWORD, "role": "viewer"}, 201)
    assert (made["username"], made["role"], made["workspaces"]) == ("Newcomer", "viewer", ["default"])
    assert User.objects.get(username="Newcomer").password.startswith("argon2$argon2id$")
    assert "argon2" not in str(team.admin("GET", "/users"))
    assert signs_in("NEWCOMER", PASSWORD)


@pytest.mark.parametrize(("first", "second"), [("Guest", "gUEST"), ("élève", "ÉLÈVE"), ("guest", "ｇｕｅｓｔ")])
def test_names_that_differ_only_in_case_or_width_collide(team, first, second):
    team.admin("POST", "/users", {"username": first})
    assert "taken" in team.admin("POST", "/users", {"username": second}, 409)


def test_a_bad_field_is_named_and_makes_nobody(team):
    bad = {
        "username": ["", "two words", "a/b", "=1+1", "-x", "..", "x" * 151, "a\0"],
        "password": ["", "short", "password123", "8237461982", "newcomer1", "x" * 256, "lone \ud800 half"],
        "role": ["root", None],
        "email": ["nobody", "a@b@c"],
    }
    for field, values in bad.items():
        for value in values:
            reply = team.admin.browser().post(
                "/api/v1/users", {"username": "newcomer", field: value}, content_type="application/json"
            )
            assert reply.status_code in (400, 422), (field, value)
            assert reply.json()["detail"].startswith(field)
    assert User.objects.count() == 5


def test_a_member_learns_nothing_of_other_accounts(team):
    for name in ("teammate", "nobody"):
        assert team.owner("GET", f"/users/{name}", expect=403) == "Only an admin may name another user."
        team.owner("PATCH", f"/users/{name}", {"email": "a@example.org"}, 403)
        team.owner("PUT", f"/users/{name}/password", {"password": PASSWORD}, 403)
        team.owner("DELETE", f"/users/{name}", expect=403)
    team.owner("GET", "/users", expect=403)
    team.owner("POST", "/users", {"username": "newcomer"}, 403)


def test_a_user_changes_their_email_but_not_their_role(team):
    assert team.viewer("PATCH", "/users/viewer", {"email": "v@example.org"})["email"] == "v@example.org"
    assert team.viewer("PATCH", "/users/viewer", {"email": ""})["email"] == ""
    team.viewer("PATCH", "/users/viewer", {"role": "admin"}, 403)


@pytest.mark.parametrize("change", [("DELETE", None), ("PATCH", {"active": False}), ("PATCH", {"role": "user"})])
def test_the_last_admin_who_can_sign_in_stays(team, change):
    method, body = change
    team.admin("POST", "/users", {"username": "robot", "role": "admin", "service_account": True})
    team.admin("PATCH", "/users/owner", {"role": "admin", "active": False})
    assert "last active admin" in team.admin(method, "/users/admin", body, 409)
    team.admin("PATCH", "/users/owner", {"active": True})
    team.admin(method, "/users/admin", body)
    assert "last active admin" in team.owner(method, "/users/owner", body, 409)


def test_deactivation_locks_out_until_it_is_undone(team):
    browser = team.owner.browser()
    team.admin("PATCH", "/users/owner", {"active": False})
    team.owner("GET", "/me", expect=401)
    assert browser.get("/account/").status_code == 302
    assert not signs_in("owner", "the old words of owner")
    team.admin("PATCH", "/users/owner", {"active": True})
    assert team.owner("GET", "/me")["active"]


def test_removal_ends_every_way_in_and_keeps_the_work(team, world):
    agent = world.join("machine")
    ended = world.submit(caller=team.owner.caller)
    agent.end(ended)
    running = world.submit(caller=team.owner.caller)
    team.owner("PUT", "/secrets/MINE", {"value": "one"})
    team.owner("PUT", "/secrets/OURS", {"value": "two", "workspace": "lab"})
    team.owner("POST", "/pools", {"name": "desk"})
    join_token = team.owner("POST", "/pools/desk/tokens", {})["id"]

    assert team.admin("DELETE", "/users/owner") == {"unfinished_job_ids": [running]}

    team.owner("GET", "/me", expect=401)
    team.job(running)("GET", "/me", expect=401)
    assert not signs_in("owner", "the old words of owner")
    assert JoinToken.objects.get(id=join_token).revoked_at
    assert [secret.name for secret in Secret.objects.all()] == ["OURS"]
    assert team.admin("GET", "/workspaces/lab")["members"] == ["teammate", "viewer"]
    team.admin("PATCH", "/users/owner", {"active": True}, 404)
    assert "has been removed" in team.admin("POST", "/jobs/retry", {"job_ids": [ended]}, 409)
    agent.end(running)
    assert [(world.job(job)["user"], world.status(job)) for job in (ended, running)] == [("owner", "SUCCEEDED")] * 2
    assert team.admin("GET", "/pools/desk")["name"] == "desk"


def test_whoever_takes_a_removed_users_name_inherits_nothing(team, world):
    job = team.owner.launch(workspace="lab")
    team.admin("DELETE", "/users/owner")
    team.admin("POST", "/users", {"username": "Owner"})
    newcomer = team.with_token(team.admin("POST", "/tokens", {"name": "t", "user": "owner"})["token"])
    newcomer("GET", f"/jobs/{job}", expect=404)
    team.owner("GET", "/me", expect=401)
    assert world.job(job)["user"] == f"owner~{team.owner.caller.user.id}"


@pytest.mark.parametrize(
    "loss",
    [
        ("PATCH", "/users/owner", {"role": "viewer"}),
        ("PATCH", "/users/owner", {"active": False}),
        ("DELETE", "/workspaces/lab/members/owner"),
        ("PATCH", "/workspaces/lab", {"members": ["teammate"]}),
    ],
)
def test_a_join_token_goes_with_its_makers_right_to_the_pool(team, loss):
    made = {}
    for name in ("owner", "teammate", "admin"):
        getattr(team, name)("POST", "/pools", {"name": name, "workspace": "lab"})
        made[getattr(team, name)("POST", f"/pools/{name}/tokens", {})["id"]] = name
    team.admin(*loss)
    assert [made[token.id] for token in JoinToken.objects.exclude(revoked_at=None)] == ["owner"]


def test_a_new_password_ends_other_sessions_and_links_but_not_tokens(team):
    here, elsewhere = team.viewer.browser(), team.viewer.browser()
    link = create_sign_in_link(team.viewer.caller.user).split("/")[-2]
    body = {"old_password": "the old words of viewer", "password": PASSWORD}
    assert here.put("/api/v1/me/password", body, content_type="application/json").status_code == 204
    assert [browser.get("/account/").status_code for browser in (here, elsewhere)] == [200, 302]
    assert redeem_sign_in_link(link) is None
    assert team.viewer("GET", "/me")["has_password"]
    assert signs_in("viewer", PASSWORD)


def test_guesses_at_the_old_password_are_refused_and_then_throttled(team):
    body = {"old_password": "a guess", "password": PASSWORD}
    for _ in range(4):
        assert "not your current password" in team.owner("PUT", "/me/password", body, 403)
    team.owner("PUT", "/me/password", body, 429)
    assert User.objects.get(username="owner").check_password("the old words of owner")


def test_only_an_admin_sets_a_first_password_without_an_old_one(team):
    team.admin("PUT", "/me/password", {"password": PASSWORD})
    team.admin("PUT", "/me/password", {"password": PASSWORD + "!"}, 403)
    team.admin("POST", "/users", {"username": "guest"})
    guest = team.with_token(team.admin("POST", "/tokens", {"name": "t", "user": "guest"})["token"])
    guest("PUT", "/me/password", {"password": PASSWORD}, 403)


def test_a_reset_signs_the_user_out_and_not_the_admin(team):
    admin, owner = team.admin.browser(), team.owner.browser()
    admin.put("/api/v1/users/owner/password", {"password": PASSWORD}, content_type="application/json")
    assert [browser.get("/account/").status_code for browser in (admin, owner)] == [200, 302]
    assert signs_in("owner", PASSWORD)


@pytest.mark.parametrize("by_admin", [True, False])
def test_a_new_password_ends_the_logins_of_the_old_one_but_no_token_that_was_made(team, client, by_admin):
    credentials = {"username": "owner", "password": "the old words of owner"}
    here, elsewhere = (
        team.with_token(client.post("/api/v1/login", credentials, "application/json").json()["token"]) for _ in range(2)
    )
    made = team.with_token(here("POST", "/tokens", {"name": "skyweb login"})["token"])
    if by_admin:
        team.admin("PUT", "/users/owner/password", {"password": PASSWORD})
    else:
        here("PUT", "/me/password", {"old_password": credentials["password"], "password": PASSWORD})
    elsewhere("GET", "/me", expect=401)
    here("GET", "/me", expect=401 if by_admin else 200)
    made("GET", "/me", expect=200)
    team.owner("GET", "/me", expect=200)  # Like `skyweb up`'s token, this one needed no password.


def test_a_service_account_never_gets_a_password(team):
    body = {"username": "robot", "service_account": True}
    assert "service account has none" in team.admin("POST", "/users", body | {"password": PASSWORD}, 400)
    team.admin("POST", "/users", body)
    assert "service account has none" in team.admin("PUT", "/users/robot/password", {"password": PASSWORD}, 400)


def test_each_change_is_audited_without_its_secret_parts(team):
    AuditEntry.objects.all().delete()
    team.admin("POST", "/users", {"username": "guest", "password": PASSWORD})
    team.admin("PATCH", "/users/guest", {"role": "viewer"})
    team.admin("PUT", "/users/guest/password", {"password": PASSWORD})
    team.admin("POST", "/workspaces", {"name": "side", "members": ["guest"]})
    team.admin("PATCH", "/workspaces/side", {"private": True, "members": []})
    team.admin("DELETE", "/workspaces/side")
    token = team.admin("POST", "/tokens", {"name": "ci", "user": "guest"})
    rotated = team.admin("POST", f"/tokens/{token['id']}/rotate")
    team.admin("DELETE", f"/tokens/{rotated['id']}")
    team.admin("PUT", "/secrets/KEY", {"value": PASSWORD})
    team.admin("DELETE", "/secrets/KEY")
    team.admin("DELETE", "/users/guest")
    team.admin("DELETE", "/users/admin", expect=409)
    entries = team.admin("GET", "/audit?actor=ADMIN")["entries"][::-1]
    assert [entry["action"] for entry in entries] == [
        *("user.create", "user.update", "password.reset"),
        *("workspace.create", "workspace.join", "workspace.update", "workspace.leave", "workspace.delete"),
        *("token.create", "token.rotate", "token.revoke", "secret.set", "secret.delete", "user.remove"),
    ]
    assert entries[1]["detail"] == "guest: role from 'user' to 'viewer'"
    assert PASSWORD not in str(entries) and token["token"] not in str(entries)


def test_the_audit_log_is_paged_and_for_admins(team):
    first = team.admin("GET", "/audit?action=user&limit=3")
    rest = team.admin("GET", f"/audit?action=user&limit=3&cursor={first['next']}")
    names = [entry["detail"].split()[0] for entry in first["entries"] + rest["entries"]]
    assert (names, rest["next"]) == (["viewer", "outsider", "teammate", "owner"], None)
    team.owner("GET", "/audit", expect=403)
