"""Creating, rotating, revoking and verifying tokens."""

from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.db.models import F
from django.utils import timezone

from jobs.models import Job
from users.models import Token
from users.tokens.verify import caller_for_token


def age(token_id, field, **span):
    Token.objects.filter(id=token_id).update(**{field: F(field) - timedelta(**span)})


def test_a_token_is_shown_once_and_stored_hashed(team):
    made = team.viewer("POST", "/tokens", {"name": "laptop"}, 201)
    assert made["token"].startswith("sky_")
    assert team.with_token(made["token"])("GET", "/me")["username"] == "viewer"
    assert made["token"][4:] not in str([team.viewer("GET", "/tokens"), *Token.objects.values()])


def test_only_an_admin_reaches_another_users_tokens(team):
    made = team.admin("POST", "/tokens", {"name": "ci", "user": "owner"})
    team.teammate("POST", "/tokens", {"name": "ci", "user": "owner"}, 403)
    team.teammate("POST", "/tokens", {"name": "ci", "user": "teammate"}, 201)
    team.teammate("GET", "/tokens?user=owner", expect=403)
    team.teammate("GET", "/tokens?all_users=true", expect=403)
    team.teammate("POST", f"/tokens/{made['id']}/rotate", expect=404)
    team.teammate("DELETE", f"/tokens/{made['id']}", expect=404)
    assert {token["user"] for token in team.admin("GET", "/tokens")["tokens"]} == {"admin"}
    assert [token["name"] for token in team.admin("GET", "/tokens?user=owner")["tokens"]] == ["ci", "test"]
    assert len(team.admin("GET", "/tokens?all_users=true")["tokens"]) == 7


def test_an_expired_token_is_refused_and_rotation_gives_as_long_a_life(team):
    old = team.owner("POST", "/tokens", {"name": "ci", "expires_in": 3600})
    age(old["id"], "created_at", hours=2)
    age(old["id"], "expires_at", hours=2)
    team.with_token(old["token"])("GET", "/me", expect=401)
    assert team.owner("GET", "/tokens")["tokens"][0]["status"] == "expired"
    new = Token.objects.get(id=team.owner("POST", f"/tokens/{old['id']}/rotate")["id"])
    assert (new.name, new.status, round((new.expires_at - new.created_at) / timedelta(hours=1))) == ("ci", "active", 1)


def test_rotation_and_revocation_end_a_token_for_good(team):
    old = team.owner("POST", "/tokens", {"name": "ci"})
    new = team.with_token(old["token"])("POST", f"/tokens/{old['id']}/rotate", expect=201)
    team.with_token(old["token"])("GET", "/me", expect=401)
    assert team.with_token(new["token"])("DELETE", f"/tokens/{new['id']}")["status"] == "revoked"
    team.with_token(new["token"])("GET", "/me", expect=401)
    team.owner("POST", f"/tokens/{new['id']}/rotate", expect=409)


def test_bad_requests_for_a_token_are_refused(team):
    for body, status in [({"name": " "}, 400), ({"name": "x" * 101}, 400), ({"name": "a\nb"}, 400)]:
        team.owner("POST", "/tokens", body, status)
    for seconds in (0, -1, 1e300):
        team.owner("POST", "/tokens", {"name": "ci", "expires_in": seconds}, 422)
    team.admin("PATCH", "/users/owner", {"active": False})
    assert "deactivated" in team.admin("POST", "/tokens", {"name": "ci", "user": "owner"}, 409)


def test_last_use_is_written_at_most_once_a_minute(team, django_assert_num_queries):
    token = Token.objects.get(user__username="owner")
    with django_assert_num_queries(3):
        caller_for_token(team.owner.token)
    with django_assert_num_queries(2):
        caller_for_token(team.owner.token)
    age(token.id, "last_used_at", minutes=5)
    before = timezone.now()
    caller_for_token(team.owner.token)
    token.refresh_from_db()
    assert token.last_used_at >= before


def test_a_token_works_when_its_last_use_cannot_be_written(team):
    def full_disk(execute, sql, *rest):
        if sql.startswith("UPDATE"):
            raise OperationalError("database or disk is full")
        return execute(sql, *rest)

    with connection.execute_wrapper(full_disk):
        assert caller_for_token(team.owner.token).user.username == "owner"


@pytest.mark.parametrize("owner", ["owner", "admin"])
def test_a_jobs_token_has_no_hold_on_accounts_or_secrets(team, owner):
    actor = getattr(team, owner)
    actor("PUT", "/secrets/KEY", {"value": "words", "workspace": "lab"})
    actor("POST", "/pools", {"name": "desk", "workspace": "lab"})
    token_id = actor("GET", "/tokens")["tokens"][0]["id"]
    job = team.job(actor.launch(workspace="lab"))
    password = {"password": "quite some new words"}
    for request in [
        ("POST", "/tokens", {"name": "t"}),
        ("POST", "/pools/desk/tokens", {}),
        ("GET", "/tokens", None),
        ("POST", f"/tokens/{token_id}/rotate", None),
        ("DELETE", f"/tokens/{token_id}", None),
        ("PUT", "/me/password", password | {"old_password": "the old words of owner"}),
        ("PUT", f"/users/{owner}/password", password),
        ("PATCH", f"/users/{owner}", {"email": "a@example.org"}),
        ("POST", "/users", {"username": "guest"}),
        ("DELETE", "/users/teammate", None),
        ("PATCH", "/workspaces/lab", {"private": False}),
        ("PUT", "/secrets/KEY", {"value": "other"}),
        ("DELETE", "/secrets/KEY?workspace=lab", None),
        ("GET", "/audit", None),
    ]:
        job(*request, 403)
    assert [workspace["name"] for workspace in job("GET", "/workspaces")["workspaces"]] == ["lab"]
    assert "default" not in job("GET", "/me")["workspaces"]


def test_a_jobs_token_can_name_the_shared_pool_and_stays_in_its_workspace(team, world):
    job = team.job(team.owner.launch(workspace="lab"))
    child = world.job(job.launch(pool="default"))
    assert (child["pool"], child["workspace"]) == ("default", "lab")
    job("POST", "/jobs", {"yaml": "run: work", "pool": "default", "workspace": "default"}, 404)


def test_a_jobs_token_is_of_no_use_when_a_restore_gives_its_id_to_another_job(team, world):
    agent, job_id = world.join("box"), world.submit("run: work\napi_server_access: true", team.outsider.caller)
    [assignment] = agent.assignments.values()
    forgotten = team.with_token(assignment.secrets["SKYWEB_TOKEN"])
    assert forgotten("GET", "/me")["username"] == "outsider"
    Job.objects.filter(id=job_id).update(owner=team.owner.caller.user, submitted_at=world.now + timedelta(hours=1))
    forgotten("GET", "/me", expect=401)
