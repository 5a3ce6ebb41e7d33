from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from jobs.models import Job, Limit, Schedule
from jobs.notifications.actions import delete_destination, set_destination
from jobs.schedules import launcher
from jobs.schedules.actions import update_schedule
from jobs.schedules.frozen import launch_of
from pools.actions import create_pool
from pools.models import Pool
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.spec import Overrides
from tests.jobs.schedules.test_schedules import hourly
from tests.support.pages import agree, form_with, question_of
from tests.support.receiver import SECRET
from users.models import AuditEntry
from users.secrets.actions import set_secret

WITH_SECRET = "name: nightly\nsecrets: {IN_FILE: hush-hush}\nrun: work\n"
FLAGS = Overrides(cpus="2", envs={"A": "1", "B": 'say "${A}"\n'}, secrets={"BY_FLAG": "very-quiet"})


def browser(caller):
    client = Client()
    client.force_login(caller.user)
    return client


def stored():
    return Schedule.objects.get()


def edit_form(caller, path="/schedules/{}/edit/"):
    return form_with(browser(caller), path.format(stored().id), "Save")


def run_next(world):
    launcher.launch_due(stored().next_at)
    world.settle()
    return stored().runs.latest("id")


@pytest.mark.parametrize("path", ["/schedules/{}/edit/", "/admin/jobs/schedule/{}/change/"])
def test_the_form_keeps_history_secrets_and_all_that_was_not_touched(world, path):
    agent = world.join("a")
    hourly(world, WITH_SECRET, launch={"overrides": FLAGS, "pool": "default"}, overlap="allow")(0)
    form, before = edit_form(world.admin, path), Schedule.objects.values().get()
    assert "hush-hush" not in str(form.fields) and "very-quiet" not in str(form.fields)
    assert form.send().status_code == 302 and Schedule.objects.values().get() == before
    update_schedule(world.admin, stored().id, {"missed": "skip"})
    edits = {name: form.fields[name][0].replace(*pair) for name, pair in [("yaml", ("work", "new")), ("envs", "12")]}
    assert form.send(**edits, name="renamed", remove="cpus").status_code == 302
    agent.end(), run_next(world)
    assert (stored().name, stored().missed, stored().pool.name, stored().runs.count()) == (
        "renamed",
        "skip",
        "default",
        2,
    )
    assert launch_of(stored()).overrides == Overrides(
        name="renamed", envs=FLAGS.envs | {"A": "2"}, secrets=FLAGS.secrets
    )
    assert agent.running[0].secrets.items() >= {"IN_FILE": "hush-hush", "BY_FLAG": "very-quiet"}.items()
    assert Job.objects.latest("id").submission.spec.tasks[0].run == "new"
    assert AuditEntry.objects.filter(action="schedule.update").latest("id").detail.endswith("yaml, name, envs and cpus")


def test_the_form_asks_before_it_replaces_a_newer_edit(world):
    hourly(world)
    form = edit_form(world.admin)
    update_schedule(world.admin, stored().id, {"cron": "5 5 * * *"})
    asked = form.send(cron="6 6 * * *")
    assert "5 5 * * *" in question_of(asked).losses[0] and stored().cron == "5 5 * * *"
    agree(asked)
    assert (stored().next_at.hour, stored().next_at.minute) == (6, 6)


def test_the_api_changes_what_is_given_and_null_removes(world):
    hourly(world, WITH_SECRET, launch={"overrides": FLAGS, "num_jobs": 3})
    client, url = browser(world.admin), f"/api/v1/schedules/{stored().id}"

    def patch(**body):
        return client.patch(url, body, content_type="application/json")

    assert patch(paused=True).json()["edited_at"] is None
    assert patch(yaml=client.get(url).json()["yaml"]).json()["edited_at"] is None
    reply = patch(cron="@daily", envs={"B": None, "C": "3"}, cpus=None).json()
    assert (reply["paused"], reply["cron"], reply["num_jobs"]) == (True, "0 0 * * *", 3)
    assert (reply["overrides"], reply["secret_names"]) == ({"envs": {"A": "1", "C": "3"}}, ["BY_FLAG"])
    for bad in ({"cron": None}, {"cron": "x"}, {"workspace": ""}, {"after": [1]}, {"pool": "none"}, {"num_jobs": 0}):
        assert 400 <= patch(**bad, paused=False, name="other").status_code < 500
    assert client.get(url).json() | {"warnings": reply["warnings"]} == reply


@pytest.mark.parametrize(
    ("yaml", "flags", "changes"),
    [
        ("run: login very-quiet", {}, {"secrets": {"KEY": "rotated"}}),
        ("run: login very-quiet", {}, {"yaml": "run: log in REDACTED"}),
        ("run: a", {"URL": "db://very-quiet@host"}, {"secrets": {"KEY": None}}),
        ("run: a\nsecrets: {OLD: hush-hush}", {}, {"yaml": "run: a\nsecrets: {NEW: REDACTED}"}),
    ],
)
def test_an_edit_neither_shows_a_secret_nor_runs_the_placeholder(world, yaml, flags, changes):
    hourly(world, yaml, launch={"overrides": Overrides(envs=flags, secrets={"KEY": "very-quiet"})})
    with pytest.raises(Refused, match=r"old value of the secret|REDACTED keeps a value only"):
        update_schedule(world.admin, stored().id, changes)


@pytest.mark.parametrize(
    ("yaml", "changes"),
    [
        ("run: a\nsecrets: {MINE: null}", {"envs": {"BASH_ENV": "x"}}),
        ("run: a\nsecrets: {GIVEN: hush-hush}", {"pool": "default"}),
        ("run: a\nsecrets: {GIVEN: hush-hush}", {"yaml": "run: b"}),
        ("run: a", {"yaml": "run: echo $MINE\nsecrets: {MINE: null}"}),
    ],
)
def test_an_admin_may_not_change_what_gets_anothers_secrets(world, yaml, changes):
    set_secret(ann := world.user("ann"), "MINE", "very-quiet")
    hourly(world, yaml, ann)
    with pytest.raises(Forbidden, match="Only ann may change what"):
        update_schedule(world.admin, stored().id, changes)
    update_schedule(world.admin, stored().id, {"cron": "@daily", "name": "renamed"})
    update_schedule(ann, stored().id, changes)


def test_an_admins_edit_shows_on_the_schedule_and_its_jobs(world):
    hourly(world, caller=(ann := world.user("ann")))
    update_schedule(world.admin, stored().id, {"yaml": "run: other"})
    job = Job.objects.get(id=run_next(world).target, owner=ann.user)
    assert job.events.filter(message__endswith="which admin last edited.").exists()
    assert "admin edited this schedule" in browser(ann).get(f"/schedules/{stored().id}/").text
    assert "admin was the last to edit" in update_schedule(ann, stored().id, {"secrets": {"K": "hush-hush"}})[1][-1]


def test_only_naming_its_pool_again_moves_a_schedule_to_a_new_pool_of_that_name(world):
    create_pool(world.admin, "lab", "default")
    hourly(world, launch={"pool": "lab"})
    Pool.objects.filter(name="lab").update(removed_at=timezone.now())
    create_pool(world.admin, "lab", "default")
    assert "has been deleted" in edit_form(world.admin).send(envs="A=1").text
    assert edit_form(world.admin).send(pool="lab").status_code == 302
    assert run_next(world).outcome == "LAUNCHED"


def test_an_edit_is_not_lost_to_a_run_or_an_edit_that_was_being_prepared(world, monkeypatch):
    launch_at, prepare = hourly(world), launcher._prepare

    def overtaken(schedule):
        update_schedule(world.admin, schedule.id, {"yaml": "run: new"})
        return prepare(schedule)

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "_prepare", overtaken)
        assert launch_at(0) == []
    assert launch_at(0) == ["LAUNCHED"] and Job.objects.get().submission.yaml == "run: new"

    def review(caller, action, spec, *rest):
        update_schedule(world.admin, stored().id, {"missed": "skip"})
        return spec, []

    monkeypatch.setattr("users.policy.review", review)
    with pytest.raises(Conflict, match="has just edited"):
        update_schedule(world.admin, stored().id, {"cpus": "1"})


@pytest.mark.parametrize(
    "typed",
    [
        {"name": "task"},
        {"yaml": "run: a\nresources: {priority: 9}"},
        {"yaml": "run: a\nresources: {cpus: 99}"},
        {"yaml": "run: a\nvolumes: {~/d: none}"},
        {"cron": "61 * * * *"},
    ],
)
def test_the_live_check_refuses_what_the_button_refuses(world, typed):
    world.join("a"), Limit.objects.create(max_priority=0)
    hourly(world, caller=(ann := world.user("ann")))
    new = form_with(browser(ann), "/schedules/new/", "Create")
    new.fields |= {"yaml": "run: a", "name": "other"}
    assert "Ready to create" in new.send(check="1").text and Schedule.objects.count() == 1
    other = new.send().url
    for form in (new, form_with(browser(ann), f"{other}edit/", "Save")):
        new.fields["name"] = "third"
        checked, pressed = form.send(**typed, check="1"), form.send(**typed)
        assert "This would be refused" in checked.text and "Refused, and nothing" in pressed.text
        assert checked.context["form"].errors == pressed.context["form"].errors


def test_a_repeated_request_makes_one_schedule_and_the_zone_is_the_readers(world):
    client = browser(world.admin)
    client.cookies["skyweb_zone"] = "Asia/Tokyo"
    form = form_with(client, "/schedules/new/", "Create")
    assert form.send(yaml="run: a").url == form.send(yaml="run: a").url
    assert "02:00 in Asia/Tokyo" in client.get("/schedules/").text and stored().time_zone == "Asia/Tokyo"
    statuses = [
        client.post("/api/v1/schedules", body, "application/json", headers={"Idempotency-Key": "k"}).status_code
        for body in ({"yaml": "run: a", "cron": "@daily", "name": name} for name in "aab")
    ]
    assert statuses == [201, 201, 409] and Schedule.objects.count() == 2


def test_a_refused_run_shows_with_its_cause_until_it_is_mended(world):
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    launch_at, client = hourly(world, launch={"overrides": Overrides(notify="hook")}), browser(world.admin)
    delete_destination(world.admin, "hook")
    launch_at(0)
    cause = stored().refusal
    Schedule.objects.update(refusal="")
    import_module("jobs.migrations.0016_schedule_edits").fill(apps, None)
    assert stored().refusal == cause
    Schedule.objects.update(refused_at=timezone.now() - timedelta(days=6))
    for path in ("/", "/schedules/", "/api/v1/schedules", "/admin/jobs/schedule/"):
        assert "has no destination named" in client.get(path).text
    assert "Nothing has failed" not in client.get("/").text
    update_schedule(world.admin, stored().id, {"notify": None})
    assert "Nothing has failed" in client.get("/").text and not stored().refusal


def test_deleting_asks_first_in_the_dashboard_and_the_admin(world):
    hourly(world, WITH_SECRET)
    client = browser(world.admin)
    asked = form_with(client, "/schedules/", "Delete").send()
    in_admin = client.post("/admin/jobs/schedule/", {"action": "delete", "_selected_action": stored().id})
    assert question_of(asked) == question_of(in_admin) and "the secrets given to it" in asked.text
    agree(asked)
    assert not Schedule.objects.exists()


def test_the_live_check_writes_nothing_and_takes_no_lock(world):
    yaml = "run: work\nfile_mounts: {/data: {name: kept, store: s3}}"
    hourly(world, yaml)
    for form in (form_with(browser(world.admin), "/schedules/new/", "Create"), edit_form(world.admin)):
        with CaptureQueriesContext(connection) as queries:
            assert "Ready to" in form.send(check="1", yaml=yaml, name="other").text
        assert [one["sql"] for one in queries if not one["sql"].startswith("SELECT")] == []
