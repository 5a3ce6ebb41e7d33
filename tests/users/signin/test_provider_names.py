"""Any name from a proxy gets an account of its own, which works wherever a username goes."""

from html import unescape
from importlib import import_module
from ipaddress import ip_network
from urllib.parse import quote

import pytest
from django.apps import apps
from django.test import Client
from django.urls import reverse

from skyweb.base.config.signin_settings import Proxy
from users import usernames
from users.models import User

KEPT = ["d'test@example.org", "lab\\tester", "idp|4711", "परीक्षक", "voilà", "a_b.org#EXT#@c.org", "idp:ada", "HOST$"]
CHANGED = ["Ada King", "https://id.test/ada", "x" * 200, "=1+1", "<b>", "..", "می\u200cخواهم", "a%2Fb", "🙂"]
LOOK_ALIKES = [
    ("d'test@example.org", "d-test@example.org", "dtest@example.org", "d’test@example.org"),
    ("kate", "\u212aate", "\uff4bate", "kate\u00a0", "kate\ufe0f", "ka\u200bte"),
    ("strasse", "straße", "\u017ftrasse"),
    ("परीक्षक", "परिक्षक", "पर-क-षक"),
    ("Ada King", "Ada-King", "Ada/King", "Ada  King", usernames.with_digest("Ada King")),
    ("x" * 200, "x" * 201, "x" * 100),
    ("xà", "xÅ"),
]


@pytest.fixture(autouse=True)
def header_mode(db, settings):
    settings.PROXY = Proxy((ip_network("127.0.0.1"),), user_header="X-Forwarded-User")


def browser_of(name):
    return Client(headers={"X-Forwarded-User": name.encode().decode("latin-1")})


def account_of(name):
    return browser_of(name).get("/api/v1/me").json()["username"]


def test_a_name_is_kept_if_it_can_be_a_username():
    assert [account_of(name) for name in KEPT] == KEPT
    assert (
        account_of("Ada King") == "Ada-King~c8c09cd6d293a3e9"
    )  # The digest must never change, or people would lose accounts.


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", LOOK_ALIKES)
def test_look_alikes_each_keep_an_account_of_their_own(names, order):
    first = {name: account_of(name) for name in names[::order]}
    assert len(set(first.values())) == len(names)
    assert {name: account_of(name) for name in names} == first


def test_case_and_the_composition_of_accents_do_not_matter():
    for one, other in [("Élodie", "e\u0301lodie"), ("Ada King", "ADA king")]:
        assert account_of(one) == account_of(other)


def test_an_account_whose_name_lost_its_last_byte_is_still_its_users():
    stored = {"Hà": "HÃ", "m.calà": "m.calÃ", "CAUÃ": "CAUÃ", "irmã": "irmã", "José": "José"}
    for username in stored.values():
        account_of(username)
    import_module("users.migrations.0007_names_that_end_with_a_grave").repair(apps, None)
    count = User.objects.count()
    assert [account_of(name) for name in stored] == list(stored) and User.objects.count() == count


def test_the_names_work_in_pages_the_api_filters_and_csv(world):
    admin = browser_of("admin")

    def send(client, method, path, body=""):
        reply = getattr(client, method)(f"/api/v1{path}", body, content_type="application/json")
        assert reply.status_code < 300, reply.text
        return reply.json()

    send(admin, "post", "/workspaces", {"name": "lab"})
    accounts = {name: account_of(name) for name in KEPT + CHANGED}
    for name, username in accounts.items():
        jobs = send(browser_of(name), "post", "/jobs", {"yaml": "run: work"})["job_ids"]
        listed = admin.get("/api/v1/jobs", {"user": username}).json()["jobs"]
        assert [(job["job_id"], job["user"]) for job in listed] == [(jobs[0], username)]
        assert send(admin, "patch", f"/users/{quote(username)}", {})["username"] == username
        assert username in send(admin, "put", f"/workspaces/lab/members/{quote(username)}")["members"]
        assert username in unescape(admin.get(reverse("user", args=[username])).text)

    header, *rows = admin.get("/api/v1/users.csv").content.splitlines()
    rows = [row for row in rows if not row.startswith(b"admin,")]
    for user in User.objects.exclude(username="admin"):
        user.username = f"earlier-{user.id}"
        user.save()
    created = admin.post("/api/v1/users.csv", b"\n".join([header, *rows]), "text/csv").json()["created"]
    assert set(accounts.values()) <= set(created)
    count = User.objects.count()
    assert {name: account_of(name) for name in accounts} == accounts
    assert User.objects.count() == count
