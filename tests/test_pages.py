"""Rules for every page, form and button of the dashboard and the admin. They are found by following links."""

import re
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django import forms
from django.db import connection
from django.test import Client
from django.urls import get_resolver, resolve

from jobs.actions.submit import Launch
from jobs.queue.actions import set_limit
from jobs.schedules.actions import Timing, create_schedule, set_paused
from pools.maintenance.actions import drain
from pools.models import Pool, Worker
from skyweb.base.web.forms import TracksEdits
from tests.support.access_cases import CHANGE, rolled_back
from tests.support.outputs import save
from tests.support.pages import NOT_PAGES, agree, crawl, forms_of, question_of
from tests.test_access import ROWS, access  # noqa: F401 (fixture)

pytestmark = [pytest.mark.slow, pytest.mark.both_databases]

# Pages that a redirect, a notification or the command line leads to.
NOT_LINKED = {"array", "agent-bundle", "join-pool", "open-link", "login", "login-link", "admin-login"}
NOT_LINKED |= {"admin-password-change"}
NOT_PRESSED = {"login", "logout", "admin-logout", "approve-login", "read-file"}  # Signing in and out, and a script's.
# The buttons that act without a question, because they only add something, or can be undone.
HARMLESS = {
    *("Launch", "Retry", "Hold", "Release", "Set the priority", "Pause", "Resume", "Lift the lock-out"),
    *("Add a machine", "Add user", "Add workspace", "Create", "Create volume", "Make token", "Store"),
    *("Turn preemption on", "Cancel the drain", "Send a test", "add-infra: Save"),
    *("hold_jobs", "release_jobs", "pause", "resume", "undrain", "lift", "unlock", "send_a_test"),
    *("allow_preemption", "stop_preemption", "export", "export_with_hashes"),
}
# The forms that need not track edits, because they only choose what to show, or make something new.
EDIT_NOTHING = {
    *("ChooseWhom", "ListQuery", "PlaceForm", "PoolChoice", "ReportForm"),
    *("LaunchForm", "RetryForm", "PriorityForm", "JobActionForm", "PasswordForm", "ChangePassword", "SetSecret"),
    *("AddDestination", "ImportUsers", "NewEmptyPool", "NewInfra", "NewPoolFile", "NewSchedule", "NewToken"),
    *("NewUser", "NewVolume", "NewWorkspace"),
}
TYPED = {"password": "a long new phrase", "yaml": "run: work", "url": "http://127.0.0.1/", "priority": "1"}


@pytest.fixture
def pages(access):  # noqa: F811
    """The responses of the pages that an admin can reach: a few for each route and set of parameters."""
    access.create_lab()
    admin, bench = access.callers["admin"], Pool.objects.get(name="bench")
    for scope in (None, bench, Worker.objects.get(name="shared")):
        drain(admin, scope, at=access.world.now + timedelta(days=1))
    set_paused(admin, create_schedule(admin, Launch("run: work"), Timing("@daily"))[0].id, True)
    set_limit(admin, "owner", None, {"max_gpus": 4})
    save(access.names["ended"], {"result": ""})
    for _ in range(10):
        Client().post("/login/", {"username": "bystander", "password": "wrong"})
    client = Client()
    client.force_login(access.callers["admin"].user)
    client.cookies["skyweb_zone"] = "Asia/Tokyo"
    found = []

    def fetch(url):
        response = client.get(url, follow=True)
        assert response.status_code == 200, url
        found.append(response)
        return response.text

    crawl(fetch, per_route=5)
    return found


def test_every_page_is_linked_to_uncached_and_in_the_readers_words(pages):
    faults = set()
    for page in pages:
        path = page.wsgi_request.path
        if ("no-store" not in page["Cache-Control"] and 'id="file-form"' not in page.text) or "HX-Request" not in page[
            "Vary"
        ]:
            faults.add(f"{path} may be cached")
        labels = " ".join(re.findall(r"<(?:label|legend|button|option|th)\b[^>]*>([^<]*)", page.text))
        text = re.sub(r"<(pre|code|textarea|time|title)\b.*?</\1>|<[^>]*>", " ", page.text, flags=re.S)
        faults |= {f"{path} has the label {one}" for one in re.findall(r"(?<![\w-])--[a-z]+|num_jobs", labels)}
        faults |= {f"{path} shows {one}" for one in re.findall(r"`.{0,30}|Django admin\w+", text)}
        faults |= {f"{path} has {one}" for one in re.findall(r"data-confirm|hx-confirm|<button[^>]*hx-post", page.text)}
        faults |= {f"{path} shows {one}" for one in re.findall(r".{0,30}\d\d:\d\d UTC", text)}
    assert not faults, "\n".join(sorted(faults))
    assert _routes_of("GET") - {page.resolver_match.url_name for page in pages} == NOT_LINKED


def test_every_button_asks_first_or_is_harmless_and_ends_with_a_redirect(pages):
    at_once, pressed, faults = set(), set(), []
    for form, button, chosen in _buttons(pages):
        match = resolve(urlsplit(form.url(button)).path)
        label = chosen.get("action") or button.text.strip()
        name = f"{match.url_name}: {label}" if label in ("Save", "Apply") else label
        pressed.add(match.url_name)
        with rolled_back():
            response, wrote = _watch(form.send, button, **_fill_in(form) | chosen)
            if wrote:
                at_once.add(name)
            elif question_of(response):
                response, wrote = _watch(agree, response)
            if wrote and response.status_code != 302 and "attachment" not in response.get("Content-Disposition", ""):
                faults.append(f"a reload would repeat {name}")
    assert not faults
    assert at_once - HARMLESS == set()
    assert _routes_of("POST") - pressed == NOT_PRESSED


def test_every_edit_form_keeps_a_newer_change(pages):
    checked = set()
    for form, button, _ in _buttons(pages):
        for name in [name.removeprefix("initial-") for name in form.fields if name.startswith("initial-")]:
            where, (stored,) = f"{form.url(button)}, {name}", form.fields[f"initial-{name}"][:1]
            is_checkbox = stored in ("True", "False")
            older, edited = (str(stored != "True"), None) if is_checkbox else _other_values(form, name, stored)
            with rolled_back():
                assert not _watch(form.send, button)[1], f"{where}: saving it unchanged changed something"
                untouched = {name: older, f"initial-{name}": older}
                assert not _watch(form.send, button, **untouched)[1], f"{where}: an untouched field was saved"
                if edited is not None and name != "members":
                    conflict = {name: edited, f"initial-{name}": older}
                    assert not _watch(form.send, button, **conflict)[1], f"{where}: a conflict was not shown"
            checked.add(resolve(urlsplit(form.url(button)).path).url_name)
    assert len(checked) > 8


def test_every_form_that_edits_tracks_its_edits():
    def subclasses(base):
        return {one for child in base.__subclasses__() for one in (child, *subclasses(child))}

    assert get_resolver().url_patterns  # This imports every form.
    ours = {
        one for one in subclasses(forms.BaseForm) if one.__module__.startswith(("jobs", "pools", "users", "skyweb"))
    }
    assert {
        one.__name__ for one in ours if not issubclass(one, TracksEdits) and not one.__subclasses__()
    } == EDIT_NOTHING


def _routes_of(method):
    """The dashboard's routes that take this method. test_access.py checks that ROWS has them all."""
    paths = (line.partition("?")[0].split()[1] for line, *_ in ROWS if line.startswith(method))
    names = {"link": "/login/link/x/", "array": "A1", "unused": "0" * 64}
    paths = (re.sub(r"{(\w+)}", lambda found: names.get(found[1], "1"), path) for path in paths)
    return {resolve(path).url_name for path in paths if not path.startswith(NOT_PAGES)}


def _buttons(pages):
    """Yields each form, a button of it, and the fields to choose first. An admin's list yields each action."""
    seen = set()
    for page in pages:
        for form in forms_of(page):
            ticked = {name: values[:1] for name, values in form.unticked.items() if name in ("job", "_selected_action")}
            actions = [{"action": one} for one in form.options.get("action", ()) if one] or [{}]
            for button in form.buttons:
                for chosen in (ticked | action for action in actions):
                    key = (form.url(button), button.text, button.attributes.get("value"), repr(chosen))
                    if key not in seen and "logout" not in key[0]:
                        seen.add(key)
                        yield form, button, chosen


def _fill_in(form):
    return {name: TYPED.get(name, "new") for name in form.required if form.fields[name] == [""]}


def _other_values(form, name, stored):
    if name in form.options:
        others = [one for one in form.options[name] if one != stored]
        return [*others, stored][0], [*others[1:], None][0]
    if re.fullmatch(r"[\d.]*", stored):
        return "7", "8"
    return f"{stored}\n# older", f"{stored}\n# edited"


def _watch(call, *arguments, **options):
    """Returns the call's result, and whether it wrote to skyweb's tables."""
    statements = []
    with connection.execute_wrapper(lambda run, sql, *rest: statements.append(sql) or run(sql, *rest)):
        result = call(*arguments, **options)
    return result, any(map(CHANGE.match, statements))
