"""Changing and deleting a destination. No test here sends to one."""

import pytest

from jobs.models import Destination
from jobs.notifications.actions import set_destination
from skyweb.spec import Overrides
from tests.jobs.schedules.test_schedules import hourly
from tests.support.pages import agree, form_with, question_of
from tests.support.receiver import SECRET
from users.encryption import unseal
from users.workspaces.actions import create_workspace

URL, NEW_URL, NEW_SECRET = "http://127.0.0.1/old", "http://127.0.0.1/new", "n" * 16


@pytest.fixture(autouse=True)
def hook(world, client):
    create_workspace(world.admin, "lab", private=True)
    client.force_login(world.admin.user)
    return set_destination(world.admin, "hook", URL, SECRET, "lab")


def stored():
    destination = Destination.objects.get()
    return (*unseal(destination.sealed_address), destination.workspace and destination.workspace.name)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"url": NEW_URL, "secret": NEW_SECRET, "workspace": None}, (NEW_URL, NEW_SECRET, "lab")),
        ({"secret": NEW_SECRET}, (URL, NEW_SECRET, "lab")),
        ({"url": NEW_URL}, (NEW_URL, SECRET, "lab")),
        ({"url": "json://127.0.0.1/"}, ("json://127.0.0.1/", "", "lab")),
        ({"all_workspaces": True}, (URL, SECRET, None)),
        ({"workspace": "default"}, (URL, SECRET, "default")),
        ({"workspace": "default", "all_workspaces": True}, None),
        ({"workspace": ""}, None),
    ],
)
def test_setting_it_again_keeps_what_is_not_given(client, body, expected):
    reply = client.put("/api/v1/destinations/hook", body, content_type="application/json")
    assert (reply.status_code == 200, stored()) == (bool(expected), expected or (URL, SECRET, "lab"))


@pytest.mark.parametrize("path", ["/destinations/hook/edit/", "/admin/jobs/destination/{}/change/"])
def test_the_form_changes_the_secret_alone_and_asks_before_it_widens(client, hook, path):
    form = form_with(client, path.format(hook.id), "Save")
    form.send(secret=NEW_SECRET)
    asked = form.send(workspace="")
    assert "every workspace" in question_of(asked).title and stored() == (URL, NEW_SECRET, "lab")
    agree(asked)
    assert stored() == (URL, NEW_SECRET, None)


def test_adding_does_not_replace(client):
    page = form_with(client, "/destinations/", "Add").send(name="Hook", url=NEW_URL, secret=NEW_SECRET)
    assert "has this name already" in page.text and stored() == (URL, SECRET, "lab")


def test_deleting_or_moving_it_names_the_schedules_that_it_stops(world, client, hook):
    hourly(world, "name: nightly\nrun: a", launch={"workspace": "lab", "overrides": Overrides(notify="hook")})
    replies = [
        client.get("/api/v1/destinations/hook/losses"),
        form_with(client, "/destinations/hook/edit/", "Save").send(workspace="default"),
        client.post("/admin/jobs/destination/", {"action": "delete", "_selected_action": hook.id}),
        form_with(client, "/destinations/", "Delete").send(),
    ]
    assert all("(nightly) uses it, and its runs will be refused" in reply.text for reply in replies)
    assert stored() == (URL, SECRET, "lab")
    agree(replies[-1])
    assert not Destination.objects.exists()
