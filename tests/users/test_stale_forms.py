"""A form that was open while someone else made a change saves only what was edited in it."""

from html.parser import HTMLParser

import pytest

from jobs.models import Limit
from users.models import User, Workspace


class OpenForm(HTMLParser):
    """What a browser would send from a page's form with the key `edit` or `limit`."""

    def __init__(self, browser, path):
        super().__init__()
        self.browser, self.path, self.forms, self.name = browser, path, [], None
        self.read(browser.get(path).text)

    def read(self, page):
        self.forms = []
        self.feed(page)
        self.values = next((form for form in self.forms if form.get("form") in ("edit", "limit")), None)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.forms.append({})
        elif tag in ("select", "textarea"):
            self.name = given["name"]
        elif tag == "option" and "selected" in given:
            self.forms[-1][self.name] = given["value"]
        elif given.get("type") == "checkbox":
            self.forms[-1] |= {given["name"]: "on"} if "checked" in given else {}
        elif tag in ("input", "button") and "name" in given:
            self.forms[-1][given["name"]] = given.get("value", "")

    def handle_data(self, data):
        if self.lasttag == "textarea" and self.name:
            self.forms[-1][self.name], self.name = data.removeprefix("\n"), None

    def save(self, **edits):
        sent = {name: value for name, value in (self.values | edits).items() if value is not None}
        page = self.browser.post(self.path, sent, follow=True).text
        self.read(page)
        return page


@pytest.fixture(params=["page", "admin"])
def open_form(request, team):
    def of(row):
        kind = row._meta.model_name
        path = f"/{kind}s/{row}/" if request.param == "page" else f"/admin/users/{kind}/{row.id}/change/"
        return OpenForm(team.admin.browser(), path)

    return of


def state(team):
    user = team.admin("GET", "/users/owner")
    return user["role"], user["active"], user["email"]


def test_a_users_form_does_not_undo_a_demotion_or_a_deactivation(team, open_form):
    team.admin("PATCH", "/users/owner", {"role": "admin"})
    form = open_form(User.objects.get(username="owner"))
    team.admin("PATCH", "/users/owner", {"role": "viewer", "active": False})
    assert "not an email address" in form.save(email="mistyped")
    assert "Saved owner." in form.save(email="o@example.org")
    assert state(team) == ("viewer", False, "o@example.org")


def test_each_edit_of_a_users_form_is_saved(team, open_form):
    team.admin("PATCH", "/users/owner", {"email": "o@example.org"})
    open_form(User.objects.get(username="owner")).save(role="viewer", is_active=None, email="")
    assert state(team) == ("viewer", False, "")
    open_form(User.objects.get(username="owner")).save(is_active="on")
    assert state(team) == ("viewer", True, "")


def test_ones_own_form_keeps_an_address_that_an_admin_has_changed(team):
    form = OpenForm(team.owner.browser(), "/account/")
    team.admin("PATCH", "/users/owner", {"email": "o@example.org"})
    form.save()
    assert state(team) == ("user", True, "o@example.org")


def test_a_workspaces_form_does_not_open_it_again(team, open_form):
    team.admin("PATCH", "/workspaces/lab", {"private": False})
    form = open_form(Workspace.objects.get(name="lab"))
    closed = team.admin("PATCH", "/workspaces/lab", {"private": True, "members": ["owner"], "allowed_infra": []})
    assert "Saved lab." in form.save()
    assert team.admin("GET", "/workspaces/lab") == closed
    open_form(Workspace.objects.get(name="lab")).save(private=None, allowed_infra="any", members="")
    assert team.admin("GET", "/workspaces/lab") == closed | {"private": False, "allowed_infra": None, "members": []}


def test_an_edited_list_adds_and_removes_only_what_was_typed(team, open_form):
    team.admin("PATCH", "/workspaces/lab", {"allowed_infra": ["aws", "local", "slurm"]})
    form = open_form(Workspace.objects.get(name="lab"))
    team.admin("PATCH", "/workspaces/lab", {"members": ["admin", "owner"], "allowed_infra": ["local", "slurm"]})
    team.admin("DELETE", "/users/viewer")
    form.save(members="Teammate viewer,\r\noutsider", allowed_infra="AWS, local, ssh")
    saved = team.admin("GET", "/workspaces/lab")
    assert (saved["members"], saved["allowed_infra"]) == (["admin", "outsider"], ["local", "ssh"])


def test_a_form_that_does_not_say_what_it_showed_is_refused(team):
    before = state(team)
    reply = team.admin.browser().post("/users/owner/", {"form": "edit", "role": "admin", "is_active": "on"})
    assert reply.status_code == 409 and state(team) == before


def limits(team):
    return {one["for"]: (one["max_gpus"], one["max_jobs"]) for one in team.admin("GET", "/limits")["limits"]}


@pytest.mark.parametrize("path", ["/limits/?for=user+owner", "/admin/jobs/limit/{}/change/"])
def test_a_form_of_limits_does_not_raise_a_cap_again(team, path):
    team.admin("PATCH", "/limits", {"user": "owner", "max_gpus": 8, "max_jobs": 5})
    form = OpenForm(team.admin.browser(), path.format(Limit.objects.get().id))
    team.admin("PATCH", "/limits", {"user": "owner", "max_gpus": 1})
    form.save(max_jobs="")
    assert limits(team) == {"user owner": (1, None)}


def test_a_form_of_limits_that_is_turned_to_another_keeps_what_it_never_showed(team):
    team.admin("PATCH", "/limits", {"max_gpus": 8})
    team.admin("PATCH", "/limits", {"user": "owner", "max_jobs": 5})
    OpenForm(team.admin.browser(), "/limits/").save(who="user owner")
    assert limits(team) == {"each user": (8, None), "user owner": (8, 5)}
