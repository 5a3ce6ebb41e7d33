"""Credentials created with a token end when it does, unless that token is a person's own sign-in."""

import base64
import hashlib
import json
import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client, RequestFactory
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from pools.models import JoinToken
from skyweb.base.errors import Forbidden
from skyweb.client.login import saved_login
from skyweb.up import first_run
from users.models import Token
from users.signin.authentication import authenticate_request
from users.signin.links import create_sign_in_link
from users.tokens.actions import create_token
from users.tokens.issue import digest_of, new_secret
from users.tokens.revoke import revoke_tokens
from users.tokens.verify import caller_for_token


def make(team, maker, **fields):
    reply = maker("POST", "/tokens", {"name": "made", **fields})
    actor = team.with_token(reply["token"])
    actor.id, actor.reply = reply["id"], reply
    return actor


def rotate(team, maker, token_id):
    return team.with_token(maker("POST", f"/tokens/{token_id}/rotate")["token"])


def log_in(team, name="owner"):
    body = {"username": name, "password": f"the old words of {name}"}
    return team.with_token(Client().post("/api/v1/login", body, "application/json").json()["token"])


def open_link(maker, browser=None):
    browser = browser or Client()
    browser.get(maker("POST", "/login-links")["url"])
    return browser


def approve(team, browser):
    secret = new_secret()
    browser.post(f"/login/cli/{digest_of(secret)}/")
    return team.with_token(secret)


def approve_sky(team, browser):
    challenge = base64.urlsafe_b64encode(hashlib.sha256(b"verifier").digest()).decode().rstrip("=")
    browser.post(f"/sky/auth/authorize?code_challenge={challenge}")
    grant = Client().get("/sky/api/v1/auth/token?code_verifier=verifier").json()["token"]
    return team.with_token(json.loads(base64.b64decode(grant))["cookies"]["skyweb_sky_token"])


def works(credential):
    if isinstance(credential, Client):
        return credential.get("/api/v1/me").status_code == 200
    return caller_for_token(credential.token) is not None


def all_made_with(team, first):
    """Creates credentials from a token in every possible way, directly and through other credentials."""
    browser, child = open_link(first), make(team, first)
    page = browser.post("/tokens/", {"form": "token", "name": "page", "days": 0}, follow=True).text
    by_cookie = browser.post("/api/v1/tokens", {"name": "cookie"}, "application/json").json()
    terminal = approve(team, browser)
    made = {
        "created": child,
        "created in turn": make(team, make(team, child)),
        "rotated": rotate(team, first, make(team, log_in(team)).id),
        "rotated by itself": rotate(team, own := make(team, first), own.id),
        "session": browser,
        "session of a session": open_link(terminal),
        "made on the page": team.with_token(re.search(r"sky_\w{48}", page)[0]),
        "made by cookie": team.with_token(by_cookie["token"]),
        "skyweb login": terminal,
        "made with skyweb login": make(team, terminal),
        "sky api login": approve_sky(team, browser),
    }
    assert all(map(works, made.values()))
    return made


@pytest.fixture
def pass_time(monkeypatch):
    def by(**span):
        later = timezone.now() + timedelta(**span)
        monkeypatch.setattr(timezone, "now", lambda: later)

    return by


@pytest.mark.parametrize("end", ["expiry", "revocation", "logout", "rotation", "deletion"])
def test_all_that_was_made_with_a_token_ends_with_it(team, pass_time, end):
    first = make(team, team.owner, expires_in=600)
    made, link, sibling = all_made_with(team, first), first("POST", "/login-links")["url"], make(team, team.owner)
    {
        "expiry": lambda: pass_time(seconds=601),
        "revocation": lambda: team.admin("DELETE", f"/tokens/{first.id}"),
        "logout": lambda: first("POST", "/logout"),
        "rotation": lambda: first("POST", f"/tokens/{first.id}/rotate"),
        "deletion": lambda: Token.objects.filter(id=first.id).delete(),
    }[end]()
    assert [way for way, credential in made.items() if works(credential)] == []
    assert Client().get(link).status_code == 403
    assert works(sibling) and works(team.owner)


def test_an_open_stream_finds_that_its_session_has_ended(team):
    first = make(team, team.owner)
    request = RequestFactory().get("/")
    request.COOKIES["skyweb_session"] = open_link(first).cookies["skyweb_session"].value
    assert authenticate_request(request).user.username == "owner"
    first("POST", "/logout")
    assert authenticate_request(request) is None


def test_what_a_persons_own_sign_in_makes_outlives_it(team, settings, tmp_path, monkeypatch):
    settings.HOME = tmp_path
    monkeypatch.setenv("SKYWEB_HOME", str(tmp_path))
    first_run.save_client_file("http://127.0.0.1:1", team.admin.caller.user)
    printed = Client()
    printed.get(create_sign_in_link(team.admin.caller.user))
    for own in (
        log_in(team),
        approve(team, team.owner.browser()),
        approve_sky(team, team.owner.browser()),
        approve(team, open_link(log_in(team))),
        approve(team, printed),
        rotate(team, old := log_in(team), old("GET", "/tokens")["tokens"][0]["id"]),
        team.with_token(saved_login()[1]),
    ):
        token, browser = make(team, own), open_link(own)
        own("POST", "/logout")
        assert (works(own), works(token), works(browser), token.reply["expires_at"]) == (False, True, True, None)


def test_a_token_says_what_it_ends_with(team):
    first = make(team, team.owner, expires_in=600)
    longer, shorter = (make(team, first, expires_in=seconds).reply for seconds in (3600, 60))
    assert shorter["expires_at"] < longer["expires_at"] == first.reply["expires_at"]
    assert longer["parent_id"] == first.id and f"ends with token {first.id}" in longer["warnings"][0]
    own = make(team, log_in(team)).reply
    assert (own["parent_id"], own["warnings"]) == (None, [])


def test_a_token_gains_nothing_by_rotating_itself(team):
    first = make(team, log_in(team), expires_in=600)
    second = first("POST", f"/tokens/{first.id}/rotate")
    third = team.with_token(second["token"])("POST", f"/tokens/{second['id']}/rotate")
    assert third["expires_at"] == first.reply["expires_at"] and works(team.with_token(third["token"]))
    team.owner("DELETE", f"/tokens/{first.id}")
    assert not works(team.with_token(third["token"]))


def test_a_token_cannot_rotate_one_that_it_ends_with(team):
    first = make(team, team.owner)
    last = make(team, make(team, first))
    assert "Sign in" in last("POST", f"/tokens/{first.id}/rotate", expect=409)
    assert works(first) and works(last)


def test_a_token_that_is_revoked_during_a_request_makes_nothing(team):
    first = make(team, team.owner)
    caller = caller_for_token(first.token)
    first("POST", "/logout")
    with pytest.raises(Forbidden):
        create_token(caller, "late")


@pytest.mark.parametrize("change", [("DELETE", "/users/owner"), ("PATCH", "/users/owner", {"active": False})])
def test_a_token_for_someone_else_ends_when_its_makers_account_does(team, change):
    team.admin("PATCH", "/users/owner", {"role": "admin"})
    bound, lasting = (make(team, maker, user="teammate") for maker in (make(team, team.owner), log_in(team)))
    further = make(team, bound)
    team.admin(*change)
    assert (works(bound), works(further), works(lasting)) == (False, False, True)


def test_a_password_frees_a_browser_from_the_token_and_leaves_its_old_cookie_behind(team):
    first = make(team, team.owner)
    browser, copy = open_link(first), Client()
    copy.cookies["skyweb_session"] = browser.cookies["skyweb_session"].value
    browser.post("/login/", {"username": "owner", "password": "the old words of owner"})
    first("POST", "/logout")
    assert works(browser) and not works(copy)


def test_jobs_and_schedules_go_on(team, world):
    first = make(team, team.owner)
    job_id = first.launch()
    first("POST", "/schedules", {"yaml": "run: work", "cron": "0 * * * *"})
    first("POST", "/logout")
    world.join("box")
    assert world.status(job_id) == "RUNNING" and works(team.job(job_id))
    assert len(team.owner("GET", "/schedules")["schedules"]) == 1


def test_sessions_and_links_do_not_come_back_with_a_deactivated_user(team):
    idle, link, bystander = team.owner.browser(), team.owner("POST", "/login-links")["url"], team.viewer.browser()
    team.admin("PATCH", "/users/owner", {"active": False})
    team.admin("PATCH", "/users/owner", {"active": True})
    assert not works(idle)
    assert Client().get(link).status_code == 403
    assert works(bystander) and works(team.owner) and works(open_link(team.owner))


def test_a_join_token_ends_with_the_token_too_and_its_workers_stay(team, world):
    first = make(team, team.owner, expires_in=600)
    first("POST", "/pools", {"name": "desk"})
    bound, lasting = (maker("POST", "/pools/desk/tokens", {}) for maker in (make(team, first), team.owner))
    assert bound["expires_at"] == first.reply["expires_at"] < lasting["expires_at"]
    worker = world.join("box", "desk")
    first("POST", "/logout")
    assert list(JoinToken.objects.exclude(revoked_at=None).values_list("id", flat=True)) == [bound["id"]]
    team.owner.launch(pool="desk")
    world.settle()
    assert worker.assignments


def test_a_chain_of_tokens_longer_than_a_batch_is_revoked_whole(team, monkeypatch):
    monkeypatch.setattr("users.tokens.revoke.BATCH_SIZE", 2)
    chain = [team.owner("POST", "/tokens", {"name": "first"})]
    for _ in range(4):
        chain.append(team.with_token(chain[-1]["token"])("POST", "/tokens", {"name": "child"}))
    team.owner("DELETE", f"/tokens/{chain[0]['id']}")
    assert not any(caller_for_token(made["token"]) for made in chain)
    assert caller_for_token(team.owner.token)


def test_revoking_a_token_without_children_does_not_read_other_tokens(team):
    revoked, busy = make(team, team.owner), Token.objects.get(id=make(team, team.owner).id)
    Token.objects.bulk_create(Token(user_id=busy.user_id, parent=busy, digest=str(number)) for number in range(2000))
    with CaptureQueriesContext(connection) as made:
        assert revoke_tokens([revoked.id]) == 1
    selects, rows_read = [query["sql"] for query in made if query["sql"].startswith("SELECT")], 0
    with connection.cursor() as cursor:
        for select in selects:
            cursor.execute(select)
            rows_read += len(cursor.fetchall())
    assert selects and rows_read < 10
