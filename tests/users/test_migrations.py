"""The data migrations of `users`."""

from importlib import import_module

from django.apps import apps
from django.contrib.auth.base_user import AbstractBaseUser
from django.test import Client

from users.models import Token, User
from users.signin.links import create_sign_in_link
from users.tokens.issue import digest_of, issue_token


def test_stored_sign_ins_are_marked_and_a_deactivated_users_sessions_end(team):
    team.owner("POST", "/tokens", {"name": "skyweb login"})
    signed_in = [issue_token(team.owner.caller.user, name) for name in ("skyweb login", "sky api login", "skyweb up")]
    left, stayed, link = team.viewer.browser(), team.owner.browser(), create_sign_in_link(team.viewer.caller.user)
    Token.objects.update(is_sign_in=False)
    User.objects.filter(username="viewer").update(is_active=False)

    import_module("users.migrations.0004_sign_ins_and_deactivations").fill(apps, None)

    marked = Token.objects.filter(is_sign_in=True).values_list("digest", flat=True)
    assert set(marked) == set(map(digest_of, signed_in))
    team.admin("PATCH", "/users/viewer", {"active": True})
    assert [one.get("/api/v1/me").status_code for one in (left, stayed)] == [401, 200]
    assert Client().get(link).status_code == 403
    owner = User.objects.get(username="owner")  # Sessions signed by Django's own method must stay valid.
    assert owner.get_session_auth_hash() == AbstractBaseUser.get_session_auth_hash(owner)
