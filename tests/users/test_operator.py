"""Commands that are run on the server's machine."""

import pytest
from django.core.management import CommandError, call_command

from users.models import AuditEntry, User
from users.signin.links import create_sign_in_link, redeem_sign_in_link

PASSWORD = "quite some new words"


def last_entry():
    return AuditEntry.objects.values_list("actor", "action", "detail").latest("id")


def change_password(monkeypatch, username, *typed):
    answers = iter(typed)
    monkeypatch.setattr("users.management.commands.changepassword.getpass", lambda prompt: next(answers))
    call_command("changepassword", username)


def test_a_new_admin_is_audited_and_has_a_proper_name(team):
    call_command("createsuperuser", "--noinput", "--username=second")
    assert last_entry() == ("skyweb manage", "user.create", "second (admin)")
    for name, why in [("=1+1", "letters, digits"), ("OWNER", "already taken")]:
        with pytest.raises(CommandError, match=why):
            call_command("createsuperuser", "--noinput", f"--username={name}")


def test_a_new_admin_may_have_an_email_address(team, monkeypatch):
    call_command("createsuperuser", "--noinput", "--username=second", "--email=second@team.test")
    monkeypatch.setenv("DJANGO_SUPERUSER_EMAIL", "third@team.test")
    call_command("createsuperuser", "--noinput", "--username=third")
    for name in ("second", "third"):
        assert User.objects.get(username=name).email == f"{name}@team.test"
    with pytest.raises(CommandError, match="valid email"):
        call_command("createsuperuser", "--noinput", "--username=fourth", "--email=fourth")


def test_a_new_password_is_audited_and_ends_unused_links(team, monkeypatch):
    link = create_sign_in_link(team.owner.caller.user).split("/")[-2]
    change_password(monkeypatch, "OWNER", PASSWORD, PASSWORD)
    assert User.objects.get(username="owner").check_password(PASSWORD)
    assert last_entry() == ("skyweb manage", "password.reset", "owner")
    assert redeem_sign_in_link(link) is None


def test_a_password_is_held_to_the_same_rules(team, monkeypatch):
    team.admin("POST", "/users", {"username": "nightly", "service_account": True})
    for name, typed, why in [
        ("owner", [PASSWORD, "other"], "differ"),
        ("owner", ["password123"] * 2, "too common"),
        ("nightly", [PASSWORD] * 2, "service account"),
        ("nobody", [], "no user named"),
    ]:
        with pytest.raises(CommandError, match=why):
            change_password(monkeypatch, name, *typed)
    assert last_entry()[1] == "user.create"
