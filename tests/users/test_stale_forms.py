"""A form that was open while someone else made a change saves only what was edited in it."""

import pytest

from tests.support.pages import agree, form_with, forms_of, question_of
from users.models import User, Workspace


@pytest.fixture(params=["page", "admin"])
def open_form(request, team):
    def of(row):
        kind = row._meta.model_name
        path = f"/{kind}s/{row}/" if request.param == "page" else f"/admin/users/{kind}/{row.id}/change/"
        return form_with(team.admin.browser(), path, "Save")

    return of


def state(team):
    user = team.admin("GET", "/users/owner")
    return user["role"], user["active"], user["email"]


def test_a_users_form_does_not_undo_a_demotion_or_a_deactivation(team, open_form):
    team.admin("PATCH", "/users/owner", {"role": "admin"})
    form = open_form(User.objects.get(username="owner"))
    team.admin("PATCH", "/users/owner", {"role": "viewer", "active": False})
    refused = form.send(email="mistyped")
    assert "not an email address" in refused.text
    next(one for one in forms_of(refused) if one.button("Save")).send(email="o@example.org")
    assert state(team) == ("viewer", False, "o@example.org")


def test_each_edit_of_a_users_form_is_saved(team, open_form):
    team.admin("PATCH", "/users/owner", {"email": "o@example.org"})
    agree(open_form(User.objects.get(username="owner")).send(role="viewer", is_active=None, email=""))
    assert state(team) == ("viewer", False, "")
    open_form(User.objects.get(username="owner")).send(is_active="on")
    assert state(team) == ("viewer", True, "")


def test_ones_own_form_keeps_an_address_that_an_admin_has_changed(team):
    form = form_with(team.owner.browser(), "/account/", "Save")
    team.admin("PATCH", "/users/owner", {"email": "o@example.org"})
    form.send()
    assert state(team) == ("user", True, "o@example.org")


def test_a_workspaces_form_does_not_open_it_again(team, open_form):
    team.admin("PATCH", "/workspaces/lab", {"private": False})
    form = open_form(Workspace.objects.get(name="lab"))
    closed = team.admin("PATCH", "/workspaces/lab", {"private": True, "members": ["owner"], "allowed_infra": []})
    assert form.send().status_code == 302
    assert team.admin("GET", "/workspaces/lab") == closed
    open_form(Workspace.objects.get(name="lab")).send(private=None, allowed_infra="any", members="")
    assert team.admin("GET", "/workspaces/lab") == closed | {"private": False, "allowed_infra": None, "members": []}


def test_members_are_merged_and_another_conflict_is_asked_about(team, open_form):
    team.admin("PATCH", "/workspaces/lab", {"allowed_infra": ["aws", "local", "slurm"]})
    form = open_form(Workspace.objects.get(name="lab"))
    team.admin("PATCH", "/workspaces/lab", {"members": ["admin", "owner"], "allowed_infra": ["local", "slurm"]})
    team.admin("DELETE", "/users/viewer")
    asked = form.send(members="Teammate viewer,\r\noutsider", allowed_infra="local, ssh")
    assert question_of(asked).losses == ["“Allowed infra” is now “local, slurm”. Your edit replaces that."]
    agree(asked)
    saved = team.admin("GET", "/workspaces/lab")
    assert (saved["members"], saved["allowed_infra"]) == (["admin", "outsider"], ["local", "ssh"])


def test_a_form_that_does_not_say_what_it_showed_is_refused(team):
    before = state(team)
    reply = team.admin.browser().post("/users/owner/", {"form": "edit", "role": "admin", "is_active": "on"})
    assert reply.status_code == 409 and state(team) == before
